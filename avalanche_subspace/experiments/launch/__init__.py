"""Checking a config against its data and its output folder, and starting its runs."""
