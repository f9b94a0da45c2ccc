"""PODNet, AANet and DyTox for long runs: from stored first weights, on CUDA graphs.

Launching these networks' small kernels takes longer than running them, so on a GPU each forward and backward
pass is recorded once and replayed. The arithmetic is the strategy's own, but within an epoch only EOPC gets
a hook. The graphs are recorded on the current GPU, so choose another one with CUDA_VISIBLE_DEVICES.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from avalanche_subspace import EOPCPlugin
from avalanche_subspace.core.isolation import replaced
from avalanche_subspace.hosts.avalanche.batches import read_batch
from avalanche_subspace.hosts.avalanche.strategy import publish
from avalanche_subspace.models.podnet import PODBlock
from avalanche_subspace.strategies import AANet, DyTox, PODNet, losses

Pass = Callable[[Tensor, Tensor], Tensor]


class Graphed:
    """A mixin that replaces the epoch of one of these strategies.

    Args:
        first_weights: a state dict that takes the place of the first experience's training.
        fused: whether ``torch.compile`` fuses the kernels of a block before they are recorded.
    """

    def __init__(self, *, first_weights: Path | None = None, fused: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first_weights, self.fused = first_weights, fused
        if first_weights:
            self.first_epochs = 1

    def training_epoch(self, **kwargs: Any) -> None:
        if self.first_weights and self.teacher is None:
            self.model.load_state_dict(torch.load(self.first_weights))
            return
        count = len(self.adapted_dataset)
        order = torch.randperm(count).repeat_interleave(self.dataloader.repeats)[:count]
        x, y, *_ = read_batch(self.adapted_dataset, order, self.device)
        x, y, total = x.to(self.device), y.to(self.device), torch.zeros((), device=self.device)
        passes = _passes(self, self.teacher)
        for inputs, labels in zip(x.split(self.train_mb_size), y.split(self.train_mb_size), strict=True):
            if len(inputs) not in passes:
                passes[len(inputs)] = self._recorded(inputs, labels) if x.is_cuda else self._pass
            self.loss = passes[len(inputs)](inputs, labels)
            total += len(inputs) * self.loss
            self.optimizer_step()
            self.mbatch = [inputs, labels]
            for counter in (self.clock, *(p for p in self.plugins if isinstance(p, EOPCPlugin))):
                counter.after_training_iteration(self)
        loss = {"Loss_Epoch/train_phase/train_stream": total.item() / len(x)}
        publish(self, self, loss, self.clock.train_iterations)

    def _pass(self, x: Tensor, y: Tensor) -> Tensor:
        self.model.zero_grad()
        with _second_stream(x) as wait_for_teacher, torch.no_grad():
            teacher = None if self.teacher is None else self._run_fast(self.teacher, x)
        outputs = self._run_fast(self.model, x)
        wait_for_teacher()
        self.loss = self._classification_weight() * self._classification(
            outputs.scores, self.model.columns(y)
        )
        if teacher is not None:
            self.loss = self.loss + self._distillation(outputs, teacher, y)
        self.backward()
        self.loss = self.loss.detach()
        return self.loss

    def _classification_weight(self) -> float:
        return 1.0

    def _recorded(self, x: Tensor, y: Tensor) -> Pass:
        x, y, graph, side = x.clone(), y.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        statistics = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with ExitStack() as stack:
            stack.enter_context(replaced(torch.backends.cudnn, "benchmark", True))
            if self.fused and len(x) == self.train_mb_size:
                stack.enter_context(patch.object(torch._dynamo.config, "recompile_limit", 64))
                for owner, name in ((PODBlock, "forward"), (losses, "pod_spatial")):
                    stack.enter_context(replaced(owner, name, _compiled(getattr(owner, name))))
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):  # Kernels are chosen and memory is allocated before the recording.
                    self._pass(x, y)
            with torch.cuda.graph(graph, stream=side):
                loss = self._pass(x, y)
        for buffer, before in statistics:
            buffer.copy_(before)
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]

        def replay(inputs: Tensor, labels: Tensor) -> Tensor:
            x.copy_(inputs)
            y.copy_(labels)
            graph.replay()
            for parameter, gradient in gradients:
                parameter.grad = gradient
            return loss

        return replay


class GraphedPODNet(Graphed, PODNet):
    pass


class GraphedAANet(Graphed, AANet):
    """With the branches' shares fixed, as in the published results."""


class GraphedDyTox(Graphed, DyTox):
    def _classification_weight(self) -> float:
        return 1 - self._old_class_fraction


@contextmanager
def _second_stream(x: Tensor) -> Iterator[Callable[[], None]]:
    """On a GPU, what runs inside overlaps with what follows, until the yielded function is called."""
    if not x.is_cuda:
        yield lambda: None
        return
    first, second = torch.cuda.current_stream(), _stream()
    second.wait_stream(first)
    with torch.cuda.stream(second):
        yield partial(first.wait_stream, second)


@lru_cache(maxsize=1)
def _passes(strategy: Graphed, teacher: Any) -> dict[int, Pass]:
    """Those of one experience, by batch size. They are kept here because a checkpoint cannot hold them."""
    return {}


_stream = cache(torch.cuda.Stream)
_compiled = cache(partial(torch.compile, dynamic=False))
