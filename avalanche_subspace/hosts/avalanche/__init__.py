"""What we know of Avalanche 0.6's insides. Nothing here is public."""
