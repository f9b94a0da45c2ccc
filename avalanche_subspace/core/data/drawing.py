"""Drawing batches from a user's data, so that they stand for all of it whatever its order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from avalanche_subspace.core.data.structure import rows_are_independent

# Data without a length may have no end, so only this many times the wanted samples are read of it.
STREAM_REACH = 20


def targets_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def size_of(batch: Any) -> int:
    """The rows of its labels or else of its first tensor. A batch without either counts as one sample."""
    leaves = tree_leaves([targets_of(batch), _as_tree(batch)])
    return next((max(len(leaf), 1) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def draw(data: Iterable[Any], samples: int, run: Callable[[Any], Sequence[Tensor]]) -> list[Any]:
    """Batches of the user's own size with about that many samples. ``run`` gives the outputs on one."""
    if isinstance(data, Tensor | Mapping):
        raise TypeError("The data must be an iterable of batches. Put a single batch in a list: [batch].")
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError("The data must be an iterable of batches. Wrap this data set in a DataLoader.")
    with ExitStack() as stack:
        for owner in (
            data,
            getattr(data, "sampler", None),
            getattr(getattr(data, "batch_sampler", None), "sampler", None),
        ):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        batches = _by_index(data, samples) if _can_be_indexed(data) else _from_stream(data, samples, run)
    if not batches:
        raise ValueError("The data has no batches. A generator that training has used up is empty.")
    return batches


def _can_be_indexed(data: Any) -> bool:
    is_stock = getattr(type(data), "__iter__", None) is DataLoader.__iter__
    return is_stock and data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset)


def _by_index(loader: Any, samples: int) -> list[Any]:
    """Only what is used is read. A batch sampler of the user's own decides what may share a batch."""
    sampler = loader.batch_sampler
    first, rest = _first_batches(iter(sampler), samples, len)
    if not isinstance(getattr(sampler, "sampler", None), RandomSampler):
        every = [*first, *(rest if _has_length(sampler) else islice(rest, STREAM_REACH * len(first)))]
        if len(every) > len(first) and type(sampler) is BatchSampler:
            first = _picked(list(chain(*every)), sum(map(len, first)))
            first = list(BatchSampler(first, sampler.batch_size, drop_last=False))
        elif len(every) > len(first):
            first = _picked(every, len(first))
    shared = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    return list(
        DataLoader(loader.dataset, batch_sampler=first, **{key: getattr(loader, key) for key in shared})
    )


def _from_stream(data: Iterable[Any], samples: int, run: Callable[[Any], Sequence[Tensor]]) -> list[Any]:
    """A uniform draw of rows, if the model shows that rows may be mixed, and else of whole batches."""
    first, rest = _first_batches(iter(data), samples, size_of)
    whole, rows, last = list(first), None, None
    later = rest if _has_length(data) else islice(rest, (STREAM_REACH - 1) * len(first))
    for seen, batch in enumerate(later, start=len(first) + 1):
        rows = rows or _Rows(first)
        rows.offer(batch)
        if (slot := int(torch.randint(seen, ()))) < len(whole):
            whole[slot] = batch
        last = batch if last is None or size_of(batch) == size_of(first[0]) else last
    if rows and rows.columns and rows_are_independent(run, lambda: (first[0], rows.mixed(last, first[0]))):
        return rows.batches()
    return whole


def _first_batches(
    stream: Iterator[Any], samples: int, size: Callable[[Any], int]
) -> tuple[list[Any], Iterator[Any]]:
    first: list[Any] = []
    while samples > 0 and (following := list(islice(stream, 1))):
        first += following
        samples -= size(first[-1])
    return first, stream


def _has_length(data: Any) -> bool:
    try:
        return isinstance(data, Sized) and len(data) >= 0
    except TypeError:  # A loader has the method even if its data has not.
        return False


def _picked(items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items))[:count].tolist()]


def _as_tree(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else batch


class _Rows:
    """A reservoir of rows. ``columns`` is empty once a batch is not tensors of the first one's layout."""

    def __init__(self, first: Sequence[Any]) -> None:
        self._leaves, self._tree = tree_flatten(_as_tree(first[0]))
        parts = [self._columns_of(batch) for batch in first]
        self.columns = [torch.cat(column) for column in zip(*parts, strict=True)] if all(parts) else []
        self._sizes = [size_of(batch) for batch in first]
        self._seen = sum(self._sizes)

    def offer(self, batch: Any) -> None:
        if not (self.columns and (offered := self._columns_of(batch))):
            self.columns = []
            return
        counts = self._seen + 1 + torch.arange(len(offered[0]))
        slots = (torch.rand(len(counts), dtype=torch.float64) * counts).long().tolist()
        taken = {slot: row for row, slot in enumerate(slots) if slot < len(self.columns[0])}
        for column, values in zip(self.columns, offered, strict=True):
            column[list(taken)] = values[list(taken.values())]
        self._seen += len(counts)

    def mixed(self, front: Any, back: Any) -> Any:
        """``back``, with the first half of its rows from ``front``."""
        pairs = zip(self._columns_of(front), self._columns_of(back), strict=True)
        halves = ((a[: len(b) // 2], b) for a, b in pairs)
        return tree_unflatten([torch.cat([a, b[len(a) :]]) for a, b in halves], self._tree)

    def batches(self) -> list[Any]:
        pieces = zip(*(column.split(self._sizes) for column in self.columns), strict=True)
        return [tree_unflatten(each, self._tree) for each in pieces]

    def _columns_of(self, batch: Any) -> list[Tensor]:
        leaves, tree = tree_flatten(_as_tree(batch))
        fits = tree == self._tree and all(
            isinstance(leaf, Tensor)
            and leaf.layout == torch.strided
            and leaf.shape == (size_of(batch), *first.shape[1:])
            for leaf, first in zip(leaves, self._leaves, strict=True)
        )
        return leaves if fits else []
