"""The experiment runner behind the command line and ``compare``. Its modules are not public.

A comparison passes through four packages: ``config`` expands a YAML file into runs, ``launch`` checks and
starts them, ``run`` trains one of them, and ``report`` summarises the results.
"""

import warnings

# Importing Avalanche gives this warning in every worker, although only GEM needs the solver.
warnings.filterwarnings("ignore", "no QP solver found")
