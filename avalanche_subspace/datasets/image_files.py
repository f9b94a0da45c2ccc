"""Finding image files in class folders, and reading each as it looks."""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageOps
from torch.utils.data import Dataset

from avalanche_subspace.core.progress import with_progress
from avalanche_subspace.datasets.splits import listed, remark

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
_UNREAD = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".psd", ".svg"}
_CLUTTER = ("__MACOSX", "@eaDir", "__pycache__", "Thumbs.db", "desktop.ini")
_NAMED_AT_MOST = 10
_WHITE_IN_16_BITS = 65535


@dataclass(frozen=True)
class Decoder:
    """``background`` shows through transparent pixels. ``white_level`` is for images of over 8 bits."""

    background: str = "white"
    white_level: float | None = None

    def __call__(self, file: str) -> Image.Image:
        return self._read(file)[0]

    def verify(self, files: Sequence[str]) -> None:
        """Refuse the files that cannot be read, and name those that may be misread."""
        ImageColor.getrgb(self.background)
        problems, animated, deep = [], [], []
        for file in with_progress(files, "Checking images"):
            try:
                image, stored = self._read(file)
            except ValueError as error:
                problems.append(str(error))
            else:
                animated += [file] * getattr(stored, "is_animated", False)
                deep += [np.asarray(image).max()] if _is_deep(stored) else []
                if stored.has_transparency_data and _is_flat(image) and not _is_flat(stored.convert("RGBA")):
                    problems.append(
                        f"{file} is blank on a {self.background} ground. Set background to another colour."
                    )
            if len(problems) == _NAMED_AT_MOST:
                break
        if problems:
            raise ValueError("\n".join(problems))
        if animated:
            remark(f"Only the first frame is read of {listed(animated)}.")
        if deep and max(deep) <= 16 and self.white_level is None:
            raise ValueError(
                "The images of over 8 bits are nearly black. Set white_level: it is 4095 for 12 bits."
            )

    def _read(self, file: str) -> tuple[Image.Image, Image.Image]:
        """In RGB, and as it is stored."""
        try:
            with Image.open(file) as stored:
                getattr(stored, "is_animated", None)  # Some formats need the open file to tell.
                image = ImageOps.exif_transpose(stored)
            if _is_deep(image):
                image = self._in_8_bits(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, self.background), image.convert("RGBA")
                )
            return image.convert("RGB"), stored
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{file} is not a readable image: {error}") from error

    def _in_8_bits(self, image: Image.Image) -> Image.Image:
        """Pillow's own conversion would clip everything above 255 to white."""
        values = np.asarray(image)
        if self.white_level is None and (
            image.mode == "F" or values.min() < 0 or values.max() > _WHITE_IN_16_BITS
        ):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and its format does not "
                "say which is white. Set white_level."
            )
        return Image.fromarray(
            (values / ((self.white_level or _WHITE_IN_16_BITS) / 255)).clip(0, 255).astype(np.uint8)
        )


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_flat(image: Image.Image) -> bool:
    return image.getcolors(1) is not None


class ImageFiles(Dataset[tuple[Image.Image, int]]):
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
    total = hashlib.sha256()
    for file in with_progress(files, "Reading images"):
        total.update(Path(file).read_bytes())
    return total.hexdigest()[:12]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _composed(name: object) -> str:
    """macOS stores accents decomposed, which must change neither a class's name nor its place."""
    return unicodedata.normalize("NFC", str(name))


def subfolders(folder: Path) -> dict[str, Path]:
    return {
        _composed(path.name): path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name)
    }


def loose_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.is_dir() and not _is_hidden(path.name))


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Through links too."""
    if any(each.is_relative_to(folder.resolve()) for each in above):
        raise ValueError(f"{folder} is a link to a folder that holds it")
    yield from loose_files(folder)
    for inner in subfolders(folder).values():
        yield from _files_under(inner, (*above, folder.resolve()))


def list_images(folder: Path, names: Sequence[str], *, others: bool = False) -> list[tuple[str, int]]:
    """The files of the named classes, with their labels. ``others`` allows further class folders."""
    samples, skipped = [], loose_files(folder)
    for name, class_folder in sorted(subfolders(folder).items()):
        if name not in names:
            if others:
                continue
            raise ValueError(f"{class_folder} is a class that the training folder does not have")
        paths = list(_files_under(class_folder, (folder.resolve(),)))
        files = {path for path in paths if path.suffix.lower() in _SUFFIXES}
        if unread := [path for path in paths if path.suffix.lower() in _UNREAD]:
            raise ValueError(
                f"{listed(unread)}: images of this format cannot be read. Convert or remove them."
            )
        if not files:
            found = f" It has {listed(path.name for path in paths)}." if paths else ""
            raise ValueError(f"{class_folder} has no images ({', '.join(sorted(_SUFFIXES))}).{found}")
        skipped += sorted(set(paths) - files)
        label = names.index(name)
        samples += [(file, label) for file in sorted(map(str, files), key=_composed)]
    if skipped:
        remark(
            f"{len(skipped):,} files in {folder} are skipped, because they are in no class folder or in no "
            f"format that is read: {listed(path.relative_to(folder) for path in skipped)}."
        )
    return samples
