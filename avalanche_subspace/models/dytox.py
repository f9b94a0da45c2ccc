"""The network of Douillard et al., "DyTox" (CVPR 2022)."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.models.incremental import IncrementalNetwork, Outputs

# The standard deviation of the published model's initial linear weights, position embedding and tokens.
_INIT_STD = 0.02


class DyToxTransformer(IncrementalNetwork):
    """DyTox's vision transformer, with a task token and a head for each experience. It needs timm.

    ConViT blocks encode the patches. In a final task-attention block, each task token attends to the patches,
    and gives the embedding for its own head. The defaults are those for CIFAR-100; ImageNet has
    ``image_size=224, patch_size=16``.

    Args:
        depth: the number of self-attention blocks.
        drop_path: the stochastic depth rate of the last block. It rises linearly from 0 in the first.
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

        patch_count = (image_size // patch_size) ** 2
        *rates, last_rate = torch.linspace(0, drop_path, depth + 1).tolist()
        self.patches = nn.Conv2d(3, width, patch_size, patch_size)
        self.positions = nn.Parameter(_init_truncated_normal(torch.empty(patch_count, width)))
        blocks: list[Any] = [Block(width, heads, drop_path=rate) for rate in rates]
        self.blocks = nn.Sequential(*blocks)
        self.task_block: Any = Block(width, heads, drop_path=last_rate, use_gpsa=False)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                _init_truncated_normal(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for block in blocks:
            block.attn.local_init()
            # timm would build these in the first forward pass, which may be part of a measurement. Its older
            # versions keep them in a plain attribute, which would stay behind when the model moves to a GPU.
            offsets = block.attn.get_rel_indices(patch_count)
            del block.attn.rel_indices
            block.attn.register_buffer("rel_indices", offsets, persistent=False)
        self.tokens = nn.ParameterList()
        self.heads = nn.ModuleList()
        self.divergence_head: nn.Module | None = None

    def new_head(self, outputs: int) -> nn.Module:
        width = self.positions.shape[1]
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs)).to(self.positions)

    def class_parameters(self) -> Iterable[Tensor]:
        parameters = [*self.tokens, *self.heads.parameters()]
        if self.divergence_head is not None:
            parameters += self.divergence_head.parameters()
        return parameters

    def _add_block(self, classes: int) -> None:
        token = _init_truncated_normal(torch.empty(self.positions.shape[1]))
        self.tokens.append(nn.Parameter(token.to(self.positions)))
        self.heads.append(self.new_head(classes))

    def _run(self, x: Tensor) -> Outputs:
        if not self.heads:
            return Outputs(x.new_empty(len(x), 0), x.new_empty(len(x), 0))
        patches = self.blocks(self.patches(x).flatten(2).transpose(1, 2) + self.positions)
        embeddings = self._task_attention(patches)
        with torch.autocast(x.device.type, enabled=False):
            scores = [head(part) for head, part in zip(self.heads, embeddings.unbind(1), strict=True)]
        return Outputs(torch.cat(scores, dim=1), embeddings.flatten(1))

    def _task_attention(self, patches: Tensor) -> Tensor:
        """Each task token's embedding, in one pass so that the patches' keys and values are computed once."""
        block = self.task_block
        token_count = len(self.tokens)
        tokens = torch.stack(list(self.tokens)).expand(len(patches), -1, -1)
        inputs = block.norm1(torch.cat([tokens, patches], dim=1))

        def project(rows: Tensor, weight: Tensor) -> Tensor:
            return F.linear(rows, weight).unflatten(2, (block.attn.num_heads, -1)).transpose(1, 2)

        token_inputs = inputs[:, :token_count]
        query_weight, key_weight, value_weight = block.attn.qkv.weight.chunk(3)
        queries = project(token_inputs, query_weight)
        keys = project(inputs, key_weight)
        values = project(inputs, value_weight)
        # A token attends to itself and the patches, but to no other token.
        mask = F.pad(torch.eye(token_count, device=patches.device), (0, patches.shape[1]), value=1).bool()
        attended = F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
        tokens = tokens + block.drop_path(block.attn.proj(attended))
        return tokens + block.drop_path(block.mlp(block.norm2(tokens)))


def _init_truncated_normal(tensor: Tensor) -> Tensor:
    return nn.init.trunc_normal_(tensor, std=_INIT_STD)
