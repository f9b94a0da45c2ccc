"""Exemplar-free class-incremental learning with a Gaussian for each class and drift compensation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avalanche_subspace.core.data.drawing import in_larger_batches, size_of, targets_of
from avalanche_subspace.core.data.features import last_layer_name
from avalanche_subspace.core.data.loaders import Forward, LoaderObjective
from avalanche_subspace.core.data.outputs import logits_of
from avalanche_subspace.core.endpoints import Endpoints
from avalanche_subspace.core.identity import WeightSample, refuse_unrelated, sample_of
from avalanche_subspace.core.isolation import private_randomness, replaced
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.state import StateDict, check_header, with_header
from avalanche_subspace.core.weights import Weights
from avalanche_subspace.heads.backbone import Backbone
from avalanche_subspace.heads.choosing import Chooser
from avalanche_subspace.heads.drift import Drift
from avalanche_subspace.heads.gaussians import Gaussians
from avalanche_subspace.heads.last_layer import gaussians_of, install
from avalanche_subspace.heads.masking import classes_in, masked_loss
from avalanche_subspace.heads.mixing import MixtureLosses
from avalanche_subspace.heads.random_features import RandomFeatures
from avalanche_subspace.methods.fading import check_half_life, decay
from avalanche_subspace.methods.online import StreamWindow, refuse_several_processes

# A function that runs the model on a batch, and that batch's labels.
LabelledPass = tuple[Callable[[], Any], Tensor]
# A task's change of the backbone stays if it raises the accuracy on that task's n samples by
# MIN_GAIN + 5 / n. The second term is there because the accuracy on trained samples is optimistic.
MIN_GAIN = 0.005
_FLATTERED_SAMPLES = 5
# A stream's drift is compensated in window after window, which distorts a class's own covariance. After
# _MAX_COMPENSATIONS, its share in the class's Gaussian is limited to _MAX_SHARE_WHEN_DISTORTED.
_MAX_COMPENSATIONS = 3
_MAX_SHARE_WHEN_DISTORTED = 0.1


class GaussianHead:
    """A Gaussian classifier for class-incremental learning that stores no samples.

    The *features* are the input of the last layer. After each task, the head keeps a Gaussian of each class's
    features. In evaluation mode the model then predicts the likeliest of the classes that it has seen, also
    when it is copied, saved or exported. On such a model, ``Consolidation`` and ``Protection`` regularise the
    features.

    The features still drift. The head fits that drift on the new task, by ridge regression from the features
    before its training to those after it, and transforms the old Gaussians by the fitted map. Without
    exemplars, a prior keeps the old classes near their place, and the map's error on held-out classes widens
    the shared covariance.

    Drift always costs the old classes something, so it must be worth it. ``update`` compares the Gaussians'
    accuracy on the new task under the trained backbone and under the one from before the task. If training
    has gained less than 0.5 + 500 / n points for n samples, it puts the earlier backbone back, under which
    all statistics are exact. It never does so in the first task, with exemplars, without ``carry``, or if
    the task has all old classes.

    On a stream without boundaries, call ``observe`` with each batch in place of ``update``. The head holds
    the batches of the open window, and treats that as a task when it ends. The model can be evaluated, saved
    or copied at any moment. It then first fits the open window too, which costs two passes over that window
    and has no effect on the training.

    Each class's covariance is a mixture of its own, of which the top 48 directions are kept, and the shared
    one. The share of its own covariance and the shrinkage of the shared one are chosen on training samples,
    which are held out of the statistics during that choice. For C classes and D features the head stores
    about 4 · D · (49 C + 2 D) bytes, in the model's own buffers.

    While the backbone stays as it is, the head also fits a linear classifier on M = min(16 D, 5120) random
    nonlinear features, and adds its logits. That takes 4 · M · (M + D + 2 C) more bytes. It is dropped for
    good if the held-out samples rule a gain out, once a drift is compensated, and past 400 classes. It is not
    used on a stream or with a half-life.

    In a state dict, the entries of a last ``nn.Linear`` hold the Gaussians' linear discriminant. So a loader
    that drops the Gaussians, as ``from_pretrained`` does, still gets a classifier of all the classes.

    The softmax of the predictions is calibrated by a temperature, which is chosen on the same samples. If the
    backbone has trained on those, it is overconfident all the same. ``novelty`` scores unknown classes.

    Related work: streaming LDA (Hayes and Kanan, 2020), FeCAM (Goswami et al., 2023), learnable drift
    compensation (Gomez-Villa et al., 2024), AdaGauss (Rypeść et al., 2024) and elastic feature consolidation
    (Magistri et al., 2024).

    Args:
        model: a classifier with one head. That may grow in place, or be replaced by a wider layer, to which
            the Gaussians move at the head's next call.
        layer: the name of its last layer, if that is not its last ``nn.Linear``.
        carry: whether to use drift compensation, which moves the old Gaussians along with the features.
        rollback: whether drift compensation may undo a task's change of the backbone, as described above.
        half_life: the number of later samples after which a sample counts half in its class's Gaussian, for
            classes that change. By default nothing fades. No class is ever dropped.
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
        rollback: bool = True,
        half_life: float | None = None,
        forward: Forward | None = None,
    ) -> None:
        check_half_life(half_life)
        self.weights = Weights.of(model)
        self.carry = carry
        self.rollback = rollback
        self.half_life = half_life
        self.forward = forward
        self.layer = last_layer_name(self.weights) if layer is None else layer
        module = self.weights.modules().get(self.layer)
        if module is None or isinstance(module, nn.Sequential):
            raise ValueError(
                f"layer={self.layer!r} must name the model's last layer, and no container of layers"
            )
        self.gaussians: Gaussians = install(module)
        self.chooser = Chooser()
        self.backbone = Backbone(self.weights, self.layer)
        self.gaussians.backbones.add(self.backbone)
        if self.gaussians.width:
            self.backbone.keep_copy()
        # The classes that ``loss`` has been given since the last update.
        self.training_classes: set[int] = set()
        self._compensations = 0
        self.window = StreamWindow()
        # The Gaussians' state without the open window, while that has any batches.
        self._before_window: StateDict | None = None
        # A function that gives the exemplars of a replay memory, for the fit of a window.
        self.exemplars: Callable[[], Iterable[LabelledPass]] = tuple
        # A sample of the weights that a loaded state belongs to, until it has been compared with the model.
        self._loaded_sample: WeightSample = {}

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy over only the classes that ``loss`` has been given in this task or window.

        The ``labels`` are class ids, or probabilities as from mixup.
        """
        self._check_model()
        self.gaussians.is_trained_for = True
        self.backbone.complete_copy()
        self.training_classes.update(classes_in(labels))
        return masked_loss(F.cross_entropy, logits_of(logits), labels, self.training_classes)

    def update(self, batches: Iterable[Any], exemplars: Iterable[Any] = ()) -> None:
        """Fit the Gaussians at the end of a task.

        Call it after anything that moves the weights, such as ``consolidate``.

        Args:
            batches: all of the task's batches, with their labels, and best without augmentation.
            exemplars: batches of old classes, if you have any. They help to fit the drift.
        """
        refuse_several_processes("GaussianHead.update")
        self.leave_stream()
        self.learn(self.labelled(batches), self.labelled(exemplars))
        self._begin_task()

    def observe(self, batch: Any) -> None:
        """Take note of a labelled batch of a stream without boundaries, after training on it.

        Call it after ``Consolidation.observe``, whose windows it follows.
        """
        refuse_several_processes("GaussianHead.observe")
        _checked_class_ids(targets_of(batch), size_of(batch))
        self.add_to_window([batch], size_of(batch), steps=1)
        if self.window.is_due:
            self.end_window()

    @torch.no_grad()
    def novelty(self, batch: Any) -> Tensor:
        """For each sample of a batch, a score that is higher the less it looks like any known class.

        The score is a relative Mahalanobis distance (Ren et al., 2021). Its scale depends on the model and
        changes with each update, so take a threshold from held-out samples, such as their 95th percentile.
        For a model that a plugin has trained, call ``GaussianHead(model).novelty(inputs)``.
        """
        self._check_model()
        self.gaussians.run_pending_fit()
        if not self.gaussians.width:
            raise ValueError("The Gaussian head knows no class yet. Call update or observe first.")
        run, _ = next(self.labelled([batch]))
        with torch.autocast(self.weights.device.type, enabled=False):
            return self.gaussians.novelty(self.features(run))

    def add_to_window(self, batches: Sequence[Any], samples: int, steps: int) -> None:
        self._check_model()
        if not self.window.has_begun:  # A wrong last layer is better found now than when the window ends.
            with torch.no_grad():
                self.features(next(self.labelled(batches))[0])
        if self._before_window is None:
            self._before_window = self.gaussians.state_dict()
        self.gaussians.is_trained_for = True
        self.window.add(batches, samples, steps)
        self.gaussians.pending_fit = self._fit_open_window

    def end_window(self) -> bool:
        """Learn the open window as a task, if there is one. Return whether the backbone was rolled back."""
        if not self.window.batches:
            return False
        try:
            is_rolled_back = self._learn_window()
        finally:  # A window whose training has diverged is dropped.
            self.window = self.window.following()
            self._before_window = None
            self.gaussians.pending_fit = None
        self._begin_task()
        return is_rolled_back

    def leave_stream(self) -> None:
        """End any open window, and go on with tasks whose boundaries are known."""
        self.end_window()
        self.window = StreamWindow()

    def _fit_open_window(self) -> None:
        """Let the Gaussians know the open window, without any effect on how it will end."""
        if not all(parameter.isfinite().all() for parameter in self.weights.trainable().values()):
            return  # The predictions will show the divergence, and the window's end will undo it.
        with (
            replaced(self, "chooser", self.chooser),
            replaced(self, "_compensations", self._compensations),
            replaced(self, "rollback", False),
            torch.inference_mode(False),
            torch.autocast(self.weights.device.type, enabled=False),
        ):
            self._learn_window()

    def _learn_window(self) -> bool:
        assert self._before_window is not None
        self.gaussians.load_state_dict(self._before_window, assign=True)
        with torch.no_grad(), private_randomness(0):
            objective = LoaderObjective(self.weights, self.window.batches, self.forward)
            batches = in_larger_batches(
                self.window.batches, lambda batch: [self.features(partial(objective.run, batch))]
            )
        return self.learn(self.labelled(batches), self.exemplars())

    def _begin_task(self) -> None:
        self.backbone.keep_copy()
        self.training_classes = set()

    def labelled(self, batches: Iterable[Any]) -> Iterator[LabelledPass]:
        for batch in batches:
            objective = LoaderObjective(self.weights, [batch], self.forward)
            yield partial(objective.run, batch), targets_of(batch)

    def state_dict(self) -> StateDict:
        """The state that the model's own state dict lacks. ``torch.load(weights_only=True)`` opens it."""
        data = {
            "earlier": self.backbone.earlier,
            "scores": self.chooser.scores,
            "scores_by_temperature": self.chooser.by_temperature,
            "mixture": vars(self.chooser.mixture),
            "training": sorted(self.training_classes),
            "compensations": self._compensations,
            "window": self.window.state_dict(),
            "before_window": self._before_window,
            "weight_sample": self._loaded_sample or sample_of(self.weights),
        }
        return with_header("GaussianHead", data)

    def state_without_samples(self) -> StateDict:
        """The state as if an open window had ended. The Gaussians know that window already."""
        layer = self.weights.modules().get(self.layer)
        was_replaced = layer is not None and gaussians_of(layer) is not self.gaussians
        self._check_model()
        if was_replaced and self.gaussians.width:
            raise ValueError(
                "The last layer had been replaced, so weights that were saved before this call lack the "
                "Gaussians' classifier. The new layer has it now. Save the weights and the state again."
            )
        self.gaussians.run_pending_fit()
        state = self.state_dict()
        has_drifted = self.backbone.earlier is None or self.backbone.change() is not None
        if self.window.batches:
            state |= {"window": self.window.following().state_dict(), "before_window": None, "training": []}
        if self.window.batches or not has_drifted:  # The saved weights are the Gaussians' own.
            state |= {"earlier": None, "is_earlier_live": True}
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore what ``state_dict`` returned."""
        check_header("GaussianHead", self, state)
        if state.get("is_earlier_live"):
            self.backbone.keep_copy()
        else:
            self.backbone.load_copy(state["earlier"])
        mixture = MixtureLosses(**state.get("mixture", {}))
        self.chooser = Chooser(state["scores"], state.get("scores_by_temperature"), mixture)
        self.training_classes = set(state["training"])
        self._compensations = state.get("compensations", 0)
        self.window = StreamWindow.from_state_dict(state.get("window"))
        self._before_window = state.get("before_window")
        self._loaded_sample = state.get("weight_sample", {})
        self.gaussians.pending_fit = self._fit_open_window if self.window.batches else None

    def _check_model(self) -> None:
        """Refuse a loaded state of another model, and move the Gaussians to a last layer that is new."""
        refuse_unrelated(self._loaded_sample, self.weights, "GaussianHead")
        self._loaded_sample = {}
        layer = self.weights.modules().get(self.layer)
        if layer is None:
            raise ValueError(
                f"The last layer {self.layer!r} has been removed, or replaced under another name"
            )
        if gaussians_of(layer) is not self.gaussians:
            install(layer, self.gaussians)

    @torch.no_grad()
    def learn(self, batches: Iterable[LabelledPass], exemplars: Iterable[LabelledPass]) -> bool:
        """Add the task's classes, and refit the Gaussians. Return whether the backbone was rolled back."""
        self._check_model()
        endpoints = self.backbone.change() if self.carry and self.gaussians.width else None
        if endpoints is not None and not all(p.isfinite().all() for p in endpoints.parameters.values()):
            endpoints.load_start()
            raise FloatingPointError(
                "GaussianHead has put the earlier backbone back, as training has diverged"
            )
        # The task under the trained backbone, and under the earlier one.
        trained, earlier = self.chooser.for_next_task(), self.chooser.for_next_task()
        (trained if endpoints is None else earlier).random_features = self._random_features()
        drift = Drift()
        may_roll_back = self.rollback
        with private_randomness(0):
            for run, labels in with_progress(batches, "Class statistics"):
                features = self.features(run)
                labels = _checked_class_ids(labels, len(features))
                trained.add(features, labels)
                if endpoints is not None:
                    earlier_features = self._earlier_features(endpoints, run)
                    drift.add(earlier_features, features, labels)
                    if may_roll_back:
                        earlier.add(earlier_features, labels)
            if not trained.new.each:
                raise ValueError("The data has no batches. A generator that training has used up is empty.")
            if endpoints is not None:
                for run, labels in exemplars:
                    drift.add_exemplars(
                        self._earlier_features(endpoints, run), self.features(run), labels.cpu()
                    )
                    may_roll_back = False
        old_classes = set(self.gaussians.class_ids.tolist())
        # A window at a boundary has the last task's classes too, though its training may well harm them.
        is_at_boundary = self.window.has_begun and trained.new.each.keys() > old_classes
        has_all_old_classes = trained.new.each.keys() >= old_classes and not is_at_boundary
        if endpoints is None or has_all_old_classes or not may_roll_back:
            self._adopt(trained, self._fitted(trained, drift if endpoints else None))
            self._compensations += endpoints is not None
            return False
        compensated, exact = self._fitted(trained, drift), self._fitted(earlier, None)
        gain = trained.accuracy(compensated) - earlier.accuracy(exact)
        if gain >= MIN_GAIN + _FLATTERED_SAMPLES / trained.new.total_count():
            self._adopt(trained, compensated)
            self._compensations += 1
            return False
        endpoints.load_start()
        self._adopt(earlier, exact)
        return True

    def _fitted(self, task: Chooser, drift: Drift | None) -> Gaussians:
        """New Gaussians for the task's classes and the old ones, which follow any ``drift``."""
        classes = self.gaussians.statistics()
        if self.half_life is not None:
            classes.fade(decay(task.sample_count, self.half_life))
        if drift is not None:
            drift.compensate(classes, is_stream=self.window.has_begun)
        is_distorted = self.window.has_begun and self._compensations + bool(drift) > _MAX_COMPENSATIONS
        return task.finish(classes, self.weights.device, _MAX_SHARE_WHEN_DISTORTED if is_distorted else 1.0)

    def _random_features(self) -> RandomFeatures | None:
        """The random features that the task's samples may be added to, under the earlier backbone."""
        # On a stream their cost would recur with every window and every evaluation.
        if self.window.has_begun or self.half_life is not None:
            return None
        if not self.gaussians.width:
            return RandomFeatures()
        current = self.gaussians.random_features
        if current is None or self.backbone.earlier is None:
            return None
        # Without drift compensation, the features under the earlier backbone are never computed.
        is_stale = not self.carry and self.backbone.change() is not None
        return None if is_stale else current.copy_for_update()

    def _adopt(self, task: Chooser, gaussians: Gaussians) -> None:
        self.gaussians.load_state_dict(gaussians.state_dict(), assign=True)
        self.chooser = task.for_next_task()

    def features(self, run: Callable[[], Any]) -> Tensor:
        """Run the model in evaluation mode, and return the last layer's input on the CPU."""
        with replaced(self.gaussians, "is_live", False):
            features = self.backbone.features(run)
        if self.gaussians.width and features.shape[1] != self.gaussians.means.shape[1]:
            raise ValueError(
                f"The last layer has been replaced by one with {features.shape[1]} inputs, and the Gaussians "
                f"have {self.gaussians.means.shape[1]}. It may gain outputs only."
            )
        if not features.isfinite().all():
            raise FloatingPointError("The features are not finite")
        return features.float().cpu()

    def _earlier_features(self, endpoints: Endpoints, run: Callable[[], Any]) -> Tensor:
        with endpoints.substituted({name: endpoints.start[name] for name in endpoints.changed}):
            return self.features(run)


def _checked_class_ids(labels: Any, count: int) -> Tensor:
    has_one_per_sample = isinstance(labels, Tensor) and labels.shape == (count,)
    if not has_one_per_sample or labels.is_floating_point() or labels.min() < 0:
        raise ValueError("The Gaussian head needs one class id for each sample")
    return labels.long().cpu()
