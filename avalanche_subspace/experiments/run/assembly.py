"""Builds an Avalanche strategy from checked settings, and chooses its device."""

from typing import Any

import torch
from avalanche.models import SCRModel
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.supervised import SCR
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from avalanche_subspace.experiments.config.components import build, find, signature
from avalanche_subspace.experiments.config.schema import CSV_METRICS, Settings, Spec
from avalanche_subspace.experiments.errors import UsageError, as_usage_error
from avalanche_subspace.experiments.run.early_stopping import EarlyStoppingMonitor
from avalanche_subspace.hosts.avalanche.faults import make_gradients_viewable
from avalanche_subspace.strategies.frozen import FrozenStrategy

# The size of SCR's embedding in Mai et al. (2021).
_PROJECTION_WIDTH = 128


def build_strategy(settings: Settings, device: torch.device, logger: Any) -> Any:
    """Build a strategy with a new model, optimiser and plugins. Its metrics go to ``logger``."""
    with as_usage_error("model"):
        model = build(settings.model, "model")
        if find(settings.strategy["type"], "strategy") is SCR and not isinstance(model, SCRModel):
            model = _with_projection(model)
        model = model.to(device)
    with as_usage_error("optimizer"):
        optimizer = build(settings.optimizer, "optimizer", model.parameters())
    with as_usage_error("criterion"):
        criterion = build(settings.criterion, "criterion")
    with as_usage_error("metrics"):
        metrics = _build_metrics(settings.metrics)
        if settings.logs_to_csv:
            present = {type(metric) for metric in metrics}
            metrics += [metric for metric in _build_metrics(CSV_METRICS) if type(metric) not in present]
    with as_usage_error("plugins"):
        plugins = [build(spec, "plugin") for spec in settings.plugins]
    with as_usage_error("scheduler"):
        scheduler = build(settings.scheduler, "scheduler", optimizer) if settings.scheduler else None
        plateau = scheduler if isinstance(scheduler, ReduceLROnPlateau) else None
        if scheduler and not plateau:
            plugins.append(LRSchedulerPlugin(scheduler))
    if plateau or settings.early_stopping:
        plugins.append(EarlyStoppingMonitor(criterion, plateau, settings.early_stopping))

    # Each strategy gets those of these arguments that its signature has.
    offered = {
        "model": model,
        "optimizer": optimizer,
        "criterion": criterion,
        "plugins": plugins,
        "evaluator": EvaluationPlugin(*metrics, loggers=[logger], collect_all=False),
        "device": device,
    }
    strategy_class = find(settings.strategy["type"], "strategy")
    accepted = signature(strategy_class).parameters
    with as_usage_error("strategy"):
        if "feature_extractor" in accepted:
            offered |= {"classifier": _remove_head(model), "feature_extractor": model}
            if isinstance(strategy_class, type) and issubclass(strategy_class, FrozenStrategy):
                del offered["model"]
            elif "classifier" not in accepted:  # ER_AML takes the whole model too.
                offered["model"] = nn.Sequential(model, offered["classifier"])
        supplied = {key: value for key, value in offered.items() if key in accepted}
        strategy = build(settings.arguments, "strategy", **supplied)
    make_gradients_viewable(strategy)
    return strategy


def _build_metrics(specs: list[Spec]) -> list[Any]:
    metrics: list[Any] = []
    for spec in specs:
        built = build(spec, "metric")  # Helpers such as accuracy_metrics return several metrics.
        metrics += built if isinstance(built, list | tuple) else [built]
    return metrics


def _with_projection(model: nn.Module) -> nn.Module:
    """Replace the classifier by the projection with one hidden layer that SCR trains."""
    head = _remove_head(model)
    if not isinstance(head, nn.Linear):
        raise ValueError("SCR needs an SCRModel, or a model that ends in an nn.Linear")
    width = head.in_features
    projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _PROJECTION_WIDTH))
    return SCRModel(model, projection)


def _remove_head(model: nn.Module) -> nn.Module:
    """Remove the model's ``classifier``, or else its last layer, and return it."""
    children = dict(model.named_children())
    name = "classifier" if "classifier" in children else list(children)[-1]
    setattr(model, name, nn.Identity())
    return children[name]


def choose_device(name: str, slot: int) -> torch.device:
    """Resolve the ``device`` setting. Parallel jobs, numbered by ``slot``, take the GPUs in turn."""
    # A driver that is too old for this torch still counts its GPUs.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", slot % gpus)
    device = torch.device("cpu" if name == "auto" else name)
    missing_gpu = device.type == "cuda" and (device.index or 0) >= gpus
    if missing_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UsageError(f"device: this machine has no {name}")
    return device


def choose_process_device(name: str, processes: int, slot: int = 0) -> torch.device:
    """Choose the device of one of several processes that share a run on this machine."""
    device = choose_device(name, slot)
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device: several processes need auto, cpu or cuda, not {name}")
    if device.type == "cuda" and torch.cuda.device_count() < processes:
        gpus = torch.cuda.device_count()
        raise UsageError(f"device: {processes} processes need a GPU each, and this machine has {gpus}")
    return device
