"""New classes on one head, with no stored sample: a Gaussian for each class, carried along as the features
move.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.data.drawing import targets_of
from avalanche_subspace.core.data.features import captured_features, last_layer_name
from avalanche_subspace.core.data.loaders import Forward, LoaderObjective
from avalanche_subspace.core.data.outputs import MASKED_LOGIT, logits_of
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.isolation import evaluation_mode, private_randomness, replaced
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.state import STATE_VERSION, StateDict, check_version
from avalanche_subspace.core.weights import Weights, matches
from avalanche_subspace.heads.choosing import Chooser
from avalanche_subspace.heads.gaussians import Gaussians, install
from avalanche_subspace.heads.moments import Drift

# A function that runs the model on a batch, and that batch's labels.
Labelled = tuple[Callable[[], Any], Tensor]


class GaussianHead:
    """Tell new classes from old ones on one head, with no stored sample.

    The *features* are the input of the last layer. After each task, the head keeps a Gaussian of each class's
    features. In evaluation mode the model then predicts the likeliest of the classes that it has seen, also
    when it is copied, saved or exported. ``Consolidation`` and ``Protection`` hold the features of such a
    model.

    The drift that remains is fitted on the new task, by ridge regression from the features before its
    training to those after it, and the old Gaussians are carried through that map. Each class mixes its own
    covariance, of which the top 48 directions are kept, with the shared one. That share and the shrinkage are
    chosen on training samples that are held out of the statistics meanwhile. For C classes and D features it
    stores about 4 · D · (49 C + 2 D) bytes, in the model's own buffers. Kin are streaming LDA (Hayes and
    Kanan, 2020), FeCAM (Goswami et al., 2023), learnable drift compensation (Gomez-Villa et al., 2024),
    AdaGauss (Rypeść et al., 2024) and elastic feature consolidation (Magistri et al., 2024).

    Args:
        model: a classifier with one head, which may grow.
        layer: the name of its last layer, if that is not its last ``nn.Linear``.
        carry: whether the Gaussians follow the drift.
        forward: as for ``Curvature``.

    Examples:
        >>> head = GaussianHead(model)
        >>> for loader in tasks:
        ...     for x, y in loader:
        ...         optimizer.zero_grad()
        ...         head.loss(model.train()(x), y).backward()
        ...         optimizer.step()
        ...     head.update(loader)
        >>> predictions = model.eval()(x).argmax(dim=1)
    """

    def __init__(
        self,
        model: nn.Module | Weights,
        *,
        layer: str | None = None,
        carry: bool = True,
        forward: Forward | None = None,
    ) -> None:
        self.weights, self.carry, self._forward = Weights.of(model), carry, forward
        self.layer = last_layer_name(self.weights) if layer is None else layer
        if isinstance(module := self.weights.modules().get(self.layer), nn.Sequential | None):
            raise ValueError(
                f"layer={self.layer!r} must name the model's last layer, and no container of layers"
            )
        self.gaussians: Gaussians = install(module)
        self.chooser = Chooser()
        self.earlier = self.backbone() if self.gaussians.width else None
        self._training: set[int] = set()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy among the classes that it has been given since the last ``update``."""
        self.gaussians.is_trained_for = True
        self._training.update(labels.unique().tolist())
        return F.cross_entropy(among(logits_of(logits), self._training), labels)

    def update(self, batches: Iterable[Any], exemplars: Iterable[Any] = ()) -> None:
        """End a task. Call it after anything that moves the weights, such as ``consolidate``.

        Args:
            batches: all of the task's batches, with their labels, and best without augmentation.
            exemplars: batches of old classes, if you have any. They help to fit the drift.
        """
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise ValueError(
                "GaussianHead.update needs all of a task's data, so it works in one process only"
            )

        def labelled(data: Iterable[Any]) -> Iterator[Labelled]:
            for batch in data:
                objective = LoaderObjective(self.weights, [batch], self._forward)
                yield lambda objective=objective, batch=batch: objective.run(batch), targets_of(batch)  # type: ignore[misc]

        self.learn(labelled(batches), labelled(exemplars))
        self.earlier, self._training = self.backbone(), set()

    def state_dict(self) -> StateDict:
        """What the model's own state dict lacks. ``torch.load(weights_only=True)`` opens it."""
        data = {"earlier": self.earlier, "scores": self.chooser.scores, "training": sorted(self._training)}
        return {"version": STATE_VERSION, "method": "GaussianHead", **data}

    def load_state_dict(self, state: StateDict) -> None:
        if state.get("method") != "GaussianHead":
            raise ValueError("This is not the state_dict() of a GaussianHead")
        check_version(self, state["version"])
        self.earlier, self.chooser.scores, self._training = (
            state["earlier"],
            state["scores"],
            set(state["training"]),
        )

    def backbone(self) -> dict[str, Tensor]:
        """A copy of what the features depend on, without frozen weights."""
        live = self.weights.trainable() | self.weights.buffers()
        return {
            name: tensor.detach().clone()
            for name, tensor in live.items()
            if self.layer and not matches(name, self.layer)
        }

    @torch.no_grad()
    def learn(self, batches: Iterable[Labelled], exemplars: Iterable[Labelled]) -> None:
        classes, drift, chooser = self.gaussians.classes(), Drift(), Chooser(self.chooser.scores)
        moved = self._drift_endpoints() if classes.each else None
        with private_randomness(0):
            for run, labels in with_progress(batches, "Class statistics"):
                chooser.add(after := self.features(run), _as_classes(labels, len(after)))
                if moved:
                    drift.add(self._earlier_features(moved, run), after)
            if not chooser.new.each:
                raise ValueError("The data has no batches. A generator that training has used up is empty.")
            if moved:
                for run, _ in exemplars:
                    drift.add(self._earlier_features(moved, run), self.features(run))
        if moved:
            classes.carry(*drift.solved())
        shrinkage, share = chooser.finish(classes)
        self.gaussians.set(classes, shrinkage, share, self.weights.device)
        self.chooser = Chooser(chooser.scores)

    def features(self, run: Callable[[], Any]) -> Tensor:
        """They are on the CPU. It also checks that the layer is the last."""
        outputs: list[Tensor] = []
        layer = self.weights.modules()[self.layer]
        with (
            layer.register_forward_hook(lambda *call: outputs.append(call[2])),
            evaluation_mode(self.weights.model),
            replaced(self.gaussians, "is_live", False),
            captured_features(layer) as found,
        ):
            logits = logits_of(run())
        if (
            len(found) != 1
            or not isinstance(logits, Tensor)
            or logits.ndim != 2
            or logits.shape != outputs[0].shape
            or not torch.equal(logits.argmax(dim=1), outputs[0].argmax(dim=1))
        ):
            raise ValueError(
                f"{self.layer or 'The model'} does not give one row of class scores for each sample, as "
                f"the model's last "
                "step. Name the last layer with layer=."
            )
        if not found[0].isfinite().all():
            raise FloatingPointError("The features are not finite")
        return found[0].float().cpu()

    def _drift_endpoints(self) -> Endpoints | None:
        """The weights that the Gaussians were fitted at and the present ones, if there is drift to follow."""
        if not self.carry:
            return None
        if self.earlier is None:
            raise ValueError(
                "The weights that the Gaussians belong to are not known. Load the head's state_dict() too."
            )
        endpoints = Endpoints(self.weights, start=self.earlier)
        return endpoints if endpoints.changed else None

    def _earlier_features(self, endpoints: Endpoints, run: Callable[[], Any]) -> Tensor:
        with endpoints.substituted({name: endpoints.start[name] for name in endpoints.changed}):
            return self.features(run)


def among(logits: Tensor, classes: Iterable[int]) -> Tensor:
    """Every other class is out of the running, so that training does not push it away."""
    ids = torch.tensor(sorted(classes), device=logits.device)
    return logits.masked_fill(
        ~torch.isin(torch.arange(logits.shape[1], device=logits.device), ids), MASKED_LOGIT
    )


def _as_classes(labels: Any, count: int) -> Tensor:
    if not (
        isinstance(labels, Tensor)
        and labels.shape == (count,)
        and not labels.is_floating_point()
        and labels.min() >= 0
    ):
        raise ValueError("The Gaussian head needs one class id for each sample")
    return labels.long().cpu()
