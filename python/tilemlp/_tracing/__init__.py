"""Turns pointwise PyTorch code into a formula that the compiler can read."""
