"""What a config from someone else's folder may make us import and call."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_subspace.experiments.errors import UsageError, describe
from avalanche_subspace.experiments.run.fingerprints import users_files

_BUILDERS = (
    "avalanche_subspace.models.",
    "avalanche_subspace.datasets.",
    "avalanche_subspace.strategies.",
    "avalanche.models.",
    "avalanche.benchmarks.",
    "avalanche.training.",
    "torchvision.models.",
    "torchvision.transforms.",
    "timm.models.",
    "torch.optim.",
)


def imported(path: str, foreign: Path | None) -> Any:
    """What this import path names, unless importing it would run a file in the ``foreign`` folder."""
    parts, places = path.replace(":", ".").split("."), None
    for depth in range(1, len(parts) + 1):
        if (name := ".".join(parts[:depth])) in sys.modules:
            places = list(getattr(sys.modules[name], "__path__", ()))
            continue
        if (spec := PathFinder.find_spec(parts[depth - 1], places)) is None:
            break
        is_inside = foreign and spec.origin and Path(spec.origin).resolve().is_relative_to(foreign)
        if is_inside or parts[depth - 1] == "__main__":
            raise UsageError(
                f"the model needs {spec.origin}, and code in the output folder is never run. If you trust "
                f"it, import {name} first."
            )
        places = list(spec.submodule_search_locations or ())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"the model needs {path}, which cannot be imported: {describe(error)}") from error


def check_harmless(settings: Any, foreign: Path | None, trusted: bool) -> None:
    for spec in _components(settings):
        if "." in (path := str(spec["type"])) or ":" in path:
            found = imported(path, foreign)
            home = getattr(found, "__module__", None) or ""
            is_module = inspect.isclass(found) and issubclass(found, nn.Module)
            if not (trusted or is_module or f"{home}.".startswith(_BUILDERS) or home in users_files()):
                raise UsageError(f"its config would call {path}. If you trust it, give trusted=True.")


def _components(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and "type" in value:
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _components(inner)
