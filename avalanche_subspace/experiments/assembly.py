"""From checked settings to an Avalanche strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from torch import nn

from avalanche_subspace.experiments.components import (
    build,
    checked,
    checked_arguments,
    find,
    signature,
    target_of,
)
from avalanche_subspace.experiments.errors import UsageError, describe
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


def checked_settings(settings: dict[str, Any], method: str) -> dict[str, Any]:
    """Every name found, every argument converted to its type, and the runner's defaults filled in."""
    where = f"methods.{method}"
    result = dict(settings)
    result["benchmark"] = checked(settings["benchmark"], "benchmark", "benchmark")
    seed = signature(find(result["benchmark"]["type"], "benchmark"))[0].get("seed")
    if seed is not None and result["benchmark"].get("seed") is None:
        result["benchmark"]["seed"] = seed.default if isinstance(seed.default, int) else 0
    for kind in ("model", "optimizer", "criterion"):
        result[kind] = checked(settings[kind], kind, kind, supplied=["params"] if kind == "optimizer" else [])
    result["metrics"] = [
        checked(spec, "metric", f"metrics.{i}") for i, spec in enumerate(settings["metrics"])
    ]
    result["plugins"] = [
        checked(spec, "plugin", f"{where}.plugins.{i}") for i, spec in enumerate(settings["plugins"])
    ]

    strategy = target_of(settings["strategy"], "strategy", f"{where}.strategy")
    if settings["scheduler"]:
        if isinstance(strategy, type) and issubclass(strategy, ExemplarStrategy):
            raise UsageError(f"scheduler: {strategy.__name__} has a schedule of its own")
        result["scheduler"] = checked(settings["scheduler"], "scheduler", "scheduler", ["optimizer"])
    defaults = {key: value for key, value in _STRATEGY_DEFAULTS.items() if key in signature(strategy)[0]}
    result["training"] = training = defaults | checked_arguments(
        strategy, settings["training"], "training", _FROM_RUNNER
    )
    merged = checked(training | settings["strategy"], "strategy", f"{where}.strategy", _FROM_RUNNER)
    result["strategy"] = {key: merged[key] for key in settings["strategy"]}
    for key in ("train_epochs", "train_mb_size", "eval_mb_size"):
        if isinstance(merged.get(key), int) and merged[key] < 1:
            raise UsageError(f"training.{key}: must be at least 1, not {merged[key]}")
    return result


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Turn whatever a constructor raises into a message about that part of the config."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{where}: {describe(error)}") from error


def build_strategy(settings: dict[str, Any], device: torch.device, logger: Any) -> Any:
    with blaming("model"):
        model = build(settings["model"], "model").to(device)
    with blaming("optimizer"):
        optimizer = build(settings["optimizer"], "optimizer", model.parameters())
    with blaming("criterion"):
        criterion = build(settings["criterion"], "criterion")
    with blaming("metrics"):
        metrics = [build(spec, "metric") for spec in settings["metrics"]]
    with blaming("plugins"):
        plugins = [build(spec, "plugin") for spec in settings["plugins"]]
    if settings["scheduler"]:
        with blaming("scheduler"):
            plugins.append(LRSchedulerPlugin(build(settings["scheduler"], "scheduler", optimizer)))
    offered = {
        "model": model,
        "optimizer": optimizer,
        "criterion": criterion,
        "plugins": plugins,
        "evaluator": EvaluationPlugin(*metrics, loggers=[logger], collect_all=False),
        "device": device,
    }
    accepted = signature(find(settings["strategy"]["type"], "strategy"))[0]
    with blaming("strategy"):
        if "feature_extractor" in accepted:
            offered |= {"classifier": _take_head(model), "feature_extractor": model}
        supplied = {key: value for key, value in offered.items() if key in accepted}
        return build(settings["training"] | settings["strategy"], "strategy", **supplied)


def _take_head(model: nn.Module) -> nn.Module:
    """Remove the model's ``classifier``, or else its last layer, and return it."""
    children = dict(model.named_children())
    name = "classifier" if "classifier" in children else list(children)[-1]
    setattr(model, name, nn.Identity())
    return children[name]


def choose_device(name: str, slot: int) -> torch.device:
    """Parallel jobs, numbered by ``slot``, take the GPUs in turn."""
    gpus = torch.cuda.device_count()
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", slot % gpus)
    device = torch.device("cpu" if name == "auto" else name)
    missing_gpu = device.type == "cuda" and (device.index or 0) >= gpus
    if missing_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UsageError(f"device: this machine has no {name}")
    return device
