"""What Avalanche's metrics lack: maximum forgetting, and average incremental accuracy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_subspace.metrics.plugins import AverageIncrementalAccuracy, MaxForgetting

__all__ = ["AverageIncrementalAccuracy", "MaxForgetting"]


def __getattr__(name: str) -> Any:
    # Reports use the formulas, and should not wait for Avalanche to import.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.plugins"), name)
