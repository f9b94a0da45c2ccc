"""One run's settings, checked against the classes and functions that they name."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from avalanche.training import SCR

from avalanche_subspace.core.state import PlainState
from avalanche_subspace.experiments.config.components import (
    build,
    checked,
    checked_arguments,
    find,
    signature,
    target_of,
)
from avalanche_subspace.experiments.config.schema import Settings, Spec
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.strategies.base import ExemplarStrategy

_FROM_RUNNER = (
    "model",
    "feature_extractor",
    "classifier",
    "optimizer",
    "criterion",
    "plugins",
    "evaluator",
    "device",
)
# Where the strategy takes them and the config is silent. Some of Avalanche's evaluate one sample at a time.
_STRATEGY_DEFAULTS = {"eval_mb_size": 256, "buffer_transform": None, "fixed_memory": True}
_TRAINING_KEYS = ("train_epochs", "train_mb_size", "eval_mb_size", "eval_every", "peval_mode")
# These keep each run's files apart.
_FOR_LOGGERS = ("log_folder", "tb_log_dir", "file", "dir")


def checked_settings(settings: Settings, method: str) -> Settings:
    """Every name found, every argument converted to its type, and the runner's defaults filled in."""
    where = f"methods.{method}"
    result = settings.model_dump()
    result["benchmark"] = checked(settings.benchmark, "benchmark", "benchmark")
    seed = signature(find(result["benchmark"]["type"], "benchmark"))[0].get("seed")
    if seed is not None and result["benchmark"].get("seed") is None:
        result["benchmark"]["seed"] = seed.default if isinstance(seed.default, int) else 0
    for kind in ("model", "optimizer", "criterion"):
        result[kind] = checked(result[kind], kind, kind, supplied=["params"] if kind == "optimizer" else [])
    result["metrics"] = [checked(spec, "metric", f"metrics.{i}") for i, spec in enumerate(settings.metrics)]
    result["plugins"] = [
        checked(spec, "plugin", f"{where}.plugins.{i}") for i, spec in enumerate(settings.plugins)
    ]

    result["loggers"] = [
        checked(spec, "logger", f"loggers.{i}", _FOR_LOGGERS) for i, spec in enumerate(settings.loggers)
    ]
    if not settings.validation and (settings.early_stopping or settings.scheduler.get("mode") == "max"):
        key = "early_stopping" if settings.early_stopping else "scheduler.mode"
        raise UsageError(f"{key}: it watches held-out training data. Set validation, for example to 0.1.")

    strategy = target_of(settings.strategy, "strategy", f"{where}.strategy")
    if strategy is SCR:
        # It trains a projection, on which Avalanche's training accuracy fails.
        untrained = dict.fromkeys(("minibatch", "epoch", "epoch_running"), False)
        result["metrics"] = [
            m | untrained if m["type"] == "accuracy_metrics" else m for m in result["metrics"]
        ]
    if settings.plugins and "plugins" not in signature(strategy)[0]:
        raise UsageError(f"{where}.plugins: {settings.strategy['type']} takes no plugins")
    if settings.scheduler:
        if isinstance(strategy, type) and issubclass(strategy, ExemplarStrategy):
            raise UsageError(f"scheduler: {strategy.__name__} has a schedule of its own")
        result["scheduler"] = checked(settings.scheduler, "scheduler", "scheduler", ["optimizer"])
    defaults = {key: value for key, value in _STRATEGY_DEFAULTS.items() if key in signature(strategy)[0]}
    result["training"] = training = defaults | checked_arguments(
        strategy, settings.training, "training", _FROM_RUNNER
    )
    merged = checked(training | settings.strategy, "strategy", f"{where}.strategy", _FROM_RUNNER)
    result["strategy"] = {key: merged[key] for key in settings.strategy}
    for key in ("train_epochs", "train_mb_size", "eval_mb_size"):
        if isinstance(merged.get(key), int) and merged[key] < 1:
            raise UsageError(f"training.{key}: must be at least 1, not {merged[key]}")
    return Settings.model_validate(result)


def with_defaults(settings: Settings) -> Settings:
    """With every default written out, so that equal settings are equal however they were typed."""
    result = settings.model_dump() | {
        kind: _filled(getattr(settings, kind), kind)
        for kind in ("benchmark", "model", "optimizer", "criterion")
    }
    result["scheduler"] = settings.scheduler and _filled(settings.scheduler, "scheduler")
    result["plugins"] = [_filled(spec, "plugin") for spec in settings.plugins]
    result["metrics"] = [_filled(spec, "metric") for spec in settings.metrics]
    merged = _filled(settings.arguments, "strategy", _FROM_RUNNER)
    result["training"] = {key: value for key, value in merged.items() if key in _TRAINING_KEYS}
    result["strategy"] = {key: value for key, value in merged.items() if key not in _TRAINING_KEYS}
    return Settings.model_validate(result)


def _filled(spec: Spec, kind: str, supplied: Collection[str] = ()) -> Spec:
    target = find(spec["type"], kind)
    parameters = signature(target)[0]
    if not getattr(target, "__module__", "").startswith("avalanche_subspace."):
        # Another library's class may pass its base other values than that base's defaults.
        own = inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters
        parameters = {name: parameter for name, parameter in parameters.items() if name in own}
    defaults = {name: parameter.default for name, parameter in parameters.items() if name not in supplied}
    given = spec
    if inspect.isclass(target) and issubclass(target, PlainState):
        with suppress(ValueError, TypeError):  # Building the strategy names these.
            plugin = build(spec, kind)  # It settles what was left at None.
            left_open = [name for name, value in defaults.items() if value is None]
            defaults |= {name: getattr(plugin, name, None) for name in left_open}
            given = {
                name: value for name, value in spec.items() if value is not None or name not in left_open
            }
    plain = {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items() if _is_plain(v)}
    return {"type": spec["type"]} | plain | given


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
