"""Turns the runs of an output folder into tables, figures and a report."""
