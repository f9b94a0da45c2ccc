"""Checks of arguments, with one wording."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

MAX_SAMPLES = 10_000_000


def check_counts(minimum: int = 1, /, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
        if name == "samples" and int(value) > MAX_SAMPLES:
            raise ValueError(f"samples={value:,} is more than the limit of {MAX_SAMPLES:,}")


def check_range(low: float, high: float = math.inf, /, **values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} must be a number {span}, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def refuse_unused(given: Mapping[str, Any], defaults: Mapping[str, Any], mode: str) -> None:
    """This ``mode`` does not use the settings in ``defaults``, so they must have those values."""
    for name, default in defaults.items():
        if (tuple(given[name]) if isinstance(given[name], list) else given[name]) != default:
            raise UnusedSettingError(name, f"{name} has no effect with {mode}. Leave it out.")


class UnusedSettingError(ValueError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name

    def __str__(self) -> str:
        return self.args[1]
