"""Checks a config against its data and its output folder, and starts its runs."""
