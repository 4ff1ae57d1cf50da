"""The relation of each word to its head, chosen once the tree is known, so that children count too.

Stored models depend on every template here.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import Attributes, Hashes, mixed
from dsir.trees.encoder import Vectors
from dsir.trees.progress import progress
from dsir.trees.sentence import BLANK

_FINER = "word", "xpos", "feats", "tag- tag", "tag tag+"
# Attributes of the word and of its head. Each pair is joined with the side that the word is on.
_OF_ARC = [
    *((own, "") for own in ("", "tag", *_FINER, "suffix", "word- tag")),
    *((own, "tag") for own in ("", "tag", *_FINER)),
    *(("tag", head) for head in (*_FINER, "suffix")),
    ("word", "word"),
]
# Attributes of each child, of the word, and of its head.
_OF_CHILD = [
    ("tag", "", ""),
    ("tag", "tag", ""),
    ("tag", "tag", "tag"),
    ("word", "", ""),
    ("word", "tag", "tag"),
]
_SVM_C = 0.1
_VECTOR_SCALE = 2.0


@dataclass(frozen=True)
class Labeller:
    names: list[str]
    keys: Hashes  # of the features, sorted
    weights: Vectors  # a row for each key, and then for each number in the word's and the head's vectors
    allowed: NDArray[np.bool_]  # the labels seen under a word, and under the root

    @classmethod
    def fit(cls, forest: "Forest", labels: Sequence[str], shown: bool) -> Self:
        """One linear SVM for each label. Words without one are left out."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        known = np.array([label != BLANK for label in labels])
        names = sorted(set(labels) - {BLANK}) or [BLANK]
        numbers = {name: k for k, name in enumerate(names)}
        targets = np.array([numbers[label] for label in labels if label != BLANK], np.int64)
        allowed = np.zeros((2, len(names)), bool)
        allowed[forest.at_root[known].astype(int), targets] = True
        allowed[~allowed.any(axis=1)] = True
        keys = np.unique(forest.keys)
        features = forest.features(keys)[known]
        weights = np.zeros((features.shape[1], len(names)), np.float32)
        bar = progress("Labels", len(names), "labels", shown, delay=2)
        with bar, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for k in range(len(names) * (len(names) > 1)):
                machine = LinearSVC(C=_SVM_C, dual=True, tol=0.1, fit_intercept=False, random_state=0)
                weights[:, k] = machine.fit(features, targets == k).coef_[0]
                bar.update()
        return cls(names, keys, weights, allowed)

    def predict(self, forest: "Forest") -> list[str]:
        scores = forest.features(self.keys).astype(np.float32) @ self.weights
        scores[~self.allowed[forest.at_root.astype(int)]] = -np.inf
        return [self.names[k] for k in scores.argmax(axis=1).tolist()]


class Forest:
    """The features of each word of several trees."""

    def __init__(
        self, attributes: Attributes, heads: Sequence[Integers], nodes: Sequence[Floats] | None
    ) -> None:
        roots = attributes.starts[:-1]
        head = np.concatenate([root + np.append(0, its) for root, its in zip(roots, heads, strict=True)])
        node = np.arange(len(head))
        is_word, side = head != node, (head < node).astype(np.uint64)
        self.at_root = ~is_word[head[is_word]]

        def key(salt: str, *parts: tuple[str, Integers], context: Any = 0) -> Hashes:
            hashes = mixed(side + np.asarray(context, np.uint64) * np.uint64(2) + np.uint64(1))
            for k, (names, at) in enumerate(parts):
                part = attributes.joined(names, f"{salt} {k} {[names for names, _ in parts]}")[at]
                hashes = mixed(hashes + part) * ((hashes > 0) & (part > 0))
            return hashes

        own = [key("arc", (word, node), (its, head)) for word, its in _OF_ARC]
        own.append(key("distance", ("tag", node), ("tag", head), context=np.minimum(abs(head - node), 5)))
        own.append(key("above", ("tag", node), ("tag", head), ("tag", head[head])))
        for salt, sibling in zip(("before", "after"), _siblings(head, is_word), strict=True):
            own.append(key(salt, ("tag", node), ("tag", head), ("tag", sibling), context=head < sibling))
            own.append(key(salt, ("tag", node), ("word", sibling)))
        below = [key("child", (a, node), (b, head), (c, head[head])) for a, b, c in _OF_CHILD]
        owners, keys = np.concatenate([node] * len(own) + [head] * len(below)), np.concatenate(own + below)
        kept = is_word[owners] & (keys > 0)
        self.keys, self._rows = keys[kept], (np.cumsum(is_word) - 1)[owners[kept]]
        self._vectors = None
        if nodes is not None:
            vectors = np.concatenate(nodes) * _VECTOR_SCALE
            self._vectors = np.hstack([vectors[is_word], vectors[head[is_word]]])

    def features(self, keys: Hashes) -> Any:
        """A sparse matrix, words × the features that have these keys."""
        columns = np.minimum(np.searchsorted(keys, self.keys), len(keys) - 1)
        found = keys[columns] == self.keys
        places = self._rows[found].astype(np.int32), columns[found].astype(np.int32)
        counts = sparse.csr_array((np.ones(found.sum()), places), (len(self.at_root), len(keys))).minimum(1)
        return counts if self._vectors is None else sparse.hstack([counts, self._vectors], "csr")


def _siblings(head: Integers, is_word: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    """Each node's nearest sibling on either side. The first root stands in where there is none."""
    words = np.flatnonzero(is_word)
    order = words[np.argsort(head[words], kind="stable")]
    same = head[order[1:]] == head[order[:-1]]
    before, after = np.zeros_like(head), np.zeros_like(head)
    before[order[1:][same]], after[order[:-1][same]] = order[:-1][same], order[1:][same]
    return before, after
