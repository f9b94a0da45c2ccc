"""Contexts that keep a measurement from changing training."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def derived_seed(*labels: object) -> int:
    """A seed that follows ``torch.manual_seed`` without drawing from the global generator."""
    return zlib.crc32(repr((torch.initial_seed(), *labels)).encode())


@contextmanager
def private_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch inside, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    torch_states = [(generator, generator.get_state()) for generator in (torch.default_generator, *gpus)]
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator, _ in torch_states:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in torch_states:
            generator.set_state(state)


@contextmanager
def frozen(model: nn.Module, keep_training: tuple[type, ...] = ()) -> Iterator[None]:
    """Dropout off and running statistics fixed inside; every mode and buffer as before afterwards.

    A module of a ``keep_training`` type stays in training mode itself, though its children do not.
    """
    before = [(module, module.training, dict(module._buffers.items())) for module in model.modules()]
    try:
        for module, _, buffers in before:
            module.training = isinstance(module, keep_training)
            for name, buffer in buffers.items():
                module._buffers[name] = None if buffer is None else buffer.clone()
        yield
    finally:
        for module, training, buffers in before:
            module.training = training
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
