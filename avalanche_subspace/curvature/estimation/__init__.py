"""Estimating K-FAC factors from data."""
