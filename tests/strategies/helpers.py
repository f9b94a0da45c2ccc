import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset

from avalanche_subspace.models import DyToxTransformer, PODResNet
from avalanche_subspace.strategies import DyTox

ORDER = [4, 1, 5, 0, 3, 2]


def pictures(experiences=3):
    """Six classes of 8 × 8 images, each a colour under noise."""
    colours = 2 * torch.cat([torch.eye(3), -torch.eye(3)])[:, :, None, None]
    y = torch.arange(6).repeat_interleave(12)
    parts = [
        TensorDataset(
            colours[y] + torch.randn(len(y), 3, 8, 8, generator=torch.Generator().manual_seed(seed)), y
        )
        for seed in (0, 1)
    ]
    for part in parts:
        part.targets = y.tolist()
    return nc_benchmark(*parts, experiences, task_labels=False, fixed_class_order=ORDER)


def small_transformer(**options):
    return DyToxTransformer(**{"image_size": 8, "width": 8, "depth": 1, "heads": 4} | options)


def make(kind, plugins=(), **options):
    if issubclass(kind, DyTox):
        model = small_transformer()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.01)
        options = {"warmup_epochs": 1, "repeats": 1, "finetune_lr": 0.01} | options
    else:
        model = PODResNet(blocks=2, width=4, proxies=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    defaults = {
        "train_epochs": 2,
        "finetune_epochs": 2,
        "exemplars_per_class": 4,
        "train_mb_size": 12,
        "mixed_precision": False,
        "evaluator": EvaluationPlugin(accuracy_metrics(stream=True)),
    }
    return kind(model=model, optimizer=optimizer, plugins=list(plugins), **defaults | options)


def state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(before, after):
    return {name for name in before if name in after and not torch.equal(before[name], after[name])}
