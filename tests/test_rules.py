"""The three update rules, against worked figures and linear programming."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, linprog

from dsir.robust.rules import Cvar, DoReMi, GroupDro, capped_log_softmax

NAN = np.nan


def vectors(count, least, most):
    return st.lists(st.floats(least, most), min_size=count, max_size=count).map(np.array)


def test_one_step_of_doremi():
    weights = DoReMi(3, unseen=9).update(np.array([0.5, 0, 0.1]))
    assert weights == pytest.approx([0.439097, 0.266457, 0.294446], abs=1e-6)


def test_doremi_gives_the_domain_of_pure_noise_least():
    """The paper's unigram example, with the expectation in place of samples."""
    truth = np.array([[1, 0, 0], [0.7, 0.2, 0.1], [1 / 3] * 3])
    counts, rule, path = np.full((3, 3), 1 / 3), DoReMi(3, unseen=9, step_size=0.5), []
    for _ in range(500):
        excess = np.log(np.maximum(truth, 1e-300) * counts.sum(axis=1, keepdims=True) / counts)
        path.append(rule.update((truth * np.maximum(excess, 0)).sum(axis=1)))
        counts += path[-1][:, None] * truth
    assert np.mean(path, axis=0) == pytest.approx([0.590335, 0.338294, 0.071372], abs=1e-6)


def test_in_doremi_an_absent_domain_keeps_its_last_excess():
    gaps, whole = DoReMi(2, unseen=3), DoReMi(2, unseen=3)
    for seen, meant in [([NAN, 1], [3, 1]), ([0.5, 2], [0.5, 2]), ([0, NAN], [0, 2])]:
        assert gaps.update(np.array(seen)).tolist() == whole.update(np.array(meant)).tolist()


@given(st.lists(vectors(4, 0, 1e6), min_size=1, max_size=5))
def test_smoothing_keeps_every_weight_above_its_floor(excesses):
    rule = DoReMi(4, unseen=9)
    for weights in map(rule.update, excesses):
        assert weights.sum() == pytest.approx(1)
        assert weights.min() >= 1e-3 / 4


def test_one_step_of_group_dro_with_adjustment():
    weights = GroupDro(np.array([100, 4]), step_size=0.1, adjustment=1).update(np.array([1.0, 2.0]))
    assert weights == pytest.approx([0.465057, 0.534943], abs=1e-6)


def test_a_group_can_come_back_from_a_weight_that_rounds_to_zero():
    rule = GroupDro(np.array([1, 1]), step_size=1)
    assert rule.update(np.array([5000.0, NAN])).tolist() == [1, 0]
    assert rule.update(np.array([0, 5000.0])) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(("alpha", "wanted"), [(0.4, [0, 0.5, 0.5]), (1, [0.5, 0.3, 0.2])])
def test_cvar_fills_from_the_worst_topic(alpha, wanted):
    assert Cvar(np.array([0.5, 0.3, 0.2]), alpha).update(np.array([1.0, 2, 3])) == pytest.approx(wanted)


@given(vectors(5, 0.01, 1), vectors(5, -9, 9), st.floats(0.01, 0.99))
def test_cvar_solves_its_linear_program_and_the_dual(shares, losses, alpha):
    shares /= shares.sum()
    value = Cvar(shares, alpha).update(losses) @ losses
    program = linprog(-losses, A_eq=[np.ones(5)], b_eq=[1], bounds=[(0, share / alpha) for share in shares])
    assert value == pytest.approx(-program.fun, abs=1e-6)
    assert value == pytest.approx(
        min(t + shares @ np.maximum(losses - t, 0) / alpha for t in losses), abs=1e-6
    )


@pytest.mark.parametrize("alpha", [1, 0.5, 0.25, 0.1])
def test_under_cvar_a_rare_topic_grows_to_its_cap_or_to_half(alpha):
    """With disjoint vocabularies, a topic's loss above its entropy is minus the log of its mass."""
    rule, masses = Cvar(np.array([0.9, 0.1]), alpha), np.ones(2)
    for _ in range(3000):
        masses += rule.update(-np.log(masses / masses.sum()))
    assert masses[1] / masses.sum() == pytest.approx(min(0.1 / alpha, 0.5), abs=0.02)


@given(vectors(5, -30, 30), vectors(5, 0.2, 1))
def test_a_capped_softmax_is_what_bisection_finds(logits, caps):
    def weights(shift):
        return np.minimum(caps, np.exp(logits + shift))

    shift = brentq(lambda shift: weights(shift).sum() - 1 + 1e-14, -40, 40, xtol=1e-13)
    assert np.exp(capped_log_softmax(logits, caps)) == pytest.approx(weights(shift), abs=1e-9)
