"""Pins and caps, the closest mixture and the report's judgements, on arrays."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from dsir.mixture.constraints import WeightLimits
from dsir.mixture.convex import best_mixture
from dsir.reporting.mixture import build_report, check_rows, has_signal

shares = st.lists(st.floats(0.05, 1), min_size=4, max_size=4).map(np.array)


def best(loss, bounds):
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    return minimize(loss, np.full(4, 0.25), bounds=bounds, constraints=whole, tol=1e-12).x


@given(shares, shares, st.floats(0.01, 0.9))
@settings(max_examples=50)
def test_limits_give_the_nearest_mixture_that_keeps_them(weights, caps, pin):
    assume(caps[1:].sum() > 1.01 - pin)
    found = WeightLimits(np.array([pin, np.nan, np.nan, np.nan]), caps).apply(weights)
    bounds = [(pin, pin), *((1e-9, cap) for cap in caps[1:])]
    assert found == pytest.approx(best(lambda w: w @ np.log(w / weights), bounds), abs=1e-4)


def test_what_a_cap_cuts_off_goes_even_to_domains_without_weight():
    found = WeightLimits(np.full(3, np.nan), np.array([0.5, 0.1, 1])).apply(np.array([1.0, 0, 0]))
    assert found == pytest.approx([0.5, 0.1, 0.4])


@pytest.mark.parametrize("cap", [1, 0.3])
def test_the_closest_mixture_minimises_the_divergence(cap):
    rng = np.random.default_rng(0)
    domains = rng.dirichlet(np.ones(200), 4)
    target = [0.6, 0.2, 0.1, 0] @ domains + 0.1 * rng.dirichlet(np.ones(200))
    limits = WeightLimits(np.full(4, np.nan), np.full(4, cap))
    found = best_mixture(domains, target, np.arange(4), limits.apply, 1000)[-1]
    assert found == pytest.approx(best(lambda w: -target @ np.log(w @ domains), [(0, cap)] * 4), abs=0.002)


@pytest.mark.parametrize(
    ("found", "verdict", "finding"),
    [
        ([[1.9, 2.9], [1.9, 2.9]], "better", "On the mean, they are better than uniform."),
        ([[2.3, 2.9], [2.3, 2.9]], "mixed", "On the mean, they are worse than uniform."),
        ([[2.1, 2.9], [2.1, 2.9]], "mixed", "On the mean, they are no better than uniform."),
        ([[1.5, 2.5], [2.1, 3.1]], "no better", "On the worst domain, they are undecided against"),
    ],
    ids=["wins", "trades", "ties", "within the seeds' spread"],
)
def test_the_verdict_claims_only_what_the_seeds_support(found, verdict, finding):
    losses = {"found": np.array(found)[..., None], "uniform": np.array([[[2.0], [3.0]]] * 2)}
    rows = check_rows("ab", "ab", dict.fromkeys(losses, np.full(2, 0.5)), losses, np.empty(0))
    summary = {"domains": [], "written": "found", "alike": [], "unlearned": [], "leaks": {}, "kept_leaks": []}
    report = build_report(summary, [], rows, True)
    assert (report["verdict"], rows[0]["worst_domain"]) == (verdict, "b")
    assert finding in " ".join(report["findings"])


@pytest.mark.parametrize(("firsts", "signal"), [([0.6, 0.61], True), ([0.5, 0.7], False), ([0.51], False)])
def test_a_signal_is_a_move_beyond_the_seeds_spread(firsts, signal):
    assert has_signal(np.array([[first, 1 - first] for first in firsts]), np.full(2, 0.5)) == signal
