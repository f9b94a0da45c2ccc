"""A run's trained model: saving it whole, and getting it back without running stored code."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.logging import BaseLogger
from avalanche.models import avalanche_forward
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import nn

from avalanche_subspace.core import migration
from avalanche_subspace.core.data.outputs import logits_of
from avalanche_subspace.core.data.sampling import evenly_spaced
from avalanche_subspace.core.isolation import private_randomness, replaced, restored_randomness
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.components import build
from avalanche_subspace.experiments.config.schema import Config, Settings, load_config
from avalanche_subspace.experiments.config.settings import checked_settings
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import RunFolder
from avalanche_subspace.experiments.run import checkpoint, restricted_unpickler
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.evaluation import evaluate
from avalanche_subspace.experiments.run.streams import Streams, streams_of
from avalanche_subspace.experiments.run.trust import check_harmless, imported
from avalanche_subspace.hosts.avalanche.faults import copy_model, with_dataset
from avalanche_subspace.hosts.avalanche.scored import scored_model

CPU = torch.device("cpu")
_COMPARED_SAMPLES = 256


def save(folder: RunFolder, strategy: Any, streams: Streams) -> None:
    """It also tries whether loading gives the strategy's own predictions."""
    checkpoint.save_tensors(
        folder.weights, {name: t.cpu() for name, t in strategy.model.state_dict().items()}
    )
    content, tensors = checkpoint.pickled(copy_model(scored_model(strategy)).cpu(), {})
    data = {
        "format_version": storage.FORMAT_VERSION,
        "pickle": checkpoint.as_tensor(content),
        "tensors": tensors,
        "attributes": _attributes(streams),
    }
    try:
        model = _Loader(folder, None, trusted=True).revive(
            restricted_unpickler.read(checkpoint.as_tensor(content), tensors)
        )
        is_scored = _predicts_alike(copy_model(model).to(strategy.device).eval(), strategy, streams)
    except Exception:  # The run's results must not be lost to that.
        is_scored = False
    checkpoint.save_tensors(folder.model, data | {"is_scored": is_scored})


def _predicts_alike(model: nn.Module, strategy: Any, streams: Streams) -> bool:
    differences = []

    class Comparing(SupervisedPlugin):
        def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
            logits = logits_of(avalanche_forward(model, strategy.mb_x, strategy.mb_task_id))
            differences.append((logits.argmax(dim=1) != strategy.mb_output.argmax(dim=1)).float())

    count = -(-_COMPARED_SAMPLES // len(streams.test))
    some = [
        with_dataset(e, e.dataset.subset(evenly_spaced(len(e.dataset), count).tolist())) for e in streams.test
    ]
    with replaced(strategy, "plugins", [*strategy.plugins, Comparing()]):
        evaluate(strategy, some, logged=False)
    return torch.cat(differences).mean().item() < 0.01


def load(folder: RunFolder, trusted: bool = False) -> nn.Module:
    if not folder.weights.exists() and not folder.model.exists():
        raise UsageError(
            f"{folder.path} holds no trained model. Give a finished run's folder, such as DIR/replay/seed-0."
        )
    try:
        with restored_randomness():
            model, attributes = _Loader(folder, folder.comparison(), trusted).load()
    except UsageError as error:
        raise UsageError(f"{folder.path}: {error}") from error
    vars(model).update(attributes)
    return model.eval()


def _attributes(streams: Streams) -> dict[str, object]:
    return {
        "class_names": streams.class_names(),
        "normalization": getattr(streams.benchmark, "normalization", None),
    }


class _Loader:
    """No code in the ``foreign`` folder is run."""

    def __init__(self, folder: RunFolder, foreign: Path | None, trusted: bool) -> None:
        self._folder, self._foreign, self._trusted = folder, foreign, trusted
        self.revive = restricted_unpickler.Reviver(
            lambda home, name: imported(f"{home}:{name}", foreign), self._new_model
        )

    def load(self) -> tuple[nn.Module, dict[str, object]]:
        folder = self._folder
        data, stub = self._read(folder.model)
        data = migration.model_file(data)
        if data["is_scored"] is False:
            raise UsageError(
                "its predictions came from more than its model's tensors, such as a plugin that changes the "
                "outputs. weights.pt has the weights."
            )
        attributes = data.get("attributes") or _attributes(self._streams())
        if restricted_unpickler.is_module(stub) and (data["is_scored"] or not self._keeps_a_head()):
            return self.revive(stub), attributes
        if isinstance(saved := self._read(folder.checkpoint)[1], tuple):
            return scored_model(saved[0], self.revive), attributes
        if self._keeps_a_head():
            raise UsageError("its strategy's last layer was in checkpoint.pt, which is missing")
        model = self._strategy().model
        for experience in self._streams().train:
            avalanche_model_adaptation(model, experience)
        model.load_state_dict(torch.load(folder.weights, weights_only=True))
        return model, attributes

    def _read(self, path: Path) -> tuple[Any, Any]:
        if not path.exists():
            return {}, None
        data = checkpoint.read(path, CPU)
        return data, restricted_unpickler.read(data["pickle"], data["tensors"])

    @cached_property
    def _config(self) -> Config:
        return load_config(self._folder.config)

    @cached_property
    def _settings(self) -> Settings:
        return self._config.settings(*self._config.methods)

    def _keeps_a_head(self) -> bool:
        specs = [self._settings.arguments, *self._settings.plugins]
        return any(
            re.search("BiC|CoPE", spec["type"]) or spec.get("evaluation") == "nearest_mean" for spec in specs
        )

    def _new_model(self) -> nn.Module:
        check_harmless(self._settings.model, self._foreign, self._trusted)
        with private_randomness(self._config.seeds[0]):
            return build(self._settings.model, "model")

    def _streams(self) -> Streams:
        check_harmless(self._settings.benchmark, self._foreign, self._trusted)
        return streams_of(self._settings)

    def _strategy(self) -> Any:
        bare = self._settings.but(plugins=[], metrics=[], loggers=[], scheduler={})
        check_harmless(bare.model_dump(exclude={"benchmark"}), self._foreign, self._trusted)
        return build_strategy(checked_settings(bare, *self._config.methods), CPU, BaseLogger())
