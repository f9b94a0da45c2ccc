"""Limits what loading a model may import and call, since its folder may come from someone else."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from avalanche_subspace.experiments.config.components import is_import_path, is_spec
from avalanche_subspace.experiments.errors import UsageError, describe_error
from avalanche_subspace.experiments.run.fingerprints import user_module_digests

# Packages that only build models, data sets, strategies or optimisers.
_ALLOWED_PACKAGES = (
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


def safe_import(path: str, untrusted_folder: Path | None) -> Any:
    """Resolve an import path, unless that would run a ``__main__`` module or a file in the given folder."""
    parts = path.replace(":", ".").split(".")
    search_path = None
    for depth, part in enumerate(parts, start=1):
        name = ".".join(parts[:depth])
        if name in sys.modules:
            search_path = list(getattr(sys.modules[name], "__path__", ()))
            continue
        spec = PathFinder.find_spec(part, search_path)
        if spec is None:
            break
        if part == "__main__" or _is_inside(spec.origin, untrusted_folder):
            raise UsageError(
                f"the model needs {spec.origin}, and code in the output folder is never run. "
                f"If you trust it, import {name} first."
            )
        search_path = list(spec.submodule_search_locations or ())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"the model needs {path}, which cannot be imported: {describe_error(error)}"
        ) from error


def _is_inside(file: str | None, folder: Path | None) -> bool:
    if not file or folder is None:
        return False
    return Path(file).resolve().is_relative_to(folder)


def check_safe_to_build(settings: Any, untrusted_folder: Path | None, trusted: bool) -> None:
    """Refuse settings that would call an arbitrary installed function, unless the user trusts them."""
    for spec in _nested_specs(settings):
        path = str(spec["type"])
        if is_import_path(path):
            target = safe_import(path, untrusted_folder)
            if not (trusted or _is_allowed(target)):
                raise UsageError(f"its config would call {path}. If you trust it, give trusted=True.")


def _is_allowed(target: Any) -> bool:
    if inspect.isclass(target) and issubclass(target, nn.Module):
        return True
    module_name = getattr(target, "__module__", None) or ""
    return f"{module_name}.".startswith(_ALLOWED_PACKAGES) or module_name in user_module_digests()


def _nested_specs(value: Any) -> Iterator[Any]:
    if is_spec(value):
        yield value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nested_specs(item)
