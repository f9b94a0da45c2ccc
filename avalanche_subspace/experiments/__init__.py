"""The command line: configs, runs, sweeps and reports. Its modules are not public."""
