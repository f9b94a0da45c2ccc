"""Which runs train the same first experience, and how each goes on from it."""

from dataclasses import replace
from typing import Any

from avalanche_subspace import EOPCPlugin, HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.datasets import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.experiments.components import build, find
from avalanche_subspace.experiments.plan import Run, digest
from avalanche_subspace.strategies import AANet


def donor_of(run: Run) -> Run:
    """The run without whatever only starts in the second experience."""
    settings, idle = dict(run.settings), _idle_plugins(run.settings["plugins"])
    settings["plugins"] = [spec for index, spec in enumerate(settings["plugins"]) if index not in idle]
    if _is_aanet(run):
        for section in ("training", "strategy"):
            settings[section] = {key: v for key, v in settings[section].items() if key != "aggregation_lr"}
        settings["strategy"]["type"] = "PODNet"
    return replace(run, settings=settings)


def shared_name(donor: Run, device_type: str) -> str:
    settings = dict(donor.settings)
    half_first = find(settings["benchmark"]["type"], "benchmark") in (HalfFirstCIFAR100, HalfFirstImageNet)
    # Periodic evaluation would log the later experiences too.
    if half_first and (settings["training"] | settings["strategy"]).get("eval_every", -1) < 0:
        settings["benchmark"] = {key: value for key, value in settings["benchmark"].items() if key != "steps"}
    return digest([donor.seed, device_type, settings])


def take_over(strategy: Any, run: Run, first_experience: Any) -> None:
    """Make the donor's trained ``strategy`` what ``run``'s own would now be."""
    if _is_aanet(run):
        strategy.__class__ = AANet
        strategy.aggregation_lr = (run.settings["training"] | run.settings["strategy"]).get(
            "aggregation_lr", 0.0
        )
    strategy.experience = first_experience
    for index in _idle_plugins(run.settings["plugins"]):
        plugin = build(run.settings["plugins"][index], "plugin")
        strategy.plugins.insert(index, plugin)
        plugin.after_training_exp(strategy)
    strategy.experience = None


def _is_aanet(run: Run) -> bool:
    return find(run.settings["strategy"]["type"], "strategy") is AANet


def _idle_plugins(specs: list[dict[str, Any]]) -> list[int]:
    types = [find(spec["type"], "plugin") for spec in specs]
    # The spectrum follows a projection's choice of parameters from the first step on.
    followed = HessianSpectrumPlugin in types
    return [
        index
        for index, (kind, spec) in enumerate(zip(types, specs, strict=True))
        if kind is EOPCPlugin
        or (kind is SubspaceProjectionPlugin and not (followed and spec.get("parameters")))
    ]
