"""Two metrics that Avalanche lacks: maximum forgetting, and average incremental accuracy."""

import lazy_loader

# Reports use the formulas, and should not wait for Avalanche to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
