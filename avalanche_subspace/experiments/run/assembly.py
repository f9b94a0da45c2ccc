"""From checked settings to an Avalanche strategy."""

from typing import Any

import torch
from avalanche.models import SCRModel
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.supervised import SCR
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from avalanche_subspace.experiments.config.components import build, find, signature
from avalanche_subspace.experiments.config.schema import CSV_METRICS, Settings, Spec
from avalanche_subspace.experiments.errors import UsageError, blaming
from avalanche_subspace.experiments.run.watching import Watch
from avalanche_subspace.hosts.avalanche.faults import make_gradients_viewable
from avalanche_subspace.strategies.frozen import FrozenStrategy

_PROJECTION_WIDTH = 128


def build_strategy(settings: Settings, device: torch.device, logger: Any) -> Any:
    with blaming("model"):
        model = build(settings.model, "model")
        if find(settings.strategy["type"], "strategy") is SCR and not isinstance(model, SCRModel):
            model = _with_projection(model)
        model = model.to(device)
    with blaming("optimizer"):
        optimizer = build(settings.optimizer, "optimizer", model.parameters())
    with blaming("criterion"):
        criterion = build(settings.criterion, "criterion")
    with blaming("metrics"):
        metrics = _metrics(settings.metrics)
        if settings.logs_to_csv:
            metrics += [each for each in _metrics(CSV_METRICS) if type(each) not in set(map(type, metrics))]
    with blaming("plugins"):
        plugins = [build(spec, "plugin") for spec in settings.plugins]
    with blaming("scheduler"):
        scheduler = build(settings.scheduler, "scheduler", optimizer) if settings.scheduler else None
        plateau = scheduler if isinstance(scheduler, ReduceLROnPlateau) else None
        if scheduler and not plateau:
            plugins.append(LRSchedulerPlugin(scheduler))
    if plateau or settings.early_stopping:
        plugins.append(Watch(criterion, plateau, settings.early_stopping))
    offered = {
        "model": model,
        "optimizer": optimizer,
        "criterion": criterion,
        "plugins": plugins,
        "evaluator": EvaluationPlugin(*metrics, loggers=[logger], collect_all=False),
        "device": device,
    }
    accepted = signature(kind := find(settings.strategy["type"], "strategy"))[0]
    with blaming("strategy"):
        if "feature_extractor" in accepted:
            offered |= {"classifier": _take_head(model), "feature_extractor": model}
            if isinstance(kind, type) and issubclass(kind, FrozenStrategy):
                del offered["model"]
            elif "classifier" not in accepted:  # ER_AML takes the whole model too.
                offered["model"] = nn.Sequential(model, offered["classifier"])
        supplied = {key: value for key, value in offered.items() if key in accepted}
        strategy = build(settings.arguments, "strategy", **supplied)
    make_gradients_viewable(strategy)
    return strategy


def _metrics(specs: list[Spec]) -> list[Any]:
    built = (build(spec, "metric") for spec in specs)
    return [metric for each in built for metric in (each if isinstance(each, list | tuple) else [each])]


def _with_projection(model: nn.Module) -> nn.Module:
    """SCR trains a projection with one hidden layer in place of the classifier (Mai et al., 2021)."""
    if not isinstance(head := _take_head(model), nn.Linear):
        raise ValueError("SCR needs an SCRModel, or a model that ends in an nn.Linear")
    width = head.in_features
    return SCRModel(
        model, nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _PROJECTION_WIDTH))
    )


def _take_head(model: nn.Module) -> nn.Module:
    """Remove the model's ``classifier``, or else its last layer, and return it."""
    children = dict(model.named_children())
    name = "classifier" if "classifier" in children else list(children)[-1]
    setattr(model, name, nn.Identity())
    return children[name]


def choose_device(name: str, slot: int) -> torch.device:
    """Parallel jobs, numbered by ``slot``, take the GPUs in turn."""
    # A driver that is too old for this torch still counts its GPUs.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", slot % gpus)
    device = torch.device("cpu" if name == "auto" else name)
    missing_gpu = device.type == "cuda" and (device.index or 0) >= gpus
    if missing_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UsageError(f"device: this machine has no {name}")
    return device


def device_among(name: str, processes: int, slot: int = 0) -> torch.device:
    """The device of one of the processes on a machine."""
    device = choose_device(name, slot)
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device: several processes need auto, cpu or cuda, not {name}")
    if device.type == "cuda" and (gpus := torch.cuda.device_count()) < processes:
        raise UsageError(f"device: {processes} processes need a GPU each, and this machine has {gpus}")
    return device
