"""Classifier heads that are computed from statistics of the features, in plain PyTorch."""
