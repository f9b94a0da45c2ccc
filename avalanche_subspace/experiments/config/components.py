"""Finds the class or function that a config names, reads its signature, and calls it."""

import functools
import inspect
import pkgutil
import typing
from importlib import import_module
from typing import Any, NamedTuple

from avalanche_subspace.experiments.config.schema import Spec
from avalanche_subspace.experiments.errors import UsageError, describe_error, unknown_choice

# For each kind of component, the modules in which a short name is looked up. The first has priority.
_SEARCH_PATH = {
    "benchmark": ("avalanche_subspace.datasets", "avalanche.benchmarks.classic"),
    "model": ("avalanche_subspace.models", "avalanche.models"),
    "optimizer": ("torch.optim",),
    "scheduler": ("torch.optim.lr_scheduler",),
    "criterion": ("torch.nn",),
    "strategy": ("avalanche_subspace.strategies", "avalanche.training.supervised"),
    "plugin": ("avalanche_subspace", "avalanche.training.plugins"),
    "metric": ("avalanche_subspace.metrics", "avalanche.evaluation.metrics"),
    "logger": ("avalanche.logging",),
    "object": ("avalanche_subspace.curvature", "avalanche.training.storage_policy", "torchvision.transforms"),
}


class ComponentSignature(NamedTuple):
    """The named parameters of a class or function, and whether it accepts other keywords too."""

    parameters: dict[str, inspect.Parameter]
    takes_any_keyword: bool


def is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


@functools.cache
def find(name: str, kind: str) -> Any:
    """Return the class or function with this import path, or with this short name among its ``kind``."""
    if is_import_path(name):
        try:
            found = pkgutil.resolve_name(name)
        except Exception as error:
            raise UsageError(f"cannot import {name}: {describe_error(error)}") from error
        if not callable(found):
            raise UsageError(f"{name} is not a class or a function")
        return found

    known = {}
    for module in map(import_module, reversed(_SEARCH_PATH[kind])):
        for public_name in getattr(module, "__all__", dir(module)):
            if not public_name.startswith("_") and callable(getattr(module, public_name, None)):
                known[public_name] = getattr(module, public_name)
    if name not in known:
        raise UsageError(
            f"{unknown_choice(kind, name, known)} Your own is named by import path: package.module.Name."
        )
    return known[name]


def find_in_spec(spec: Spec, kind: str, where: str) -> Any:
    """Return the class or function of a spec. Errors start with ``where``, the spec's key in the config."""
    if not isinstance(spec.get("type"), str):
        raise UsageError(f"{where}: needs a name under the key 'type', and has the keys {list(spec)}")
    try:
        return find(spec["type"], kind)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


@functools.cache
def signature(target: Any) -> ComponentSignature:
    """Return the signature of a function or class, following ``**kwargs`` into the base classes."""
    is_class = inspect.isclass(target)
    if is_class:
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    else:
        functions = [target]

    named: dict[str, inspect.Parameter] = {}
    for depth, function in enumerate(functions):
        parameters = list(inspect.signature(function).parameters.values())
        if is_class:
            parameters = parameters[1:]  # Without self.
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = parameter.default
                if depth > 0 and default is parameter.empty:
                    default = None  # The subclass may supply what its base class requires.
                hint = _type_hint(parameter.annotation, function)
                named.setdefault(parameter.name, parameter.replace(annotation=hint, default=default))
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return ComponentSignature(named, takes_any_keyword=False)
    # Avalanche's strategies take **kwargs in every base class, and then refuse those that are left.
    is_strategy = hasattr(target, "PLUGIN_CLASS")
    return ComponentSignature(named, takes_any_keyword=bool(functions) and not is_strategy)


def _type_hint(annotation: Any, function: Any) -> Any:
    """Evaluate one annotation alone, so that another parameter's unresolvable one does not matter."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, namespace)["value"]
    except (NameError, TypeError):  # The name is imported for type checkers only.
        return Any


def build(spec: Spec, kind: str, *positional: Any, **supplied: Any) -> Any:
    """Call the class or function of a spec, after building the specs among its arguments."""
    arguments = {key: _build_argument(value) for key, value in spec.items() if key != "type"}
    return find(spec["type"], kind)(*positional, **(supplied | arguments))


def _build_argument(value: Any) -> Any:
    if is_spec(value):
        return build(value, "object")
    if isinstance(value, list):
        return [_build_argument(item) for item in value]
    return value
