"""Paths between two sets of weights, and how to fit and average them, in plain PyTorch."""
