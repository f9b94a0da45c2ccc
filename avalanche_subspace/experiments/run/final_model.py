"""A run's trained model: saving it whole, and getting it back."""

from typing import Any

import torch
from avalanche.logging import BaseLogger
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from torch import nn

from avalanche_subspace._isolation import restored_randomness
from avalanche_subspace.experiments import storage
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.config.settings import checked_settings
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import RunFolder
from avalanche_subspace.experiments.run import checkpoint
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import Streams, build_streams
from avalanche_subspace.host.faults import copy_model, random_state_for

CPU = torch.device("cpu")


def save(folder: RunFolder, model: nn.Module, streams: Streams) -> None:
    checkpoint.save_tensors(
        folder.weights, {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    )
    content, tensors = checkpoint.pickled(copy_model(model).cpu(), {})
    data = {
        "format_version": storage.FORMAT_VERSION,
        "pickle": checkpoint.as_tensor(content),
        "tensors": tensors,
    }
    checkpoint.save_tensors(folder.model, data | {"attributes": _attributes(streams)})


def load(folder: RunFolder) -> nn.Module:
    if not folder.weights.exists() and not folder.model.exists():
        raise UsageError(
            f"{folder.path} holds no trained model. Give a finished run's folder, such as DIR/replay/seed-0."
        )
    with restored_randomness():
        if folder.model.exists():
            data: Any = checkpoint.read(folder.model, CPU)
            model, attributes = checkpoint.unpickled(data, {}, CPU), data["attributes"]
        else:
            model, attributes = _rebuilt(folder)
    vars(model).update(attributes)
    return model.eval()


def _attributes(streams: Streams) -> dict[str, object]:
    return {
        "class_names": streams.class_names(),
        "normalization": getattr(streams.benchmark, "normalization", None),
    }


def _rebuilt(folder: RunFolder) -> tuple[nn.Module, dict[str, object]]:
    """For a run that saved only weights. Its heads take their sizes from the data."""
    config = load_config(folder.config)
    [method] = config.methods
    settings = checked_settings(config.settings(method), method)
    streams = build_streams(settings.benchmark, settings.validation)
    if folder.checkpoint.exists():
        with random_state_for(CPU):
            named = checkpoint.externals(streams, BaseLogger())
            model = checkpoint.unpickled(checkpoint.read(folder.checkpoint, CPU), named, CPU)[0].model
    else:
        model = build_strategy(settings, CPU, BaseLogger()).model
        for experience in streams.train:
            avalanche_model_adaptation(model, experience)
    model.load_state_dict(torch.load(folder.weights, weights_only=True))
    return model, _attributes(streams)
