"""The suite's models. Each is a backbone and a linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_subspace.models import PretrainedText, PretrainedVision
from benchmarks.suite.data import ENCODER

WIDTH = 96
# Token ids are folded into so many embeddings, which keeps a text model small.
_VOCABULARY = 2003


def build(kind: str, sample: Tensor, outputs: int) -> nn.Sequential:
    """A model for batches like ``sample``."""
    backbone = _backbone(kind, sample)
    with torch.no_grad():
        features = backbone.eval()(sample).shape[1]
    return nn.Sequential(backbone, nn.Linear(features, outputs)).train()


def _backbone(kind: str, sample: Tensor) -> nn.Module:
    is_text = not sample.is_floating_point()
    if kind == "pretrained":
        return _short_minilm() if is_text else _short_resnet()
    if kind == "recurrent":
        return Recurrent(sample)
    reader = Reader(is_text)
    if kind == "cnn":
        return nn.Sequential(reader, *_convolutions(sample.shape[1], sample.shape[2]))
    layers: list[nn.Module] = [reader, MeanOverTokens() if is_text else nn.Flatten()]
    inputs = nn.Sequential(*layers)(sample).shape[1]
    for _ in range({"shallow": 1, "deep": 4}.get(kind, 2)):
        layers.append(nn.Linear(inputs, WIDTH))
        if kind in ("batchnorm", "layernorm"):
            layers.append(nn.BatchNorm1d(WIDTH) if kind == "batchnorm" else nn.LayerNorm(WIDTH))
        layers.append(nn.ReLU())
        inputs = WIDTH
    return nn.Sequential(*layers)


def _convolutions(channels: int, side: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in (16, 32):
        layers += [
            nn.Conv2d(channels, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        channels = width
    return [*layers, nn.Flatten(), nn.LazyLinear(WIDTH), nn.ReLU()]


class Reader(nn.Module):
    """Embeds tokens, halves and centres colour images, and passes anything else."""

    def __init__(self, is_text: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 48, padding_idx=0) if is_text else None

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is not None:
            return self.embedding(x % _VOCABULARY)
        return 4 * nn.functional.avg_pool2d(x, 2) - 2 if x.ndim == 4 and x.shape[1] == 3 else x


class MeanOverTokens(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 4 * x.mean(dim=1)


class Recurrent(nn.Module):
    """An LSTM or a GRU over the tokens of a text, the rows of an image, or the 16 sensors of a table."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.reader = Reader(not sample.is_floating_point())
        kind = nn.LSTM if torch.rand(()) < 0.5 else nn.GRU
        self.network = kind(self._sequence(sample).shape[2], 64, batch_first=True)

    def _sequence(self, x: Tensor) -> Tensor:
        x = self.reader(x)
        return x.transpose(1, 2).flatten(2) if x.ndim == 4 else x.reshape(len(x), 16, -1)

    def forward(self, x: Tensor) -> Tensor:
        states = self.network(self._sequence(x))[0]
        return torch.cat([states[:, -1], states.mean(dim=1)], dim=1)


def _short_minilm() -> nn.Module:
    """MiniLM's first two layers, on its frozen embeddings."""
    backbone: Any = PretrainedText(ENCODER).features
    backbone.network.encoder.layer = backbone.network.encoder.layer[:2]
    backbone.network.pooler = None
    backbone.network.embeddings.requires_grad_(False)
    return backbone


def _short_resnet() -> nn.Module:
    """ResNet-18's first two stages."""
    backbone: Any = PretrainedVision("resnet18.a1_in1k", image_size=32).features
    backbone.network.layer3 = backbone.network.layer4 = nn.Identity()
    return backbone
