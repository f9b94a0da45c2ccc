"""Kronecker factors: ``Curvature``, and what it needs for each kind of layer."""
