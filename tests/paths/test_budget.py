import math
import random
from dataclasses import replace

import pytest

from avalanche_subspace.methods.eopc.budget import ALL_CANDIDATES, BudgetPlan, plan
from avalanche_subspace.paths.settings import RECIPES, PathSettings


def test_podnet_at_full_length_gets_the_whole_search_and_a_long_fit():
    assert plan(PathSettings(), 160 * 6000, 1.0, 1200, False) == BudgetPlan(ALL_CANDIDATES, 2000, 20, 1200)


def test_no_limit_gives_the_same_after_any_training():
    settings = PathSettings(budget=math.inf, epochs=3)
    assert plan(settings, 0, 1.0, 200, False) == BudgetPlan(ALL_CANDIDATES, 2000, 3, 200)


@pytest.mark.parametrize(
    "settings", [PathSettings(epochs=2), PathSettings(family="curvature"), RECIPES["code"]]
)
def test_a_fit_that_was_asked_for_gets_a_switch_point_however_short_the_training(settings):
    planned = plan(replace(settings, switch_point="auto"), 10, 1.0, 20, False)
    assert planned.candidates
    assert planned.epochs == (0 if settings.family == "curvature" else settings.epochs)


def test_more_training_never_gives_fewer_candidates_or_epochs():
    draw = random.Random(0)
    for _ in range(200):
        rest = draw.random(), draw.randint(2, 3000), draw.random() < 0.5
        less, more = (
            plan(PathSettings(), int(n), *rest) for n in sorted(10 ** draw.uniform(1, 7) for _ in "ab")
        )
        assert len(less.candidates) <= len(more.candidates)
        assert less.epochs <= more.epochs
