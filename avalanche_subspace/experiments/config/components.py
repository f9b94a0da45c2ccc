"""Finding the class or function that a config names, checking its arguments, and calling it."""

import functools
import inspect
import os
import pkgutil
import typing
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.config.schema import Spec
from avalanche_subspace.experiments.config.yaml_files import BareSwitch, parse_yaml
from avalanche_subspace.experiments.errors import UsageError, describe, unknown

# Where a name without a dot is looked up, in order.
_HOMES = {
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


@functools.cache
def find(name: str, kind: str) -> Any:
    if "." in name or ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except Exception as error:
            raise UsageError(f"cannot import {name}: {describe(error)}") from error
        if not callable(found):
            raise UsageError(f"{name} is not a class or a function")
        return found
    known = {}
    for module in map(import_module, reversed(_HOMES[kind])):
        names = (n for n in getattr(module, "__all__", dir(module)) if not n.startswith("_"))
        known.update({n: getattr(module, n) for n in names if callable(getattr(module, n, None))})
    if name not in known:
        raise UsageError(
            f"{unknown(kind, name, known)} Your own is named by import path: package.module.Name."
        )
    return known[name]


@functools.cache
def signature(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters, following ``**kwargs`` up to base classes, and whether others may pass."""
    if not inspect.isclass(target):
        functions = [target]
    else:
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    named: dict[str, inspect.Parameter] = {}
    for depth, function in enumerate(functions):
        parameters = list(inspect.signature(function).parameters.values())[inspect.isclass(target) :]
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                # A subclass may fill in what its base requires.
                default = None if depth and parameter.default is parameter.empty else parameter.default
                hint = _resolved(parameter.annotation, function)
                named.setdefault(parameter.name, parameter.replace(annotation=hint, default=default))
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return named, False
    # Avalanche's strategies end their chain of **kwargs with a refusal.
    return named, bool(functions) and not hasattr(target, "PLUGIN_CLASS")


def _resolved(annotation: Any, function: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["value"]
    except (NameError, TypeError):  # Imported for type checkers only.
        return Any


def target_of(spec: Spec, kind: str, where: str) -> Any:
    if not isinstance(spec.get("type"), str):
        raise UsageError(f"{where}: needs a name under the key 'type', and has the keys {list(spec)}")
    try:
        return find(spec["type"], kind)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from error


def checked(spec: Spec, kind: str, where: str, supplied: Collection[str] = ()) -> Spec:
    """``spec`` with each argument converted to its parameter's type. The runner gives the ``supplied``."""
    target = target_of(spec, kind, where)
    given = {key: value for key, value in spec.items() if key != "type"}
    arguments = checked_arguments(target, given, where, supplied)
    for name, parameter in signature(target)[0].items():
        if parameter.default is parameter.empty and name not in arguments and name not in supplied:
            raise UsageError(f"{where}: {spec['type']} needs the key {name!r}")
    return {"type": spec["type"], **arguments}


def checked_arguments(target: Any, given: Arguments, where: str, supplied: Collection[str]) -> Arguments:
    parameters, takes_others = signature(target)
    for key in given:
        if key in supplied:
            raise UsageError(f"{where}.{key}: the runner gives this argument; it cannot be set here")
        if key not in parameters and not takes_others:
            raise UsageError(f"{where}.{key}: {unknown('key', key, parameters.keys() - set(supplied))}")
    return {key: _converted(value, parameters.get(key), f"{where}.{key}") for key, value in given.items()}


def _is_component(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value


def _as_transform(value: Any, parameter: inspect.Parameter | None) -> Any:
    """A transform may be a bare name, as other components may, and a list of them is their composition."""
    if parameter is None or not parameter.name.endswith(("transform", "transforms")):
        return value
    if isinstance(value, list):
        steps = [{"type": item} if isinstance(item, str) else item for item in value]
        is_chain = parameter.name.endswith("transform") and all(map(_is_component, steps))
        return {"type": "Compose", "transforms": steps} if is_chain else steps
    return {"type": value} if isinstance(value, str) and "Callable" in str(parameter.annotation) else value


def _converted(value: Any, parameter: inspect.Parameter | None, where: str) -> Any:
    value = _as_transform(value, parameter)
    if _is_component(value):
        return checked(value, "object", where)
    if isinstance(value, list) and any(map(_is_component, value)):
        return [_converted(item, None, f"{where}.{index}") for index, item in enumerate(value)]
    hint, default = (parameter.annotation, parameter.default) if parameter else (Any, None)
    if value is None and default is None:
        return None
    if hint is int and isinstance(default, float):  # Some of Avalanche's annotations are wrong.
        hint = float
    if hint is Any:
        if type(default) not in (bool, int, float):
            return value if isinstance(default, str) else _untyped(value, where)
        hint = bool if isinstance(default, bool) else int | float | list[int | float]
    options = typing.get_args(hint) or (hint,)
    if Path in options and isinstance(value, str):
        # Absolute, so that the stored config runs from anywhere.
        return os.path.abspath(Path(value).expanduser())  # noqa: PTH100
    if isinstance(value, bool) and bool not in options and (int in options or float in options):
        raise UsageError(f"{where}: Input should be a number, not {value}")
    try:
        adapter = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except (PydanticUserError, SchemaError):
        return value
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        if value == default:
            return value
        raise UsageError(f"{where}: {error.errors()[0]['msg']}, not {value!r}") from error
    if isinstance(converted, list | tuple):
        return list(converted) if all(isinstance(item, int | float | str) for item in converted) else value
    return converted if isinstance(converted, int | float | str) else value


def _untyped(value: Any, where: str) -> Any:
    """For a parameter of no known type, text that spells a number is that number."""
    if isinstance(value, BareSwitch):
        raise UsageError(
            f"{where}: {value} would be passed as text, which counts as true. Write true or false, or put "
            "it in quotes if you mean the text."
        )
    if isinstance(value, str) and set(value) <= set("0123456789+-.eE") and any(map(str.isdigit, value)):
        return parse_yaml(value, repr(value))
    return value


def build(spec: Spec, kind: str, *positional: Any, **supplied: Any) -> Any:
    arguments = {key: _built(value) for key, value in spec.items() if key != "type"}
    return find(spec["type"], kind)(*positional, **supplied | arguments)


def _built(value: Any) -> Any:
    if _is_component(value):
        return build(value, "object")
    return [_built(item) for item in value] if isinstance(value, list) else value
