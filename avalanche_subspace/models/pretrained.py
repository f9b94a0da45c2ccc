"""Pretrained backbones from timm and transformers, under Avalanche's growing heads."""

from importlib import import_module
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.models.study import OneHead, TaskHeads

# Pixels must lie in [0, 1]. The margin allows for rounding in a benchmark's own resizing.
_MAX_PIXEL_VALUE = 1.001


def PretrainedVision(
    name: str,
    *,
    task_heads: bool = False,
    frozen: bool = False,
    image_size: int | None = None,
    normalize: bool = True,
) -> nn.Module:
    """A pretrained timm model that resizes and normalises its inputs itself. It takes images in [0, 1].

    Args:
        name: its name in timm, such as ``"resnet18.a1_in1k"``.
        task_heads: whether each task gets a head of its own, in place of one head that grows.
        frozen: whether only the heads are trained.
        image_size: the size that images are resized to. By default, the one that the model was trained on.
        normalize: whether images are normalised as in the pretraining. Several published protocols leave
            them in [0, 1].
    """
    network = _import_extra("timm").create_model(name, pretrained=True, num_classes=0)
    return _with_head(_Images(network, frozen, image_size, normalize), task_heads)


def PretrainedText(name: str, *, task_heads: bool = False, frozen: bool = False) -> nn.Module:
    """A transformers encoder, whose features are the mean over a text's tokens. It takes padded token ids.

    ``name`` is its name on Hugging Face, or a folder. The other arguments are as for ``PretrainedVision``.
    """
    transformers = _import_extra("transformers")
    network = transformers.AutoModel.from_pretrained(name, use_kernels=False, dtype=torch.float32)
    if network.config.pad_token_id is None:
        raise ValueError(f"{name} has no padding token. Choose an encoder, such as a BERT.")
    return _with_head(_Texts(network.train(), frozen), task_heads)


def _import_extra(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {name}: install avalanche-subspace with the extra [huggingface]"
        ) from error


class _Backbone(nn.Module):
    """A pretrained network that maps inputs to ``size`` features."""

    size: int

    def __init__(self, network: Any, frozen: bool) -> None:
        super().__init__()
        self.network: Any = network.requires_grad_(not frozen)
        self._frozen = frozen
        self.train()

    def train(self, mode: bool = True) -> Self:
        # A frozen backbone stays in evaluation mode, so that its BatchNorm statistics do not change either.
        return super().train(mode and not self._frozen)


class _Images(_Backbone):
    mean: Tensor
    deviation: Tensor
    _has_checked_range = False

    def __init__(self, network: Any, frozen: bool, image_size: int | None, normalize: bool) -> None:
        super().__init__(network, frozen)
        config = network.pretrained_cfg
        self.size = getattr(network, "head_hidden_size", network.num_features)
        self._image_size = image_size or config["input_size"][-1]
        self._mode = config["interpolation"]
        mean, deviation = torch.tensor([config["mean"], config["std"]])[:, :, None, None]
        self.register_buffer("mean", mean.clone() if normalize else torch.zeros_like(mean))
        self.register_buffer("deviation", deviation.clone() if normalize else torch.ones_like(deviation))

    def forward(self, x: Tensor) -> Tensor:
        # On an accelerator this check forces a synchronisation, so only the first batch gets it there.
        if (x.is_cpu or not self._has_checked_range) and (x.min() < 0 or x.max() > _MAX_PIXEL_VALUE):
            raise ValueError(
                "PretrainedVision normalises images itself, so the benchmark must leave them in [0, 1]"
            )
        self._has_checked_range = True
        x = F.interpolate(x, self._image_size, mode=self._mode, antialias=True)
        return self.network((x - self.mean) / self.deviation)


class _Texts(_Backbone):
    def __init__(self, network: Any, frozen: bool) -> None:
        super().__init__(network, frozen)
        self.size = network.config.hidden_size

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != self.network.config.pad_token_id
        # Positions that are padding in the whole batch are dropped, which saves their computation.
        used = mask.any(dim=0)
        tokens = tokens[:, used]
        mask = mask[:, used]
        states = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def _with_head(backbone: _Backbone, task_heads: bool) -> nn.Module:
    return TaskHeads(backbone, backbone.size) if task_heads else OneHead(backbone, backbone.size, None)
