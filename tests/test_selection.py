"""The mathematics, against closed forms and sorting."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dsir import UsageError
from dsir.pipeline.budget import Budget
from dsir.pipeline.candidates import DocumentScores, Draw
from dsir.pipeline.cutoffs import ONE_GROUP, Cutoff, Ranks, apportioned, find_cutoff, find_cutoffs, key_ranks
from dsir.sampling import gumbel, gumbel_of_copies
from dsir.scorers.dsir import log_ratio

# The chance of each of the weights 1, 2, 3, 4 to be among two drawn without replacement.
INCLUSION = [0.2345, 0.4413, 0.6083, 0.7159]


def draw_from(log_weights, budget, shares=(1.0,), tokens=None, **options):
    log_weights = np.atleast_2d(np.array(log_weights, float))
    count = log_weights.shape[1]
    tokens = np.ones(count, np.int64) if tokens is None else np.array(tokens)
    scores, draw = (
        DocumentScores(np.arange(count), log_weights, tokens, tokens, np.arange(count)),
        Draw("tokens", **options),
    )

    def cutoff_after(known, quotas):
        return find_cutoff(lambda prefix: draw.histogram(scores, known, prefix), ONE_GROUP, quotas)

    return draw.selected_by(scores, find_cutoffs(cutoff_after, budget, shares, np.array([tokens.sum()])))


def test_log_weight_of_a_worked_example():
    assert log_ratio(np.array([5, 5]), np.array([9, 1])) @ [3, 1] == pytest.approx(-0.153922, abs=1e-6)


@pytest.mark.parametrize("across", ["rows", "seeds"])
def test_gumbel_top_k_has_the_inclusion_probabilities_of_sampling_without_replacement(across):
    if across == "rows":
        noise = gumbel(np.arange(400_000), 0, 0).reshape(-1, 4)
    else:
        noise = np.array([gumbel(np.arange(4), seed, 0) for seed in range(100_000)])
    best = np.argsort(-(np.log([1, 2, 3, 4]) + noise))[:, :2]
    np.testing.assert_allclose(np.bincount(best.ravel()) / len(noise), INCLUSION, atol=0.006)


def test_copies_draw_as_independently_as_different_texts():
    texts = np.random.default_rng(0).integers(-(2**63), 2**63, 100_000)
    copies = np.repeat(texts, 4), np.tile(np.arange(4), len(texts)), np.full(4 * len(texts), 4)
    noise, other_target = (gumbel_of_copies(*copies, 0, target).reshape(-1, 4) for target in (0, 1))
    best = np.argsort(-(np.log([1, 2, 3, 4]) + noise))[:, :2]
    np.testing.assert_allclose(np.bincount(best.ravel()) / len(noise), INCLUSION, atol=0.006)
    np.testing.assert_allclose(np.corrcoef([*noise.T, *other_target.T]), np.eye(8), atol=0.015)
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 0.01
    np.testing.assert_allclose(noise.max(axis=1), gumbel(texts, 0, 0) + np.log(4), atol=1e-9)


def test_a_draw_takes_the_best_noisy_keys():
    weights = np.random.default_rng(0).normal(size=1000)
    best = np.argsort(-(weights + gumbel(np.arange(1000), 7, 0)))[:100]
    assert np.flatnonzero(draw_from(weights, 100, seed=7) == 0).tolist() == sorted(best)


def test_seeds_and_targets_have_unrelated_noise():
    rows = np.arange(50_000)
    streams = [gumbel(rows, 0, 0), gumbel(rows, 1, 0), gumbel(rows, 0, 1), gumbel(rows + 1, 0, 0)]
    np.testing.assert_allclose(np.corrcoef(streams), np.eye(4), atol=0.02)


KEYS = st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0, np.nextafter(1, 2), -1.0])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(KEYS, st.integers(1, 9), st.integers(0, 2)), max_size=30),
    st.lists(st.integers(0, 60), min_size=3, max_size=3),
    st.sampled_from([1, 2**40 + 1]),
    st.sampled_from([1, 3, 40]),
)
def test_each_groups_cutoff_equals_sorting_however_rows_are_sharded(rows, budgets, spacing, group_count):
    keys = np.array([row[0] for row in rows], float)
    sizes = np.array([row[1] for row in rows], np.int64)
    indices = np.array([row[2] for row in rows], np.int64) % group_count
    groups = 7 * np.arange(group_count) - 9
    quotas = np.resize(budgets, group_count)
    numbers = (np.arange(len(rows)) * spacing).astype(np.uint64)

    def ranks(at):
        return Ranks(key_ranks(keys[at]), numbers[at], groups[indices[at]] if group_count > 1 else None)

    def part(shard, prefix):
        with_prefix, bins = prefix.next_bins(ranks(shard))
        return prefix.histogram(bins, sizes[shard][with_prefix])

    shards = [slice(0, None, 2), slice(1, None, 2)]
    cutoff = find_cutoff(lambda prefix: sum(part(shard, prefix) for shard in shards), groups, quotas)
    taken = cutoff.takes(ranks(slice(None)))
    for k in range(group_count):
        order = np.argsort(-keys, kind="stable")
        order = order[indices[order] == k]
        wanted = order[np.cumsum(sizes[order]) <= quotas[k]]
        assert np.flatnonzero(taken & (indices == k)).tolist() == sorted(wanted)
        assert cutoff.sizes[k] == sizes[wanted].sum()
        assert cutoff.exhausted[k] == (len(wanted) == len(order))


@given(st.lists(KEYS, max_size=20), KEYS.filter(np.isfinite))
def test_a_fixed_cutoff_takes_the_keys_that_reach_it(keys, lowest):
    keys = np.array(keys, float)
    ranks = Ranks(key_ranks(keys), np.arange(len(keys), dtype=np.uint64))
    assert Cutoff.at_key(lowest).takes(ranks).tolist() == (keys >= lowest).tolist()


@given(st.integers(0, 10**14), st.lists(st.integers(1, 10**14), min_size=1, max_size=9))
def test_groups_get_their_exact_shares_to_within_one(amount, sizes):
    quotas = apportioned(amount, np.array(sizes)).tolist()
    assert sum(quotas) == amount
    assert all(
        abs(quota - Fraction(amount * size, sum(sizes))) < 1
        for quota, size in zip(quotas, sizes, strict=True)
    )


def test_tied_rows_are_taken_from_all_over_the_pool():
    taken = draw_from(np.ones(10_000), 1_000, top_k=True) == 0
    assert taken.sum() == 1_000
    assert stats.chisquare(taken.reshape(10, -1).sum(axis=1)).pvalue > 0.01


def test_a_budget_stops_at_the_first_row_that_does_not_fit():
    assert draw_from([3, 2, 1], 6, tokens=[4, 5, 1], top_k=True).tolist() == [0, -1, -1]


def test_targets_take_their_quotas_in_turn_without_sharing_a_row():
    weights = np.tile(-np.arange(200.0), (3, 1))
    selected_by = draw_from(weights, 100, (0.29, 0.355, 0.355), top_k=True)
    assert selected_by.tolist() == [0] * 29 + [1] * 35 + [2] * 36 + [-1] * 100


def test_shares_of_the_whole_pool_leave_nothing_out():
    assert (draw_from(np.zeros((2, 3)), 15, (1.0, 1.0), tokens=[5, 5, 5]) >= 0).all()


@pytest.mark.parametrize(
    ("option", "given", "amount"),
    [
        ("docs", "10M", 10**7),
        ("docs", 1e6, 10**6),
        ("tokens", "2.5B", 25 * 10**8),
        ("tokens", "1_000", 1000),
        ("bytes", "40GB", 4 * 10**10),
        ("bytes", "2 MiB", 2 << 20),
        ("bytes", "100B", 100),
        ("fraction", 0.1, Fraction(1, 10)),
        ("fraction", 1e-5, Fraction(1, 10**5)),
        ("fraction", "5%", Fraction(1, 20)),
    ],
)
def test_budgets_take_suffixes(option, given, amount):
    assert Budget.from_options({option: given}).amount == amount


@pytest.mark.parametrize("option", ["docs", "tokens", "bytes", "fraction"])
@pytest.mark.parametrize("given", [-5, "-0.1", 0, "", "ten", "nan", "inf", "5X", "1,5", True])
def test_senseless_budgets_are_refused(option, given):
    with pytest.raises(UsageError, match=f"--{option} must be"):
        Budget.from_options({option: given})
