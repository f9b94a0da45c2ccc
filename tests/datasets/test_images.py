import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_subspace.datasets import SplitImageFolder
from tests.helpers import all_samples

NAMES = ["big cat", "crème brûlée", "dog", "été"]
FORMS = [("RGB", "a.png"), ("L", "b.PNG"), ("RGBA", "ç d.png"), ("P", "nested/e.GIF"), ("I;16", "f.tiff")]


def write_folder(root, spelling="NFC"):
    """Class i's images are all of grey level 60·i, in many forms and among the usual litter."""
    for index, name in enumerate(NAMES):
        folder = root / unicodedata.normalize(spelling, name)
        (folder / "nested").mkdir(parents=True)
        for mode, file in FORMS:
            grey = Image.new("L", (9, 12), 60 * index)
            deep = Image.fromarray(np.full((12, 9), 60 * index * 257, dtype=np.uint16))
            (deep if mode == "I;16" else grey.convert(mode)).save(folder / file)
        for litter in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt"):
            (folder / litter).write_bytes(b"\0\1")
    for litter in (".ipynb_checkpoints", "__MACOSX"):
        (root / litter).mkdir()
    (root / ".DS_Store").touch()
    return root


@pytest.mark.parametrize("spelling", ["NFC", "NFD"])
def test_folders_as_people_have_them(tmp_path, spelling):
    benchmark = SplitImageFolder(write_folder(tmp_path, spelling), 2, image_size=4, seed=0)
    assert benchmark.class_names == NAMES
    for stream, count in ((benchmark.train_stream, 8), (benchmark.test_stream, 2)):
        for experience in stream:
            x, y = all_samples(experience.dataset)
            torch.testing.assert_close(x, (60 * y / 255).view(-1, 1, 1, 1).expand(count, 3, 4, 4))


def test_train_and_test_folders_as_tasks(tmp_path):
    write_folder(tmp_path / "Train"), write_folder(tmp_path / "val", "NFD")
    benchmark = SplitImageFolder(tmp_path, 2, return_task_id=True)
    assert [(e.task_labels, len(e.dataset)) for e in benchmark.test_stream] == [([0], 10), ([1], 10)]


def test_images_are_read_from_disk_when_asked_for(tmp_path):
    dataset = (
        SplitImageFolder(write_folder(tmp_path), 2, fixed_class_order=[0, 1, 2, 3]).train_stream[0].dataset
    )
    for file in tmp_path.rglob("*.*"):
        if file.is_file():
            file.unlink()
    with pytest.raises(ValueError, match="big cat"):
        dataset[0]


def test_broken_images_are_named(tmp_path):
    write_folder(tmp_path)
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "dog" / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:900])
    (tmp_path / "dog" / "empty.JPG").touch()
    with pytest.raises(ValueError, match="not a readable image") as error:
        SplitImageFolder(tmp_path, 2)
    assert "cut.jpg" in str(error.value)
    assert "empty.JPG" in str(error.value)


def test_an_empty_class_is_named(tmp_path):
    (write_folder(tmp_path) / "fox").mkdir()
    with pytest.raises(ValueError, match="fox has no images"):
        SplitImageFolder(tmp_path, 2)
