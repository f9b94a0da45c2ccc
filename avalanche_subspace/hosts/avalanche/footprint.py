"""The bytes that a strategy keeps from one experience to the next, besides its model and its optimiser."""

import io
from typing import Any

import dill
import numpy as np
import torch
from avalanche.benchmarks.scenarios.generic_scenario import CLExperience
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.models import NCMClassifier
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor
from torch.optim import Optimizer

from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.heads.scoring import StatisticsHead

_OF_A_STEP = ("model", "adapted_dataset", "dataloader", "mbatch", "mb_output", "loss", "_exemplars")


def stored_bytes(strategy: Any, dataset: Any) -> int:
    """Whatever a checkpoint would hold is counted. ``dataset`` shows the size of a sample."""
    model, sizes = strategy.model, dict[int, tuple[int, Any]]()
    with private_randomness(0):
        shape, of_sample = getattr(dataset[0][0], "shape", None), _bytes_of_input(dataset)
    heads = (module for module in model.modules() if isinstance(module, NCMClassifier | StatisticsHead))
    own = set(map(id, (*model.modules(), *model.parameters())))
    own_memory = {tensor.data_ptr() for tensor in model.state_dict().values() if isinstance(tensor, Tensor)}

    class Counter(dill.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if id(value) in own or isinstance(value, Optimizer | EvaluationPlugin | CLExperience):
                return 0
            if type(value).__name__.endswith("DataLoader"):  # It reads a memory that is counted elsewhere.
                return 0
            if isinstance(value, AvalancheDataset):
                extras = value[0][2:] if len(value) else ()
                each = of_sample + sum(x.nbytes for x in extras if isinstance(x, Tensor) and x.ndim)
                sizes[id(value)] = len(value) * each, value
            elif isinstance(value, Tensor) and value.data_ptr() not in own_memory:
                are_samples = value.shape[1:] == shape and value.ndim > 2 and not value.requires_grad
                sizes[value.data_ptr()] = len(value) * of_sample if are_samples else value.nbytes, value
            return 0 if isinstance(value, AvalancheDataset | Tensor) else None

    kept = [value for key, value in strategy.__getstate__().items() if key not in _OF_A_STEP]
    with private_randomness(0):
        memory = strategy.replay_memory() if hasattr(strategy, "_exemplars") else None
        own.add(id(strategy))
        Counter(io.BytesIO(), byref=True).dump([kept, memory])
    return sum(size for size, _ in sizes.values()) + sum(b.nbytes for head in heads for b in head.buffers())


def _bytes_of_input(dataset: Any) -> int:
    """Before the transforms. Real numbers that were made from bytes count as those."""
    raw = dataset.replace_current_transform_group(None)[0][0]
    values = np.asarray(raw.float() if isinstance(raw, Tensor) and raw.dtype == torch.bfloat16 else raw)
    is_from_bytes = values.dtype.kind == "f" and np.allclose(
        (values * 255).round().clip(0, 255), values * 255, atol=1e-3
    )
    return values.size if is_from_bytes else values.nbytes
