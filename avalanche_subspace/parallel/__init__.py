"""Sharing one computation among processes, in plain PyTorch."""
