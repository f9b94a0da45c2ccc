"""The training loop of PODNet, AANet and DyTox: distil from a teacher, herd exemplars, finetune on them."""

import copy
from collections.abc import Callable, Iterable, Sequence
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
    """The base class of PODNet, AANet and DyTox: class-incremental learning with exemplars and distillation.

    Each experience must bring new class ids only, and goes through these steps:

    1. The model is copied as the teacher, and its head grows by the new classes.
    2. In the main phase, the model trains on the new data and the memory.
    3. The new classes' exemplars are chosen by herding.
    4. From the second experience on, the head is finetuned on the memory. No plugin is called in this phase.

    If a plugin then moves the weights, as EOPC does, the exemplars are herded again. The Hessian that
    plugins see is that of the classification loss, without distillation.

    Unlike the code of Wen et al., this jitters brightness once, mirrors no test image, imprints proxies
    from images without augmentation, and has no MixUp. It takes Avalanche's usual arguments, and these.

    Args:
        first_epochs: the epochs of the first experience, by default ``train_epochs``.
        finetune_epochs: the epochs on the memory alone that end each later experience.
        exemplars_per_class: the number of samples that the memory keeps of each class.
        mem_size: if given, the memory has this total size instead, divided evenly among the classes.
        evaluation: whether ``eval`` predicts with the ``"classifier"``, or by the ``"nearest_mean"`` of the
            exemplars' features. The scores of the other choice are in ``other_outputs``.
        mixed_precision: whether a float32 network trains in bfloat16, on hardware that gains from it.
            The first forward pass records the choice in ``precision``, and a checkpoint keeps it.
        num_workers: the number of loader processes, for data that is read sample by sample.
    """

    _NETWORK: ClassVar[type[IncrementalNetwork]]
    _HERDS_AUGMENTED: ClassVar[bool] = False  # Whether herding sees the images with training transforms.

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
        check_counts(exemplars_per_class=exemplars_per_class)
        if mem_size is not None:
            check_counts(mem_size=mem_size)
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
        self.first_epochs = first_epochs
        self.finetune_epochs = finetune_epochs
        self.evaluation = evaluation
        self.mixed_precision = mixed_precision
        self.num_workers = num_workers
        self.exemplars_per_class = exemplars_per_class
        self.mem_size = mem_size
        self.precision: str | None = None
        self.teacher: Any = None
        self.other_outputs: dict[str, Tensor] = {}
        # For each experience: its data set, and the indices of each class's exemplars in herding order.
        self._exemplars: list[tuple[Any, dict[int, list[int]]]] = []
        self._class_means: Tensor | None = None
        # The outputs of the current training step, which the distillation needs.
        self._outputs: Outputs | None = None

    def replay_memory(self) -> Any:
        """The exemplars as one data set, with their training transforms."""
        parts = []
        for dataset, indices_by_class in self._exemplars:
            indices = [index for indices in indices_by_class.values() for index in indices]
            parts.append(dataset.subset(indices).train())
        return concat_datasets(parts)

    def features_and_logits(self, x: Tensor, task_labels: Tensor) -> tuple[Tensor, Tensor]:
        """The head's input and the class scores, which EOPC asks a strategy for."""
        outputs = self._run_fast(self.model, x)
        return outputs.features, self.model.by_class_id(outputs.scores)

    def forward(self) -> Tensor:
        if self.is_training and self.model.training:
            self._outputs = self._run_fast(self.model, self.mb_x)
            return self.model.by_class_id(self._outputs.scores)
        # Evaluation and curvature measurements never use mixed precision.
        outputs = self.model(self.mb_x, details=True)
        logits = self.model.logits(outputs)
        if self.is_training:
            return logits
        cosines = cosines_to_means(outputs.features, self._class_means, len(self.model.class_ids))
        self.other_outputs = {"classifier": logits, "nearest_mean": self.model.by_class_id(cosines)}
        return self.other_outputs.pop(self.evaluation)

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
        if model is None:
            model = self.model
        # The experience's own list of classes ignores any target_transform, so the data set is asked.
        model.adaptation(SimpleNamespace(classes_in_this_experience=class_ids(self.experience.dataset)))
        return model.to(self.device)

    # What a subclass defines.

    def _prepare_new_classes(self) -> None:
        """Initialise what the new classes need. Called from the second experience on, after the head grew."""
        raise NotImplementedError

    def _classification(self, scores: Tensor, columns: Tensor) -> Tensor:
        """The classification loss. ``columns`` holds each sample's true column of ``scores``."""
        raise NotImplementedError

    def _distillation(self, outputs: Outputs, teacher: Outputs, labels: Tensor) -> Tensor:
        """The terms that the main phase adds to the loss when there is a teacher."""
        raise NotImplementedError

    def _learning_rate(self, peak: float) -> float:
        """The learning rate of the current epoch of the main phase."""
        raise NotImplementedError

    def _frozen_parameters(self) -> Iterable[Tensor]:
        """The parameters that the main phase does not train."""
        raise NotImplementedError

    def _finetuned_parameters(self) -> Iterable[Tensor]:
        """The only parameters that the finetuning phase trains."""
        raise NotImplementedError

    # The training loop.

    @property
    def main_epochs(self) -> int:
        return self.first_epochs if self.teacher is None else self.train_epochs

    def epoch_count(self) -> int:
        return self.main_epochs + (0 if self.teacher is None else self.finetune_epochs)

    def _begin_experience(self, classes: list[int], **kwargs: Any) -> None:
        repeated = sorted(set(classes) & set(self.model.class_ids.tolist()))
        if repeated:
            raise ValueError(
                f"{type(self).__name__} is class-incremental, and the model has learned class {repeated[0]} "
                "before. Each experience must bring new class ids only."
            )
        count = len(self.model.class_ids) + len(classes)
        if self.mem_size is not None and self.mem_size < count:
            raise ValueError(f"mem_size={self.mem_size} cannot hold one sample of each of {count} classes")
        super()._begin_experience(classes, **kwargs)

    def _run_epoch(self, **kwargs: Any) -> None:
        if self.epochs_done >= self.main_epochs:
            self._finetune_epoch()
            return
        if not self.dataloader:
            self.make_train_dataloader(**kwargs)
        for group in self.optimizer.param_groups:
            peak = group.setdefault("initial_lr", group["lr"])
            group["lr"] = self._learning_rate(peak)
        with without_gradients(self._frozen_parameters()):
            self._before_training_epoch(**kwargs)
            if not self._stop_training:
                self.training_epoch(**kwargs)
                self._after_training_epoch(**kwargs)
        if self._stop_training:
            # Early stopping ends the main phase only, and the finetuning still follows.
            self._stop_training = False
            self.epochs_done = self.main_epochs - 1
        if self.epochs_done == self.main_epochs - 1:
            self._end_main_phase()

    def _before_backward(self, **kwargs: Any) -> None:
        outputs = self._outputs
        self._outputs = None
        if self.teacher is not None and outputs is not None:
            # With several processes, these outputs cover only this process's shard of the batch.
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
        """Train one epoch on the memory without calling plugins, like the second stage of Avalanche's BiC."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.finetune_lr
        finetuned = set(map(id, self._finetuned_parameters()))
        losses = []
        with without_gradients(p for p in self.model.parameters() if id(p) not in finetuned):
            for x, labels, *_ in self._batches(self.replay_memory(), shuffle=True):
                self.optimizer.zero_grad()
                scores = process_group_of(self).run_sharded(
                    self.model, lambda rows: self._run_fast(self.model, rows).scores, x
                )
                self.loss = self._classification(scores, self.model.columns(labels))
                self.backward()
                self.optimizer_step()
                losses.append(self.loss.detach())
        mutation.allow(self._finetuned_parameters())
        step = (self.clock.train_exp_counter - 1) * self.finetune_epochs + self.epochs_done - self.main_epochs
        publish(self, self, {"Finetune/loss": torch.stack(losses).mean().item()}, step)

    def _end_experience(self, **kwargs: Any) -> None:
        weights = flatten(self.model.parameters())

        def update_exemplars_and_means() -> None:
            if not torch.equal(weights, flatten(self.model.parameters())):
                self._herd()
            self._compute_class_means()

        # The hook runs after the user's plugins, which may move the weights, and before any evaluation.
        request_final_evaluation(self)
        hook = AfterTrainingExp(update_exemplars_and_means)
        self.plugins.insert(self.plugins.index(self.evaluator), hook)
        try:
            super()._end_experience(**kwargs)
        finally:
            self.plugins.remove(hook)
        self.teacher = None

    def _train_cleanup(self) -> None:
        loader = self.dataloader
        super()._train_cleanup()
        # A resumed experience rebuilds this strategy's own loader, but cannot rebuild one from a plugin.
        if self._classes_in_progress and not isinstance(loader, Batches):
            self.dataloader = loader

    def _eval_cleanup(self) -> None:
        super()._eval_cleanup()
        self.other_outputs = {}

    # Features and exemplars.

    def _run_fast(self, model: Any, x: Tensor) -> Outputs:
        """Run the model or the teacher in the training precision, which the first call chooses."""
        if self.precision is None:
            use_bfloat16 = self.mixed_precision and fast_dtype(next(model.parameters())) is not None
            self.precision = "bfloat16" if use_bfloat16 else "float32"
        if self.precision != "bfloat16":
            return model(x, details=True)
        with torch.autocast(x.device.type, torch.bfloat16):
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
    def _extract_features(self, dataset: Any, *, mirrored: bool = False) -> tuple[Tensor, Tensor]:
        """The features and labels of all samples in ``dataset``, computed in evaluation mode."""
        features = []
        labels = []
        seed = derived_seed("features", self.clock.train_exp_counter)
        with evaluation_mode(self.model), private_randomness(seed):
            for x, y, *_ in with_progress(self._batches(dataset), "Features"):
                if mirrored:
                    x = x.flip(-1)
                batch_features = process_group_of(self).run_sharded(
                    self.model, lambda rows: self.model(rows, details=True).features, x
                )
                features.append(batch_features)
                labels.append(y)
        all_features = torch.cat(features)
        if not all_features.isfinite().all():
            raise FloatingPointError(
                f"the features are not finite {position(self)}. Try a lower learning rate."
            )
        return all_features, torch.cat(labels)

    def _herd(self) -> None:
        """Choose the newest experience's exemplars. Older classes keep their first ones, up to the quota."""
        quota = self.mem_size // len(self.model.class_ids) if self.mem_size else self.exemplars_per_class
        data, newest_indices = self._exemplars[-1]
        features, labels = self._extract_features(data.train() if self._HERDS_AUGMENTED else data.eval())
        for label in labels.unique().tolist():
            members = (labels == label).nonzero()[:, 0]
            newest_indices[label] = members[herd(features[members], quota)].tolist()
        for _, indices_by_class in self._exemplars:
            for indices in indices_by_class.values():
                del indices[quota:]

    def _compute_class_means(self) -> None:
        """Average each class's features over its exemplars and their mirror images."""
        memory = self.replay_memory().eval()
        features, labels = self._extract_features(memory)
        mirrored_features, mirrored_labels = self._extract_features(memory, mirrored=True)
        self._class_means = class_means(
            torch.cat([features, mirrored_features]),
            torch.cat([labels, mirrored_labels]),
            self.model.class_ids,
        )
