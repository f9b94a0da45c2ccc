import numpy as np
import pytest
import torch
from PIL import Image

from avalanche_subspace.datasets import HalfFirstCIFAR100, HalfFirstImageNet
from avalanche_subspace.hosts.avalanche.batches import is_batchable, read_batch
from tests.helpers import needs_data


def write_imagenet(root, synsets=6):
    for part, count in (("train", 4), ("val", 2)):
        for synset in range(synsets):
            (folder := root / part / f"n{synset:08}").mkdir(parents=True)
            for index in range(count):
                pixels = np.random.RandomState(index).randint(40, size=(20, 24, 3)) + 40 * synset
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.JPEG")
    return root


@needs_data("cifar100", "cifar-100-python")
def test_cifar_has_the_published_order_and_comes_in_whole_batches():
    benchmark = HalfFirstCIFAR100(steps=25)
    order = benchmark.classes_order_original_ids
    assert order[:5] + order[-3:] == [68, 56, 78, 8, 23, 49, 57, 33]
    assert benchmark.n_classes_per_exp == [50] + [2] * 25
    dataset = benchmark.train_stream[1].dataset
    assert is_batchable(dataset)
    assert read_batch(dataset, torch.arange(len(dataset)))[1].bincount()[50:].tolist() == [500, 500]


@pytest.mark.parametrize("augmentation", ["podnet", "dytox"])
def test_imagenet_s_subset_is_numbered_in_sorted_order_and_then_shuffled(tmp_path, augmentation):
    benchmark = HalfFirstImageNet(
        write_imagenet(tmp_path), steps=2, classes=4, image_size=16, augmentation=augmentation
    )
    subset = np.sort(np.random.RandomState(1993).permutation(6)[:4])
    synsets = subset[np.random.RandomState(1993).permutation(4)]
    assert benchmark.class_names == [f"n{synset:08}" for synset in synsets]
    assert benchmark.train_stream[0].dataset[0][0].shape == (3, 16, 16)
    x, label, _ = benchmark.test_stream[2].dataset[0]
    assert label == 3
    assert 255 * (0.229 * x[0].mean() + 0.485) == pytest.approx(40 * synsets[3] + 20, abs=4)


def test_bad_settings_and_layouts_are_named(tmp_path):
    with pytest.raises(ValueError, match="Half of 100 classes cannot be shared evenly among 4 steps"):
        HalfFirstCIFAR100(steps=4)
    with pytest.raises(ValueError, match="must hold a folder of images for each synset"):
        HalfFirstImageNet(tmp_path)
    with pytest.raises(ValueError, match="classes=100 is more than the 6"):
        HalfFirstImageNet(write_imagenet(tmp_path))
