"""A Gaussian for each class, as a module that takes the place of a model's last layer in evaluation."""

from typing import Any

import torch
from torch import Tensor, nn

from avalanche_subspace.core.tensors import at_least_float32
from avalanche_subspace.heads.moments import Classes, OfClass
from avalanche_subspace.heads.scoring import StatisticsHead, by_class_id

_BUFFERS = ("class_ids", "counts", "means", "rows", "rests", "lengths", "covariance", "whitening", "settings")
# Hooks are numbered anew in each process, so a stored one must not have such a number.
_HOOK_KEY = -2


class Gaussians(StatisticsHead):
    """A class's covariance is (1 − share)·S + share·(rowsᵀ·rows + rest·S), where S is the shrunk shared one.

    ``rows`` are orthogonal once they are whitened, and then have the squared ``lengths``. So the Woodbury
    identity gives the likelihoods. ``settings`` has the shrinkage and the share.
    """

    class_ids: Tensor
    counts: Tensor
    means: Tensor
    rows: Tensor
    rests: Tensor
    lengths: Tensor
    covariance: Tensor
    whitening: Tensor
    settings: Tensor
    # Set once training has used the head's loss. A stored model may lack it.
    is_trained_for = False

    def __init__(self) -> None:
        super().__init__()
        for name in _BUFFERS:
            self.register_buffer(name, torch.zeros(0))
        self.width, self.is_live = 0, True

    @property
    def is_in_use(self) -> bool:
        """Whether the model is being trained for these Gaussians, or already predicts with them."""
        return self.is_trained_for or self.width > 0

    def forward(self, features: Tensor) -> Tensor:
        """For each class that it has, the log-likelihood but for a term that is the same for all."""
        with torch.autocast(features.device.type, enabled=False):
            share, centre, whitening = (
                at_least_float32(self.settings[1]),
                at_least_float32(self.means).mean(dim=0),
                at_least_float32(self.whitening),
            )
            x, means = (
                (at_least_float32(each).to(centre) - centre) @ whitening for each in (features, self.means)
            )
            flat = (1 - share + share * self.rests).clamp(min=1e-6)
            squares = x.square().sum(dim=1, keepdim=True)
            distances = squares - 2 * x @ means.T + means.square().sum(dim=1)
            rows = at_least_float32(self.rows)
            along = (
                torch.einsum("nd,crd->ncr", x @ whitening.T, rows)
                - (rows @ (means @ whitening.T)[:, :, None])[:, :, 0]
            )
            variances = flat[:, None] + share * self.lengths
            distances = (distances - share * (along.square() / variances).sum(dim=2)) / flat
            volumes = len(whitening) * flat.log() + (variances / flat[:, None]).log().sum(dim=1)
            return (squares - distances - volumes) / 2

    def classes(self) -> Classes:
        """What ``set`` was given."""
        if not len(self.class_ids):
            return Classes()
        covariance, counts = self.covariance.cpu().double(), self.counts.tolist()
        parts = zip(
            self.class_ids.tolist(),
            counts,
            self.means.cpu(),
            self.rows.cpu(),
            self.rests.tolist(),
            strict=True,
        )
        return Classes(
            {
                label: OfClass(
                    count,
                    mean.float(),
                    rows.float() * count**0.5,
                    rest * count * covariance.trace().item() * (count > 1),
                )
                for label, count, mean, rows, rest in parts
            },
            covariance * sum(counts),
        )

    def set(self, classes: Classes, shrinkage: float, share: float, device: torch.device) -> None:
        """A class of one sample has the shared covariance."""
        labels, every = zip(*sorted(classes.each.items()), strict=True)
        counts, means = torch.tensor([own.count for own in every]), torch.stack([own.mean for own in every])
        covariance = classes.scatter / counts.sum()
        # Without any spread inside the classes, only the nearest mean can be told.
        spread = covariance.diagonal().mean().item()
        least = 1e-6 * means.var(dim=0, correction=0).mean().item() or 1.0
        values, vectors = torch.linalg.eigh(covariance)
        shrunk = (1 - shrinkage) * values.clamp(min=0) + shrinkage * spread + least
        whitening = (vectors * shrunk.rsqrt()).float()
        for own in every:
            own.truncate()
        rows = torch.zeros(len(every), max(len(own.rows) for own in every), len(whitening))
        lengths = torch.zeros(rows.shape[:2])
        for index, own in enumerate(every):
            white = (own.rows @ whitening).double()
            squares, turns = torch.linalg.eigh(white @ white.T / own.count)
            lengths[index, : len(turns)] = squares.clamp(min=0)
            rows[index, : len(turns)] = turns.T.float() @ own.rows / own.count**0.5
        rests = [
            own.rest / own.count / (len(whitening) * spread or 1) if own.count > 1 else 1.0 for own in every
        ]
        values = (
            torch.tensor(labels),
            counts,
            means,
            rows,
            torch.tensor(rests),
            lengths,
            covariance.float(),
            whitening,
        )
        for name, value in zip(_BUFFERS, (*values, torch.tensor([shrinkage, share])), strict=True):
            setattr(self, name, value.to(device))
        self.width = labels[-1] + 1

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        for name in (name for name in _BUFFERS if prefix + name in state):
            setattr(self, name, torch.empty_like(state[prefix + name], device=self.means.device))
        super()._load_from_state_dict(state, prefix, *arguments)
        self.width = 1 + max(self.class_ids.tolist(), default=-1)


def install(layer: nn.Module) -> Gaussians:
    if not isinstance(getattr(layer, "gaussians", None), Gaussians):
        layer.gaussians = Gaussians().to(next((p.device for p in layer.parameters()), None))
        layer._forward_hooks[_HOOK_KEY] = predict
    assert isinstance(layer.gaussians, Gaussians)
    return layer.gaussians


def predict(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor | None:
    """The last layer's forward hook. Stored models name it."""
    gaussians = layer.gaussians
    if layer.training or not (gaussians.is_live and gaussians.width):
        return None
    return by_class_id(
        gaussians(inputs[0].flatten(1)), gaussians.class_ids, max(gaussians.width, logits.shape[1])
    )
