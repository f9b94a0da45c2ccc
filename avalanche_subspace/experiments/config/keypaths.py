"""Dotted keys into nested settings, such as ``optimizer.lr`` or ``plugins.EOPCPlugin.radius``."""

from collections.abc import Iterator
from typing import Any

from avalanche_subspace.experiments.errors import UsageError, unknown


def _step(container: Any, part: str, key: str) -> Any:
    """In a list, ``part`` is a position or the type of an item."""
    if isinstance(container, dict):
        return part
    if not isinstance(container, list):
        raise UsageError(f"{key}: {container!r} is a single value, and has no {part!r} inside it")
    types = [item.get("type") if isinstance(item, dict) else item for item in container]
    for index, name in enumerate(types):
        if part in (str(index), str(name).rpartition(".")[2]):
            return index
    raise UsageError(f"{key}: {unknown('item', part, map(str, types))}")


def get_value(data: Any, key: str) -> Any:
    for part in key.split("."):
        data = data[_step(data, part, key)]
    return data


def set_value(data: Any, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        step = _step(data, part, key)
        child = data.get(step) if isinstance(data, dict) else data[step]
        if child is None:
            data[step] = {}
        elif isinstance(child, str):
            data[step] = {"type": child}
        data = data[step]
    data[_step(data, last, key)] = value


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The key and the two values of each setting that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for part in old | new:
            yield from differences(
                old.get(part, "unset"), new.get(part, "unset"), f"{key}.{part}".lstrip(".")
            )
    elif old != new:
        yield key, old, new
