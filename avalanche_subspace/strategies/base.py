"""The loop that PODNet, AANet and DyTox share: train with a teacher, herd, finetune on the memory."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils.utils import concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.evaluation import default_evaluator
from torch import Tensor, nn

from avalanche_subspace.core import mutation
from avalanche_subspace.core.checks import check_choice, check_counts
from avalanche_subspace.core.isolation import derived_seed, evaluation_mode, private_randomness
from avalanche_subspace.core.precision import fast_dtype
from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.core.tensors import flatten
from avalanche_subspace.hosts.avalanche.faults import request_final_evaluation
from avalanche_subspace.hosts.avalanche.labels import class_ids
from avalanche_subspace.hosts.avalanche.strategy import position, process_group_of, publish
from avalanche_subspace.models.incremental import IncrementalNetwork, Outputs
from avalanche_subspace.strategies.epochs import AfterTrainingExp, ResumableStrategy, without_gradients
from avalanche_subspace.strategies.herding import class_means, cosines_to_means, herd
from avalanche_subspace.strategies.loading import Batches


class ExemplarStrategy(ResumableStrategy):
    """What PODNet, AANet and DyTox share. Each experience must bring new class ids only.

    The model is copied as the teacher, and its head gains a block. It trains on the new data and the memory,
    herds the new exemplars, and finetunes its head on the memory. The finetune calls no plugins. If a plugin
    then moves the weights, as EOPC does, the exemplars are herded again. The Hessian that plugins see is
    that of the classification loss, without distillation.

    Unlike the code of Wen et al., this jitters brightness once, mirrors no test image, imprints proxies
    from plain images, and has no MixUp. The arguments are Avalanche's usual ones, and these.

    Args:
        first_epochs: the epochs of the first experience, by default ``train_epochs``.
        finetune_epochs: the epochs on the memory alone that end each later experience.
        exemplars_per_class: what the memory keeps of each class.
        mem_size: if given, the memory is this many samples in all instead, shared evenly.
        evaluation: what ``eval`` predicts with: the ``"classifier"``, or the exemplars'
            ``"nearest_mean"``. The other's scores are in ``other_outputs``.
        mixed_precision: whether a float32 network trains in bfloat16, on hardware that gains from it.
            The first pass settles that in ``precision``, which a checkpoint keeps.
        num_workers: loader processes, for data that is read sample by sample.
    """

    _NETWORK: ClassVar[type[IncrementalNetwork]]
    _HERDS_AUGMENTED: ClassVar[bool] = False

    def __init__(
        self,
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        first_epochs: int | None = None,
        finetune_epochs: int = 20,
        exemplars_per_class: int = 20,
        mem_size: int | None = None,
        evaluation: Literal["classifier", "nearest_mean"] = "classifier",
        mixed_precision: bool = True,
        num_workers: int = 0,
        train_mb_size: int = 128,
        train_epochs: int = 1,
        eval_mb_size: int = 256,
        device: str | torch.device = "cpu",
        plugins: Sequence[SupervisedPlugin] | None = None,
        evaluator: EvaluationPlugin | Callable[[], EvaluationPlugin] = default_evaluator,
        eval_every: int = -1,
        peval_mode: Literal["epoch", "iteration"] = "epoch",
    ) -> None:
        if not isinstance(model, self._NETWORK):
            raise TypeError(
                f"{type(self).__name__} needs a {self._NETWORK.__name__}, not a {type(model).__name__}"
            )
        first_epochs = train_epochs if first_epochs is None else first_epochs
        check_counts(train_epochs=train_epochs, first_epochs=first_epochs)
        check_counts(exemplars_per_class=exemplars_per_class, mem_size=1 if mem_size is None else mem_size)
        check_counts(0, finetune_epochs=finetune_epochs, num_workers=num_workers)
        check_choice("evaluation", evaluation, ("classifier", "nearest_mean"))
        super().__init__(
            model=model,
            optimizer=optimizer,
            train_mb_size=train_mb_size,
            train_epochs=train_epochs,
            eval_mb_size=eval_mb_size,
            device=device,
            plugins=plugins,
            evaluator=evaluator,
            eval_every=eval_every,
            peval_mode=peval_mode,
        )
        self.first_epochs, self.finetune_epochs = first_epochs, finetune_epochs
        self.evaluation, self.mixed_precision, self.num_workers = evaluation, mixed_precision, num_workers
        self.exemplars_per_class, self.mem_size = exemplars_per_class, mem_size
        self.precision: str | None = None
        self.teacher: Any = None
        self.other_outputs: dict[str, Tensor] = {}
        # For each experience, its data set and each class's exemplars in it, best first.
        self._exemplars: list[tuple[Any, dict[int, list[int]]]] = []
        self._class_means: Tensor | None = None
        self._outputs: Outputs | None = None

    def replay_memory(self) -> Any:
        """The exemplars, with their training transforms."""
        return concat_datasets(
            [
                data.subset([i for rows in picks.values() for i in rows]).train()
                for data, picks in self._exemplars
            ]
        )

    def features_and_logits(self, x: Tensor, task_labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._run_fast(self.model, x)
        return outputs.features, self.model.by_class_id(outputs.scores)

    def forward(self) -> Tensor:
        if self.is_training and self.model.training:
            self._outputs = self._run_fast(self.model, self.mb_x)
            return self.model.by_class_id(self._outputs.scores)
        # Evaluation and curvature keep their precision.
        outputs = self.model(self.mb_x, details=True)
        logits = {"classifier": self.model.logits(outputs)}
        if self.is_training:
            return logits["classifier"]
        logits["nearest_mean"] = self.model.by_class_id(
            cosines_to_means(outputs.features, self._class_means, len(self.model.class_ids))
        )
        main, self.other_outputs = logits.pop(self.evaluation), logits
        return main

    def criterion(self) -> Tensor:
        """The classification loss. Distillation is added later, as a plugin's penalty would be."""
        if not self.is_training:
            return F.cross_entropy(self.mb_output, self.mb_y)
        return self._classification(self.mb_output[:, self.model.class_ids], self.model.columns(self.mb_y))

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        super().train_dataset_adaptation(**kwargs)
        if self._exemplars:
            self.adapted_dataset = self.adapted_dataset.concat(self.replay_memory())

    def make_train_dataloader(self, num_workers: int | None = None, **kwargs: Any) -> None:
        self.dataloader = self._batches(self.adapted_dataset, shuffle=True)
        if num_workers is not None:
            self.dataloader.workers = num_workers

    def make_eval_dataloader(self, num_workers: int | None = None, **kwargs: Any) -> None:
        self.dataloader = self._batches(self.adapted_dataset)
        if num_workers is not None:
            self.dataloader.workers = num_workers

    def check_model_and_optimizer(self, **kwargs: Any) -> None:
        self.model.zero_grad()
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False) if self._exemplars else None
        self.make_optimizer()
        self.model = self.model_adaptation()
        if self.teacher is not None:
            self._prepare_new_classes()
        self.make_optimizer(reset_optimizer_state=True, remove_params=True)

    def model_adaptation(self, model: Any = None) -> Any:
        yielded = SimpleNamespace(classes_in_this_experience=class_ids(self.experience.dataset))
        (model := self.model if model is None else model).adaptation(yielded)
        return model.to(self.device)

    # What a strategy defines.

    def _prepare_new_classes(self) -> None:
        """From the second experience on, once the head has grown."""
        raise NotImplementedError

    def _classification(self, scores: Tensor, columns: Tensor) -> Tensor:
        raise NotImplementedError

    def _distillation(self, outputs: Outputs, teacher: Outputs, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def _learning_rate(self, peak: float) -> float:
        raise NotImplementedError

    def _fixed_in_training(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def _finetuned(self) -> Iterable[Tensor]:
        raise NotImplementedError

    # The loop.

    @property
    def main_epochs(self) -> int:
        return self.first_epochs if self.teacher is None else self.train_epochs

    def epoch_count(self) -> int:
        return self.main_epochs + (0 if self.teacher is None else self.finetune_epochs)

    def _begin_experience(self, classes: list[int], **kwargs: Any) -> None:
        if repeated := sorted(set(classes) & set(self.model.class_ids.tolist())):
            raise ValueError(
                f"{type(self).__name__} is class-incremental, and the model has learned class {repeated[0]} "
                "before. Each experience must bring new class ids only."
            )
        if self.mem_size is not None and self.mem_size < (count := len(self.model.class_ids) + len(classes)):
            raise ValueError(f"mem_size={self.mem_size} cannot hold one sample of each of {count} classes")
        super()._begin_experience(classes, **kwargs)

    def _run_epoch(self, **kwargs: Any) -> None:
        if self.epochs_done >= self.main_epochs:
            self._finetune_epoch()
            return
        if not self.dataloader:
            self.make_train_dataloader(**kwargs)
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate(group.setdefault("initial_lr", group["lr"]))
        with without_gradients(self._fixed_in_training()):
            self._before_training_epoch(**kwargs)
            if not self._stop_training:
                self.training_epoch(**kwargs)
                self._after_training_epoch(**kwargs)
        if self._stop_training:
            self._stop_training, self.epochs_done = False, self.main_epochs - 1
        if self.epochs_done == self.main_epochs - 1:
            self._end_main_phase()

    def _before_backward(self, **kwargs: Any) -> None:
        outputs, self._outputs = self._outputs, None
        if self.teacher is not None and outputs is not None:
            # With several processes, the outputs are those of this one's rows.
            self.loss += process_group_of(self).sharded_mean(
                self.model, partial(self._distil, outputs), self.mb_x, self.mb_y
            )
        super()._before_backward(**kwargs)

    def _distil(self, outputs: Outputs, x: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            teacher = self._run_fast(self.teacher, x)
        return self._distillation(outputs, teacher, labels)

    def _end_main_phase(self) -> None:
        self._exemplars.append((self.experience.dataset, {}))
        self._herd()
        self.optimizer.state.clear()

    def _finetune_epoch(self) -> None:
        """Without plugins' hooks, like the second stage of Avalanche's BiC."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.finetune_lr
        tuned, losses = set(map(id, self._finetuned())), []
        with without_gradients(p for p in self.model.parameters() if id(p) not in tuned):
            for x, labels, *_ in self._batches(self.replay_memory(), shuffle=True):
                self.optimizer.zero_grad()
                scores = process_group_of(self).run_sharded(
                    self.model, lambda rows: self._run_fast(self.model, rows).scores, x
                )
                self.loss = self._classification(scores, self.model.columns(labels))
                self.backward()
                self.optimizer_step()
                losses.append(self.loss.detach())
        mutation.allow(self._finetuned())
        step = (self.clock.train_exp_counter - 1) * self.finetune_epochs + self.epochs_done - self.main_epochs
        publish(self, self, {"Finetune/loss": torch.stack(losses).mean().item()}, step)

    def _end_experience(self, **kwargs: Any) -> None:
        weights = flatten(self.model.parameters())

        def follow_the_weights() -> None:
            if not torch.equal(weights, flatten(self.model.parameters())):
                self._herd()
            self._compute_class_means()

        # After the user's plugins, of which EOPC moves the weights, and before any evaluation.
        request_final_evaluation(self)
        hook = AfterTrainingExp(follow_the_weights)
        self.plugins.insert(self.plugins.index(self.evaluator), hook)
        try:
            super()._end_experience(**kwargs)
        finally:
            self.plugins.remove(hook)
        self.teacher = None

    def _train_cleanup(self) -> None:
        loader = self.dataloader
        super()._train_cleanup()
        # Ours is made anew on resuming, but a plugin's is not.
        if self._classes_in_progress and not isinstance(loader, Batches):
            self.dataloader = loader

    def _eval_cleanup(self) -> None:
        super()._eval_cleanup()
        self.other_outputs = {}

    # Features and exemplars.

    def _run_fast(self, model: Any, x: Tensor) -> Outputs:
        if self.precision is None:
            self.precision = (
                "bfloat16" if self.mixed_precision and fast_dtype(next(model.parameters())) else "float32"
            )
        with torch.autocast(x.device.type, torch.bfloat16) if self.precision == "bfloat16" else nullcontext():
            return model(x, details=True)

    def _batches(self, dataset: Any, *, shuffle: bool = False) -> Batches:
        size = self.train_mb_size if shuffle else self.eval_mb_size
        return Batches(
            dataset,
            size,
            self.device,
            shuffle,
            workers=self.num_workers,
            process_group=process_group_of(self),
        )

    @torch.no_grad()
    def _features(self, dataset: Any, *, mirrored: bool = False) -> tuple[Tensor, Tensor]:
        """Those of every sample, and the labels."""
        features, labels = [], []
        with (
            evaluation_mode(self.model),
            private_randomness(derived_seed("features", self.clock.train_exp_counter)),
        ):
            for x, y, *_ in with_progress(self._batches(dataset), "Features"):
                x = x.flip(-1) if mirrored else x
                features.append(
                    process_group_of(self).run_sharded(
                        self.model, lambda rows: self.model(rows, details=True).features, x
                    )
                )
                labels.append(y)
        if not (joined := torch.cat(features)).isfinite().all():
            raise FloatingPointError(
                f"the features are not finite {position(self)}. Try a lower learning rate."
            )
        return joined, torch.cat(labels)

    def _herd(self) -> None:
        """Choose the newest experience's exemplars. Older classes keep their earliest picks."""
        quota = self.mem_size // len(self.model.class_ids) if self.mem_size else self.exemplars_per_class
        data, newest = self._exemplars[-1]
        features, labels = self._features(data.train() if self._HERDS_AUGMENTED else data.eval())
        for label in labels.unique().tolist():
            positions = (labels == label).nonzero()[:, 0]
            newest[label] = positions[herd(features[positions], quota)].tolist()
        for _, picks in self._exemplars:
            for rows in picks.values():
                del rows[quota:]

    def _compute_class_means(self) -> None:
        views = [self._features(self.replay_memory().eval(), mirrored=flag) for flag in (False, True)]
        features, labels = (torch.cat(column) for column in zip(*views, strict=True))
        self._class_means = class_means(features, labels, self.model.class_ids)
