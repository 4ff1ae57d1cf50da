"""Brute force over every tree of a few words: the oracle for dsir.trees."""

from functools import cache
from itertools import product

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linprog


def is_tree(heads, single_root):
    def reaches_the_root(word):
        for _ in heads:
            word = word and heads[word - 1]
        return word == 0

    return all(map(reaches_the_root, range(1, len(heads) + 1))) and not (
        single_root and list(heads).count(0) > 1
    )


def matrix(heads):
    arcs = np.zeros((len(heads) + 1,) * 2)
    arcs[heads, range(1, len(arcs))] = 1
    return arcs


@cache
def all_trees(words, single_root):
    candidates = product(range(words + 1), repeat=words)
    return np.array([matrix(list(heads)) for heads in candidates if is_tree(heads, single_root)])


def totals(scores, single_root):
    """The score of each tree, also where some arcs have -inf."""
    return np.where(all_trees(len(scores) - 1, single_root) > 0, scores, 0).sum(axis=(1, 2))


def in_hull(point, single_root):
    trees = all_trees(len(point) - 1, single_root).reshape(-1, point.size)
    slack = np.eye(point.size)
    costs = np.r_[np.zeros(len(trees)), np.ones(2 * point.size)]
    equations = np.vstack([np.hstack([trees.T, slack, -slack]), costs == 0])
    return linprog(costs, A_eq=equations, b_eq=[*point.ravel(), 1]).fun < 1e-5


def game_value(scores, single_root):
    """The whole matrix game, by HiGHS. The predictor's mixture enters only through its marginals."""
    words = len(scores) - 1
    size = scores.size
    trees = all_trees(words, single_root).reshape(-1, size)
    count = len(trees)
    # Variables: the mixture, its marginals, the value.
    upper = np.hstack([np.zeros((count, count)), -trees, -np.ones((count, 1))])
    equal = np.block([[trees.T, -np.eye(size), np.zeros((size, 1))], [np.ones(count), np.zeros(size + 1)]])
    costs = np.r_[np.zeros(count + size), 1]
    limits = [(0, None)] * (count + size) + [(None, None)]
    return linprog(costs, upper, -words - trees @ scores.ravel(), equal, np.r_[np.zeros(size), 1], limits).fun


def scores(most=5, scale=3.0, forbidding=False):
    """Dense random scores, and small whole numbers that tie."""

    def dense(size):
        return st.tuples(st.integers(0, 10**6), st.sampled_from([0.03, 0.3, 1])).map(
            lambda drawn: np.random.default_rng(drawn[0]).normal(size=(size, size)) * drawn[1] * scale
        )

    values = st.sampled_from([0.0, 1.0, -1.0, 2.0, 0.5] + [-np.inf] * 3 * forbidding)
    sizes = st.integers(2, most + 1)
    return sizes.flatmap(
        lambda size: dense(size) | arrays(float, (size, size), elements=values, fill=st.nothing())
    )
