"""The programs that wrote the files of format 1, and that go on from them. They must stay as they are."""

import torch
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

import avalanche_subspace as ours
from tests.experiments import tiny_images
from tests.plain import in_batches, sentences, tiny_gpt2, train, two_tasks

PLAIN = {
    "kronecker": lambda model: ours.Protection(model, strength=5.0, rank=4),
    "hessian": lambda model: ours.Protection(model, strength=5.0, curvature="hessian", k=3),
    "gpm": lambda model: ours.GPM(model),
}


def plain_model(method):
    """For Kronecker factors, one layer is wide enough for compact ones."""
    width = 1030 if method == "kronecker" else 8
    return nn.Sequential(
        nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)
    )


def train_second_task(model, guard):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with guard.attach(optimizer):
        train(model, optimizer, two_tasks()[1])


def trainer(folder):
    from transformers import Trainer, TrainingArguments

    from avalanche_subspace.huggingface import ProtectionCallback

    torch.manual_seed(0)
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **options)
    callback = ProtectionCallback(in_batches(sentences(1, 10)))
    return Trainer(tiny_gpt2(), arguments, train_dataset=sentences(10, 20), callbacks=[callback])


def strategy():
    """With every plugin, for Avalanche's own checkpoints."""
    torch.manual_seed(0)
    model = tiny_images.network()
    plugins = [
        ours.SubspaceProjectionPlugin("bulk", k=1, samples=16),
        ours.SubspaceProjectionPlugin("bulk", k=1, samples=16, solver="lanczos"),
        ours.HessianSpectrumPlugin(k=1, samples=16),
        ours.EOPCPlugin(progress=False),
        ours.CurvaturePathPlugin(),
        ours.SubspaceProtectionPlugin(),
        ours.GPMPlugin(),
    ]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    options = {"mem_size": 8, "train_mb_size": 8, "evaluator": EvaluationPlugin()}
    return Replay(
        model=model, optimizer=optimizer, criterion=nn.CrossEntropyLoss(), plugins=plugins, **options
    )
