import pandas as pd
import pytest

from benchmarks.suite import data
from benchmarks.suite.__main__ import TOLERANCE, run, table
from benchmarks.suite.streams import generate


@pytest.mark.parametrize("index", [21, 28, 31, 49, 57])
def test_the_default_is_no_worse_than_plain_training_or_frozen_features(index):
    """These are development streams on digits, which need no download."""
    stream = generate(0, index)
    assert stream.data == "digits"
    runs = pd.DataFrame(run(stream, data.load("digits"), [])).astype({"sizes": str})
    [lead] = table(runs)["lead"]
    assert lead >= -TOLERANCE
