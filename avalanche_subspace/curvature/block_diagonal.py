"""A block-diagonal curvature matrix: K-FAC blocks by layer, and diagonal ones for the other parameters."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from avalanche_subspace.core.adapters import LoRA
from avalanche_subspace.core.tensors import fits_within
from avalanche_subspace.core.weights import Weights, child_name, is_selected, module_name
from avalanche_subspace.curvature.blocks.diagonal import DiagonalBlock
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.blocks.lora import LoRABlock
from avalanche_subspace.curvature.layers import layer_fits, live_layout
from avalanche_subspace.curvature.layers.fused import with_inner_layers

Summable = TypeVar("Summable", KroneckerBlock, DiagonalBlock)


@dataclass(frozen=True)
class BlockDiagonal:
    """Blocks by name. It belongs to no model object, and no operation changes it in place.

    Attributes:
        layers: the K-FAC blocks, by module name.
        diagonals: the diagonal blocks, by parameter name.
    """

    layers: dict[str, KroneckerBlock] = field(default_factory=dict)
    diagonals: dict[str, DiagonalBlock] = field(default_factory=dict)

    def blocks(self) -> dict[str, KroneckerBlock | DiagonalBlock]:
        return {**self.layers, **self.diagonals}

    def __add__(self, later: "BlockDiagonal") -> "BlockDiagonal":
        return BlockDiagonal(_summed(self.layers, later.layers), _summed(self.diagonals, later.diagonals))

    def __mul__(self, weight: float) -> "BlockDiagonal":
        return BlockDiagonal(
            {name: block * weight for name, block in self.layers.items()},
            {name: block * weight for name, block in self.diagonals.items()},
        )

    def selected(self, patterns: Sequence[str] | None) -> "BlockDiagonal":
        """The blocks of the parameters that ``patterns`` select. A layer goes with its weight."""
        return BlockDiagonal(
            {name: b for name, b in self.layers.items() if is_selected(child_name(name, "weight"), patterns)},
            {name: b for name, b in self.diagonals.items() if is_selected(name, patterns)},
        )

    def for_model(self, weights: Weights) -> "BlockDiagonal":
        """The blocks of what this model has now, under its parameters' names and on their devices.

        Call this before applying any block.
        """
        modules = with_inner_layers(weights)
        names = weights.parameter_names()
        layers = {}
        for name, block in self.layers.items():
            if live := live_layout(modules.get(name), block.layout, names):
                device = live.device
                block = replace(block, layout=live.layout, size=live.size)
                block = replace(
                    block,
                    output_factor=block.output_factor.to(device),
                    input_factor=block.input_factor.to(device),
                )
                layers[name] = block
        groups = weights.groups()
        diagonals = {
            part.name: part
            for name, block in weights.with_untied_copies(self.diagonals).items()
            if name in groups
            for part in block.split(groups[name])
        }
        return BlockDiagonal(layers, diagonals)

    def restricted(self, names: Container[str]) -> "BlockDiagonal":
        """The principal submatrix of the parameters among ``names``."""
        layers = {name: block.restricted(names) for name, block in self.layers.items()}
        return BlockDiagonal(
            {name: block for name, block in layers.items() if block.names},
            {name: block for name, block in self.diagonals.items() if name in names},
        )

    def adapter_blocks(self, adapters: Iterable[LoRA], weights: Weights) -> dict[str, LoRABlock]:
        """A block for each of these adapters whose layer has a K-FAC block."""
        parameters = weights.parameters()
        blocks: dict[str, LoRABlock] = {}
        for adapter in adapters:
            if adapter.layer in self.layers:
                prefix = f"{adapter.layer}.lora."
                index = sum(name.startswith(prefix) for name in blocks)
                blocks[f"{prefix}{index}"] = LoRABlock(adapter, self.layers[adapter.layer], parameters)
        return blocks

    def quadratic_forms(self, delta: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """δᵀ·C·δ for each block. ``delta`` gives a parameter's δ by name, so that few are held at once."""
        forms = {}
        for name, block in self.blocks().items():
            deltas = {each: delta(each) for each in block.names}
            terms = [(deltas[each] * product).sum() for each, product in block.product(deltas).items()]
            forms[name] = sum(terms[1:], terms[0])
        return forms

    def by_module(self, values: dict[str, Tensor]) -> dict[str, float]:
        """Numbers by block, summed for each module."""
        sums: dict[str, float] = {}
        for name, value in values.items():
            module = name if name in self.layers else module_name(name)
            sums[module] = sums.get(module, 0.0) + value.item()
        return sums

    def check_fits(self, weights: Weights) -> None:
        """Refuse a model that is not the measured one, or a grown version of it."""
        modules = with_inner_layers(weights)
        misfits = [
            name
            for name, block in self.layers.items()
            if not layer_fits(
                modules.get(name), block.layout, block.input_factor.shape, block.output_factor.side
            )
        ]
        shapes = {name: block.values.shape for name, block in self.diagonals.items()}
        refuse_misfits([*misfits, *misfitting_parameters(weights, shapes)])


def _summed(earlier: dict[str, Summable], later: dict[str, Summable]) -> dict[str, Summable]:
    return earlier | {
        name: earlier[name] + block if name in earlier else block for name, block in later.items()
    }


def misfitting_parameters(weights: Weights, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """The names of the parameters that the model lacks, or has in a smaller shape than these."""
    groups = weights.groups()
    return [
        name
        for name, shape in shapes.items()
        if name not in groups or not fits_within(shape, groups[name].shape)
    ]


def refuse_misfits(names: Sequence[str]) -> None:
    if names:
        listed = ", ".join(sorted(name or "the model itself" for name in names))
        raise ValueError(
            f"The curvature is that of {listed}, which this model lacks or has in a smaller size. Use it "
            "with the model that it was measured on."
        )
