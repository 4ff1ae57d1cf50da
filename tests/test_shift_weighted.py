"""Weighted likelihood and IC_w, against Shimodaira's tables, scikit-learn and numerical derivatives."""

import runpy

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import log_softmax
from scipy.stats import norm
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import get_scorer, r2_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dsir
from dsir.shift import DensityRatioWarning, ShiftedLinearRegression, ShiftedLogisticRegression, choose_model

STUDIES = runpy.run_path(ROOT / "benchmarks/shift_studies.py")
TABLE_4 = np.array([[98.0, 50.7, 50.9], [123.8, 12.3, 11.9], [71.7, 16.0, 16.7], [73.2, 15.0, 15.3]])
BOTH = pytest.mark.parametrize("kind", [ShiftedLinearRegression, ShiftedLogisticRegression])
LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
seeds = st.integers(0, 10**6)


def dataset(seed, classes=0, rows=150):
    """A regression without classes. The model is wrong, and the columns are full, half empty and rare."""
    random = np.random.default_rng(seed)
    X = random.normal([3, 0, 1], size=(rows, 3)) * (random.random((rows, 3)) < [1, 0.6, 0.3])
    y = X @ [0.5, -0.5, 0.3] + 0.3 * X[:, 1] ** 2 + random.logistic(size=rows)
    y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y
    return X, y, np.exp(0.5 * X[:, 1]) * 3


def estimator_for(classes):
    return ShiftedLogisticRegression if classes else ShiftedLinearRegression


@BOTH
@pytest.mark.parametrize("options", [{}, {"flattening": "auto", "l2": 0.01}])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks_pass(kind, options):
    results = check_estimator(kind(**options))
    assert sum(result["status"] == "passed" for result in results) >= 45


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@settings(max_examples=80)
@given(
    seeds,
    st.sampled_from([0, 2, 4]),
    st.sampled_from([None, 0, 0.4, 1]),
    st.sampled_from([0, 0.05]),
    st.booleans(),
    st.booleans(),
)
def test_the_fit_is_scikit_learns_with_those_sample_weights(seed, classes, power, l2, intercept, is_sparse):
    X, y, ratios = dataset(seed, classes)
    weights = ratios ** (power or 0)
    if classes:
        peer = LogisticRegression(C=1 / (l2 * weights.sum()) if l2 else np.inf, solver="newton-cg", tol=1e-9)
    else:
        peer = Ridge(l2 * weights.sum()) if l2 else LinearRegression()
    peer.set_params(fit_intercept=intercept).fit(X, y, sample_weight=weights)
    model = estimator_for(classes)(1 if power is None else power, l2=l2, fit_intercept=intercept)
    model.fit(sparse.coo_array(X) if is_sparse else X, y, density_ratio=None if power is None else ratios)
    assert model.coef_.shape == peer.coef_.shape
    assert model.coef_ == pytest.approx(peer.coef_, abs=1e-6)
    for method in ["predict", *["predict_proba", "predict_log_proba", "decision_function"] * bool(classes)]:
        assert getattr(model, method)(X) == pytest.approx(getattr(peer, method)(X), abs=1e-5)
    assert model.effective_sample_size_ == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


@pytest.mark.parametrize(("flattening", "criterion"), [(0, 17.066354), (0.5, -7.705596), (1, -10.005330)])
def test_the_criterion_of_six_worked_rows(flattening, criterion):
    x = np.array([-0.5, 0, 0.25, 0.5, 1, 1.5])
    y = [0.4, 0.1, -0.3, -0.4, 0.1, 1.8]
    model = ShiftedLinearRegression(flattening).fit(x[:, None], y, density_ratio=STUDIES["ratio"](x))
    assert model.criterion_ == pytest.approx(criterion, abs=1e-6)


def test_shimodairas_table_3_to_the_printed_digit():
    optimism = STUDIES["population_optimism"](50_000)
    assert np.round(optimism, 1).tolist() == [1.2, 8.6, 5.0, 13.0, 14.9, 16.4]


@pytest.mark.parametrize("replicates", [40, pytest.param(10_000, marks=pytest.mark.slow)])
def test_shimodairas_table_4(replicates):
    """The limits are for 10,000 replicates, and fewer add their standard errors."""
    losses = STUDIES["target_losses"](range(replicates))
    chance = 3 * losses.std(axis=0) * np.sqrt(1 / replicates - 1 / 10_000)
    assert (np.abs(losses.mean(axis=0) - TABLE_4) < np.hypot([2.5, 0.8, 0.8], chance)).all()


@pytest.mark.parametrize("classes", [0, 2, 3])
@LAYOUTS
def test_the_criterion_is_the_general_formula_by_numerical_derivatives(classes, layout):
    X, y, ratios = dataset(1, classes)
    model = estimator_for(classes)(0.6).fit(layout(X), y, ratios)
    weights = ratios**0.6
    rows = np.column_stack([X, np.ones(len(X))])
    fitted = np.append(model.coef_.T, model.intercept_)
    if classes > 2:  # against the first class
        fitted = (fitted.reshape(4, -1)[:, 1:] - fitted.reshape(4, -1)[:, :1]).ravel()
    at = fitted if classes else np.append(fitted, model.noise_variance_)

    def likelihoods(theta):
        if not classes:
            return norm.logpdf(y, rows @ theta[:-1], np.sqrt(theta[-1]))
        return log_softmax(np.insert(rows @ theta.reshape(4, -1), 0, 0, axis=1), axis=1)[np.arange(len(y)), y]

    def slopes(function, theta):
        return np.array(
            [(function(theta + h) - function(theta - h)) / 2e-4 for h in 1e-4 * np.eye(len(theta))]
        )

    gradients = slopes(likelihoods, at)
    hessian = -slopes(lambda theta: slopes(likelihoods, theta) @ weights, at)
    optimism = 2 * np.trace(np.linalg.solve(hessian, (gradients * ratios * weights) @ gradients.T))
    assert model.optimism_ == pytest.approx(optimism, rel=1e-5)
    assert model.criterion_ == pytest.approx(optimism - 2 * ratios @ likelihoods(at), rel=1e-6)


def test_under_a_penalty_the_optimism_is_what_leaving_one_out_costs():
    X, y, ratios = dataset(2, classes=2, rows=1000)
    model = ShiftedLogisticRegression(l2=0.1).fit(X, y, ratios)
    total = ratios.sum()
    cost = 0
    for k, rest in enumerate(~np.eye(len(y), dtype=bool)):
        without = ShiftedLogisticRegression(l2=0.1 * total / (total - ratios[k])).fit(
            X[rest], y[rest], ratios[rest]
        )
        cost += 2 * ratios[k] * (model.predict_log_proba(X[[k]]) - without.predict_log_proba(X[[k]]))[0, y[k]]
    assert model.optimism_ == pytest.approx(cost, rel=0.05)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_a_hessian_too_large_to_form_gives_the_same_fit_and_nearly_the_same_optimism(classes, monkeypatch):
    X, y, ratios = dataset(3, classes, rows=400)
    X = sparse.hstack([X, sparse.random_array((400, 150), density=0.05, random_state=0)])
    formed = estimator_for(classes)(l2=0.003).fit(X, y, ratios)
    monkeypatch.setattr("dsir.shift.newton.MAX_DENSE_HESSIAN", 0)
    probed = clone(formed).fit(X, y, ratios)
    assert probed.coef_ == pytest.approx(formed.coef_, abs=1e-6)
    assert probed.optimism_ == pytest.approx(formed.optimism_, rel=0.08)
    assert probed.optimism_ != formed.optimism_


@pytest.mark.parametrize("classes", [0, 3])
def test_auto_is_the_best_of_the_fixed_flattenings(classes):
    X, y, ratios = dataset(4, classes, rows=600)
    auto = estimator_for(classes)("auto").fit(X, y, ratios)
    fixed = [estimator_for(classes)(k / 20).fit(X, y, ratios) for k in range(21)]
    best = min(fixed, key=lambda model: model.criterion_)
    assert auto.criterion_path_ == pytest.approx({model.flattening_: model.criterion_ for model in fixed})
    assert 0 < auto.flattening_ == best.flattening_
    assert auto.coef_ == pytest.approx(best.coef_)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("classes", [0, 2])
def test_the_ratios_scale_is_the_criterions_alone(classes, scale):
    X, y, ratios = dataset(5, classes)
    plain, scaled = (
        estimator_for(classes)("auto", l2=0.01).fit(X, y, ratios * factor) for factor in (1, scale)
    )
    assert (scaled.flattening_, scaled.criterion_ / scale) == pytest.approx(
        (plain.flattening_, plain.criterion_)
    )
    assert scaled.coef_ == pytest.approx(plain.coef_)


@LAYOUTS
@pytest.mark.parametrize("classes", [0, 2])
def test_columns_in_any_units_and_far_from_zero_fit_alike(classes, layout):
    X, y, ratios = dataset(6, classes)
    odd = X * [1e3, 1e-9, 1e9] + [1.7e9, 0, 0]
    plain, other = (estimator_for(classes)().fit(layout(matrix), y, ratios) for matrix in (X, odd))
    assert other.coef_ * [1e3, 1e-9, 1e9] == pytest.approx(plain.coef_, abs=1e-6)
    assert other.criterion_ == pytest.approx(plain.criterion_)


def test_a_polynomial_that_the_normal_equations_would_lose():
    x = np.linspace(0, 1, 200)
    X = np.vander(x, 12)[:, :-1]
    noise = np.random.default_rng(0).normal(0, 1e-9, 200)
    assert ShiftedLinearRegression().fit(X, X.sum(axis=1) + noise).coef_ == pytest.approx(
        np.ones(11), abs=0.02
    )


@LAYOUTS
def test_a_category_with_one_class_is_warned_of_and_drops_out_of_the_criterion(layout):
    X, y, ratios = dataset(7, classes=2)
    in_category = (np.arange(len(y)) < 20) & (y == 1)
    with pytest.warns(ConvergenceWarning, match="grows without end"):
        model = ShiftedLogisticRegression("auto").fit(layout(np.column_stack([X, in_category])), y, ratios)
    rest = ShiftedLogisticRegression(model.flattening_).fit(
        X[~in_category], y[~in_category], ratios[~in_category]
    )
    assert model.criterion_ == pytest.approx(rest.criterion_, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "y", "why"),
    [
        (ShiftedLinearRegression, np.arange(8) * 2, "fitted exactly"),
        (ShiftedLogisticRegression, np.arange(8) // 4, "separable"),
    ],
)
def test_a_likelihood_without_a_maximum_predicts_but_is_not_chosen_by(kind, y, why):
    X = np.arange(8.0)[:, None]
    ratios = np.linspace(1, 2, 8)
    with pytest.warns(ConvergenceWarning, match=why):
        model = kind().fit(X, y, ratios)
    assert np.isnan(model.criterion_)
    assert model.predict(X) == pytest.approx(y, abs=1e-9)
    with pytest.raises(ValueError, match=why):
        kind("auto").fit(X, y, ratios)
    with pytest.warns(ConvergenceWarning), pytest.raises(ValueError, match=f"Candidate 'free'.*{why}"):
        choose_model({"held": kind(l2=1), "free": kind()}, X, y, ratios)


@BOTH
@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        ([1, 1, -1, 1, -2, 1], "negative in row 2 and 1 more"),
        ([1, np.nan, 1, 1, 1, 1], "NaN in row 1\\. "),
        ([1, None, 1, 1, 1, 1], "NaN in row 1"),
        ([1, 1, 1, np.inf, 1, 1], "infinite in row 3"),
        ([0] * 6, "zero in every row"),
        ([1] * 5, "has 5 values, but X has 6 rows"),
        (np.ones((6, 2)), r"shape \(6, 2\)"),
        (2.0, "one number for each row"),
        (list("abcdef"), "must be numbers"),
    ],
)
def test_bad_ratios_are_refused(kind, ratios, message):
    with pytest.raises(ValueError, match=message) as refusal:
        kind().fit(np.arange(6)[:, None], [0, 1, 0, 1, 1, 0], density_ratio=ratios)
    assert isinstance(refusal.value, dsir.DsirError)


@BOTH
@LAYOUTS
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda X: X[:, 0] - 2 * X[:, 2], "combination of the columns 0, 2, 3 is constant"),
        (
            lambda X: np.column_stack([X[:, 1] > 1, X[:, 1] <= 1]),
            "combination of the columns 3, 4 is constant",
        ),
        (lambda X: np.full(len(X), 0.1), "the column 3 is constant"),
        (lambda X: np.zeros(len(X)), "the column 3 is constant"),
        (lambda X: np.eye(len(X)), "154 coefficients cannot be fitted to 150 samples"),
    ],
)
def test_a_rank_deficient_design_is_explained_and_a_penalty_mends_it(kind, layout, extra, message):
    X, y, _ = dataset(8, classes=2)
    X = layout(np.column_stack([X, extra(X)]))
    with pytest.raises(ValueError, match=f"rank-deficient: .*{message}.*l2"):
        kind().fit(X, y)
    assert np.isfinite(kind(l2=0.01).fit(X, y).criterion_)


def test_a_column_that_varies_only_where_the_ratio_is_zero_is_named():
    X, y, ratios = dataset(9)
    table = pd.DataFrame(X, columns=["age", "gain", "loss"])
    ratios = ratios * (X[:, 2] == 0)
    with pytest.raises(ValueError, match="rows that carry the weight: the column 'loss'"):
        ShiftedLinearRegression().fit(table, y, ratios)
    assert list(ShiftedLinearRegression("auto").fit(table, y, ratios).criterion_path_) == [0]


@pytest.mark.parametrize(
    "options", [{"flattening": 1.5}, {"flattening": "best"}, {"flattening": None}, {"l2": -1}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(dsir.UsageError, match=next(iter(options))):
        ShiftedLinearRegression(**options).fit(*dataset(0))


@pytest.mark.filterwarnings("error")
def test_few_rows_with_all_the_weight_are_warned_of():
    X, y, ratios = dataset(10)
    ratios[:5] = 1000
    for flattening in (1, "auto"):
        with pytest.warns(DensityRatioWarning, match=r"effective sample size is 5\.9 of 150"):
            ShiftedLinearRegression(flattening).fit(X, y, ratios)
    assert ShiftedLinearRegression(0.2).fit(X, y, ratios).effective_sample_size_ > 100


def test_choose_model_finds_the_true_degree_and_fits_clones():
    x, y = STUDIES["cubic_sample"](0, rows=500)
    ratios = STUDIES["ratio"](x)
    candidates = {
        d: make_pipeline(PolynomialFeatures(d, include_bias=False), ShiftedLinearRegression("auto"))
        for d in (1, 2, 3)
    }
    choice = choose_model(candidates, x[:, None], y, density_ratio=ratios)
    alone = {d: STUDIES["polynomial"](x, y, ratios, d, "auto").criterion_ for d in candidates}
    assert (choice.name, choice.criteria) == (3, pytest.approx(alone))
    assert choice.estimator[-1].coef_ == pytest.approx([-1, 0, 1], abs=0.15)
    assert not hasattr(candidates[3][-1], "coef_")
    assert (
        choose_model([ShiftedLinearRegression(0), ShiftedLinearRegression(1)], x[:, None], y, ratios).name
        == 1
    )


@pytest.mark.parametrize(
    "candidates", [[], [Ridge()], [ShiftedLinearRegression(), ShiftedLogisticRegression()]]
)
def test_choose_model_refuses_what_it_cannot_compare(candidates):
    with pytest.raises(dsir.UsageError, match="andidate"):
        choose_model(candidates, *dataset(0, classes=2))


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_a_search_routes_the_ratios_to_fit_and_to_score(scoring):
    X, y, ratios = dataset(11)
    with config_context(enable_metadata_routing=True):
        model = ShiftedLinearRegression()
        scoring = scoring and get_scorer(scoring).set_score_request(sample_weight="density_ratio")
        grid = {"shiftedlinearregression__flattening": [0, 1]}
        search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3, scoring=scoring)
        search.fit(X, y, density_ratio=ratios)
    fit, test = next(KFold(3).split(X))
    for power, score in enumerate(search.cv_results_["split0_test_score"]):
        peer = LinearRegression().fit(X[fit], y[fit], ratios[fit] ** power)
        assert score == pytest.approx(r2_score(y[test], peer.predict(X[test]), sample_weight=ratios[test]))


def test_a_class_without_weight_is_warned_of_even_under_a_penalty():
    X, y, ratios = dataset(12, classes=3)
    with pytest.warns(ConvergenceWarning, match="a class that has no weight"):
        ShiftedLogisticRegression(l2=1).fit(X, y, ratios * (y > 0))


@LAYOUTS
@pytest.mark.parametrize(("precision", "mean"), [(np.float32, 0), (np.float32, 300), (np.float64, 1e9)])
def test_columns_that_only_rounding_tells_apart_are_dependent(layout, precision, mean):
    X, y, _ = dataset(13)
    X = (X + mean).astype(precision)
    assert np.isfinite(ShiftedLinearRegression().fit(layout(X), y).criterion_)
    with pytest.raises(ValueError, match="the columns 0, 1, 3 is constant"):
        ShiftedLinearRegression().fit(layout(np.column_stack([X, X[:, 0] + X[:, 1]])), y)


def test_a_refit_that_fails_leaves_no_mixture_of_two_models():
    X, y, ratios = dataset(14, classes=2)
    model = ShiftedLogisticRegression().fit(X, y)
    with pytest.raises(ValueError, match="negative"):
        model.fit(X, y + 5, -ratios)
    with pytest.raises(NotFittedError):
        model.predict(X)


@LAYOUTS
def test_of_several_dependencies_the_smallest_is_named(layout):
    X, y, _ = dataset(15)
    rows = np.arange(len(y))
    X = layout(np.hstack([X, np.eye(5)[rows % 5], 2 * X[:, :1], np.eye(7)[rows % 7]]))
    with pytest.raises(ValueError, match=r"the columns 0, 8 is constant.*In all, 3 columns must go"):
        ShiftedLinearRegression().fit(X, y)
