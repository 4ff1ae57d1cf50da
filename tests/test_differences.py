"""Intervals for the difference between two proxies' losses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dsir.reporting.differences import Difference


@given(st.lists(st.floats(-1, 1).map(lambda gap: round(gap, 3)), min_size=2, max_size=9, unique=True))
def test_with_one_block_the_interval_is_students(gaps):
    wanted = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert Difference.of(np.array(gaps)[:, None]).interval == pytest.approx(list(wanted), abs=1e-9)


@pytest.mark.parametrize(("of_seeds", "of_blocks"), [(1, 0), (0, 1), (1, 2)])
def test_chance_alone_is_called_a_difference_once_in_twenty(of_seeds, of_blocks):
    rng = np.random.default_rng(0)
    gaps = of_seeds * rng.normal(size=(600, 5, 1)) + of_blocks * rng.normal(size=(600, 1, 16))
    assert 0.025 < np.mean([Difference.of(one).counts for one in gaps]) < 0.075


def test_several_comparisons_share_the_error_rate():
    gaps = np.array([[1.0], [2.0], [4.0]])
    wanted = stats.ttest_1samp(gaps[:, 0], 0).confidence_interval(0.99)
    assert Difference.of(gaps, comparisons=5).interval == pytest.approx(list(wanted))


@pytest.mark.parametrize(
    ("mean", "margin", "verdict"),
    [(-0.05, 0.04, "better"), (0.05, 0.04, "worse"), (0.05, 0.06, "no difference"), (0.3, 0.4, "undecided")],
)
def test_a_large_difference_within_its_interval_is_not_called_none(mean, margin, verdict):
    assert Difference(mean, margin).verdict == verdict


@pytest.mark.parametrize(
    ("gap", "seeds", "counts"), [(0, 5, False), (0.005, 5, False), (0.015, 5, True), (0.015, 1, False)]
)
def test_a_certain_difference_must_also_be_large_enough(gap, seeds, counts):
    assert Difference.of(np.full((seeds, 16), gap)).counts == counts
