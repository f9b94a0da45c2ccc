"""What a batch is: the objective, and drawing samples from it. Plain PyTorch."""
