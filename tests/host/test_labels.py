from avalanche_subspace.hosts.avalanche.labels import class_ids, classes_of
from tests.helpers import split_blobs


def test_the_labels_are_those_that_the_data_set_yields():
    dataset = split_blobs().train_stream[0].dataset
    assert class_ids(dataset) == [0, 1]
    assert class_ids(dataset.replace_current_transform_group((None, lambda label: 5 - label))) == [4, 5]


def test_the_classes_follow_subsets_and_concatenations():
    first, second, _ = (experience.dataset for experience in split_blobs(tasks=True).train_stream)
    joined = second.subset([7, 30, 2]).concat(first)
    dataset = joined.subset([*range(len(joined) - 1, -1, -2), 0, 1, 0])
    assert classes_of(dataset, by_task=True) == [(task, label) for _, label, task in dataset]
