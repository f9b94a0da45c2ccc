"""From the finished runs of a folder to tables, figures and a report."""
