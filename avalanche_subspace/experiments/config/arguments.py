"""Checks a component's arguments against its signature, and converts them to the annotated types."""

import inspect
import os
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from avalanche_subspace.core.state import Arguments
from avalanche_subspace.experiments.config.components import find_in_spec, is_spec, signature
from avalanche_subspace.experiments.config.schema import Spec
from avalanche_subspace.experiments.config.yaml_files import UnquotedYesNo, parse_yaml
from avalanche_subspace.experiments.errors import UsageError, unknown_choice


def checked_spec(spec: Spec, kind: str, where: str, supplied: Collection[str] = ()) -> Spec:
    """Return ``spec`` with each argument converted to the type of its parameter.

    ``where`` is the spec's key in the config. ``supplied`` names the arguments that the runner passes itself.
    """
    target = find_in_spec(spec, kind, where)
    given = {key: value for key, value in spec.items() if key != "type"}
    arguments = checked_arguments(target, given, where, supplied)
    for name, parameter in signature(target).parameters.items():
        if parameter.default is parameter.empty and name not in arguments and name not in supplied:
            raise UsageError(f"{where}: {spec['type']} needs the key {name!r}")
    return {"type": spec["type"], **arguments}


def checked_arguments(target: Any, given: Arguments, where: str, supplied: Collection[str]) -> Arguments:
    """Convert some arguments of ``target``, without requiring that none is missing."""
    parameters, takes_any_keyword = signature(target)
    for key in given:
        if key in supplied:
            raise UsageError(f"{where}.{key}: the runner gives this argument; it cannot be set here")
        if key not in parameters and not takes_any_keyword:
            valid = parameters.keys() - set(supplied)
            raise UsageError(f"{where}.{key}: {unknown_choice('key', key, valid)}")
    return {key: _convert(value, parameters.get(key), f"{where}.{key}") for key, value in given.items()}


def _convert(value: Any, parameter: inspect.Parameter | None, where: str) -> Any:
    if parameter and parameter.name.endswith(("transform", "transforms")):
        value = _expand_transform(value, parameter)
    if is_spec(value):
        return checked_spec(value, "object", where)
    if isinstance(value, list) and any(map(is_spec, value)):
        return [_convert(item, None, f"{where}.{index}") for index, item in enumerate(value)]

    default = parameter.default if parameter else None
    if value is None and default is None:
        return None
    hint = _expected_type(parameter.annotation if parameter else Any, default)
    if hint is not Any:
        return _convert_typed(value, hint, default, where)
    if isinstance(default, str):
        return value
    return _convert_untyped(value, where)


def _expand_transform(value: Any, parameter: inspect.Parameter) -> Any:
    """Expand the short forms of a transform: a bare name, and a list that stands for ``Compose``."""
    if isinstance(value, list):
        steps = [{"type": item} if isinstance(item, str) else item for item in value]
        if parameter.name.endswith("transform") and all(map(is_spec, steps)):
            return {"type": "Compose", "transforms": steps}
        return steps
    if isinstance(value, str) and "Callable" in str(parameter.annotation):
        return {"type": value}
    return value


def _expected_type(annotation: Any, default: Any) -> Any:
    """Return the annotation, or a guess from the default where the annotation is missing or wrong."""
    if annotation is int and isinstance(default, float):  # Avalanche annotates some floats as int.
        return float
    if annotation is Any and type(default) is bool:
        return bool
    if annotation is Any and type(default) in (int, float):
        return int | float | list[int | float]
    return annotation


def _convert_typed(value: Any, hint: Any, default: Any, where: str) -> Any:
    options = typing.get_args(hint) or (hint,)
    if Path in options and isinstance(value, str):
        # The path is made absolute, so that the stored config runs from any directory.
        return os.path.abspath(Path(value).expanduser())  # noqa: PTH100
    if isinstance(value, bool) and bool not in options and (int in options or float in options):
        raise UsageError(f"{where}: Input should be a number, not {value}")
    try:
        adapter = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except (PydanticUserError, SchemaError):  # pydantic cannot check this type.
        return value
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        if value == default:
            return value
        raise UsageError(f"{where}: {error.errors()[0]['msg']}, not {value!r}") from error

    # The result goes into config.yaml, so only plain values replace what the user wrote.
    if isinstance(converted, int | float | str):
        return converted
    if isinstance(converted, list | tuple) and all(isinstance(item, int | float | str) for item in converted):
        return list(converted)
    return value


def _convert_untyped(value: Any, where: str) -> Any:
    """Convert a value whose type is unknown: text that spells a number becomes that number."""
    if isinstance(value, UnquotedYesNo):
        raise UsageError(
            f"{where}: {value} would be passed as text, which counts as true. "
            "Write true or false, or put it in quotes if you mean the text."
        )
    if isinstance(value, str) and set(value) <= set("0123456789+-.eE") and any(map(str.isdigit, value)):
        return parse_yaml(value, repr(value))
    return value
