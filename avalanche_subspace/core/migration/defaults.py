"""Default arguments that have changed. Whatever began under an old default continues with it.

A ``spec`` is a component of a config: a class name under ``type``, and the arguments of that class.
"""

import math
from typing import Any

_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "EOPCPlugin": {"epochs": 3, "budget": math.inf, "lr": 0.01},
    "HessianSpectrumPlugin": {"max_bases": None},
    "SubspaceProtectionPlugin": {"strength": 5.0},
}


def earlier_defaults(class_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the former values of this class's changed defaults."""
    if arguments.get("normalize"):  # Benchmarks used to normalise with the statistics of all experiences.
        return {"normalize_on": "all"}
    return _EARLIER_DEFAULTS.get(class_name, {})


def with_earlier_defaults(recorded: dict[str, Any]) -> dict[str, Any]:
    """Complete a recorded spec with the old defaults of the arguments that it did not record."""
    return _earlier_defaults_of_spec(recorded) | recorded


def with_recorded_defaults(spec: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    """Complete a new spec with the old defaults that a run with the ``recorded`` spec has used."""
    completed = dict(spec)
    if recorded.get("type") == spec.get("type"):
        for key, default in _earlier_defaults_of_spec(recorded).items():
            if recorded.get(key, default) == default:
                completed.setdefault(key, default)
    return completed


def _earlier_defaults_of_spec(spec: dict[str, Any]) -> dict[str, Any]:
    module, _, class_name = str(spec.get("type")).replace(":", ".").rpartition(".")
    package = module.partition(".")[0]
    if package not in ("", "avalanche_subspace"):  # A user's class may have the name of one of ours.
        return {}
    return earlier_defaults(class_name, spec)
