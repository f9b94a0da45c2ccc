"""Finding the image files in class folders, and decoding each to RGB as an image viewer would show it."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageOps
from torch.utils.data import Dataset

from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.datasets.splits import format_list, warn_about_data

_SUPPORTED_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jp2",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".pnm",
    ".ppm",
    ".tga",
    ".tif",
    ".tiff",
    ".webp",
}
# Images that Pillow cannot read. They are an error, because skipping them would silently lose samples.
_UNSUPPORTED_SUFFIXES = {
    ".arw",
    ".cr2",
    ".cr3",
    ".dcm",
    ".dng",
    ".exr",
    ".heic",
    ".heif",
    ".jxl",
    ".nef",
    ".psd",
    ".svg",
}
# Files and folders that operating systems and tools leave behind.
_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "__pycache__", "Thumbs.db", "desktop.ini")
# Verification stops after this many broken files, since a longer list would not help.
_MAX_REPORTED_FILES = 10
_WHITE_IN_16_BITS = 65535
# 12-bit data that is read as 16-bit data gets no brighter than this, out of 255.
_NEARLY_BLACK = 16


@dataclass(frozen=True)
class Decoder:
    """Reads an image file as an 8-bit RGB image.

    Attributes:
        background: the colour that shows through transparent pixels.
        white_level: the value that means white in images of over 8 bits.
    """

    background: str = "white"
    white_level: float | None = None

    def __call__(self, file: str) -> Image.Image:
        return self._read(file)[0]

    def verify(self, files: Sequence[str]) -> None:
        """Decode every file, raise an error for unreadable or blank ones, and warn about animations."""
        ImageColor.getrgb(self.background)  # Raises an error for an unknown colour.
        problems = []
        animated = []
        peaks_over_8_bits = []
        for file in with_progress(files, "Checking images"):
            try:
                image, original = self._read(file)
            except ValueError as error:
                problems.append(str(error))
            else:
                if getattr(original, "is_animated", False):
                    animated.append(file)
                if _has_over_8_bits(original):
                    peaks_over_8_bits.append(np.asarray(image).max())
                if _vanishes_on_background(image, original):
                    problems.append(
                        f"{file} is blank on a {self.background} background. "
                        "Set background to another colour."
                    )
            if len(problems) == _MAX_REPORTED_FILES:
                break
        if problems:
            raise ValueError("\n".join(problems))
        if animated:
            warn_about_data(f"Only the first frame is read of {format_list(animated)}.")
        if peaks_over_8_bits and max(peaks_over_8_bits) <= _NEARLY_BLACK and self.white_level is None:
            raise ValueError(
                "The images of over 8 bits are nearly black. Set white_level: it is 4095 for 12 bits."
            )

    def _read(self, file: str) -> tuple[Image.Image, Image.Image]:
        """Return the image in RGB, and the original as the file stores it."""
        try:
            with Image.open(file) as original:
                # Pillow caches this property, which some formats can compute only while the file is open.
                getattr(original, "is_animated", None)
                image = ImageOps.exif_transpose(original)
            if _has_over_8_bits(image):
                image = self._to_8_bits(image)
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, self.background)
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return image.convert("RGB"), original
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{file} is not a readable image: {error}") from error

    def _to_8_bits(self, image: Image.Image) -> Image.Image:
        """Scale the values so that white is 255. Pillow's own conversion would clip them at 255 instead."""
        values = np.asarray(image)
        if self.white_level is None and (
            image.mode == "F" or values.min() < 0 or values.max() > _WHITE_IN_16_BITS
        ):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and its format does not "
                "say which is white. Set white_level."
            )
        white_level = self.white_level or _WHITE_IN_16_BITS
        return Image.fromarray((values / (white_level / 255)).clip(0, 255).astype(np.uint8))


def _has_over_8_bits(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_one_colour(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


def _vanishes_on_background(image: Image.Image, original: Image.Image) -> bool:
    """Whether a transparent ``original`` shows something that is invisible in the decoded ``image``."""
    return (
        original.has_transparency_data
        and _is_one_colour(image)
        and not _is_one_colour(original.convert("RGBA"))
    )


class ImageFiles(Dataset[tuple[Image.Image, int]]):
    """A data set of image files with their labels, which decodes each image when it is asked for."""

    decoder = Decoder()

    def __init__(self, samples: Sequence[tuple[str, int]], decoder: Decoder = decoder) -> None:
        self.files = [file for file, _ in samples]
        self.targets = [label for _, label in samples]
        self.decoder = decoder

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return self.decoder(self.files[index]), self.targets[index]


def digest_of(files: Sequence[str]) -> str:
    """A short hash of the files' contents."""
    total = hashlib.sha256()
    for file in with_progress(files, "Reading images"):
        total.update(Path(file).read_bytes())
    return total.hexdigest()[:12]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _normalized_name(name: object) -> str:
    """The name in Unicode NFC, so that macOS's decomposed accents change neither names nor their order."""
    return unicodedata.normalize("NFC", str(name))


def subfolders(folder: Path) -> dict[str, Path]:
    """The folders directly in ``folder``, by name, without hidden ones."""
    return {
        _normalized_name(path.name): path
        for path in folder.iterdir()
        if path.is_dir() and not _is_hidden(path.name)
    }


def loose_files(folder: Path) -> list[Path]:
    """The files directly in ``folder``, without hidden ones."""
    return sorted(path for path in folder.iterdir() if not path.is_dir() and not _is_hidden(path.name))


def _files_under(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files at any depth. Symbolic links are followed, and ``ancestors`` serves to detect loops."""
    if any(ancestor.is_relative_to(folder.resolve()) for ancestor in ancestors):
        raise ValueError(f"{folder} is a link to a folder that holds it")
    yield from loose_files(folder)
    for subfolder in subfolders(folder).values():
        yield from _files_under(subfolder, (*ancestors, folder.resolve()))


def list_images(
    folder: Path, names: Sequence[str], *, ignore_other_classes: bool = False
) -> list[tuple[str, int]]:
    """List the images in ``folder/<class>``, each with its class's index in ``names``."""
    samples = []
    skipped = loose_files(folder)
    for name, class_folder in sorted(subfolders(folder).items()):
        if name not in names:
            if ignore_other_classes:
                continue
            raise ValueError(f"{class_folder} is a class that the training folder does not have")
        paths = list(_files_under(class_folder, (folder.resolve(),)))
        unsupported = [path for path in paths if path.suffix.lower() in _UNSUPPORTED_SUFFIXES]
        if unsupported:
            raise ValueError(
                f"{format_list(unsupported)}: images of this format cannot be read. Convert or remove them."
            )
        images = {path for path in paths if path.suffix.lower() in _SUPPORTED_SUFFIXES}
        if not images:
            suffixes = ", ".join(sorted(_SUPPORTED_SUFFIXES))
            found = f" It has {format_list(path.name for path in paths)}." if paths else ""
            raise ValueError(f"{class_folder} has no images ({suffixes}).{found}")
        skipped += sorted(set(paths) - images)
        label = names.index(name)
        samples += [(file, label) for file in sorted(map(str, images), key=_normalized_name)]
    if skipped:
        warn_about_data(
            f"{len(skipped):,} files in {folder} are skipped, because they are in no class folder or in no "
            f"format that is read: {format_list(path.relative_to(folder) for path in skipped)}."
        )
    return samples
