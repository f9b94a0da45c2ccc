from avalanche_subspace.host.labels import class_ids
from tests.helpers import split_blobs


def test_the_labels_are_those_that_the_data_set_yields():
    dataset = split_blobs().train_stream[0].dataset
    assert class_ids(dataset) == [0, 1]
    assert class_ids(dataset.replace_current_transform_group((None, lambda label: 5 - label))) == [4, 5]
