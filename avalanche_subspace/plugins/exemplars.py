"""The samples that a path is fitted on: the memory, and as many of each class that it lacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.models.utils import is_multi_task_module
from torch import Tensor

from avalanche_subspace._isolation import private_randomness
from avalanche_subspace.host.batches import read_batch
from avalanche_subspace.host.replay import find_forward, find_memory, predicts_by_nearest_mean
from avalanche_subspace.paths.fitting import MemoryBatch
from avalanche_subspace.paths.selection import Probes

# A class is a task label and a class id. With one head for all tasks, the task label is always 0.
Class = tuple[int, int]

PROBES = 2000
# The largest share of another sample in a probe.
MAX_BLEND = 0.4


def classes_of(dataset: Any, by_task: bool) -> list[Class]:
    """The class of each sample."""
    if hasattr(dataset, "targets") and (not by_task or hasattr(dataset, "targets_task_labels")):
        tasks = dataset.targets_task_labels if by_task else [0] * len(dataset)
        return [(int(task), int(label)) for task, label in zip(tasks, dataset.targets, strict=True)]
    samples = (dataset[index] for index in range(len(dataset)))
    return [(int(sample[2]) if by_task else 0, int(sample[1])) for sample in samples]


class Exemplars:
    """Old and new samples at the end of an experience, and the model's view of them.

    Some strategies have stored the new classes by now and others have not. Missing ones are drawn
    from the experience, as are classes that came before, whose inputs may have changed.
    """

    def __init__(self, strategy: Any, old_classes: set[Class], current: list[Class], batch_size: int) -> None:
        self._device, self._batch_size = strategy.device, batch_size
        self._by_task = is_multi_task_module(strategy.model)
        memory = find_memory(strategy)()
        stored = classes_of(memory, self._by_task) if len(memory) else []
        if old_classes.isdisjoint(stored):
            raise ValueError(
                "EOPCPlugin needs samples of earlier experiences, and the replay memory has none. "
                "Raise its size."
            )
        indices = defaultdict(list)
        for index, label in enumerate(current):
            indices[label].append(index)
        quota = -(-len(stored) // len(set(stored)))
        drawn = [
            indices[label][choice]
            for label in sorted(set(current) - (set(stored) - old_classes))
            for choice in torch.randperm(len(indices[label]))[:quota].tolist()
        ]
        self._memory, self._fresh = memory, strategy.experience.dataset.train()
        self._drawn = torch.tensor(drawn, dtype=torch.long)
        classes = stored + [current[index] for index in drawn]
        self._tasks = torch.tensor([task for task, _ in classes])
        _, members, counts = torch.tensor(classes).unique(dim=0, return_inverse=True, return_counts=True)
        self._balance = len(classes) / len(counts) / counts[members]
        self._nearest_mean, self._seed = predicts_by_nearest_mean(strategy), int(torch.randint(2**31, ()))
        self._is_old = torch.tensor([label in old_classes for label in stored] + [False] * len(drawn))
        self._old_classes, self._new_classes = old_classes, set(current) - old_classes

        seen = torch.tensor(sorted(old_classes | self._new_classes))
        self._unseen = torch.ones((seen.amax(dim=0) + 1).tolist(), dtype=torch.bool)
        self._unseen[seen[:, 0], seen[:, 1]] = False
        self._example = self._read(torch.arange(min(len(classes), 8)))[0]
        self._forward = find_forward(strategy, self._example, self._tasks.unique().tolist())

    def shuffled(self) -> Iterator[MemoryBatch]:
        for indices in torch.randperm(len(self._is_old)).split(self._batch_size):
            indices = indices.sort().values
            x, labels = self._read(indices)
            forward = partial(self._among_seen_classes, x, self._tasks[indices])
            yield MemoryBatch(forward, labels, self._is_old[indices].to(self._device))

    def fixed(self) -> Iterator[MemoryBatch]:
        """With the same augmentation at every call. Nothing else may draw random numbers meanwhile."""
        with private_randomness(self._seed):
            yield from self.shuffled()

    def probes(self, old_accuracy: float) -> Probes:
        with private_randomness(self._seed):
            is_old = self._is_old[torch.cat(self._probe_batches())]
        return Probes(self.probe_scores, is_old, self._nearest_mean, old_accuracy)

    def _probe_batches(self) -> list[Tensor]:
        size = len(self._is_old)
        order = torch.cat([torch.randperm(size) for _ in range(-(-PROBES // size))])[:PROBES]
        return [indices.sort().values for indices in order.split(max(self._batch_size, 64))]

    @torch.no_grad()
    def probe_scores(self) -> Tensor:
        """Which of a fixed set of probes the live model gets right, weighted so that classes count equally.

        The memory has been trained on, and looks right even where the old classes are being lost.
        A probe is an exemplar blended with a little of another, which the model has not seen.
        """
        means, scores = self._class_means() if self._nearest_mean else None, []
        with private_randomness(self._seed):
            for indices in self._probe_batches():
                x, labels = self._read(indices)
                features, logits = self._among_seen_classes(_blended(x), self._tasks[indices])
                if means is not None:
                    logits = (features @ means.T).masked_fill(means.isnan().any(dim=1), -torch.inf)
                scores.append((logits.argmax(dim=1) == labels).cpu() * self._balance[indices])
        return torch.cat(scores)

    def _class_means(self) -> Tensor:
        """Of unit length, and NaN for a class without samples."""
        sums = sum(
            F.one_hot(batch.labels, self._unseen.shape[1]).T.to(features) @ F.normalize(features)
            for batch in self.fixed()
            for features in batch.forward()[:1]
        )
        assert isinstance(sums, Tensor)
        return sums / sums.norm(dim=1, keepdim=True)

    @torch.no_grad()
    def accuracies(self) -> dict[str, float]:
        """The live model's accuracy on the old and on the new samples."""
        pairs = [
            (batch.forward()[1].argmax(dim=1) == batch.labels, batch.is_old) for batch in self.shuffled()
        ]
        correct, is_old = (torch.cat(column) for column in zip(*pairs, strict=True))
        return {"old": correct[is_old].float().mean().item(), "new": correct[~is_old].float().mean().item()}

    @torch.enable_grad()
    def new_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each parameter, a mask of the rows that new classes' logits use and old ones' do not.

        Found from gradients, so any head will do: fixed, growing, cosine or one for each task.
        """
        if not self._new_classes:
            return {}
        old, new = (
            self._rows_used(classes, parameters) for classes in (self._old_classes, self._new_classes)
        )
        return {name: mask for name in old if (mask := new[name] & ~old[name]).any()}

    def _rows_used(self, classes: set[Class], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        total = torch.zeros((), device=self._device)
        for task in sorted({task for task, _ in classes}):
            logits = self._forward(
                self._example, torch.full((len(self._example),), task, device=self._device)
            )[1]
            chosen = logits[:, sorted(label for owner, label in classes if owner == task)]
            total = total + (chosen * torch.randn_like(chosen)).sum()
        gradients = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
        return {
            name: gradient.reshape(len(gradient), -1).ne(0).any(dim=1)
            for name, gradient in zip(parameters, gradients, strict=True)
            if gradient.ndim
        }

    def _among_seen_classes(self, x: Tensor, tasks: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self._forward(x, tasks.to(self._device))
        unseen = self._unseen[tasks].to(self._device)
        return features, logits[:, : unseen.shape[1]].masked_fill(unseen, -torch.inf)

    def _read(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and labels at ascending ``indices``."""
        stored = len(self._is_old) - len(self._drawn)
        sources = (
            (self._memory, indices[indices < stored]),
            (self._fresh, self._drawn[indices[indices >= stored] - stored]),
        )
        parts = [read_batch(dataset, rows, self._device)[:2] for dataset, rows in sources if len(rows)]
        x, labels = (
            torch.cat([part.to(self._device) for part in column]) for column in zip(*parts, strict=True)
        )
        return x, labels


def _blended(x: Tensor) -> Tensor:
    others = x[torch.randperm(len(x))]
    shares = MAX_BLEND * torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
    if x.is_floating_point():
        return x.lerp(others, shares.to(x.dtype))
    return torch.where(torch.rand(x.shape, device=x.device) < shares, others, x)  # Tokens have no in-between.
