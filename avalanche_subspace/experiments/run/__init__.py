"""Builds, trains, checkpoints and records a single run."""
