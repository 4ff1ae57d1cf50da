"""Estimated density ratios, against distributions whose ratio is known."""

from collections import Counter
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, texts_in
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.stats import norm
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

import dsir
from dsir.features import twin
from dsir.scorers.model import SelectionModel
from dsir.shift import DensityRatioWarning, table_density_ratio, text_density_ratio
from dsir.shift.weights import clipped_ratios

pytestmark = pytest.mark.filterwarnings("error::dsir.shift.DensityRatioWarning")


@pytest.mark.parametrize(("classifier", "error"), [(None, 0.1), (QuadraticDiscriminantAnalysis(), 0.05)])
def test_the_ratio_of_two_normals_from_samples_of_unequal_size(classifier, error):
    random = np.random.default_rng(0)
    X = random.normal(0.5, 0.5, (6000, 2))
    target = random.normal([0, 0.5], [0.3, 0.5], (2000, 2))
    true = norm.pdf(X[:, 0], 0, 0.3) / norm.pdf(X[:, 0], 0.5, 0.5)
    assert np.abs(table_density_ratio(X, target, classifier=classifier) - true).mean() < error


def people(seed, shares, rows=3000):
    random = np.random.default_rng(seed)
    kinds = random.choice(3, rows, p=shares)
    return kinds, pd.DataFrame(
        {
            "job": np.array(["cook", "nurse", None])[kinds],
            "pay": np.where(random.random(rows) < 0.1, np.nan, random.pareto(0.5, rows)),
            "children": pd.array(
                np.where(random.random(rows) < 0.1, None, random.integers(0, 9, rows)), "Int64"
            ),
            "born": pd.to_datetime(random.integers(0, 10**9, rows), unit="s"),
            "town": pd.Categorical(random.choice(["a", "b"], rows)),
            "married": random.random(rows) < 0.5,
        }
    )


@pytest.mark.parametrize("form", ["frame", "objects", "sparse"])
def test_categories_gaps_and_dates_need_no_preparation(form):
    kinds, X = people(0, [0.6, 0.3, 0.1])
    others, target = people(1, [0.3, 0.3, 0.4])
    X, target = {
        "frame": (X, target[target.columns[::-1]]),
        "objects": (X.to_numpy(), target.to_numpy()),
        "sparse": (sparse.csr_matrix(np.eye(3)[kinds]), np.eye(3)[others]),
    }[form]
    ratios = table_density_ratio(X, target)
    assert np.bincount(kinds, ratios) / np.bincount(kinds) == pytest.approx([0.5, 1, 4], rel=0.12)


def test_samples_that_are_alike_get_ratios_of_one():
    X = np.random.default_rng(0).normal(size=(1000, 20))
    assert table_density_ratio(X[:500], X[500:]) == pytest.approx(np.ones(500), abs=0.25)


def test_no_row_is_judged_by_a_classifier_that_saw_it():
    X = np.random.default_rng(0).normal(size=(1000, 2))
    remembering = KNeighborsClassifier(100, weights="distance")
    assert 0.05 < table_density_ratio(X[:500], X[500:], classifier=remembering).std() < 0.6


def test_a_target_in_a_corner_or_out_of_reach_is_warned_of():
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 1))
    with pytest.warns(DensityRatioWarning, match="Few rows carry the weight"):
        assert table_density_ratio(X, random.normal(2, 0.1, (500, 1))).max() <= 2000**0.5 + 1e-9
    assert table_density_ratio(X, random.normal(2, 0.1, (500, 1)), clip=5).max() == pytest.approx(5)
    with pytest.warns(DensityRatioWarning, match=r"Only about [23]\d% of the target"):
        table_density_ratio(X, random.normal(size=(2000, 1)) + 20 * (np.arange(2000)[:, None] % 4))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (np.ones((9, 3)), {}, r"shape \(9, 2\) and X_target \(9, 3\)"),
        (pd.DataFrame(np.ones((9, 3)), columns=list("aby")), {}, "the column 'y'"),
        (np.ones((0, 2)), {}, "X_target has 0 rows"),
        (np.ones((9, 2)), {"clip": 0.9}, "clip must be 1 or more"),
        (np.ones((9, 2)), {"clip": "none"}, "clip must be"),
        (np.ones((9, 2)), {"cv": 1}, "cv must be"),
    ],
)
def test_samples_that_do_not_match_are_refused(target, options, message):
    with pytest.raises(ValueError, match=message):
        table_density_ratio(pd.DataFrame(np.ones((9, 2)), columns=list("ab")), target, **options)


@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=30), st.floats(1, 40) | st.none())
def test_clipping_keeps_a_mean_of_one_and_the_proportions_under_the_limit(logs, clip):
    logs = np.array(logs)
    ratios = clipped_ratios(logs, clip)
    free = (ratios < (clip or np.inf) * (1 - 1e-9)) & (ratios > 1e-200)
    assert ratios.mean() == pytest.approx(1)
    assert ratios.max() <= (clip or np.inf) * (1 + 1e-9)
    assert (np.diff(ratios[np.argsort(logs)]) >= 0).all()
    assert not free.any() or np.ptp(np.log(ratios[free]) - logs[free]) < 1e-6


@pytest.fixture(scope="module")
def pool():
    rows = [(path.stem, text) for path in sorted(POOL.iterdir()) for text in texts_in(path)]
    return np.array([domain for domain, _ in rows]), [text for _, text in rows]


@pytest.mark.parametrize("method", ["match", "dsir"])
def test_text_ratios_are_those_of_the_counts_and_fall_on_the_targets_domain(method, pool, tmp_path):
    path = dsir.fit(POOL, target=CONTRACTS, method=method, out=tmp_path / "model.npz", quiet=True).out
    stored = SelectionModel.load(path)
    domains, texts = pool
    (target,) = stored.target_counts
    q = (stored.pool_counts + 0.5) / (stored.pool_counts + 0.5).sum()
    kinds = np.count_nonzero(target)
    p = (target + kinds * q) / (target.sum() + kinds)
    logs = []
    for text in texts[::100]:
        buckets = twin.buckets(text, stored.features)
        counted = np.array(buckets)[twin.is_fresh(buckets, stored.features)] if method == "match" else buckets
        logs.append(sum(times * np.log(p[b] / q[b]) for b, times in Counter(counted).items()) / 500)
    ratios = text_density_ratio(path, iter(texts[::100]), clip=None, temperature=500)
    assert ratios == pytest.approx(np.exp(logs) / np.exp(logs).mean())
    with pytest.warns(DensityRatioWarning, match="Few rows carry the weight"):
        ratios = text_density_ratio(dsir.Model(path), texts)
    assert ratios[domains == "contracts"].sum() > 0.99 * len(texts)


def test_each_target_gets_its_share_of_the_weight(pool, tmp_path):
    shares = {CONTRACTS: 3, ASTRONOMY: 1}
    path = dsir.fit(POOL, target=shares, method="dsir", out=tmp_path / "model.npz", quiet=True).out
    with pytest.warns(DensityRatioWarning):
        ratios = pd.Series(text_density_ratio(path, pool[1], clip=25)).groupby(pool[0]).sum() / len(pool[1])
    assert ratios[["contracts", "astronomy"]].tolist() == pytest.approx([0.75, 0.25], abs=0.02)


def test_bad_texts_and_models_are_refused(model):
    for texts, message in (([], "no texts"), ("one text", "a list or a column"), (["a", 3], "Text 1")):
        with pytest.raises(dsir.DsirError, match=message):
            text_density_ratio(model, texts)
    with pytest.raises(dsir.DsirError, match="not a dsir model"):
        text_density_ratio(CONTRACTS, ["a"])
    with pytest.raises(dsir.UsageError, match="not a FitResult"):
        text_density_ratio(dsir.FitResult(model, {}, []), ["a"])


def test_an_empty_text_weighs_nothing(model, pool):
    ratios = text_density_ratio(model, ["", None, " \n", *pool[1]], clip=4)
    assert ratios[:3].tolist() == [0, 0, 0]
    assert ratios.mean() == pytest.approx(1)


def test_tables_without_columns_are_refused():
    for empty in (np.ones((9, 0)), pd.DataFrame(index=range(9))):
        with pytest.raises(dsir.DsirError, match="no columns"):
            table_density_ratio(empty, empty)


def test_a_list_may_be_the_target_of_a_sparse_matrix():
    X = sparse.csr_array(np.eye(2)[[0, 0, 0, 1] * 200])
    target = [[1, 0], [0, 1]] * 400
    assert table_density_ratio(X, target)[2:4] == pytest.approx([2 / 3, 2], rel=0.1)


def two_samples():
    random = np.random.default_rng(0)
    days = [random.normal(mean, 100, 200).round() for mean in (1000, 1070)]
    return [pd.DataFrame({"day": np.append(sample, np.nan), "kind": "a"}) for sample in days]


def converted(function):
    return lambda *tables: [
        table.assign(day=table["day"].map(function, na_action="ignore")) for table in tables
    ]


@pytest.mark.parametrize(
    "saved",
    [
        lambda X, target: (X.convert_dtypes(), target.convert_dtypes(dtype_backend="pyarrow")),
        lambda *tables: [table.convert_dtypes().to_numpy() for table in tables],
        lambda *tables: [table.to_numpy().tolist() for table in tables],
        lambda *tables: [tuple(table.itertuples(index=False)) for table in tables],
        lambda X, target: (pa.table(X), pa.table(target[["kind", "day"]])),
        converted(Decimal),
        converted(lambda day: date.fromordinal(int(day))),
    ],
)
def test_numbers_and_dates_count_as_such_however_they_are_held(saved):
    X, target = two_samples()
    plain = table_density_ratio(X, target)
    assert plain[:-1] @ X["day"][:-1] / plain[:-1].sum() > 1040
    assert table_density_ratio(*saved(X, target)) == pytest.approx(plain)


def test_numbers_that_are_text_are_warned_of():
    with pytest.warns(DensityRatioWarning, match="column 'day' was taken as categories"):
        table_density_ratio(*converted(str)(*two_samples()))
