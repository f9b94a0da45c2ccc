"""What every method builds on: parameters by name, data and losses, and two versions of a model."""
