from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from avalanche.benchmarks import PermutedMNIST, SplitCIFAR10, SplitMNIST
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import AGEM, DER, ER_ACE, EWC, Cumulative, ICaRL, JointTraining, Naive, Replay
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms

from avalanche_subspace.hosts.avalanche.batches import read_batch, whole_batch_loading
from avalanche_subspace.hosts.avalanche.transforms import batched
from tests.helpers import (
    needs_cifar,
    needs_mnist,
    network,
    seed_everything,
    split_blobs,
    strategy_for,
    weights,
)


@pytest.fixture
def single_reads(monkeypatch):
    reads, stock = [], AvalancheDataset.__getitem__

    def counting(self, index):
        reads.append(index)
        return stock(self, index)

    counting.__module__ = stock.__module__
    monkeypatch.setattr(AvalancheDataset, "__getitem__", counting)
    return reads


def assert_reads_as_stock(dataset, single_reads):
    indices = torch.randint(len(dataset), (64,))
    single_reads.clear()
    batch = read_batch(dataset, indices)
    assert not single_reads
    torch.testing.assert_close(batch, default_collate([dataset[i] for i in indices.tolist()]), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_any_tree_of_subsets_and_concatenations(seed, single_reads):
    torch.manual_seed(seed)
    datasets = [
        experience.dataset for experience in split_blobs(order=(4, 0, 3, 1, 5, 2), tasks=True).train_stream
    ]
    for _ in range(8):
        first, second = (datasets[index] for index in torch.randint(len(datasets), (2,)))
        joined = first.concat(second)
        datasets += [joined, joined.subset(torch.randint(len(joined), (30,)))]
    for dataset in datasets:
        assert_reads_as_stock(dataset, single_reads)


@needs_mnist
def test_mnist(single_reads):
    permuted = PermutedMNIST(2, seed=0, return_task_id=True).train_stream
    assert_reads_as_stock(permuted[0].dataset.concat(permuted[1].dataset), single_reads)
    assert_reads_as_stock(
        SplitMNIST(5, class_ids_from_zero_from_first_exp=True).test_stream[3].dataset, single_reads
    )


@needs_cifar
def test_cifar(single_reads):
    dataset = SplitCIFAR10(5, seed=1).train_stream[1].dataset
    assert_reads_as_stock(dataset.eval(), single_reads)
    single_reads.clear()
    ours = read_batch(dataset.train(), torch.zeros(3000, dtype=torch.long))[0]
    assert not single_reads
    stock = [dataset.train()[0][0] for _ in range(300)]
    assert {x.numpy().tobytes() for x in stock} <= {x.numpy().tobytes() for x in ours}


def test_crops_and_flips_have_the_stock_distribution():
    image = torch.randint(1, 256, (3, 4, 4), dtype=torch.uint8)
    steps = [
        transforms.RandomCrop(4, padding=1),
        transforms.RandomHorizontalFlip(0.25),
        transforms.ToTensor(),
    ]
    ours = image.expand(6000, -1, -1, -1)
    for step in batched(steps, pillow=True):
        ours = step(ours)
    stock = [transforms.Compose(steps)(Image.fromarray(image.permute(1, 2, 0).numpy())) for _ in range(6000)]
    ours, stock = (Counter(x.numpy().tobytes() for x in images) for images in (ours, stock))
    assert ours.keys() == stock.keys()
    assert len(ours) == 18
    # The 99.9th percentile of chi-squared with 17 degrees of freedom.
    assert sum((ours[key] - stock[key]) ** 2 / (ours[key] + stock[key]) for key in ours) < 40.8


def test_an_unknown_transform_is_applied_sample_by_sample():
    dataset = split_blobs(train_transform=lambda x: x - x.mean()).train_stream[0].dataset
    torch.testing.assert_close(read_batch(dataset, torch.arange(5))[0].mean(dim=1), torch.zeros(5))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Naive, {}),
        (JointTraining, {}),
        (Cumulative, {}),
        (Replay, {}),
        (DER, {}),
        (ER_ACE, {}),
        (ICaRL, {}),
        (EWC, {"ewc_lambda": 1}),
        (AGEM, {"patterns_per_exp": 10, "sample_size": 10}),
    ],
)
def test_every_baseline_gets_whole_batches_and_the_stock_result(kind, options, single_reads):
    benchmark, results = split_blobs(), []
    for context in (nullcontext, whole_batch_loading):
        seed_everything()
        single_reads.clear()
        with context():
            strategy = strategy_for(network(), [], kind, **options)
            strategy.train(benchmark.train_stream)
            results.append((weights(strategy.model).tolist(), strategy.eval(benchmark.test_stream)))
    assert results[0] == results[1]
    assert not single_reads
    assert not hasattr(AvalancheDataset, "__getitems__")


@pytest.mark.parametrize("factor", [0.8, 1.23])
def test_brightness_is_pillow_s(factor):
    image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
    steps = [transforms.ColorJitter(brightness=(factor, factor)), transforms.ToTensor()]
    brighten, to_tensor = batched(steps, pillow=True)
    stock = transforms.Compose(steps)(Image.fromarray(image.permute(1, 2, 0).numpy()))
    assert torch.equal(to_tensor(brighten(image[None]))[0], stock)


@needs_cifar
def test_images_are_augmented_on_the_device_that_asks():
    stream, device = SplitCIFAR10(5, seed=1).train_stream, torch.device("meta")
    x, y, _ = read_batch(stream[0].dataset.concat(stream[1].dataset), torch.tensor([15_000, 3]), device)
    assert (x.device, x.shape, len(y)) == (device, (2, 3, 32, 32), 2)
