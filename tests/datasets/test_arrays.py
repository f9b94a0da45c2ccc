import numpy as np
import pytest
import torch

from avalanche_subspace.datasets import SplitDigits, SplitNpz
from tests.helpers import all_samples

X = np.random.RandomState(0).randint(256, size=(40, 5, 5, 3), dtype=np.uint8)
Y = np.arange(40) % 4


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def test_digits_are_split_without_overlap():
    benchmark = SplitDigits(seed=0)
    train, test = (
        torch.cat([all_samples(e.dataset)[0] for e in s])
        for s in (benchmark.train_stream, benchmark.test_stream)
    )
    assert len(torch.cat([train, test]).unique(dim=0)) == len(train) + len(test) == 1797
    assert len(test) == pytest.approx(1797 / 4, abs=5)


@pytest.mark.parametrize("labels", [Y, Y[:, None], Y + 1, Y * 10.0, np.array(list("abcd"))[Y]])
def test_labels_of_any_kind_and_images_with_channels_last(tmp_path, labels):
    path = saved(tmp_path, x_train=X[:32], y_train=labels[:32], X_test=X[32:], y_test=labels[32:])
    x, y = all_samples(SplitNpz(path, 2, fixed_class_order=[3, 1, 0, 2]).test_stream[0].dataset)
    assert y.tolist() == [1, 1, 3, 3]
    torch.testing.assert_close(x, torch.from_numpy(X[[33, 37, 35, 39]]).permute(0, 3, 1, 2) / 255)


def test_task_incremental_with_a_test_set_held_out(tmp_path):
    benchmark = SplitNpz(saved(tmp_path, x=X, y=Y), 2, return_task_id=True, seed=0)
    experience = benchmark.train_stream[1]
    assert (experience.task_labels, sorted(experience.classes_in_this_experience)) == ([1], [0, 1])
    assert (len(experience.dataset), len(benchmark.test_stream[1].dataset)) == (16, 4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "labels": Y}, "needs the arrays.*It has images, labels"),
        ({"x": X, "y": Y[1:]}, "one label a row"),
        ({"x": X, "y": np.eye(4)[Y]}, "one label a row"),
        ({"x": X, "y": Y / 3}, "not class labels"),
        ({"x": np.where(X > 9, X, np.nan), "y": Y}, "not finite"),
        ({"x": X, "y": Y.astype(object)}, "plain arrays"),
        ({"x": X, "y": Y % 3}, "3 classes cannot be shared evenly among 2"),
        ({"x_train": X, "y_train": Y, "x_test": X[:3], "y_test": Y[:3]}, "'3' has no test samples"),
    ],
)
def test_bad_files_are_explained(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        SplitNpz(saved(tmp_path, **arrays), 2)
