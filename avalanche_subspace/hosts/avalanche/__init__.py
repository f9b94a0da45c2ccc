"""The code that depends on the internals of Avalanche 0.6. Nothing here is public."""
