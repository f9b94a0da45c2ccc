"""Methods that act on each step of an optimiser, in plain PyTorch. Import them from the top package."""
