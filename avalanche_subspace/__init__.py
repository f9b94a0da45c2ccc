"""The geometry of the loss, for any Avalanche strategy and any PyTorch loop."""

import lazy_loader

# The names are in __init__.pyi. Avalanche takes seconds to import, and a plain loop does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
