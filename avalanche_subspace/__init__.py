"""The geometry of the loss, for any Avalanche strategy and any PyTorch loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from avalanche_subspace.curvature.spectrum import hessian_spectrum as hessian_spectrum
    from avalanche_subspace.experiments.api import compare as compare
    from avalanche_subspace.experiments.api import load_model as load_model
    from avalanche_subspace.experiments.api import load_results as load_results
    from avalanche_subspace.paths.curvature_path import CurvaturePath as CurvaturePath
    from avalanche_subspace.plugins.curvature_path import CurvaturePathPlugin as CurvaturePathPlugin
    from avalanche_subspace.plugins.eopc import EOPCPlugin as EOPCPlugin
    from avalanche_subspace.plugins.gpm import GPMPlugin as GPMPlugin
    from avalanche_subspace.plugins.projection import SubspaceProjectionPlugin as SubspaceProjectionPlugin
    from avalanche_subspace.plugins.protection import SubspaceProtectionPlugin as SubspaceProtectionPlugin
    from avalanche_subspace.plugins.spectrum import HessianSpectrumPlugin as HessianSpectrumPlugin
    from avalanche_subspace.steps.gpm import GPM as GPM
    from avalanche_subspace.steps.projection import SubspaceProjection as SubspaceProjection
    from avalanche_subspace.steps.protection import Protection as Protection

_MODULES = {
    "CurvaturePath": "paths.curvature_path",
    "CurvaturePathPlugin": "plugins.curvature_path",
    "EOPCPlugin": "plugins.eopc",
    "GPM": "steps.gpm",
    "GPMPlugin": "plugins.gpm",
    "HessianSpectrumPlugin": "plugins.spectrum",
    "Protection": "steps.protection",
    "SubspaceProjection": "steps.projection",
    "SubspaceProjectionPlugin": "plugins.projection",
    "SubspaceProtectionPlugin": "plugins.protection",
    "compare": "experiments.api",
    "hessian_spectrum": "curvature.spectrum",
    "load_model": "experiments.api",
    "load_results": "experiments.api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Avalanche takes seconds to import, and neither the command line nor a plain loop needs it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
