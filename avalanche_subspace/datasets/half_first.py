"""The class-incremental protocol of PODNet and EOPC: half the classes first, then the rest in equal steps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
from avalanche.benchmarks import nc_benchmark
from avalanche.benchmarks.datasets.external_datasets.cifar import get_cifar100_dataset
from torchvision import transforms

from avalanche_subspace.core.checks import check_choice, check_counts
from avalanche_subspace.datasets.image_files import ImageFiles, list_images, subfolders

Augmentation = Literal["podnet", "dytox", "plain"]

# The channel means and standard deviations that each method's published code normalises with.
_CIFAR_STATISTICS = {
    "podnet": ((0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023)),
    "dytox": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}
_IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# The seed that picks the classes of ImageNet-100. It is fixed, so the subset does not follow the class order.
_SUBSET_SEED = 1993


def HalfFirstCIFAR100(
    *,
    steps: int = 5,
    classes: int = 100,
    augmentation: Augmentation = "podnet",
    seed: int = 1993,
    dataset_root: str | Path | None = None,
) -> Any:
    """CIFAR-100 with half the classes in the first experience, and the rest in ``steps`` equal ones.

    It uses the first ``classes`` classes of ``RandomState(seed).permutation(100)``, renumbered in that order.
    Training images are cropped and flipped. ``"podnet"`` adds a change of brightness, ``"dytox"``
    timm's RandAugment, and ``"plain"`` nothing.
    """
    _check_settings(steps, classes, 100, augmentation)
    statistics = _CIFAR_STATISTICS.get(augmentation, _CIFAR_STATISTICS["podnet"])
    order = np.random.RandomState(seed).permutation(100)[:classes]
    crop = transforms.RandomCrop(32, padding=4)
    train_transforms = [
        crop,
        transforms.RandomHorizontalFlip(),
        *_extra_augmentation(augmentation, 32, statistics[0]),
    ]
    train, test = get_cifar100_dataset(dataset_root)
    return _half_first_benchmark(train, test, order, steps, train_transforms, [], statistics)


def HalfFirstImageNet(
    root: str | Path,
    *,
    steps: int = 5,
    classes: int = 100,
    augmentation: Augmentation = "podnet",
    seed: int = 1993,
    image_size: int = 224,
) -> Any:
    """ImageNet with half the classes in the first experience, and the rest in ``steps`` equal ones.

    Images are read as needed from ``root/train/<synset>/…`` and ``root/val/<synset>/…``. ``classes=100``
    gives the ImageNet-100 of Wen et al. The other arguments are as for ``HalfFirstCIFAR100``.
    """
    check_counts(image_size=image_size)
    root = Path(root)
    for part in ("train", "val"):
        if not (root / part).is_dir() or not subfolders(root / part):
            raise ValueError(f"{root / part} must hold a folder of images for each synset")
    synsets = sorted(subfolders(root / "train"))
    _check_settings(steps, classes, len(synsets), augmentation)
    subset = np.random.RandomState(_SUBSET_SEED).permutation(len(synsets))[:classes]
    names = sorted(synsets[index] for index in subset)
    missing = sorted(set(names) - set(subfolders(root / "val")))
    if missing:
        raise ValueError(f"{root / 'val'} has no folder {missing[0]}")
    train = ImageFiles(list_images(root / "train", names, ignore_other_classes=True))
    test = ImageFiles(list_images(root / "val", names, ignore_other_classes=True))
    train_transforms = [transforms.RandomResizedCrop(image_size), transforms.RandomHorizontalFlip()]
    train_transforms += _extra_augmentation(augmentation, image_size, _IMAGENET_STATISTICS[0])
    # 8 / 7 is the usual ratio of 256 to 224 pixels.
    eval_transforms = [transforms.Resize(image_size * 8 // 7), transforms.CenterCrop(image_size)]
    order = np.random.RandomState(seed).permutation(classes)
    benchmark = _half_first_benchmark(
        train, test, order, steps, train_transforms, eval_transforms, _IMAGENET_STATISTICS
    )
    benchmark.class_names = [names[index] for index in order]
    return benchmark


def _check_settings(steps: int, classes: int, available: int, augmentation: str) -> None:
    check_counts(steps=steps, classes=classes)
    check_choice("augmentation", augmentation, ("podnet", "dytox", "plain"))
    if classes > available:
        raise ValueError(f"classes={classes} is more than the {available} that the data has")
    if classes % (2 * steps):
        raise ValueError(f"Half of {classes} classes cannot be shared evenly among {steps} steps")


def _extra_augmentation(augmentation: str, size: int, mean: tuple[float, ...]) -> list[Callable[..., Any]]:
    """The transforms that a method's published code applies after cropping and flipping."""
    if augmentation == "dytox":
        from timm.data import rand_augment_transform

        settings = {"translate_const": int(0.45 * size), "img_mean": tuple(round(255 * m) for m in mean)}
        return [rand_augment_transform("rand-m9-mstd0.5-inc1", settings)]
    return [transforms.ColorJitter(brightness=63 / 255)] if augmentation == "podnet" else []


def _half_first_benchmark(
    train: Any,
    test: Any,
    order: np.ndarray,
    steps: int,
    train_transforms: list[Any],
    eval_transforms: list[Any],
    statistics: tuple[Any, Any],
) -> Any:
    to_tensor = [transforms.ToTensor(), transforms.Normalize(*statistics)]
    return nc_benchmark(
        train,
        test,
        steps + 1,
        task_labels=False,
        fixed_class_order=order.tolist(),
        per_exp_classes={0: len(order) // 2},
        class_ids_from_zero_from_first_exp=True,
        train_transform=transforms.Compose(train_transforms + to_tensor),
        eval_transform=transforms.Compose(eval_transforms + to_tensor),
    )
