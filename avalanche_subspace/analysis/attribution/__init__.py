"""Splitting the rise of an old loss over the layers and over the directions."""
