"""A benchmark from a folder of images, read from disk sample by sample."""

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms

from avalanche_subspace._checks import check_counts
from avalanche_subspace.datasets.splits import class_stream, split_off_test

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TEST_FOLDERS = ("test", "val", "valid", "validation")
_NAMED_AT_MOST = 10


def SplitImageFolder(
    root: str | Path,
    n_experiences: int,
    *,
    image_size: int = 32,
    return_task_id: bool = False,
    seed: int | None = None,
    fixed_class_order: Sequence[int] | None = None,
    first_experience_classes: int | None = None,
    test_fraction: float = 0.2,
    train_transform: Callable[..., Any] | None = None,
    eval_transform: Callable[..., Any] | None = None,
    verify: bool = True,
) -> Any:
    """``root/<class>/…``, or ``root/train/<class>/…`` beside ``root/test`` or ``root/val``.

    Classes are numbered in the sorted order of their names. Every image becomes RGB. Unless a
    transform is given, its centre square is resized to ``image_size`` and scaled to [0, 1].
    ``verify`` decodes every image once, to name the broken ones before training.
    """
    check_counts(image_size=image_size)
    root = Path(root)
    folders = {name.lower(): folder for name, folder in subfolders(root).items()}
    test_folder = next((folders[name] for name in _TEST_FOLDERS if name in folders), None)
    if "train" in folders and (test_folder or len(folders) == 1):
        root = folders["train"]
    else:
        test_folder = None
    names = sorted(subfolders(root))
    if len(names) < 2:
        raise ValueError(f"{root} needs a folder of images for each class, and has {len(names)}")
    train = list_images(root, names)
    if test_folder:
        test = list_images(test_folder, names)
    else:
        train, test = (
            [train[i] for i in rows] for rows in split_off_test([y for _, y in train], test_fraction)
        )
    if verify:
        _verify([file for file, _ in train + test])

    resize = transforms.Compose(
        [transforms.Resize(image_size), transforms.CenterCrop(image_size), transforms.ToTensor()]
    )
    return class_stream(
        ImageFiles(train),
        ImageFiles(test),
        names,
        n_experiences=n_experiences,
        return_task_id=return_task_id,
        seed=seed,
        fixed_class_order=fixed_class_order,
        first_experience_classes=first_experience_classes,
        train_transform=train_transform or resize,
        eval_transform=eval_transform or resize,
    )


class ImageFiles(Dataset[tuple[Image.Image, int]]):
    def __init__(self, samples: Sequence[tuple[str, int]]) -> None:
        self.files = [file for file, _ in samples]
        self.targets = [label for _, label in samples]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return _open(self.files[index]), self.targets[index]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def _composed(name: object) -> str:
    """macOS stores accents decomposed, which must change neither a class's name nor its place."""
    return unicodedata.normalize("NFC", str(name))


def subfolders(folder: Path) -> dict[str, Path]:
    return {
        _composed(path.name): path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)
    }


def list_images(folder: Path, names: Sequence[str], *, others: bool = False) -> list[tuple[str, int]]:
    """The files of the named classes, with their labels. ``others`` allows further class folders."""
    samples = []
    for name, class_folder in sorted(subfolders(folder).items()):
        if name not in names:
            if others:
                continue
            raise ValueError(f"{class_folder} is a class that the training folder does not have")
        files = [
            str(path)
            for path in class_folder.rglob("*")
            if path.suffix.lower() in _SUFFIXES
            and not path.is_dir()
            and not any(map(_is_hidden, path.relative_to(class_folder).parts))
        ]
        if not files:
            raise ValueError(f"{class_folder} has no images ({', '.join(sorted(_SUFFIXES))})")
        label = names.index(name)
        samples += [(file, label) for file in sorted(files, key=_composed)]
    return samples


def _open(file: str) -> Image.Image:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Converting would clip it to white.
                image = image.convert("I").point(lambda value: value / 257)
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} is not a readable image: {error}") from error


def _verify(files: Sequence[str]) -> None:
    problems = []
    for file in files:
        try:
            _open(file)
        except ValueError as error:
            problems.append(str(error))
            if len(problems) == _NAMED_AT_MOST:
                break
    if problems:
        raise ValueError("\n".join(problems))
