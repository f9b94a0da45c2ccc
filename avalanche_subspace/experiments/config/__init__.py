"""Reads a YAML config, and expands it into checked settings for each run."""
