"""Avalanche's three classifiers from statistics, as strategies that freeze the features."""

from typing import Any

import torch
from avalanche.models import MultiTaskModule
from avalanche.training import Naive
from torch import Tensor, nn

from avalanche_subspace.core.checks import check_range
from avalanche_subspace.core.isolation import evaluation_mode, private_randomness
from avalanche_subspace.strategies.frozen_heads import ClassMeans, OwnCovariances, SharedCovariance
from avalanche_subspace.strategies.loading import Batches


class FrozenNetwork(nn.Module):
    def __init__(self, features: nn.Module, classifier: nn.Module, head: ClassMeans) -> None:
        super().__init__()
        self.features, self.classifier, self.head = features, classifier, head

    def forward(self, x: Tensor) -> Tensor:
        logits = self.classifier(features := self.features(x))
        # As wide as the classifier, so that classes still to come have a loss.
        return self.head(features, logits.shape[1]) if len(self.head.counts) else logits


class FrozenStrategy(Naive):
    """It trains the first experience as usual, unless the features are frozen already, and no later one."""

    trains_once = True

    def __init__(
        self, *, head: ClassMeans, feature_extractor: nn.Module, classifier: nn.Module, **kwargs: Any
    ) -> None:
        if isinstance(classifier, MultiTaskModule):
            raise ValueError(
                f"{type(self).__name__} is for new classes on one head, and this model has task heads"
            )
        super().__init__(model=FrozenNetwork(feature_extractor, classifier, head), **kwargs)

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        model = self.model
        if not len(model.head.counts) and any(p.requires_grad for p in model.features.parameters()):
            super()._train_exp(experience, eval_streams, **kwargs)
        batches = Batches(experience.dataset.eval(), self.eval_mb_size, self.device, shuffle=True)
        with torch.no_grad(), evaluation_mode(model.features), private_randomness(0):
            model.head.learn((model.features(x).float(), y) for x, y, *_ in batches)


class NearestMean(FrozenStrategy):
    """Freeze the features after the first experience, and predict the class with the nearest mean.

    The predictions are those of Avalanche's ``NCMClassifier``, among the classes that have been seen. The
    other arguments are those of ``Naive``. The runner splits a model into the two parts.
    """

    def __init__(self, *, feature_extractor: nn.Module, classifier: nn.Module, **kwargs: Any) -> None:
        super().__init__(
            head=ClassMeans(), feature_extractor=feature_extractor, classifier=classifier, **kwargs
        )


class FeCAM(FrozenStrategy):
    """As ``NearestMean``, with Avalanche's ``FeCAMClassifier`` (Goswami et al., 2023), which has each class's
    covariance.

    Args:
        power: that of Tukey's transform of the features. 1 leaves them as they are.
        shrinkage: both of that classifier's shrinkages.
    """

    def __init__(
        self,
        *,
        feature_extractor: nn.Module,
        classifier: nn.Module,
        power: float = 0.5,
        shrinkage: float = 1.0,
        **kwargs: Any,
    ) -> None:
        check_range(1e-3, power=power, shrinkage=shrinkage)
        head = OwnCovariances(power, shrinkage)
        super().__init__(head=head, feature_extractor=feature_extractor, classifier=classifier, **kwargs)


class StreamingLDA(FrozenStrategy):
    """As ``NearestMean``, with the shared covariance of Avalanche's ``StreamingLDA`` (Hayes and Kanan, 2020).

    Args:
        shrinkage_param: the identity's share in the covariance.
        input_size: not needed. If it is given, it must be the number of features.
        num_classes: not needed. If it is given, no class id may reach it.
    """

    def __init__(
        self,
        *,
        feature_extractor: nn.Module,
        classifier: nn.Module,
        shrinkage_param: float = 1e-4,
        input_size: int | None = None,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_range(1e-12, 1, shrinkage_param=shrinkage_param)
        widths = [layer.in_features for layer in classifier.modules() if isinstance(layer, nn.Linear)]
        if input_size and widths and input_size != widths[0]:
            raise ValueError(
                f"input_size is {input_size}, and the model has {widths[0]} features. Leave it out."
            )
        head = SharedCovariance(shrinkage_param)
        super().__init__(head=head, feature_extractor=feature_extractor, classifier=classifier, **kwargs)
        self.num_classes = num_classes

    def _train_exp(self, experience: Any, eval_streams: Any = None, **kwargs: Any) -> None:
        if self.num_classes and max(experience.classes_in_this_experience) >= self.num_classes:
            raise ValueError(f"num_classes is {self.num_classes}, and the stream has more. Leave it out.")
        super()._train_exp(experience, eval_streams, **kwargs)
