"""The two ways to run an MLP in tiles: generated kernels, or its own forward."""
