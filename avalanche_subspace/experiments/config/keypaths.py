"""Dotted keys into nested settings, such as ``optimizer.lr`` or ``plugins.EOPCPlugin.radius``."""

from collections.abc import Iterator
from typing import Any

from avalanche_subspace.experiments.errors import UsageError, unknown_choice

# What ``differences`` reports for a key that only one side has.
UNSET = "unset"


def _subscript(container: Any, part: str, key: str) -> Any:
    """Turn one part of a dotted key into a subscript. A list item is named by its position or its type."""
    if isinstance(container, dict):
        return part
    if not isinstance(container, list):
        raise UsageError(f"{key}: {container!r} is a single value, and has no {part!r} inside it")
    types = [item.get("type") if isinstance(item, dict) else item for item in container]
    for index, name in enumerate(types):
        if part in (str(index), str(name).rpartition(".")[2]):
            return index
    raise UsageError(f"{key}: {unknown_choice('item', part, map(str, types))}")


def get_value(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data[_subscript(data, part, key)]
    return data


def set_value(data: Any, key: str, value: Any) -> None:
    """Set a value in place. Missing sections are created, and a bare name becomes ``{"type": name}``."""
    *parents, last = key.split(".")
    for part in parents:
        subscript = _subscript(data, part, key)
        child = data.get(subscript) if isinstance(data, dict) else data[subscript]
        if child is None:
            data[subscript] = {}
        elif isinstance(child, str):
            data[subscript] = {"type": child}
        data = data[subscript]
    data[_subscript(data, last, key)] = value


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, the old value and the new value of each setting that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for part in old | new:
            inner_key = f"{key}.{part}".lstrip(".")
            yield from differences(old.get(part, UNSET), new.get(part, UNSET), inner_key)
    elif old != new:
        yield key, old, new
