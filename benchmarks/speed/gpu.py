"""What a step costs on a GPU. Run it on an idle one.

python -m benchmarks.speed.gpu podnet protection [--output DIR]
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from avalanche.logging import BaseLogger
from torch import nn
from torchvision.models import resnet18

from avalanche_subspace import Protection
from avalanche_subspace.experiments.run.assembly import build_strategy
from avalanche_subspace.experiments.run.streams import build_streams
from avalanche_subspace.hosts.avalanche.faults import with_dataset
from benchmarks.common import run_studies, seconds
from benchmarks.pairs import settings

GPU = torch.device("cuda")


def milliseconds(function: Callable[[], Any], repeats: int) -> float:
    """The median, after one call that is not timed."""
    times = [seconds(lambda: (function(), torch.cuda.synchronize())) for _ in range(repeats + 1)]
    return 1000 * median(times[1:])


def podnet() -> dict[str, Any]:
    """Milliseconds for a step in the second experience of cifar100_podnet_full, with its teacher."""
    method = settings("cifar100_podnet_full", "podnet", "training.first_epochs=1")
    first, second = build_streams(method.benchmark, 0).train[:2]
    graphed = {"type": "benchmarks.studies.graphed.GraphedPODNet"}
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name()}
    kinds = {"PODNet": {"type": "PODNet"}, "graphs": graphed, "fused graphs": graphed | {"fused": True}}
    for name, kind in kinds.items():
        strategy = build_strategy(method.but(strategy=kind), GPU, BaseLogger())
        strategy.train(with_dataset(first, first.dataset.subset(range(0, len(first.dataset), 10))))
        epoch = milliseconds(partial(strategy.train_for, second, 1), 3)
        results[name] = epoch / -(-len(strategy.adapted_dataset) // strategy.train_mb_size)
    return results


def protection() -> dict[str, Any]:
    """Milliseconds for a step of AdamW in float32, on random weights and data."""
    from transformers import GPT2Config, GPT2LMHeadModel

    images, tokens = torch.randn(64, 3, 224, 224, device=GPU), torch.randint(50257, (16, 256), device=GPU)
    return {
        "gpu": torch.cuda.get_device_name(),
        "ResNet-18, 64 images": _steps(resnet18(), images, lambda model: model(images).square().mean()),
        "distilgpt2's shape, 16 × 256 tokens": _steps(
            GPT2LMHeadModel(GPT2Config(n_layer=6)), tokens, lambda model: model(tokens, labels=tokens).loss
        ),
    }


def _steps(model: nn.Module, batch: torch.Tensor, loss: Callable[[Any], torch.Tensor]) -> dict[str, float]:
    optimizer = torch.optim.AdamW(model.to(GPU).parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    guard = Protection(model, freeze_statistics=False)
    plain, measuring = milliseconds(step, 15), milliseconds(lambda: guard.remember([batch] * 4), 1)
    with guard.attach(optimizer):
        protected = milliseconds(step, 15)
    return {"plain": plain, "protected": protected, "ratio": protected / plain, "four batches": measuring}


if __name__ == "__main__":
    run_studies("gpu", {"podnet": podnet, "protection": protection}, __doc__)
