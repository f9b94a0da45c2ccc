"""The runner. A comparison goes through config, launch, run and report. The modules are not public."""

import warnings

# Importing Avalanche raises this in every worker, though only its GEM needs a solver.
warnings.filterwarnings("ignore", "no QP solver found")
