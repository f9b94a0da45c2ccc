"""Classifiers that are made from statistics, in plain PyTorch."""
