"""Modules that hold routed experts as stacks of weights, in the way of transformers."""
