"""Chooses each word's dependency label once the tree is known, so that children and siblings count too.

Stored parsers depend on every template and salt here.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dsir.simd.jit import Floats, Integers
from dsir.trees.attributes import Hashes, WordAttributes, combine, scramble
from dsir.trees.encoder import Vectors
from dsir.trees.progress import progress_bar
from dsir.trees.sentence import BLANK

_FINER_THAN_TAG = "word", "xpos", "feats", "tag- tag", "tag tag+"
# Attributes of the word and of its head. Each pair is joined with the side of the head that the word is on.
_ARC_TEMPLATES = [
    *((word, "") for word in ("", "tag", *_FINER_THAN_TAG, "suffix", "word- tag")),
    *((word, "tag") for word in ("", "tag", *_FINER_THAN_TAG)),
    *(("tag", head) for head in (*_FINER_THAN_TAG, "suffix")),
    ("word", "word"),
]
# Attributes of each child, of the word, and of the word's head.
_CHILD_TEMPLATES = [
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
    """A linear classifier of dependency labels."""

    names: list[str]
    keys: Hashes  # the features' hashes, sorted
    weights: Vectors  # a row for each key, and then for each entry of the word's and the head's vectors
    allowed: NDArray[np.bool_]  # row 0: the labels seen under a word; row 1: those seen under the root

    @classmethod
    def fit(cls, features: "LabelFeatures", labels: Sequence[str], verbose: bool) -> Self:
        """Fit one linear SVM for each label, given each word's label. Words without a label are left out."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVC

        has_label = np.array([label != BLANK for label in labels])
        names = sorted(set(labels) - {BLANK}) or [BLANK]
        index_of = {name: index for index, name in enumerate(names)}
        targets = np.array([index_of[label] for label in labels if label != BLANK], np.int64)
        allowed = np.zeros((2, len(names)), bool)
        allowed[features.under_root[has_label].astype(int), targets] = True
        allowed[~allowed.any(axis=1)] = True
        keys = np.unique(features.keys)
        matrix = features.matrix(keys)[has_label]
        weights = np.zeros((matrix.shape[1], len(names)), np.float32)
        if len(names) > 1:
            bar = progress_bar("Labels", len(names), "labels", verbose, delay=2)
            with bar, warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                for index in range(len(names)):
                    svm = LinearSVC(C=_SVM_C, dual=True, tol=0.1, fit_intercept=False, random_state=0)
                    weights[:, index] = svm.fit(matrix, targets == index).coef_[0]
                    bar.update()
        return cls(names, keys, weights, allowed)

    def predict(self, features: "LabelFeatures") -> list[str]:
        """Return the label of each word that `features` describes."""
        scores = features.matrix(self.keys).astype(np.float32) @ self.weights
        scores[~self.allowed[features.under_root.astype(int)]] = -np.inf
        return [self.names[index] for index in scores.argmax(axis=1).tolist()]


class LabelFeatures:
    """The labeller's features for each word of several trees."""

    def __init__(
        self, attributes: WordAttributes, trees: Sequence[Integers], node_vectors: Sequence[Floats] | None
    ) -> None:
        roots = attributes.starts[:-1]
        # Nodes are numbered through all the sentences, and each root is its own head.
        head = np.concatenate([root + np.append(0, heads) for root, heads in zip(roots, trees, strict=True)])
        node = np.arange(len(head))
        is_word = head != node
        side = (head < node).astype(np.uint64)
        self.under_root = ~is_word[head[is_word]]

        def key(salt: str, *parts: tuple[str, Integers], context: Any = 0) -> Hashes:
            """Hash one template for every node. A part names attributes, and the nodes to read them from."""
            hashes = scramble(side + np.asarray(context, np.uint64) * np.uint64(2) + np.uint64(1))
            template = [names for names, _ in parts]
            for k, (names, nodes) in enumerate(parts):
                hashes = combine(hashes, attributes.conjunction(names, f"{salt} {k} {template}")[nodes])
            return hashes

        word_keys = [key("arc", (of_word, node), (of_head, head)) for of_word, of_head in _ARC_TEMPLATES]
        arc_tags = ("tag", node), ("tag", head)
        word_keys.append(key("distance", *arc_tags, context=np.minimum(abs(head - node), 5)))
        word_keys.append(key("above", *arc_tags, ("tag", head[head])))
        for salt, sibling in zip(("before", "after"), _siblings(head, is_word), strict=True):
            word_keys.append(key(salt, *arc_tags, ("tag", sibling), context=head < sibling))
            word_keys.append(key(salt, ("tag", node), ("word", sibling)))
        # A child's template is hashed at the child, and is a feature of the child's head.
        child_keys = [
            key("child", (of_child, node), (of_word, head), (of_head, head[head]))
            for of_child, of_word, of_head in _CHILD_TEMPLATES
        ]
        owners = np.concatenate([node] * len(word_keys) + [head] * len(child_keys))
        keys = np.concatenate(word_keys + child_keys)
        kept = is_word[owners] & (keys > 0)
        self.keys = keys[kept]
        self._rows = (np.cumsum(is_word) - 1)[owners[kept]]
        self._vectors = None
        if node_vectors is not None:
            vectors = np.concatenate(node_vectors) * _VECTOR_SCALE
            self._vectors = np.hstack([vectors[is_word], vectors[head[is_word]]])

    def matrix(self, keys: Hashes) -> Any:
        """Return a sparse matrix with a row for each word: a column for each of `keys`, then any vectors."""
        columns = np.minimum(np.searchsorted(keys, self.keys), len(keys) - 1)
        known = keys[columns] == self.keys
        coordinates = self._rows[known].astype(np.int32), columns[known].astype(np.int32)
        counts = sparse.csr_array((np.ones(known.sum()), coordinates), (len(self.under_root), len(keys)))
        binary = counts.minimum(1)
        return binary if self._vectors is None else sparse.hstack([binary, self._vectors], "csr")


def _siblings(head: Integers, is_word: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    """Return each node's nearest sibling before and after it. Node 0, a root, stands for none."""
    words = np.flatnonzero(is_word)
    order = words[np.argsort(head[words], kind="stable")]
    same_head = head[order[1:]] == head[order[:-1]]
    left = order[:-1][same_head]
    right = order[1:][same_head]
    before, after = np.zeros((2, len(head)), head.dtype)
    before[right] = left
    after[left] = right
    return before, after
