"""Group DRO, against scikit-learn, a general solver, the algorithm in a few lines, and measured tables."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import dsir
from dsir.shift import GroupDROClassifier, GroupDRORegressor, WorstGroupScorer
from dsir.shift.columns import moments

STUDIES = runpy.run_path(ROOT / "benchmarks/shift_studies.py")
WORST = np.array([[55.5, 44.6], [67.6, 87.7], [66.8, 87.1], [86.1, 86.0]])
MEAN = np.array([[94.8, 95.0], [94.2, 90.2], [94.3, 90.6], [90.2, 87.1]])
seeds = st.integers(0, 10**6)
some_classes = st.sampled_from([0, 2, 3])


def dataset(seed, classes=2, sizes=(120, 60, 20)):
    """A regression without classes. Each group has a slope of its own."""
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = (random.normal(size=(len(groups), 3)) + 1) * (random.random((len(groups), 3)) < [1, 1, 0.4])
    y = 2 * X[:, 0] + (1 - groups) * X[:, 1] + random.logistic(size=len(groups))
    return X, np.digitize(y, np.quantile(y, np.arange(1, classes) / classes)) if classes else y, groups


def estimator_for(classes):
    return GroupDROClassifier if classes else GroupDRORegressor


def group_losses(outputs, y, groups, classes):
    if classes:
        logits = np.insert(outputs, 0, 0, axis=1) if classes == 2 else outputs
        losses = logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    else:
        losses = (outputs[:, 0] - y) ** 2 / 2
    return np.bincount(groups, losses) / np.bincount(groups)


def optimum(X, y, groups, classes, limits, margins, l2):
    """The least t + limits · excess + penalty, with each group's loss at most t + its excess."""
    width = classes if classes > 2 else 1
    count = len(limits)
    size = (X.shape[1] + 1) * width

    def slack(z):
        theta = z[:size].reshape(-1, width)
        return z[size] + z[-count:] - group_losses(X @ theta[:-1] + theta[-1], y, groups, classes) - margins

    return minimize(
        lambda z: z[size] + limits @ z[-count:] + l2 * (z[: size - width] ** 2).sum() / 2,
        np.append(np.zeros(size), np.full(count + 1, 10.0)),
        method="SLSQP",
        bounds=[(None, None)] * (size + 1) + [(0, None)] * count,
        constraints={"type": "ineq", "fun": slack},
        options={"ftol": 1e-11, "maxiter": 500},
    ).fun


def attained(model, X, y, groups, classes, limits, margins):
    losses = group_losses(X @ np.atleast_2d(model.coef_).T + model.intercept_, y, groups, classes)
    assert model.group_losses_ == pytest.approx(losses)
    risk = min(t + limits @ np.maximum(losses + margins - t, 0) for t in losses + margins)
    return risk + model.l2 * (model.coef_**2).sum() / 2


def limits_of(objective, groups):
    return {"worst": np.ones(3), "cvar": np.bincount(groups) / len(groups) / 0.6, "balanced": np.ones(3) / 3}[
        objective
    ]


@pytest.mark.parametrize("kind", [GroupDROClassifier, GroupDRORegressor])
@pytest.mark.parametrize(
    "options", [{}, {"solver": "sgd", "max_iter": 40}, {"objective": "cvar", "early_stopping": True}]
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks_pass(kind, options):
    results = check_estimator(kind(**options))
    assert sum(result["status"] == "passed" for result in results) >= 45


@settings(max_examples=60)
@given(seeds, some_classes, st.sampled_from(["one group", "all of the data"]), st.booleans(), st.booleans())
def test_with_nothing_to_guard_the_fit_is_scikit_learns(seed, classes, how, intercept, is_sparse):
    X, y, groups = dataset(seed, classes)
    peer = LogisticRegression(solver="newton-cg", tol=1e-9) if classes else Ridge()
    peer.set_params(fit_intercept=intercept).fit(X, y)
    objective, groups = ("worst", 0 * groups) if how == "one group" else ("cvar", groups)
    model = estimator_for(classes)(objective, cvar_alpha=1, l2=1 / len(y), fit_intercept=intercept)
    model.fit(sparse.csc_matrix(X) if is_sparse else X, y, groups=groups)
    assert model.coef_.shape == peer.coef_.shape
    assert model.coef_ == pytest.approx(peer.coef_, abs=1e-4)
    assert model.intercept_ == pytest.approx(peer.intercept_, abs=1e-4)


@settings(max_examples=40)
@given(
    seeds,
    some_classes,
    st.sampled_from(["worst", "cvar", "balanced"]),
    st.sampled_from([0, 2]),
    st.sampled_from([0, 0.1]),
)
def test_lbfgs_finds_the_optimum_of_a_general_solver(seed, classes, objective, adjustment, l2):
    X, y, groups = dataset(seed, classes)
    model = estimator_for(classes)(objective, cvar_alpha=0.6, group_adjustment=adjustment, l2=l2).fit(
        X, y, groups
    )
    terms = X, y, groups, classes, limits_of(objective, groups), adjustment / np.sqrt(np.bincount(groups))
    assert attained(model, *terms) == pytest.approx(optimum(*terms, l2), rel=3e-5)
    assert model.group_weights_.sum() == pytest.approx(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_lbfgs_converges_when_one_group_takes_nearly_all_the_weight(seed):
    """The rows are separable, so the margins decide. Weak duality, by scikit-learn, certifies the fit."""
    X, y, groups = STUDIES["spurious"](np.random.default_rng(seed), [450, 50, 25, 225])
    model = GroupDROClassifier(l2=1e-5, group_adjustment=1).fit(X, y, groups)
    sizes = np.bincount(groups)
    peer = LogisticRegression(C=1e5, solver="newton-cg", tol=1e-10)
    peer.fit(X, y, (model.group_weights_ / sizes)[groups])
    losses = group_losses(peer.decision_function(X)[:, None], 1 * (y > 0), groups, 2) + sizes**-0.5
    least = model.group_weights_ @ losses + 1e-5 * (peer.coef_**2).sum() / 2
    assert attained(model, X, 1 * (y > 0), groups, 2, np.ones(4), sizes**-0.5) == pytest.approx(
        least, rel=1e-4
    )


@pytest.mark.parametrize("objective", ["worst", "cvar", "balanced"])
@pytest.mark.parametrize(("classes", "layout"), [(0, np.asarray), (2, sparse.csr_array), (3, np.asarray)])
def test_sgd_comes_close_to_the_optimum(objective, classes, layout):
    X, y, groups = dataset(0, classes, sizes=(1200, 600, 200))
    model = estimator_for(classes)(
        objective, cvar_alpha=0.6, group_adjustment=1, l2=0.01, solver="sgd", random_state=0
    )
    terms = X, y, groups, classes, limits_of(objective, groups), 1 / np.sqrt(np.bincount(groups))
    assert attained(model.fit(layout(X), y, groups), *terms) == pytest.approx(
        optimum(*terms, 0.01), rel=0.015
    )


def test_full_batches_at_constant_rates_are_the_papers_algorithm():
    X, y, groups = dataset(1)
    sizes = np.bincount(groups)
    theta = np.zeros(3)
    weights = np.ones(3) / 3
    for _ in range(50):
        weights = softmax(
            np.log(weights) + 0.3 * (group_losses((X @ theta)[:, None], y, groups, 2) + 2 / np.sqrt(sizes))
        )
        theta -= 0.5 * (X.T @ ((weights / sizes)[groups] * (expit(X @ theta) - y)) + 0.01 * theta)
    steps = {"solver": "sgd", "max_iter": 50, "batch_size": 200, "learning_rate": 0.5, "group_step_size": 0.3}
    model = GroupDROClassifier(group_adjustment=2, l2=0.01, fit_intercept=False, **steps).fit(X, y, groups)
    assert (model.coef_[0], model.group_weights_) == (pytest.approx(theta), pytest.approx(weights))


@pytest.mark.slow
def test_the_table_of_worst_group_accuracies():
    table = np.mean([STUDIES["synthetic"](seed) for seed in range(10)], axis=0)
    assert table[..., 0] == pytest.approx(WORST, abs=4)
    assert table[..., 1] == pytest.approx(MEAN, abs=4)


@pytest.mark.parametrize(("l2", "least", "most"), [(0, 0, 6), (0.01, 50, 90)])
def test_weights_fade_on_separable_data_unless_there_is_a_penalty(l2, least, most):
    """A class that is cut into ten groups weighs ten times the other."""
    y = np.repeat([1, -1], 20)
    rows = np.arange(40)
    X = np.random.default_rng(0).normal(0, 200**-0.5, (40, 201))
    X[:, 0] = X[:, 0] + 0.1 * y
    X[:, -1] = 1
    steps = {"solver": "sgd", "max_iter": 10_000 if l2 == 0 else 1000, "batch_size": 40, "learning_rate": 2}
    model = GroupDROClassifier("balanced", l2=l2, fit_intercept=False, **steps)
    one, other = (clone(model).fit(X, y, np.where(y == heavy, rows % 10, -1)).coef_[0] for heavy in (1, -1))
    assert least < np.degrees(np.arccos(one @ other / np.linalg.norm(one) / np.linalg.norm(other))) < most


@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "max_iter": 20, "random_state": 0}])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_the_units_of_the_columns_and_of_y_do_not_matter(options, layout):
    X, y, groups = dataset(2, classes=0)
    odd = layout(np.column_stack([X * [1e3, 1e-6, 1e6] + [1e7, 0, 0], np.full(len(y), 0.1)]))
    plain = GroupDRORegressor(l2=0, **options).fit(X, y, groups)
    other = clone(plain).fit(odd, 1e5 * y + 1e9, groups)
    assert (other.predict(odd) - 1e9) / 1e5 == pytest.approx(plain.predict(X), abs=2e-3)
    assert other.coef_[-1] == 0


def test_a_nearly_exact_regression_is_still_solved():
    X, y, groups = dataset(3, classes=0)
    plain, close = (GroupDRORegressor(l2=0).fit(X, y + size * X.sum(axis=1), groups) for size in (0, 1000))
    assert close.group_losses_ == pytest.approx(plain.group_losses_, rel=1e-3)


@given(seeds, st.booleans())
@settings(max_examples=20)
def test_moments_by_blocks_and_of_repeated_entries_are_numpys(seed, centred):
    random = np.random.default_rng(seed)
    halves = sparse.random_array((9000, 30), density=0.2, random_state=random, format="csr")
    twice = sparse.csr_array(
        (halves.data.repeat(2), halves.indices.repeat(2), 2 * halves.indptr), halves.shape
    )
    X = 2 * halves.toarray()
    shares = random.dirichlet(np.ones(9000))
    before = twice.data.copy()
    centre = centred * (shares @ X)
    wanted = np.array([centre, shares @ (X - centre) ** 2, shares @ (X - centre) ** 4])
    assert np.array([moments(matrix, shares, centred) for matrix in (X, twice)]) == pytest.approx(
        np.array([wanted] * 2)
    )
    assert (twice.data == before).all()


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_early_stopping_keeps_the_iterate_that_is_best_for_the_worst_validation_group(solver, classes):
    X, y, groups = dataset(4, classes)
    X_val, y_val, groups_val = dataset(5, classes)
    X, X_val = (
        np.hstack([rows, np.random.default_rng(k).normal(size=(200, 100))])
        for k, rows in enumerate((X, X_val))
    )
    model = estimator_for(classes)(solver=solver, early_stopping=True, n_iter_no_change=4, random_state=0)
    model.fit(X, y, groups, X_val=X_val, y_val=y_val, groups_val=groups_val)
    scores = model.validation_scores_
    score = WorstGroupScorer()(model, X_val, y_val, groups_val)
    assert score == pytest.approx(scores.max())
    assert model.n_iter_ == len(scores)
    assert scores[-5] == scores.max()
    assert (
        model.group_losses_.max()
        > estimator_for(classes)(solver=solver, random_state=0).fit(X, y, groups).group_losses_.max()
    )


def test_early_stopping_holds_out_rows_of_each_group_but_never_its_last():
    """Each row has a column of its own, whose coefficient moves only if the row is trained on."""
    groups = np.repeat([0, 1, 2], [40, 2, 1])
    model = GroupDRORegressor(
        fit_intercept=False, early_stopping=True, validation_fraction=0.25, random_state=0
    )
    with pytest.warns(UserWarning, match="group 1 has under 10 validation rows"):
        model.fit(np.eye(43), np.ones(43), groups)
    assert np.bincount(groups, model.coef_ == 0).tolist() == [10, 1, 0]


def test_a_seed_fixes_the_fit_and_a_pickle_keeps_it():
    X, y, groups = dataset(6)
    fits = [
        GroupDROClassifier(solver="sgd", max_iter=3, random_state=seed).fit(X, y, groups)
        for seed in (0, 0, 1)
    ]
    first, again, other = (pickle.loads(pickle.dumps(fit)).predict_proba(X) for fit in fits)
    assert (first == again).all()
    assert (first != other).any()
    assert fits[0].n_iter_ == 3


@pytest.mark.parametrize(
    ("labelled", "labels"),
    [
        (lambda g: [f"g{k}" for k in g], ["g0", "g1", "g2"]),
        (lambda g: tuple(g * 10.0), [0, 10, 20]),
        (lambda g: pd.Series(g, index=np.arange(len(g))[::-1] // 2, dtype="category"), [0, 1, 2]),
        (
            lambda g: pd.DataFrame({"a": np.where(g > 0, "m", "f"), "b": g > 1}),
            [("f", False), ("m", False), ("m", True)],
        ),
        (lambda g: [(k // 2, k % 2) for k in g], [(0, 0), (0, 1), (1, 0)]),
        (lambda g: g[:, None], [0, 1, 2]),
        (lambda g: pa.table({"a": g // 2, "b": g % 2}), [(0, 0), (0, 1), (1, 0)]),
    ],
)
def test_groups_may_be_any_labels_or_crossed_columns(labelled, labels):
    X, y, groups = dataset(7)
    model = GroupDROClassifier().fit(X, y, labelled(groups))
    assert model.groups_ == labels
    assert (model.coef_ == GroupDROClassifier().fit(X, y, groups).coef_).all()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([0, 1, 0], "groups has 3 values, but X has 4 rows"),
        (["a", None, "b", "a"], "no label in row 1"),
        ([0, 1, np.nan, 1], "no label in row 2"),
        (pd.Categorical(list("abab"), list("abc")), "group 'c' is empty"),
        (pd.Series(pd.Categorical(list("abab"), list("abc"))), "group 'c' is empty"),
        ("sex", "a label for each row"),
        (np.zeros((4, 2, 2)), "a label for each row"),
    ],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message) as refusal:
        GroupDROClassifier().fit(np.eye(4), [0, 1, 1, 0], groups)
    assert isinstance(refusal.value, dsir.DsirError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups_val": [0, 7]}, "group 7 is empty"),
        ({"groups_val": [0]}, "groups_val has 1 values, but X_val has 2 rows"),
        ({"y_val": [0, 5]}, "the class 5"),
        ({"X_val": np.eye(2)}, "2 features"),
        ({"y_val": None}, "go together"),
    ],
)
def test_bad_validation_sets_are_refused(changes, message):
    validation = {"X_val": np.eye(2, 3), "y_val": [0, 1], "groups_val": [0, 1]} | changes
    with pytest.raises(ValueError, match=message):
        GroupDROClassifier(early_stopping=True).fit(*dataset(0), **validation)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "mean"},
        {"cvar_alpha": 0},
        {"group_adjustment": -1},
        {"l2": np.nan},
        {"solver": "adam"},
        {"max_iter": 0},
        {"learning_rate": 0.1},
        {"batch_size": 0, "solver": "sgd"},
        {"validation_fraction": 1},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(dsir.UsageError, match=next(iter(options))):
        GroupDROClassifier(**options).fit(*dataset(0))


def test_a_fit_that_falls_short_says_so():
    X, y, groups = dataset(0, classes=0)
    with pytest.warns(ConvergenceWarning, match="in 2 iterations"):
        GroupDRORegressor(max_iter=2).fit(X, y, groups)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        GroupDRORegressor(solver="sgd", learning_rate=5, max_iter=10).fit(X, y, groups)
    with pytest.warns(UserWarning, match="No groups.*enable_metadata_routing"):
        GroupDRORegressor().fit(X, y)


def test_the_scorer_takes_each_group_alone():
    X, y, groups = dataset(8, classes=0)
    model = LinearRegression().fit(X, y)
    labels = y > 2
    errors = [np.abs(model.predict(X) - y)[groups == k] for k in range(3)]
    assert WorstGroupScorer()(model, X, y, groups) == pytest.approx(
        -max(np.mean(error**2) for error in errors)
    )
    scores = WorstGroupScorer("neg_mean_absolute_error").by_group(
        model, sparse.coo_matrix(X), list(y), groups
    )
    assert scores == pytest.approx({k: -error.mean() for k, error in enumerate(errors)})
    model = LogisticRegression().fit(X, labels)
    losses = group_losses(model.decision_function(X)[:, None], 1 * labels, 1 * labels, 2)
    assert WorstGroupScorer("neg_log_loss")(model, X, labels, labels) == pytest.approx(-losses.max())
    with pytest.raises(dsir.UsageError, match="enable_metadata_routing"):
        WorstGroupScorer()(model, X, labels)


def test_a_search_routes_the_groups_to_fit_and_to_the_scorer():
    X, y, groups = dataset(9)
    model = make_pipeline(StandardScaler(), GroupDROClassifier())
    crossed = pd.DataFrame({"g": groups, "y": y})
    with config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            model, {"groupdroclassifier__l2": [1e-4, 1]}, cv=KFold(2), scoring=WorstGroupScorer()
        )
        search.fit(X, y, groups=crossed)
        several = {"worst": WorstGroupScorer(), "all": "accuracy"}
        both = cross_validate(model, X, y, cv=KFold(2), scoring=several, params={"groups": crossed})
    alone = clone(model).fit(X[100:], y[100:], groupdroclassifier__groups=crossed[100:])
    hits = pd.Series(alone.predict(X[:100]) == y[:100]).groupby([groups[:100], y[:100]]).mean()
    assert search.cv_results_["split0_test_score"][0] == both["test_worst"][0] == pytest.approx(hits.min())
    assert len(search.best_estimator_[-1].groups_) == 6


@pytest.mark.filterwarnings("error")
def test_under_cvar_a_tiny_group_does_not_decide_when_to_stop():
    X, y, groups = dataset(10, sizes=(2000, 2000, 12))
    model = GroupDROClassifier("cvar", early_stopping=True).fit(
        X, y, groups, X_val=X, y_val=y, groups_val=groups
    )
    errors = np.bincount(groups, model.predict(X) != y) / [2000, 2000, 12]
    limits = np.bincount(groups) / 4012 / 0.2
    assert 1 - model.validation_scores_.max() == pytest.approx(
        min(t + limits @ np.maximum(errors - t, 0) for t in errors)
    )


def test_while_the_worst_accuracy_stands_still_the_loss_decides():
    X, y, groups = dataset(11)
    easy = {"X_val": np.tile([20.0, 0, 0], (10, 1)), "y_val": np.ones(10), "groups_val": np.zeros(10)}
    slow = {"solver": "sgd", "batch_size": 200, "learning_rate": 0.1, "max_iter": 50}
    model = GroupDROClassifier(early_stopping=True, **slow).fit(X, y, groups, **easy)
    assert (model.validation_scores_ == 1).all()
    assert (model.coef_ == GroupDROClassifier(**slow).fit(X, y, groups).coef_).all()


def test_sgd_explains_nearly_all_the_variance_from_heavy_tailed_columns():
    random = np.random.default_rng(0)
    X = random.lognormal(0, 2, (20_000, 5))
    groups = random.integers(0, 3, 20_000)
    y = X.sum(axis=1) + random.normal(size=20_000)
    model = GroupDRORegressor(solver="sgd", random_state=0).fit(X, y, groups)
    assert WorstGroupScorer("r2")(model, X, y, groups) > 0.99
