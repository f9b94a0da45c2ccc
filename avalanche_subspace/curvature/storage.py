"""A ``BlockDiagonal`` as the plain data that state dicts and checkpoints hold.

The keys belong to the stored format, and stay as they are when the code's names change.
"""

from torch import Tensor

from avalanche_subspace.core.state import StateDict
from avalanche_subspace.core.weights import child_name
from avalanche_subspace.curvature.block_diagonal import BlockDiagonal
from avalanche_subspace.curvature.blocks.diagonal import DiagonalBlock
from avalanche_subspace.curvature.blocks.kronecker import KroneckerBlock
from avalanche_subspace.curvature.blocks.layout import MatrixLayout
from avalanche_subspace.curvature.factors import DenseFactor, Factor, LowRankFactor


def save_blocks(matrix: BlockDiagonal) -> StateDict:
    layers = {
        name: {
            **save_layout(block.layout),
            "count": block.total_weight,
            "outputs": _save_factor(block.output_factor),
            "inputs": _save_factor(block.input_factor),
            "mean": block.mean_input,
        }
        for name, block in matrix.layers.items()
    }
    return {
        "layers": layers,
        "diagonal": {name: block.values for name, block in matrix.diagonals.items()},
        "sizes": {name: block.true_mean_eigenvalue for name, block in matrix.blocks().items()},
    }


def load_blocks(data: StateDict) -> BlockDiagonal:
    """The inverse of ``save_blocks``. An empty dictionary gives no blocks."""
    sizes = data.get("sizes", {})
    layers = {
        name: KroneckerBlock(
            load_layout(name, layer),
            output_factor=_load_factor(layer["outputs"]),
            input_factor=_load_factor(layer["inputs"]),
            total_weight=layer["count"],
            mean_input=layer["mean"],
            true_mean_eigenvalue=sizes.get(name, 0.0),
        )
        for name, layer in data.get("layers", {}).items()
    }
    diagonals = {
        name: DiagonalBlock(name, values, true_mean_eigenvalue=sizes.get(name, 0.0))
        for name, values in data.get("diagonal", {}).items()
    }
    return BlockDiagonal(layers, diagonals)


def save_layout(layout: MatrixLayout) -> StateDict:
    return {"bias": layout.has_bias, "unit": layout.bias_input}


def load_layout(module: str, data: StateDict) -> MatrixLayout:
    bias = child_name(module, "bias") if data["bias"] else None
    return MatrixLayout(child_name(module, "weight"), bias, bias_input=data["unit"])


def _save_factor(factor: Factor) -> Tensor | StateDict:
    if isinstance(factor, LowRankFactor):
        return {"roots": factor.root, "rest": factor.isotropic}
    return factor.dense()


def _load_factor(data: Tensor | StateDict) -> Factor:
    if isinstance(data, Tensor):
        return DenseFactor(data)
    return LowRankFactor(root=data["roots"], isotropic=data["rest"])
