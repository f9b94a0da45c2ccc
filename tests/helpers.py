"""Small benchmarks, models and independent answers that many tests share."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.datasets import default_dataset_location
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import IncrementalClassifier
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from avalanche.training import DER, ER_ACE, ICaRL, Naive, Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.func import functional_call
from torch.utils.data import TensorDataset

from avalanche_subspace.curvature import HessianSampler

SIZE = 6


def needs_data(name, marker):
    present = (default_dataset_location(name) / marker).exists()
    return pytest.mark.skipif(
        not present, reason=f"{name} has not been downloaded to Avalanche's data folder"
    )


needs_mnist = needs_data("mnist", "MNIST/raw/train-images-idx3-ubyte")
needs_cifar = needs_data("cifar10", "cifar-10-batches-py")


def blobs(classes=6, per_class=20, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centres = 1.5 * torch.randn(classes, SIZE, generator=torch.Generator().manual_seed(99))
    y = torch.arange(classes).repeat_interleave(per_class)
    dataset = TensorDataset((centres[y] + 0.5 * torch.randn(len(y), SIZE, generator=generator)).to(dtype), y)
    dataset.targets = y.tolist()
    return dataset


def split_blobs(experiences=3, *, order=(0, 1, 2, 3, 4, 5), tasks=False, dtype=torch.float32, **options):
    train, test = (blobs(len(order), dtype=dtype, seed=seed) for seed in (0, 1))
    return nc_benchmark(
        train,
        test,
        experiences,
        task_labels=tasks,
        fixed_class_order=list(order),
        class_ids_from_zero_in_each_exp=tasks,
        **options,
    )


def network(head="fixed", *middle, width=8):
    heads = {
        "fixed": lambda: nn.Linear(width, 6),
        "growing": lambda: IncrementalClassifier(width),
        "cosine": lambda: CosineIncrementalClassifier(width),
    }
    return nn.Sequential(nn.Linear(SIZE, width), *middle, nn.Tanh(), heads[head]())


def strategy_for(model, plugins, kind=Naive, optimizer=None, lr=0.1, **options):
    options = {
        "optimizer": optimizer or torch.optim.SGD(model.parameters(), lr=lr),
        "train_mb_size": 10,
        "eval_mb_size": 50,
        "plugins": list(plugins),
        "evaluator": EvaluationPlugin(accuracy_metrics(experience=True, stream=True)),
    } | options
    if kind is ICaRL:
        parts = {"feature_extractor": model[:-1], "classifier": model[-1]}
        return ICaRL(**parts, memory_size=24, buffer_transform=None, fixed_memory=True, **options)
    if kind in (Replay, DER, ER_ACE):
        options.setdefault("mem_size", 24)
    options.setdefault("criterion", nn.CrossEntropyLoss())
    return kind(model=model, **options)


class Hooks(SupervisedPlugin):
    """``Hooks(after_update=function)`` calls ``function(strategy)`` there."""

    def __init__(self, **hooks):
        super().__init__()
        for name, function in hooks.items():
            setattr(self, name, lambda strategy, function=function, **_: function(strategy))


def weights(model, names=None):
    named = dict(model.named_parameters())
    return torch.cat([named[name].detach().flatten() for name in names or named])


def all_samples(dataset):
    return [
        torch.stack([torch.as_tensor(dataset[i][column]) for i in range(len(dataset))]) for column in (0, 1)
    ]


def dense_hessian(model, x, y, names=None, criterion=F.cross_entropy, extra=()):
    named = dict(model.named_parameters())
    names = names or list(named)

    def loss(flat):
        pieces = flat.split([named[name].numel() for name in names])
        tensors = {name: piece.view(named[name].shape) for name, piece in zip(names, pieces, strict=True)}
        return criterion(functional_call(model, tensors, (x, *extra)), y)

    return torch.autograd.functional.hessian(loss, weights(model, names))


def top_pairs(matrix, k):
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0)[:k], vectors.T.flip(0)[:k]


def overlap(first, second):
    return (first @ second.T).square().sum().item() / len(first)


def assert_orthonormal(vectors, tolerance=1e-5):
    identity = torch.eye(len(vectors)).to(vectors)
    torch.testing.assert_close(vectors @ vectors.T, identity, atol=tolerance, rtol=0)


def sampler_for(model, x, y, **options):
    return HessianSampler(
        lambda batch: F.cross_entropy(model(batch[0]), batch[1]),
        dict(model.named_parameters()),
        lambda indices: (x[indices], y[indices]),
        len(x),
        **options,
    )


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def seed_everything(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def logged(strategy, name):
    """The values published under ``name``, by their position on the x axis."""
    return dict(zip(*strategy.evaluator.get_all_metrics()[name], strict=True))


def torchrun(processes, *arguments, check=True):
    """On loopback alone."""
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *where]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    finished = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=environment,
        timeout=900,
        capture_output=True,
        text=True,
    )
    assert not (check and finished.returncode), "\n".join(finished.stderr.splitlines()[-150:])
    return finished
