"""Every kind of block against the dense matrix that it stands for, in float64."""

import pytest
import torch

from avalanche_subspace.curvature.blocks.diagonal import DiagonalBlock
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.blocks.low_rank import LowRankBlock
from avalanche_subspace.curvature.eigenbasis import KroneckerEigenbasis, eigenbasis
from avalanche_subspace.curvature.factors import DenseFactor, LowRankFactor
from avalanche_subspace.curvature.functions import (
    HardProjection,
    MergeCoefficient,
    SharpestDirections,
    Shrinkage,
)

LAYOUT = MatrixLayout("weight", bias=None)
each_form = pytest.mark.parametrize(
    "forms", [(a, b) for a in ("dense", "low rank") for b in ("dense", "low rank")], ids=str
)


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def factor(side, form, groups=1):
    low_rank = LowRankFactor(random(groups, side, 2), torch.rand(groups, dtype=torch.float64) + 0.1)
    return low_rank if form == "low rank" else DenseFactor(low_rank.dense())


def kronecker(forms):
    return KroneckerBlock(LAYOUT, factor(7, forms[0]), factor(9, forms[1]))


def dense(block, damping=0.0):
    """The block's matrix for a weight of 7 × 9, flattened by rows."""
    if isinstance(block, DiagonalBlock):
        return torch.diag(block.values.flatten() + damping)
    if isinstance(block, LowRankBlock):
        rows = block.root["weight"].flatten(1)
        return rows.T @ rows
    sides = (block.output_factor / block.total_weight, block.input_factor)
    return torch.kron(*(side.dense()[0] + damping * torch.eye(side.side) for side in sides))


def low_rank_block(rank=3):
    rows = torch.linalg.qr(random(63, 3)).Q.T * torch.tensor([[3.0], [2], [1]])
    return LowRankBlock({"weight": rows.view(3, 7, 9)}, rank)


BLOCKS = {
    "dense": lambda: kronecker(("dense", "dense")),
    "low-rank outputs": lambda: kronecker(("low rank", "dense")),
    "low-rank inputs": lambda: kronecker(("dense", "low rank")),
    "both low-rank": lambda: kronecker(("low rank", "low rank")),
    "diagonal": lambda: DiagonalBlock("weight", 3 * random(7, 9).square()),
    "low rank": low_rank_block,
}


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize(
    "f", [Shrinkage(3.0), HardProjection(0.4), MergeCoefficient(0.3), SharpestDirections(2.5)], ids=repr
)
def test_a_block_applies_the_function_of_its_dense_matrix(kind, f):
    block, delta = BLOCKS[kind](), {"weight": random(7, 9)}
    values, vectors = torch.linalg.eigh(dense(block))
    matrix = vectors * f(values.clamp(min=0)) @ vectors.T
    expected = (matrix @ delta["weight"].flatten()).view(7, 9)
    torch.testing.assert_close(block.apply(f, delta)["weight"], expected)
    torch.testing.assert_close(block.apply_complement(f, delta)["weight"], delta["weight"] - expected)
    assert block.mean(f, delta) == pytest.approx(matrix.trace().item() / 63)


@pytest.mark.parametrize("kind", ["dense", "both low-rank", "diagonal"])
def test_new_rows_and_columns_have_no_curvature(kind):
    block, grown = BLOCKS[kind](), random(10, 11)
    expected = grown / 0.5
    expected[:7, :9] = torch.linalg.solve(dense(block) + 0.5 * torch.eye(63), grown[:7, :9].flatten()).view(
        7, 9
    )
    torch.testing.assert_close(
        block.apply(lambda values: 1 / (values + 0.5), {"weight": grown})["weight"], expected
    )


@pytest.mark.parametrize("kind", BLOCKS)
def test_blocks_scale(kind):
    block = BLOCKS[kind]()
    torch.testing.assert_close(dense(block * 2.5), 2.5 * dense(block))


def test_blocks_add():
    first, second = BLOCKS["diagonal"](), BLOCKS["diagonal"]()
    torch.testing.assert_close(dense(first + second), dense(first) + dense(second))
    first, second = low_rank_block(), low_rank_block(rank=6)
    torch.testing.assert_close(dense(first + second), dense(first) + dense(second))
    # A sum of Kronecker products is exact if they agree on one side, and always has the right trace.
    shared, other, *inputs = (factor(side, "dense").normalised() for side in (7, 7, 9, 9))
    first, second = (
        KroneckerBlock(LAYOUT, shared, inputs[0]) * 2,
        KroneckerBlock(LAYOUT, shared, inputs[1]) * 5,
    )
    torch.testing.assert_close(dense(first + second), dense(first) + dense(second))
    assert dense(first + KroneckerBlock(LAYOUT, other, inputs[1]) * 5).trace().item() == pytest.approx(7 * 63)


@each_form
def test_the_merge_is_the_dense_minimiser(forms):
    old, new, delta = kronecker(forms), kronecker(forms), random(7, 9)
    merged = old.relative_to(new, damping=0.1).apply(MergeCoefficient(0.3), {"weight": delta})["weight"]
    first, second = 0.7 * dense(old, 0.1), 0.3 * dense(new, 0.1)
    torch.testing.assert_close(merged.flatten(), torch.linalg.solve(first + second, second @ delta.flatten()))


def test_each_group_of_a_convolution_has_its_own_matrix():
    layout = MatrixLayout("weight", "bias", bias_input=0.5, groups=2)
    block = KroneckerBlock(layout, factor(3, "dense", groups=2), factor(5, "dense", groups=2))
    delta = {"weight": random(6, 2, 2), "bias": random(6)}
    found = layout.join(block.apply(Shrinkage(1.0), delta))
    for group, matrix in enumerate(layout.join(delta)):
        system = torch.eye(15) + torch.kron(
            block.output_factor.dense()[group], block.input_factor.dense()[group]
        )
        torch.testing.assert_close(found[group].flatten(), torch.linalg.solve(system, matrix.flatten()))


@each_form
def test_layers_of_equal_shape_can_be_stacked_into_one_call_with_a_coefficient_each(forms):
    outputs, inputs = factor(7, forms[0], groups=3), factor(9, forms[1], groups=3)
    deltas, coefficients = random(3, 7, 9), torch.tensor([0.1, 1, 10]).double()
    stacked = KroneckerEigenbasis(eigenbasis(outputs), eigenbasis(inputs))
    found = stacked.scale(deltas, Shrinkage(coefficients[:, None, None])(stacked.values))
    for layer, coefficient in enumerate(coefficients):
        system = torch.eye(63) + coefficient * torch.kron(outputs.dense()[layer], inputs.dense()[layer])
        torch.testing.assert_close(
            found[layer].flatten(), torch.linalg.solve(system, deltas[layer].flatten())
        )
