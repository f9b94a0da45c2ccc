"""The network of Douillard et al., "DyTox" (CVPR 2022)."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.models.incremental import IncrementalNetwork, Outputs


class DyToxTransformer(IncrementalNetwork):
    """ConViT blocks, then one block in which each experience's token reads the patches for its own head.

    The defaults are those for CIFAR-100; ImageNet has ``image_size=224, patch_size=16``. It needs timm.

    Args:
        depth: the number of self-attention blocks.
        drop_path: the stochastic depth of the last block. It rises from 0 in the first.
    """

    def __init__(
        self,
        *,
        image_size: int = 32,
        patch_size: int = 4,
        width: int = 384,
        depth: int = 5,
        heads: int = 12,
        drop_path: float = 0.1,
    ) -> None:
        super().__init__()
        check_counts(image_size=image_size, patch_size=patch_size, width=width, depth=depth, heads=heads)
        check_range(0, 0.99, drop_path=drop_path)
        if width % heads or image_size % patch_size:
            raise ValueError("heads must divide width, and patch_size must divide image_size")
        if find_spec("timm") is None:
            raise ImportError('DyTox needs timm: install the extra, as in pip install ".[dytox]"')
        from timm.models.convit import Block

        patches = (image_size // patch_size) ** 2
        *rates, last_rate = torch.linspace(0, drop_path, depth + 1).tolist()
        self.patches = nn.Conv2d(3, width, patch_size, patch_size)
        self.positions = nn.Parameter(_small(torch.empty(patches, width)))
        blocks: list[Any] = [Block(width, heads, drop_path=rate) for rate in rates]
        self.blocks = nn.Sequential(*blocks)
        self.task_block: Any = Block(width, heads, drop_path=last_rate, use_gpsa=False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                _small(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for block in blocks:
            block.attn.local_init()
            # timm would build it in the first pass, and so change a buffer under a measurement.
            block.attn.rel_indices = block.attn.get_rel_indices(patches)
        self.tokens = nn.ParameterList()
        self.heads = nn.ModuleList()
        self.divergence_head: nn.Module | None = None

    def new_head(self, outputs: int) -> nn.Module:
        width = self.positions.shape[1]
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs)).to(self.positions)

    def class_parameters(self) -> Iterable[Tensor]:
        heads = [*self.heads, self.divergence_head or nn.Identity()]
        return [*self.tokens, *(parameter for head in heads for parameter in head.parameters())]

    def _add_block(self, classes: int) -> None:
        self.tokens.append(nn.Parameter(_small(torch.empty(self.positions.shape[1])).to(self.positions)))
        self.heads.append(self.new_head(classes))

    def _run(self, x: Tensor) -> Outputs:
        if not self.heads:
            return Outputs(x.new_empty(len(x), 0), x.new_empty(len(x), 0))
        patches = self.blocks(self.patches(x).flatten(2).transpose(1, 2) + self.positions)
        embeddings = self._read(patches)
        with torch.autocast(x.device.type, enabled=False):
            scores = [head(part) for head, part in zip(self.heads, embeddings.unbind(1), strict=True)]
        return Outputs(torch.cat(scores, dim=1), embeddings.flatten(1))

    def _read(self, patches: Tensor) -> Tensor:
        """All tokens in one pass, so that the patches' keys and values are computed once."""
        block, count = self.task_block, len(self.tokens)
        tokens = torch.stack(list(self.tokens)).expand(len(patches), -1, -1)
        inputs = block.norm1(torch.cat([tokens, patches], dim=1))
        queries, keys, values = (
            F.linear(rows, weight).unflatten(2, (block.attn.num_heads, -1)).transpose(1, 2)
            for rows, weight in zip(
                (inputs[:, :count], inputs, inputs), block.attn.qkv.weight.chunk(3), strict=True
            )
        )
        # A token sees itself and the patches, but no other token.
        visible = F.pad(torch.eye(count, device=patches.device), (0, patches.shape[1]), value=1).bool()
        read = F.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)
        tokens = tokens + block.drop_path(block.attn.proj(read))
        return tokens + block.drop_path(block.mlp(block.norm2(tokens)))


def _small(tensor: Tensor) -> Tensor:
    return nn.init.trunc_normal_(tensor, std=0.02)
