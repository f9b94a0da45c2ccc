"""No change of the code alters a method's result by accident."""

import pytest
import torch

from tests.reference.scenarios import RECORDED, SCENARIOS, as_vector, run

EXPECTED = torch.load(RECORDED, weights_only=True)


def tolerance(name):
    """What another processor's rounding can do."""
    if "bfloat16" in name:
        return 2e-2  # Its numbers are up to 0.8 % apart, and stochastic rounding may differ in several steps.
    return 3e-3 if "projection" in name else 2e-4  # The projection's eigensolver stops at a tolerance.


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_result_is_the_recorded_one(name):
    found = as_vector(run(name))
    torch.testing.assert_close(found, EXPECTED[name], atol=tolerance(name), rtol=tolerance(name))
