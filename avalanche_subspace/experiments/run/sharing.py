"""Which runs train the same first experience, and how each goes on from it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from avalanche_subspace import EOPCPlugin, HessianSpectrumPlugin, SubspaceProjectionPlugin
from avalanche_subspace.core import migration
from avalanche_subspace.datasets import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.components import build, find
from avalanche_subspace.experiments.config.plan import Run, digest
from avalanche_subspace.experiments.config.schema import MACHINE_KEYS, Spec
from avalanche_subspace.experiments.folder import OutputFolder, RunFolder
from avalanche_subspace.experiments.records import changed_files
from avalanche_subspace.strategies import AANet


def donor_of(run: Run) -> Run:
    """The run without whatever only starts in the second experience."""
    idle = _idle_plugins(run.settings.plugins)
    settings = run.settings.but(
        plugins=[spec for i, spec in enumerate(run.settings.plugins) if i not in idle]
    )
    if _is_aanet(run):
        training, strategy = (
            _without(each, "aggregation_lr") for each in (settings.training, settings.strategy)
        )
        settings = settings.but(training=training, strategy=strategy | {"type": "PODNet"})
    return replace(run, settings=settings)


def shared_folder(output: OutputFolder, donor: Run, device_type: str) -> RunFolder:
    settings, start = donor.settings, [donor.seed, device_type]
    half_first = find(settings.benchmark["type"], "benchmark") in (HalfFirstCIFAR100, HalfFirstImageNet)
    # Periodic evaluation would log the later experiences too.
    if half_first and settings.arguments.get("eval_every", -1) < 0:
        settings = settings.but(benchmark=_without(settings.benchmark, "steps"))
    portable = settings.but(training={}, strategy=_without(settings.arguments, "eval_mb_size"))
    essence = portable.model_dump(exclude=MACHINE_KEYS, exclude_defaults=True)
    folder = output.first_experience(digest([*start, essence, donor.inputs.get("source")]))
    recorded = output.run(donor.folder).recorded_inputs()
    with suppress(FileNotFoundError):  # Another run has just done it.
        migration.rename_first_experience(folder.path, start, settings.model_dump(), recorded, digest)
    return folder


def discard_if_outdated(folder: RunFolder, donor: Run) -> None:
    """A first experience that other code of the user's has trained serves no run."""
    files = donor.inputs.get("files", {})
    if changed_files(folder.recorded_inputs().get("files", {}), files):
        folder.checkpoint.unlink(missing_ok=True)
    storage.write_json(folder.inputs, {"files": files})


def _without(spec: Spec, key: str) -> Spec:
    return {name: value for name, value in spec.items() if name != key}


def take_over(strategy: Any, run: Run, first_experience: Any) -> Any:
    """What ``run``'s own strategy would now be, from the donor's trained one."""
    if _is_aanet(run):
        arguments = run.settings.arguments
        strategy = AANet.continuing(strategy, arguments.get("aggregation_lr", 0.0))
    strategy.experience = first_experience
    for index in _idle_plugins(run.settings.plugins):
        plugin = build(run.settings.plugins[index], "plugin")
        strategy.plugins.insert(index, plugin)
        plugin.after_training_exp(strategy)
    strategy.experience = None
    return strategy


def _is_aanet(run: Run) -> bool:
    return find(run.settings.strategy["type"], "strategy") is AANet


def _idle_plugins(specs: list[Spec]) -> list[int]:
    types = [find(spec["type"], "plugin") for spec in specs]
    # The spectrum follows a projection's choice of parameters from the first step on.
    followed = HessianSpectrumPlugin in types
    return [
        index
        for index, (kind, spec) in enumerate(zip(types, specs, strict=True))
        if kind is EOPCPlugin
        or (kind is SubspaceProjectionPlugin and not (followed and spec.get("parameters")))
    ]
