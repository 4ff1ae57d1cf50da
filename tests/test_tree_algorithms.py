"""The oracle, the projections, the marginals and the game, against enumeration and closed forms."""

import all_trees as brute
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import logsumexp, softmax

from dsir import trees
from dsir.trees import matrix_tree
from dsir.trees.play import SentenceGame, play, value_bounds

METHODS = pytest.mark.parametrize("method", ["frank-wolfe", "admm"])
roots = st.booleans()


def legal(size):
    return ~np.eye(size, dtype=bool) & (np.arange(size) > 0)


def test_the_enumeration_has_cayleys_counts():
    assert [len(brute.all_trees(n, False)) for n in range(1, 6)] == [1, 3, 16, 125, 1296]
    assert [len(brute.all_trees(n, True)) for n in range(1, 6)] == [1, 2, 9, 64, 625]


@settings(max_examples=500)
@given(brute.scores(forbidding=True), roots)
def test_the_best_tree_is_the_best_of_all(scores, single_root):
    most = brute.totals(scores, single_root).max()
    if most == -np.inf:
        with pytest.raises(ValueError, match="Every tree"):
            trees.best_tree(scores, single_root=single_root)
        return
    heads = trees.best_tree(scores, single_root=single_root)
    assert brute.is_tree(heads, single_root)
    assert scores[brute.matrix(heads) > 0].sum() == pytest.approx(most, abs=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_the_best_tree_of_many_words_is_that_of_networkx(seed):
    nx = pytest.importorskip("networkx")
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(31, 31))
    scores += 2 * scores.T  # many cycles, within cycles
    scores[0] += 4
    for single_root in (False, True):
        graph = nx.DiGraph()
        for head, word in np.argwhere(legal(31)):
            graph.add_edge(head, word, weight=5000 + scores[head, word] - 1000 * (single_root and not head))
        wanted = {word: head for head, word in nx.maximum_spanning_arborescence(graph).edges}
        assert dict(enumerate(trees.best_tree(scores, single_root=single_root), 1)) == wanted


def test_one_root_is_found_among_scores_of_very_different_sizes():
    """A penalty on the root that outweighed the first score would round the others away."""
    scores = np.array([[0, 1, 1 + 1e-6, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, -1e15, -1e15, 0]])
    assert trees.best_tree(scores)[:2].tolist() == [2, 0]


def test_a_thousand_words_get_a_tree():
    scores = -np.abs(np.subtract.outer(np.arange(1001), np.arange(1001.0)))
    assert trees.best_tree(scores).tolist() == list(range(1000))


@given(st.integers(0, 1000), roots)
def test_the_best_labelled_tree_is_the_best_of_all_trees_and_labels(seed, single_root):
    scores = np.random.default_rng(seed).normal(size=(4, 4, 2))
    most = max(
        brute.totals(scores[:, range(4), [0, *labels]], single_root).max() for labels in np.ndindex(2, 2, 2)
    )
    heads, labels = trees.best_labelled_tree(scores, single_root=single_root)
    assert brute.is_tree(heads, single_root)
    assert scores[heads, [1, 2, 3], labels].sum() == pytest.approx(most)


@given(brute.scores(forbidding=True))
def test_the_best_spanning_tree_is_the_best_of_all(scores):
    edges = np.triu(scores, 1) + np.triu(scores, 1).T
    most = brute.totals(edges, False).max()  # each undirected tree has one direction away from node 0
    if most == -np.inf:
        with pytest.raises(ValueError, match="Every tree"):
            trees.best_spanning_tree(scores)
        return
    nearest = trees.best_spanning_tree(scores)
    assert brute.is_tree(nearest, False)
    assert edges[brute.matrix(nearest) > 0].sum() == pytest.approx(most)


def test_a_large_spanning_tree_is_scipys():
    costs = np.triu(np.random.default_rng(0).random((200, 200)) + 1, 1)
    edges = {frozenset(edge) for edge in enumerate(trees.best_spanning_tree(-costs), 1)}
    assert edges == set(map(frozenset, np.transpose(minimum_spanning_tree(costs).nonzero())))


@METHODS
@settings(max_examples=60)
@given(brute.scores(scale=2), roots)
def test_a_projection_is_in_the_hull_and_no_tree_lies_beyond_it(method, point, single_root):
    near = trees.project(point, method, single_root=single_root)
    assert brute.in_hull(near, single_root)
    beyond = brute.totals(point - near, single_root).max() - np.vdot(point - near, near)
    assert beyond < (1e-10 if method == "frank-wolfe" else 1e-5)


@METHODS
@pytest.mark.parametrize("single_root", [False, True])
@pytest.mark.parametrize("words", [1, 2, 5, 9])
def test_the_projection_of_zero_is_uniform(method, single_root, words):
    near = trees.project(np.zeros((words + 1,) * 2), method, single_root=single_root)
    assert near == pytest.approx(legal(words + 1) / words, abs=1e-6)


@METHODS
@given(st.integers(0, 1000))
def test_two_words_project_by_the_closed_form(method, seed):
    w = np.random.default_rng(seed).normal(size=(3, 3))
    chain = np.clip(1 / 2 + (w[0, 1] + w[1, 2] - w[0, 2] - w[2, 1]) / 4, 0, 1)
    wanted = chain * brute.matrix([0, 1]) + (1 - chain) * brute.matrix([2, 0])
    assert trees.project(w, method) == pytest.approx(wanted, abs=1e-6)


def test_the_projections_agree_on_a_sentence_of_ordinary_length():
    point = np.random.default_rng(0).normal(size=(16, 16))
    assert trees.project(point, "admm") == pytest.approx(trees.project(point), abs=1e-5)


@METHODS
def test_a_projection_warns_when_its_steps_run_out(method):
    with pytest.warns(RuntimeWarning, match="did not converge in 2 steps"):
        trees.project(np.random.default_rng(0).normal(size=(9, 9)), method, steps=2)


def enumerated(scores, single_root):
    totals = brute.totals(scores, single_root)
    return logsumexp(totals), np.tensordot(softmax(totals), brute.all_trees(len(scores) - 1, single_root), 1)


@settings(max_examples=400)
@given(brute.scores(), st.sampled_from([1, 3, 10, 1000]), roots)
def test_the_marginals_are_those_of_all_trees_at_any_scale(scores, scale, single_root):
    log_sum, marginals = trees.tree_marginals(scores * scale, single_root=single_root)
    wanted = enumerated(scores * scale, single_root)
    assert log_sum == pytest.approx(wanted[0], abs=1e-10, rel=1e-14)
    assert marginals == pytest.approx(wanted[1], abs=1e-10)


@settings(max_examples=400)
@given(brute.scores(forbidding=True), st.sampled_from([-np.inf, -1e30]), st.sampled_from([1, 12]), roots)
def test_the_marginals_leave_out_masked_arcs(scores, mask, scale, single_root):
    assume(brute.totals(scores, single_root).max() > -np.inf)
    log_sum, marginals = trees.tree_marginals(np.maximum(scores * scale, mask), single_root=single_root)
    wanted = enumerated(scores * scale, single_root)
    assert log_sum == pytest.approx(wanted[0], abs=1e-10)
    assert marginals == pytest.approx(wanted[1], abs=1e-10)


def test_a_word_that_only_the_root_may_head_leaves_one_tree():
    log_sum, marginals = trees.tree_marginals([[0, 12, 1], [0, 0, -1e30], [0, 2, 0]])
    assert (log_sum, marginals) == (pytest.approx(3), pytest.approx(brute.matrix([2, 0])))


def test_a_generous_limit_costs_no_memory_or_is_refused():
    assert trees.project(np.zeros((3, 3)), steps=10**11) == pytest.approx(legal(3) / 2)
    with pytest.raises(ValueError, match="at most 10,000"):
        trees.solve_game(np.zeros((3, 3)), rounds=10**6)


@pytest.mark.parametrize("single_root", [False, True])
def test_elimination_agrees_with_the_inverse_on_a_long_sentence(single_root):
    scores = np.where(legal(61), np.random.default_rng(0).normal(size=(61, 61)), -np.inf)
    eliminated = matrix_tree.by_elimination(scores, single_root)
    inverted = matrix_tree.by_inverse(scores, single_root)
    assert eliminated[0] == pytest.approx(inverted[0], abs=1e-10)
    assert eliminated[1] == pytest.approx(inverted[1], abs=1e-12)


@settings(max_examples=60)
@given(brute.scores(scale=1), roots)
def test_the_game_has_the_value_of_the_whole_matrix_and_neither_player_can_do_better(scores, single_root):
    value, p, q = trees.solve_game(scores, single_root=single_root, tolerance=1e-8)
    words = len(scores) - 1
    assert value == pytest.approx(brute.game_value(scores, single_root), abs=1e-6)
    assert words + brute.totals(scores - p, single_root).max() == pytest.approx(value, abs=1e-7)
    assert words - brute.totals(q, single_root).max() + np.vdot(scores, q) == pytest.approx(value, abs=1e-7)


@pytest.mark.parametrize("words", [1, 2, 5, 12])
def test_without_scores_the_adversary_wins_all_heads_but_one(words):
    assert trees.solve_game(np.zeros((words + 1,) * 2))[0] == pytest.approx(words - 1)


@pytest.mark.parametrize("lead", [0, 0.5, 1.9, 2, 7])
def test_the_loss_of_two_words_has_its_closed_form(lead):
    scores = np.zeros((3, 3))
    scores[0, 1] = lead
    assert trees.solve_game(scores)[0] - lead == pytest.approx(max(0, 1 - lead / 2))


def test_a_game_warns_when_its_rounds_run_out():
    with pytest.warns(RuntimeWarning, match="known only to within"):
        trees.solve_game(np.zeros((9, 9)), rounds=2)


@settings(max_examples=30)
@given(brute.scores(most=4, scale=1), roots)
def test_play_brackets_the_games_value_and_closes_in(scores, single_root):
    game = SentenceGame.allocate(len(scores), single_root, 0.0)
    value = brute.game_value(scores, single_root)
    for turns in (3, 20_000):
        low, payoff, high = value_bounds(scores, play(scores, game, turns), game)
        assert low - 1e-6 <= value <= high + 1e-6
    assert payoff == pytest.approx(value, abs=0.005)


@pytest.mark.parametrize("smoothing", [0.3, 2.0])
def test_smoothed_play_ends_where_each_reply_is_a_projection(smoothing):
    scores = np.random.default_rng(0).normal(size=(5, 5)) / 2
    p, q = play(scores, SentenceGame.allocate(5, True, smoothing), 100_000)
    assert p == pytest.approx(trees.project(q / smoothing, "admm"), abs=0.01)
    assert q == pytest.approx(trees.project((scores - p) / smoothing, "admm"), abs=0.01)


FUNCTIONS = [trees.best_tree, trees.best_spanning_tree, trees.project, trees.tree_marginals, trees.solve_game]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_is_no_arc_is_not_read_and_nothing_is_changed(function):
    scores = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    masked = np.asfortranarray(np.where(legal(4), scores, np.nan))
    masked.flags.writeable = False
    np.testing.assert_equal(function(masked), function(scores.tolist()))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("scores", "problem"),
    [
        (np.zeros((1, 1)), "shape"),
        (np.zeros((3, 4)), "shape"),
        (np.zeros(3), "shape"),
        ([[0, np.nan], [0, 0]], "from 0 to 1 has the score nan"),
        ([[0, np.inf], [0, 0]], "from 0 to 1 has the score inf"),
    ],
)
def test_bad_scores_are_refused(function, scores, problem):
    with pytest.raises(ValueError, match=problem):
        function(scores)
