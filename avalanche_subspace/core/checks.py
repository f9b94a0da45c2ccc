"""Argument validation, shared so that all error messages are worded alike."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

# The upper bound on any argument called ``samples``. It catches a typing error before memory runs out.
MAX_SAMPLES = 10_000_000


def check_counts(minimum: int = 1, /, **values: Any) -> None:
    """Raise a ValueError unless every keyword argument is an integer of at least ``minimum``."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
        if name == "samples" and int(value) > MAX_SAMPLES:
            raise ValueError(f"samples={value:,} is more than the limit of {MAX_SAMPLES:,}")


def check_range(low: float, high: float = math.inf, /, **values: Any) -> None:
    """Raise a ValueError unless every keyword argument is a number in [low, high]."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{name} must be a number {span}, not {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def refuse_unused(given: Mapping[str, Any], defaults: Mapping[str, Any], mode: str) -> None:
    """Raise an error if a setting that ``mode`` ignores was given a value other than its default."""
    for name, default in defaults.items():
        value = given[name]
        if isinstance(value, list):  # A config file gives a list where the default is a tuple.
            value = tuple(value)
        if value != default:
            raise UnusedSettingError(name, f"{name} has no effect with {mode}. Leave it out.")


class UnusedSettingError(ValueError):
    """The setting ``name`` was given, but has no effect in the chosen mode."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(name, message)
        self.name = name

    def __str__(self) -> str:
        return self.args[1]
