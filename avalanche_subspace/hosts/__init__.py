"""The training loops that run a method: any PyTorch optimiser, and Avalanche's strategies."""
