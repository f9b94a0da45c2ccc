"""Classes that were moved or renamed after a release had pickled them."""

import pkgutil
import sys
from types import ModuleType

# Old import path to new import path, grouped by the package that registers the aliases.
_MOVED_CLASSES = {
    "curvature": {
        "curvature.solvers.Lanczos": "curvature.hessian.solvers.Lanczos",
        "curvature.subspace.Subspace": "curvature.hessian.subspace.Subspace",
        "curvature.tracker.Tracker": "curvature.hessian.tracker.Tracker",
    },
    "models": {
        "models.PODBlock": "models.podnet.PODBlock",
        "models.ScaledConvolution": "models.podnet.ScaledConvolution",
        "models.study._OneHead": "models.study.OneHead",
        "models.study._TaskHeads": "models.study.TaskHeads",
    },
    "experiments": {
        "experiments.run.watching.Watch": "experiments.run.early_stopping.EarlyStoppingMonitor",
    },
}


def place_moved_classes(package: str) -> None:
    """Make the moved classes of ``package`` importable under their old paths.

    The aliases go into ``sys.modules``, because Avalanche opens its checkpoints with its own unpickler.
    """
    for old_path, new_path in _MOVED_CLASSES[package].items():
        old_module, _, old_name = f"avalanche_subspace.{old_path}".rpartition(".")
        new_module, _, new_name = f"avalanche_subspace.{new_path}".rpartition(".")
        moved_class = pkgutil.resolve_name(f"{new_module}:{new_name}")
        module = sys.modules.setdefault(old_module, ModuleType(old_module))
        setattr(module, old_name, moved_class)
