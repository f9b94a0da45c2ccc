"""Benchmarks from folders of images, read from disk sample by sample."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import transforms

from avalanche_subspace.core.checks import check_counts, check_range
from avalanche_subspace.datasets.image_files import (
    Decoder,
    ImageFiles,
    digest_of,
    list_images,
    loose_files,
    subfolders,
)
from avalanche_subspace.datasets.splits import (
    TEST_FRACTION,
    Description,
    Extent,
    channel_statistics,
    chosen_domains,
    class_stream,
    domain_stream,
    first_classes,
    listed,
    refuse_test_fraction,
    remark,
    split_off_test,
)

Transform = Callable[..., Any]

_IMAGE_SIZE = 32
_TRAINING_WORDS = ("train", "training")
# In order of preference.
_TEST_WORDS = ("test", "testing", "val", "valid", "validation")
_IMAGES_FOR_STATISTICS = 1000


def SplitImageFolder(
    root: str | Path,
    n_experiences: int,
    *,
    image_size: int = _IMAGE_SIZE,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    first_experience_classes: int | None = None,
    test_fraction: float = TEST_FRACTION,
    train_transform: Callable[..., Any] | None = None,
    eval_transform: Callable[..., Any] | None = None,
    verify: bool = True,
    test_root: str | Path | None = None,
    normalize: bool = False,
    background: str = "white",
    white_level: float | None = None,
    normalize_on: Extent = "first",
    nested: bool = False,
) -> Any:
    """``root/<class>/…``, or ``root/train/<class>/…`` beside ``root/test`` or ``root/val``.

    Classes are numbered in the sorted order of their names. Every image becomes RGB. Unless a
    transform is given, its centre square is resized to ``image_size`` and scaled to [0, 1]. The two
    transforms must normalise alike. Splits called ``Training`` or ``seg_train`` are recognised too. Of an
    animation the first frame is read, and hidden files are ignored.

    Args:
        verify: whether to decode every image once, to name the broken ones before training.
        test_root: the class folders of the test set, if ``root`` holds those of the training set.
        normalize: whether each channel gets mean 0 and deviation 1, as estimated on 1,000 training images of
            the first experience.
        background: the colour behind transparent pixels.
        white_level: the value that is white in images of more than 8 bits. By default it is 65535.
        nested: whether the outer folders are the classes, even if all hold subfolders of the same names.
    """
    folders = (Path(root), Path(test_root)) if test_root else _find_splits(Path(root))
    reading = _Reading(image_size, train_transform, eval_transform, Decoder(background, white_level))
    [(train, test)], about, steps = reading.read([folders], test_fraction, verify, nested)
    options: Any = {
        "n_experiences": n_experiences,
        "return_task_id": return_task_id,
        "seed": seed,
        "fixed_class_order": fixed_class_order,
        "first_experience_classes": first_experience_classes,
    }
    if normalize:
        order, first = first_classes(about, train, test, **options)
        options |= {"fixed_class_order": order} if seed is None else {}
        known = [
            f
            for f, label in zip(train.files, train.targets, strict=True)
            if normalize_on == "all" or label in first
        ]
        steps = reading.normalised(steps, known, about)
    return class_stream(train, test, about, **options | steps)


def DomainImageFolder(
    root: str | Path,
    *,
    domains: Sequence[str] | None = None,
    image_size: int = _IMAGE_SIZE,
    return_task_id: bool = False,
    test_fraction: float = TEST_FRACTION,
    train_transform: Callable[..., Any] | None = None,
    eval_transform: Callable[..., Any] | None = None,
    verify: bool = True,
    normalize: bool = False,
    background: str = "white",
    white_level: float | None = None,
    normalize_on: Extent = "first",
    nested: bool = False,
) -> Any:
    """``root/<domain>/…``, one experience each. Every domain's folder is read as by ``SplitImageFolder``.

    ``domains`` gives their order. By default that is the order of the names.
    """
    available = subfolders(Path(root))
    if _find_splits(Path(root))[0] != Path(root):
        raise ValueError(
            f"{root} holds splits, not domains. Put them inside each domain: <domain>/train/<class>."
        )
    names = chosen_domains(available, domains, root)
    reading = _Reading(image_size, train_transform, eval_transform, Decoder(background, white_level))
    splits, about, steps = reading.read(
        [_find_splits(available[name]) for name in names], test_fraction, verify, nested
    )
    if normalize:
        known = [file for train, _ in splits[: None if normalize_on == "all" else 1] for file in train.files]
        steps = reading.normalised(steps, known, about)
    return domain_stream(dict(zip(names, splits, strict=True)), about, return_task_id, **steps)


def _find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training classes, and that of the test classes if there is one."""
    folders = subfolders(root)

    def named(words: Sequence[str]) -> Iterator[Path]:
        # Whole names first, and then such as seg_train. A class called "train" has no class folders in it.
        for pattern in (*words, *(rf"(.*[^a-z])?{word}([^a-z].*|set|data)?" for word in words)):
            yield from (
                f for n, f in sorted(folders.items()) if re.fullmatch(pattern, n.lower()) and subfolders(f)
            )

    train, test = next(named(_TRAINING_WORDS), None), next(named(_TEST_WORDS), None)
    has_other_test = any(name.lower() in _TEST_WORDS for name in folders)
    if train is None or not (test or has_other_test or len(folders) == 1):
        return root, None
    if unused := [path.name for path in (*folders.values(), *loose_files(root)) if path not in (train, test)]:
        remark(f"In {root}, {listed(unused)} is not used. To choose the two sets, give root and test_root.")
    return train, test


@dataclass(frozen=True)
class _Reading:
    image_size: int
    train_transform: Transform | None
    eval_transform: Transform | None
    decoder: Decoder

    def read(
        self, folders: list[tuple[Path, Path | None]], test_fraction: float, verify: bool, nested: bool
    ) -> tuple[list[tuple[ImageFiles, ImageFiles]], Description, dict[str, Transform]]:
        """The training and test set of each pair of folders, what they hold, and the two transforms."""
        steps = self._transforms()
        names = sorted({name for train, _ in folders for name in subfolders(train)})
        if len(names) < 2:
            raise ValueError(f"{folders[0][0]} needs a folder of images for each class, and has {len(names)}")
        about, splits = Description(names), []
        for train_folder, test_folder in folders:
            if not nested:
                _refuse_depth(train_folder)
            train = list_images(train_folder, names)
            if test_folder:
                test = list_images(test_folder, names)
                refuse_test_fraction(test_fraction, test_folder.parent)
            else:
                train, test = (
                    [train[i] for i in rows] for rows in split_off_test([y for _, y in train], test_fraction)
                )
            tested = test_folder or f"{test_fraction:.0%} of each class"
            about.findings.append(f"Training on {train_folder}, and testing on {tested}.")
            splits.append((ImageFiles(train, self.decoder), ImageFiles(test, self.decoder)))
        files = [file for pair in splits for each in pair for file in each.files]
        if verify:
            self.decoder.verify(files)
        about.fingerprint = partial(digest_of, files)
        return splits, about, steps

    def normalised(
        self, steps: dict[str, Transform], files: list[str], about: Description
    ) -> dict[str, Transform]:
        drawn = files[:: -(-len(files) // _IMAGES_FOR_STATISTICS)]
        about.normalization = channel_statistics(
            np.stack([steps["eval_transform"](self.decoder(f)) for f in drawn])
        )
        last = transforms.Normalize(*about.normalization)
        return {key: transforms.Compose([step, last]) for key, step in steps.items()}

    def _transforms(self) -> dict[str, Transform]:
        check_counts(image_size=self.image_size)
        check_range(1e-9, white_level=1 if self.decoder.white_level is None else self.decoder.white_level)
        size = self.image_size
        resize = transforms.Compose(
            [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
        )
        steps = {
            "train_transform": self.train_transform or resize,
            "eval_transform": self.eval_transform or resize,
        }
        if resize not in steps.values() and size != _IMAGE_SIZE:
            raise ValueError("image_size has no effect, because both transforms are given. Leave it out.")
        scales = []
        for key, step in steps.items():
            if wrong := [each for each in _parts(step) if not callable(each) or isinstance(each, type)]:
                raise ValueError(
                    f"{key}: {wrong[0]!r} is not a transform. Give an object, such as ToTensor()."
                )
            scales.append(
                [
                    np.ravel([each.mean, each.std]).tolist()
                    for each in _parts(step)
                    if type(each).__name__ == "Normalize"
                ]
            )
        if scales[0] != scales[1]:
            raise ValueError(
                "train_transform and eval_transform normalise differently, so training and testing would be "
                "on different scales. Give both the same Normalize, or use normalize in their place."
            )
        return steps


def _parts(transform: Any) -> list[Any]:
    inner = getattr(transform, "transforms", None)
    return [transform] if inner is None else [part for each in inner for part in _parts(each)]


def _refuse_depth(folder: Path) -> None:
    """Folders that all hold the same subfolders are probably splits or domains, not classes."""
    outer = subfolders(folder)
    inner = {tuple(sorted(subfolders(each))) for each in outer.values()}
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        raise ValueError(
            f"{listed(outer)} would be taken as the classes, though each holds the folders {listed(names)}. "
            "If those are the classes, give root and test_root, or use DomainImageFolder. If not, set "
            "nested to true."
        )
