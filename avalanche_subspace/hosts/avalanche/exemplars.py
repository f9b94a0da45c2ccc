"""The samples that a path is fitted on: the memory, and as many of each class that it lacks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.models.utils import is_multi_task_module
from torch import Tensor
from torch.utils.data import default_collate

from avalanche_subspace.core.data.sampling import in_batches
from avalanche_subspace.core.isolation import private_randomness
from avalanche_subspace.core.state import Arguments
from avalanche_subspace.hosts.avalanche.batches import is_batchable, read_batch
from avalanche_subspace.hosts.avalanche.labels import Class, classes_of
from avalanche_subspace.hosts.avalanche.objective import collate_of, largest_batch, smallest_batch
from avalanche_subspace.hosts.avalanche.replay import find_forward, find_memory, predicts_by_nearest_mean
from avalanche_subspace.hosts.avalanche.strategy import Strategy, process_group_of
from avalanche_subspace.methods.eopc.selection import Probes
from avalanche_subspace.paths.base import MemoryBatch

_CACHED_BYTES = 2**28
# The largest share of another sample in a probe.
MAX_BLEND = 0.4


class Exemplars:
    """Old and new samples at the end of an experience, and the model's view of them.

    Some strategies have stored the new classes by now and others have not. Missing ones are drawn
    from the experience, as are classes that came before, whose inputs may have changed.
    """

    def __init__(
        self,
        strategy: Strategy,
        old_classes: set[Class],
        current: list[Class],
        batch_size: int,
        train_arguments: Arguments,
    ) -> None:
        self._device, self._batch_size = strategy.device, batch_size
        self._model, self._process_group = strategy.model, process_group_of(strategy)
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
        self._collate = collate_of(self._fresh, train_arguments.get("collate_fn"))
        # Our strategies finetune on the memory, and so meet the last batch that it leaves.
        trained = len(memory) if hasattr(strategy, "finetune_epochs") else len(strategy.adapted_dataset)
        self._smallest = min(smallest_batch(strategy, trained, train_arguments), batch_size)
        self._largest = largest_batch(strategy, self._collate)
        self._drawn = torch.tensor(drawn, dtype=torch.long)
        classes = stored + [current[index] for index in drawn]
        self._tasks = torch.tensor([task for task, _ in classes])
        _, members, counts = torch.tensor(classes).unique(dim=0, return_inverse=True, return_counts=True)
        self._balance = len(classes) / len(counts) / counts[members]
        self.size = len(classes)
        self.by_nearest_mean, self._seed = predicts_by_nearest_mean(strategy), int(torch.randint(2**31, ()))
        self._is_old = torch.tensor([label in old_classes for label in stored] + [False] * len(drawn))
        self._old_classes, self._new_classes = old_classes, set(current) - old_classes
        self.has_new_classes = bool(self._new_classes)

        seen = torch.tensor(sorted(old_classes | self._new_classes))
        self._unseen = torch.ones((seen.amax(dim=0) + 1).tolist(), dtype=torch.bool)
        self._unseen[seen[:, 0], seen[:, 1]] = False
        self._example = self._read(
            torch.arange(min(len(classes), self._largest or len(classes), max(8, self._smallest)))
        )[0]
        self._forward = find_forward(strategy, [*map(self._example_of, self._tasks.unique().tolist())])

    def shuffled(self, *, shared: bool = True) -> Iterator[MemoryBatch]:
        yield from self._batches(torch.randperm(self.size), shared)

    def _batches(self, order: Tensor, shared: bool = True) -> Iterator[MemoryBatch]:
        for indices in self._cut(order, self._batch_size):
            indices = indices.sort().values
            batch, labels = self._read(indices)
            forward = partial(self._among_seen_classes, batch, self._tasks[indices], shared)
            yield MemoryBatch(
                forward, labels, self._is_old[indices].to(self._device), self._process_group.gradient
            )

    def fixed(self, *, shared: bool = True) -> Iterator[MemoryBatch]:
        """With the same augmentation at every call. Nothing else may draw random numbers meanwhile."""
        with private_randomness(self._seed):
            yield from self.shuffled(shared=shared)

    def probes(self, count: int) -> Probes:
        """A probe is an exemplar blended with a little of another, which the model has not seen.

        The memory itself has been trained on, and looks right even where the old classes are being lost.
        """
        with private_randomness(self._seed):
            order = torch.cat([torch.randperm(self.size) for _ in range(-(-count // self.size))])[:count]
        groups = [rows.sort().values for rows in self._cut(order, self._largest or max(self._batch_size, 64))]
        # Reading and augmenting can cost more than a small model's pass.
        x = self._example[0]
        fits = isinstance(x, Tensor) and count * x[0].nbytes <= _CACHED_BYTES
        read = cache(self._probe_batch) if fits else self._probe_batch
        scores = partial(self._probe_scores, groups, read)
        rows = torch.cat(groups)
        return Probes(scores, self._is_old[rows], self.by_nearest_mean, weight=self._balance[rows])

    def _probe_batch(self, indices: Tensor, number: int) -> tuple[list[Any], Tensor]:
        with private_randomness(self._seed + number):
            (x, *rest), labels = self._read(indices)
            return [self._blended(x), *rest], labels

    def _cut(self, order: Tensor, size: int) -> list[Tensor]:
        """A last batch that training could not have met is filled up from the first."""
        return in_batches(order.repeat(1 + self._smallest), len(order), size, self._smallest)

    @torch.no_grad()
    def _probe_scores(self, groups: list[Tensor], read: Callable[[Tensor, int], Any]) -> Tensor:
        """Which probes the live model gets right, weighted so that classes count equally."""
        means, scores = self._class_means() if self.by_nearest_mean else None, []
        with private_randomness(self._seed):
            for number, indices in enumerate(groups, start=1):
                (x, *rest), labels = read(indices, number)
                x = x.clone() if isinstance(x, Tensor) else x  # A model may work in place.
                features, logits = self._among_seen_classes([x, *rest], self._tasks[indices])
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
    def accuracies(self, count: int) -> dict[str, float]:
        """The live model's accuracy on the old and on the new samples, or on the same ``count`` of them."""
        order = torch.randperm(self.size)
        if count < self.size:
            with private_randomness(self._seed):
                order = torch.randperm(self.size)
            order = torch.cat([order[self._is_old[order] == side][: count // 2] for side in (True, False)])
        pairs = [
            (each.forward()[1].argmax(dim=1) == each.labels, each.is_old) for each in self._batches(order)
        ]
        correct, is_old = (torch.cat(column) for column in zip(*pairs, strict=True))
        return {"old": correct[is_old].float().mean().item(), "new": correct[~is_old].float().mean().item()}

    @torch.enable_grad()
    def new_rows(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each parameter, a mask of the rows that new classes' logits use and old ones' do not.

        Found from gradients, so any head will do: fixed, growing, cosine or one for each task.
        """
        old, new = (
            self._rows_used(classes, parameters) for classes in (self._old_classes, self._new_classes)
        )
        return {name: mask for name in old if (mask := new[name] & ~old[name]).any()}

    def _rows_used(self, classes: set[Class], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        total = torch.zeros((), device=self._device)
        for task in sorted({task for task, _ in classes}):
            logits = self._forward(self._example_of(task))[1]
            chosen = logits[:, sorted(label for owner, label in classes if owner == task)]
            total = total + (chosen * torch.randn_like(chosen)).sum()
        gradients = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
        return {
            name: gradient.to_dense().reshape(len(gradient), -1).ne(0).any(dim=1)
            for name, gradient in zip(parameters, gradients, strict=True)
            if gradient.ndim
        }

    def _example_of(self, task: int) -> list[Any]:
        if not self._by_task:
            return self._example
        return [*self._example[:-1], torch.full_like(self._example[-1], task)]

    def _among_seen_classes(
        self, batch: list[Any], tasks: Tensor, shared: bool = True
    ) -> tuple[Tensor, Tensor]:
        if shared:
            features, logits = self._process_group.run_sharded(
                self._model, lambda *row: self._forward(list(row)), *batch
            )
        else:
            features, logits = self._forward(batch)
        unseen = self._unseen[tasks].to(self._device)
        return features, logits[:, : unseen.shape[1]].masked_fill(unseen, -torch.inf)

    def _read(self, indices: Tensor) -> tuple[list[Any], Tensor]:
        """The batch at ascending ``indices``, laid out as the experience's own are, and its labels."""
        stored = self.size - len(self._drawn)
        sources = [
            (dataset, rows)
            for dataset, rows in (
                (self._memory, indices[indices < stored]),
                (self._fresh, self._drawn[indices[indices >= stored] - stored]),
            )
            if len(rows)
        ]
        tasks = self._tasks[indices]
        if self._collate is default_collate and all(
            is_batchable(data) for data in (self._memory, self._fresh)
        ):
            parts = (read_batch(dataset, rows, self._device) for dataset, rows in sources)
            parts_tasks = tasks.split([len(rows) for _, rows in sources])
            columns = zip(*map(self._laid_out, parts, parts_tasks), strict=True)
            batch = [torch.cat([part.to(self._device) for part in column]) for column in columns]
        else:
            samples = (dataset[row] for dataset, rows in sources for row in rows.tolist())
            laid_out = map(self._laid_out, samples, tasks.tolist())
            batch = list(self._collate([self._typed(sample) for sample in laid_out]))
        return batch, batch[1].to(self._device).flatten().long()

    @cached_property
    def _template(self) -> Sequence[Any]:
        with private_randomness(0):
            return self._fresh[0]

    def _laid_out(self, fields: Sequence[Any], task: Any) -> list[Any]:
        """A memory may lack the task label, as iCaRL's does, or have more, such as DER's logits."""
        width = len(self._template)
        return [*fields[:width], task][: max(width, 3 * (self._collate is default_collate))]

    def _typed(self, sample: list[Any]) -> tuple[Any, ...]:
        """Numbers and tensors do not collate together."""
        x, *rest = sample
        kinds = (isinstance(field, Tensor) for field in (*self._template[1:], 0))
        return x, *(_as(field, tensor) for field, tensor in zip(rest, kinds, strict=False))

    def _blended(self, x: Any) -> Any:
        """Inputs that are not one tensor, or are padded by a collate function, stay as they are."""
        if not isinstance(x, Tensor) or (self._largest is not None and not x.is_floating_point()):
            return x
        x = x.to(self._device)
        others = x[torch.randperm(len(x))]
        shares = MAX_BLEND * torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
        if x.is_floating_point():
            return x.lerp(others, shares.to(x.dtype))
        # Tokens have no in-between.
        return torch.where(torch.rand(x.shape, device=x.device) < shares, others, x)


def _as(field: Any, tensor: bool) -> Any:
    if tensor:
        return torch.as_tensor(field)
    return field.item() if isinstance(field, Tensor) else field
