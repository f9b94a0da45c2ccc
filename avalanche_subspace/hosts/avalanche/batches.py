"""Whole batches from an Avalanche data set, sliced from the tensors at the bottom of it.

An Avalanche data set is a tree of subsets, concatenations and transforms, walked once for every
sample. Here it is walked once in all, for which source and which transforms each sample has.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.datasets.external_datasets.mnist import TensorMNIST
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute, data_loader
from avalanche.benchmarks.utils.classification_dataset import _TensorClassificationDataset, lookup
from avalanche.benchmarks.utils.data import _FlatDataWithTransform
from avalanche.benchmarks.utils.data_loader import MultiDatasetDataLoader
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData, LazyIndices, LazyRange
from avalanche.benchmarks.utils.transforms import flat_transforms_recursive
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.datasets import CIFAR10, CIFAR100

from avalanche_subspace.hosts.avalanche.transforms import UnbatchableError, batched, to_unit_range

Reader = Callable[[Tensor, torch.device], list[Tensor]]
CPU = torch.device("cpu")
# Inputs up to this size are copied to an accelerator once, and transformed there.
RESIDENT_BYTES = 1 << 30

_compiled: dict[int, Reader | None] = {}


def is_batchable(dataset: Any) -> bool:
    return _reader(dataset) is not None


def read_batch(dataset: Any, indices: Tensor, device: torch.device = CPU) -> list[Tensor]:
    """The collated samples of any data set at ``indices``, as a loader would give them.

    The inputs come on ``device`` if they can be kept there, and else on the CPU.
    """
    reader = _reader(dataset)
    if reader is not None:
        return reader(indices, device)
    collate = getattr(dataset, "collate_fn", default_collate)
    return list(collate([dataset[index] for index in indices.tolist()]))


@contextmanager
def whole_batch_loading() -> Iterator[None]:
    """Make every loader of every strategy read whole batches, where the data allows it.

    Strategies build loaders in many private places (replay, importances, stored logits), so the
    two classes that they all go through are patched. Their samplers stay as they are.
    """
    stock_loader = MultiDatasetDataLoader._make_pytorch_loader

    def make_loader(self: Any, datasets: Sequence[Any], batch_sampler: Any) -> Any:
        readers = [_reader(dataset) for dataset in datasets]
        if None in readers or self.loader_kwargs["collate_fn"] is not default_collate:
            return stock_loader(self, datasets, batch_sampler)
        return DataLoader(
            _Concatenation(readers, [len(dataset) for dataset in datasets]),
            batch_sampler=batch_sampler,
            collate_fn=list,
            pin_memory=self.loader_kwargs.get("pin_memory", False),
        )

    def get_items(self: Any, indices: Sequence[int]) -> list[Any]:
        reader = _reader(self)
        if reader is None:
            return [self[index] for index in indices]
        return list(zip(*reader(torch.as_tensor(indices), CPU), strict=True))

    with (
        patch.object(MultiDatasetDataLoader, "_make_pytorch_loader", make_loader),
        # It would visit every sample once more, each epoch, to find that FFCV is not set up.
        patch.object(data_loader, "has_ffcv_support", lambda _: False),
        patch.object(AvalancheDataset, "__getitems__", get_items, create=True),
    ):
        yield


class _Concatenation(torch.utils.data.Dataset[Any]):
    def __init__(self, readers: Sequence[Any], sizes: Sequence[int]) -> None:
        self._readers = readers
        self._parts = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        self._positions = torch.cat([torch.arange(size) for size in sizes])

    def __getitems__(self, indices: Sequence[int]) -> list[Tensor]:
        return _read_parts(self._readers, self._parts, self._positions, torch.as_tensor(indices), CPU)


def _read_parts(
    readers: Sequence[Reader], parts: Tensor, positions: Tensor, indices: Tensor, device: torch.device
) -> list[Tensor]:
    """Sample i is number ``positions[i]`` of reader ``parts[i]``."""
    if len(readers) == 1:
        return readers[0](positions[indices], device)
    parts, order = parts[indices].sort(stable=True)
    present, counts = parts.unique_consecutive(return_counts=True)
    groups = positions[indices][order].split(counts.tolist())
    pieces = [readers[part](group, device) for part, group in zip(present.tolist(), groups, strict=True)]
    back = order.argsort()
    columns = zip(*pieces, strict=True)
    return [torch.cat([piece.to(column[0].device) for piece in column])[back] for column in columns]


def _reader(dataset: Any) -> Reader | None:
    if not isinstance(dataset, AvalancheDataset):
        return None
    # By identity, since Avalanche's data sets cannot be hashed.
    if id(dataset) not in _compiled:
        try:
            _compiled[id(dataset)] = _compile(dataset)
        except UnbatchableError:
            _compiled[id(dataset)] = None
        weakref.finalize(dataset, _compiled.pop, id(dataset))
    return _compiled[id(dataset)]


def _compile(dataset: Any) -> Reader:
    customised = type(dataset).__getitem__.__module__.partition(".")[0] != "avalanche"
    if customised or dataset.collate_fn is not default_collate or not len(dataset):
        raise UnbatchableError
    everything = np.arange(len(dataset))
    root = dataset._flat_data
    sources: dict[tuple[int, ...], _Source] = {}
    parts, positions = np.empty_like(everything), np.empty_like(everything)
    for leaf in _leaves(root, everything, everything):
        group = root._transform_groups.current_group
        inputs, labels = (_steps(leaf.ancestors, group, column) for column in (0, 1))
        permutation = inputs.pop(0) if inputs and type(inputs[0]) is PixelsPermutation else None
        key = (id(leaf.source), permutation is None, *map(id, inputs + labels))
        if key not in sources:
            sources[key] = _Source(leaf.source, inputs, labels)
        parts[leaf.slots] = list(sources).index(key)
        positions[leaf.slots] = leaf.positions + sources[key].offset_for(permutation)
    read = partial(_read_parts, list(sources.values()), torch.from_numpy(parts), torch.from_numpy(positions))
    extras = [
        _column(attribute) for attribute in dataset._data_attributes.values() if attribute.use_in_getitem
    ]
    return lambda indices, device: [*read(indices, device), *(column[indices] for column in extras)]


@dataclass(frozen=True)
class _Leaf:
    """The root's samples at ``slots`` are this source's samples at ``positions``."""

    source: Any
    slots: np.ndarray
    positions: np.ndarray
    ancestors: tuple[Any, ...]


def _leaves(
    node: Any, slots: np.ndarray, positions: np.ndarray, above: tuple[Any, ...] = ()
) -> Iterator[_Leaf]:
    if isinstance(node, DataAttribute):
        node = node.data
    if not isinstance(node, FlatData):
        yield _Leaf(node, slots, positions, above)
        return
    if node._indices is not None:
        positions = _as_array(node._indices)[positions]
    starts = np.array([0, *node._cumulative_sizes])
    children = np.searchsorted(starts, positions, side="right") - 1
    for child in np.unique(children):
        chosen = children == child
        yield from _leaves(
            node._datasets[child], slots[chosen], positions[chosen] - starts[child], (node, *above)
        )


def _as_array(indices: Any) -> np.ndarray:
    if isinstance(indices, LazyIndices) and not isinstance(indices, LazyRange):
        indices._to_eager()
        indices = indices._eager_list
    return np.asarray(indices, dtype=np.int64)


def values_of(attribute: Any) -> list[Any]:
    """As ``list`` gives them, without Avalanche's search through its subsets for each one."""
    if not isinstance(attribute, DataAttribute) or not len(attribute):
        return list(attribute)
    everything = np.arange(len(attribute))
    leaves = list(_leaves(attribute, everything, everything))
    values = []
    for leaf in leaves:
        if isinstance(leaf.source, ConstantSequence):
            values += [leaf.source[0]] * len(leaf.slots)
        else:
            values += [leaf.source[position] for position in leaf.positions.tolist()]
    return [values[index] for index in np.concatenate([leaf.slots for leaf in leaves]).argsort().tolist()]


def _column(attribute: Any) -> Tensor:
    column = default_collate(values_of(attribute))
    if not isinstance(column, Tensor):
        raise UnbatchableError
    return column


def _steps(nodes: Sequence[Any], group: str, column: int) -> list[Any]:
    """The transforms that one column of a sample goes through, innermost first."""
    transforms = [
        groups[group]
        for node in nodes
        if isinstance(node, _FlatDataWithTransform)
        for groups in (node._frozen_transform_groups, node._transform_groups)
    ]
    return flat_transforms_recursive(transforms, column)


class _Source:
    """Tensors at the bottom of the tree, and the transforms above them.

    Permuted copies count as one source, laid end to end, so that a batch from fifty permuted tasks
    is read as quickly as one from a single task.
    """

    def __init__(self, data: Any, input_steps: list[Any], label_steps: list[Any]) -> None:
        if getattr(data, "transform", None) or getattr(data, "target_transform", None):
            raise UnbatchableError
        self._pillow = type(data) in (CIFAR10, CIFAR100)
        self._steps = batched(input_steps, pillow=self._pillow)
        if self._pillow:
            self._inputs = torch.from_numpy(data.data).permute(0, 3, 1, 2)
            self._labels = torch.tensor(data.targets)
        elif type(data) is TensorMNIST:
            self._inputs, self._labels = data.data[:, None], data.targets
            self._steps.insert(0, to_unit_range)
        elif type(data) in (TensorDataset, _TensorClassificationDataset) and len(data.tensors) == 2:
            self._inputs, self._labels = data.tensors
        else:
            raise UnbatchableError
        if input_steps and self._inputs.ndim != 4:
            raise UnbatchableError
        for step in label_steps:
            if not (isinstance(step, partial) and step.func is lookup and isinstance(step.args[0], list)):
                raise UnbatchableError
        self._label_tables = [torch.tensor(step.args[0]) for step in label_steps]
        self._resident: dict[torch.device, Tensor] = {}
        self._permutations: dict[int, int] = {}
        self._orders = torch.empty(0, self._inputs[0].numel(), dtype=torch.long)

    def offset_for(self, permutation: Any) -> int:
        """Where the copy with this ``PixelsPermutation``, if any, begins."""
        if permutation is None:
            return 0
        if self._pillow:
            raise UnbatchableError
        if id(permutation) not in self._permutations:
            self._permutations[id(permutation)] = len(self._orders)
            self._orders = torch.cat([self._orders, torch.as_tensor(permutation.permutation)[None]])
        return self._permutations[id(permutation)] * len(self._inputs)

    def __call__(self, positions: Tensor, device: torch.device) -> list[Tensor]:
        if device not in self._resident:
            fits = self._inputs.nbytes <= RESIDENT_BYTES
            self._resident[device] = self._inputs.to(device) if fits else self._inputs
        inputs, rows = self._resident[device], positions % len(self._inputs)
        x, y = inputs.index_select(0, rows.to(inputs.device)), self._labels[rows]
        if len(self._orders):
            orders = self._orders.index_select(0, positions // len(inputs))
            x = x.flatten(1).gather(1, orders.to(x.device)).view(x.shape)
        for transform in self._steps:
            x = transform(x)
        for table in self._label_tables:
            y = table[y]
        return [x.contiguous(), y]
