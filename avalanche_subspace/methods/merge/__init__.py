"""Curvature-weighted interpolation between two versions of a model."""
