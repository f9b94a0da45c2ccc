"""The continual-learning methods, in plain PyTorch. Import them from the top package."""
