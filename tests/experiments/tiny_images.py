"""The stream behind the stored checkpoints. They refer to it by this name, so it must stay as it is."""

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from torch import nn
from torch.utils.data import TensorDataset


def stream():
    random = np.random.RandomState(0)
    centres, sets = random.randn(6, 3, 1, 1), []
    for count in (8, 4):
        y = np.arange(6).repeat(count)
        x = centres[y] + 0.3 * random.randn(len(y), 3, 8, 8)
        sets.append(TensorDataset(torch.from_numpy(x).float(), torch.from_numpy(y)))
        sets[-1].targets = y.tolist()
    return nc_benchmark(*sets, 3, task_labels=False, shuffle=False)


def network():
    body = [nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(36, 6))
