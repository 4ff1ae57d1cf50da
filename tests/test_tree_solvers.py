"""The features and the solvers, against plain restatements and a general optimiser."""

from functools import cache

import all_trees as brute
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize
from scipy.special import logsumexp

from dsir.trees import Sentence, project, solve_game, templates
from dsir.trees.attributes import WordAttributes
from dsir.trees.design import BilinearFeatures, ConcatenatedFeatures, TemplateFeatures
from dsir.trees.problem import TrainingProblem
from dsir.trees.settings import SOLVERS
from dsir.trees.templates import Templates

L2 = 0.8
values = st.sampled_from(["a", "b", "c", "_"])
rows = st.lists(
    st.tuples(st.sampled_from(["Walked", "walked", "talked", "it"]), values, values, values),
    min_size=1,
    max_size=9,
)
sentences = rows.map(
    lambda words: dict(zip(("words", "upos", "xpos", "feats"), zip(*words, strict=True), strict=True))
).map(lambda columns: Sentence(**columns))


def features_of(sentence, head, word):
    """An arc's features as tuples, without any hashing."""
    words = [form.lower() for form in sentence.words]
    tags = [
        upos if upos != "_" else xpos + "!" * (xpos == "_")
        for upos, xpos in zip(sentence.upos, sentence.xpos, strict=True)
    ]
    columns = {"word": words, "suffix": [form[-3:] for form in words], "tag": tags}
    columns |= {"xpos": sentence.xpos, "feats": sentence.feats}

    def of(names, node):
        positions = [(name.rstrip("+-"), node + name.count("+") - name.count("-")) for name in names.split()]
        return tuple(
            columns[name][at - 1] if node and 0 < at <= len(words) else "ROOT" for name, at in positions
        )

    between = tags[min(head, word) : max(head, word) - 1]
    contexts = [
        [0],
        [sum(abs(head - word) > edge for edge in (1, 2, 3, 4, 5, 7, 10, 15, 25))],
        [min(between.count(of("tag", head)[0]), 2)],
        [min(between.count(tags[word - 1]), 2)],
        list(dict.fromkeys(between if head < word else between[::-1])),
    ]
    direction = "root" if not head else head < word
    return [
        (first, second, kind, of(first, head), of(second, word), direction, context)
        for first, second, kinds in templates.TEMPLATES
        if "_" not in of(first, head) + of(second, word)
        for kind in kinds
        for context in contexts[kind]
    ]


@settings(max_examples=60)
@given(st.lists(sentences, min_size=1, max_size=3))
def test_arcs_share_a_bucket_when_they_share_a_feature_and_rarely_else(sentences):
    hashed = Templates(WordAttributes(sentences))
    bucket_of = {}
    for k, sentence in enumerate(sentences):
        buckets, spans = hashed.arc_buckets(k)
        for head, word in np.ndindex(spans.shape[:2]):
            wanted = features_of(sentence, head, word) if word not in (0, head) else []
            for feature, bucket in zip(wanted, buckets[slice(*spans[head, word])].tolist(), strict=True):
                assert bucket_of.setdefault(feature, bucket) == bucket
    assert len(set(bucket_of.values())) >= 0.998 * len(bucket_of) - 1


def test_a_long_sentence_scores_the_same_head_by_head():
    rng = np.random.default_rng(0)
    hashed = Templates(WordAttributes([Sentence(*rng.integers(30, size=(2, 120)).astype(str).tolist())]))
    table = rng.normal(size=templates.BUCKETS).astype(np.float32)
    assert np.array_equal(hashed.scores(0, table), templates.arc_scores(*hashed.arc_buckets(0), table))


def test_a_design_is_its_matrix_of_features():
    rng = np.random.default_rng(0)
    hashed = Templates(WordAttributes([Sentence(["x"]), Sentence(list("abab"), list("NVNV"))]))
    vectors = [rng.normal(size=(size, 3)) for size in (2, 5)]
    sparse = TemplateFeatures(hashed, 2)
    design = ConcatenatedFeatures([sparse, BilinearFeatures(vectors)])
    buckets, spans = hashed.arc_buckets(1)
    counts = [
        [(buckets[slice(*span), None] == sparse.buckets).sum(axis=0) / 8 for span in row] for row in spans
    ]
    features = np.concatenate([counts, np.einsum("hi,dj->hdij", vectors[1], vectors[1]).reshape(5, 5, 9)], 2)
    weights = rng.normal(size=design.size)
    arcs = rng.normal(size=(5, 5))
    assert design.scores(1, weights) == pytest.approx(features @ weights)
    for _ in range(2):
        assert design.squared_norm(1, arcs) == pytest.approx((np.tensordot(arcs, features) ** 2).sum())
    moved = weights.copy()
    design.add(1, arcs, 0.5, moved)
    assert moved == pytest.approx(weights + np.tensordot(arcs, features) / 2)


@cache
def toy(single_root):
    """Six sentences of two to five words, with nine features and trees that no weights fit."""
    rng = np.random.default_rng(0)
    vectors = [rng.normal(size=(words + 1, 3)) for words in (2, 3, 3, 4, 4, 5)]
    return vectors, [rng.choice(brute.all_trees(len(nodes) - 1, single_root)) for nodes in vectors]


def by_enumeration(weights, single_root, value=brute.game_value):
    vectors, golds = toy(single_root)
    scores = [nodes @ weights.reshape(3, 3) @ nodes.T for nodes in vectors]
    losses = [
        value(arcs, single_root) - np.vdot(arcs, gold) for arcs, gold in zip(scores, golds, strict=True)
    ]
    return (sum(losses) + L2 / 2 * weights @ weights) / len(losses)


def solve(solver, single_root, steps, tolerance=0.0, smoothing=0.0):
    vectors, golds = toy(single_root)
    problem = TrainingProblem(
        BilinearFeatures(vectors), [gold.argmax(axis=0)[1:] for gold in golds], L2, single_root, smoothing
    )
    iterates = []
    SOLVERS[solver].run(problem, steps, tolerance, np.random.default_rng(0), iterates.append)
    return problem, iterates


@cache
def least(single_root):
    """By cutting planes: the objective is convex, and the whole matrix game gives its value anywhere."""
    vectors, golds = toy(single_root)
    point = np.zeros(9 + len(golds))
    planes = []
    limits = []
    for _ in range(40):
        for k, (nodes, gold) in enumerate(zip(vectors, golds, strict=True)):
            # Any q of the hull gives a plane below the loss, whoever found it.
            q = solve_game(nodes @ point[:9].reshape(3, 3) @ nodes.T, single_root=single_root)[2]
            planes.append(np.r_[-(nodes.T @ (q - gold) @ nodes).ravel(), np.arange(len(golds)) == k])
            limits.append(len(q) - 1 - brute.totals(q, single_root).max())
        result = minimize(
            lambda x: (x[9:].sum() + L2 / 2 * x[:9] @ x[:9], np.r_[L2 * x[:9], np.ones(len(golds))]),
            point,
            jac=True,
            method="SLSQP",
            constraints=LinearConstraint(planes, limits),
            tol=1e-10,
        )
        point = result.x
    assert by_enumeration(point[:9], single_root) == pytest.approx(result.fun / len(golds), abs=1e-4)
    return result.fun / len(golds)


@pytest.mark.parametrize("single_root", [False, True])
@pytest.mark.parametrize(("solver", "steps"), [("marginal", 5000), ("stochastic", 1000), ("game", 500)])
def test_each_robust_solver_reaches_the_least_objective(solver, steps, single_root):
    problem, iterates = solve(solver, single_root, steps)
    assert len(iterates) == iterates[-1].step == steps
    reached = by_enumeration(iterates[-1].weights, single_root)
    # Stochastic's gradients come from games that are not played to the end.
    assert reached == pytest.approx(least(single_root), abs=0.01 if solver == "stochastic" else 0.005)
    assert reached - 1e-6 <= problem.objective(iterates[-1].weights) <= reached + 0.02


@pytest.mark.parametrize("single_root", [False, True])
def test_the_duality_gap_always_holds_the_least_objective_and_stops_the_solver(single_root):
    *earlier, last = filter(None, solve("marginal", single_root, 5000, tolerance=0.02)[1])
    assert all(iterate.gap > 0.02 * iterate.objective for iterate in earlier)
    assert last.gap <= 0.02 * last.objective
    for iterate in (*earlier[:3], last):
        assert iterate.objective - iterate.gap <= least(single_root) + 1e-4
        assert iterate.objective >= by_enumeration(iterate.weights, single_root) - 1e-6


def test_with_smoothing_two_solvers_meet_at_the_objective_of_the_projections():
    def value(scores, _):
        """Gradient ascent on q, with the predictor's exact reply."""
        q = project(scores)
        for _ in range(100):
            p = project(q / 2)
            q = project(q + (scores - p - 2 * q) / 2.5)
        return len(q) - 1 - np.vdot(p, q) + np.vdot(scores, q) + np.vdot(p, p) - np.vdot(q, q)

    marginal, stochastic = (
        solve(name, True, 1000, smoothing=2.0)[1][-1] for name in ("marginal", "stochastic")
    )
    reached = by_enumeration(marginal.weights, True, value)
    assert marginal.objective - marginal.gap <= reached <= marginal.objective
    assert marginal.gap < 0.02
    assert by_enumeration(stochastic.weights, True, value) == pytest.approx(reached, abs=0.005)


@pytest.mark.parametrize("single_root", [False, True])
def test_the_baseline_maximises_the_likelihood_of_all_trees(single_root):
    def log_sum(scores, single_root):
        return logsumexp(brute.totals(scores, single_root))

    wanted = minimize(by_enumeration, np.zeros(9), (single_root, log_sum))
    last = solve("likelihood", single_root, 100, tolerance=1e-12)[1][-1]
    assert last.weights == pytest.approx(wanted.x, abs=1e-4)
    assert last.objective == pytest.approx(wanted.fun)
    early = solve("likelihood", single_root, 2)[1][-1]
    assert early.objective - early.gap <= wanted.fun < early.objective
