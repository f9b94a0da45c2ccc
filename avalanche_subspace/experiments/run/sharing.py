"""Which runs train the same first experience, and how each goes on from it."""

from dataclasses import replace
from typing import Any

from avalanche_subspace import EOPCPlugin, HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.datasets import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.experiments.config.components import build, find
from avalanche_subspace.experiments.config.plan import Run, digest
from avalanche_subspace.experiments.config.schema import LATER_KEYS, MACHINE_KEYS
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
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


def shared_folder(output: OutputFolder, donor: Run, device_type: str) -> RunFolder:
    unused = {"loggers", *(key for key, default in LATER_KEYS.items() if donor.settings[key] == default)}
    settings = {key: value for key, value in donor.settings.items() if key not in unused}
    half_first = find(settings["benchmark"]["type"], "benchmark") in (HalfFirstCIFAR100, HalfFirstImageNet)
    # Periodic evaluation would log the later experiences too.
    if half_first and (settings["training"] | settings["strategy"]).get("eval_every", -1) < 0:
        settings["benchmark"] = {key: value for key, value in settings["benchmark"].items() if key != "steps"}
    inputs = [donor.inputs.get("source"), donor.inputs.get("code")]
    # Earlier releases named the folder after the machine's settings too, and the first left out the inputs.
    current, *earlier = (
        output.first_experience(digest([donor.seed, device_type, *parts]))
        for parts in ([_on_any_machine(settings), inputs], [settings], [settings, inputs])
    )
    return next(filter(RunFolder.has_started, earlier), current)


def _on_any_machine(settings: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in settings.items() if key not in MACHINE_KEYS}
    for section in ("training", "strategy"):
        result[section] = {key: value for key, value in result[section].items() if key != "eval_mb_size"}
    return result


def take_over(strategy: Any, run: Run, first_experience: Any) -> Any:
    """What ``run``'s own strategy would now be, from the donor's trained one."""
    if _is_aanet(run):
        arguments = run.settings["training"] | run.settings["strategy"]
        strategy = AANet._continuing(strategy, arguments.get("aggregation_lr", 0.0))
    strategy.experience = first_experience
    for index in _idle_plugins(run.settings["plugins"]):
        plugin = build(run.settings["plugins"][index], "plugin")
        strategy.plugins.insert(index, plugin)
        plugin.after_training_exp(strategy)
    strategy.experience = None
    return strategy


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
