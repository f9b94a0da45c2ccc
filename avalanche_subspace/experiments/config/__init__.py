"""From a YAML file to checked settings, one set for each run."""
