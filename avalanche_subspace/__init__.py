"""The geometry of the loss for any Avalanche strategy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_subspace.plugins.eopc import EOPCPlugin
    from avalanche_subspace.plugins.gpm import GPMPlugin
    from avalanche_subspace.plugins.projection import SubspaceProjectionPlugin
    from avalanche_subspace.plugins.protection import SubspaceProtectionPlugin
    from avalanche_subspace.plugins.spectrum import HessianSpectrumPlugin

__all__ = [
    "EOPCPlugin",
    "GPMPlugin",
    "HessianSpectrumPlugin",
    "SubspaceProjectionPlugin",
    "SubspaceProtectionPlugin",
]

_MODULES = {
    "EOPCPlugin": "eopc",
    "GPMPlugin": "gpm",
    "HessianSpectrumPlugin": "spectrum",
    "SubspaceProjectionPlugin": "projection",
    "SubspaceProtectionPlugin": "protection",
}


def __getattr__(name: str) -> Any:
    # Avalanche takes seconds to import, and neither the command line nor the mathematics needs it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.plugins.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
