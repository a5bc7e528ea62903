"""Finds the MLPs of a model, learns what they compute, and chooses a path for each call."""
