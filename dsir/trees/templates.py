"""Hashed features of arcs, from the words, their tags, and what lies between them.

Stored models depend on every template here. A change needs a new format version that keeps these.
"""

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers, UInt32s, helper, kernel
from dsir.trees.attributes import ODD, Attributes, Hashes

BUCKETS = 1 << 23
_SHIFT = np.uint64(64 - 23)
# An arc has about 64 features, so with this value their vector has about unit length, as the paper's has.
VALUE = 1 / 8

# What an arc adds to its two ends. Each includes its direction. A rival is a word in between with the tag of
# the head, or of the dependent. BETWEEN makes one feature for each tag in between.
DIRECTION, DISTANCE, HEAD_RIVALS, DEPENDENT_RIVALS, BETWEEN = range(5)
_DISTANCES = np.searchsorted([1, 2, 3, 4, 5, 7, 10, 15, 25], np.arange(27))
_MOST_RIVALS = 2
_MOST_BETWEEN = 16

_PLAIN, _NEAR = (DIRECTION,), (DIRECTION, DISTANCE)
_ALL = DIRECTION, DISTANCE, HEAD_RIVALS, DEPENDENT_RIVALS, BETWEEN
# The head's attributes, the dependent's, and the contexts in which they are joined.
TEMPLATES = [
    ("", "", _ALL[:-1]),
    ("tag", "", _ALL),
    ("", "tag", _ALL),
    ("tag", "tag", _ALL),
    ("tag- tag", "tag", _NEAR),
    ("tag tag+", "tag", _NEAR),
    ("tag", "tag- tag", _NEAR),
    ("tag", "tag tag+", _NEAR),
    ("tag- tag", "", _PLAIN),
    ("tag tag+", "", _PLAIN),
    ("", "tag- tag", _NEAR),
    ("", "tag tag+", _NEAR),
    ("tag", "tag-", _PLAIN),
    ("tag", "tag+", _PLAIN),
    ("tag-", "tag", _PLAIN),
    ("tag+", "tag", _PLAIN),
    ("xpos", "xpos", _NEAR),
    ("xpos", "tag", _PLAIN),
    ("tag", "xpos", _PLAIN),
    ("feats", "feats", _PLAIN),
    ("feats", "tag", _PLAIN),
    ("tag", "feats", _PLAIN),
    ("word", "", _PLAIN),
    ("", "word", _NEAR),
    ("word", "tag", _NEAR),
    ("tag", "word", _NEAR),
    ("word", "word", _PLAIN),
    ("suffix", "tag", _PLAIN),
    ("tag", "suffix", _PLAIN),
    ("word- tag", "tag", _PLAIN),
    ("tag word+", "tag", _PLAIN),
    ("tag", "word- tag", _PLAIN),
    ("tag", "tag word+", _PLAIN),
]
_ROWS = [(head, word, context) for head, word, contexts in TEMPLATES for context in contexts]
_CONTEXTS = np.array([context for _, _, context in _ROWS])
_WIDTH = len(_ROWS) + int((_CONTEXTS == BETWEEN).sum()) * (_MOST_BETWEEN - 1)

# Each template's hash of each node as a head and as a dependent; the tags; room for an arc's contexts.
Ends = tuple[Hashes, Hashes, Hashes, Hashes]


class Templates:
    """The features of several sentences."""

    def __init__(self, attributes: Attributes) -> None:
        self._starts, self._tags = attributes.starts, attributes["tag"]
        self._heads = np.stack([attributes.joined(row[0], "{} > {} {}".format(*row)) for row in _ROWS], 1)
        self._words = np.stack([attributes.joined(row[1], "{} < {} {}".format(*row)) for row in _ROWS], 1)

    def listed(self, k: int, head: int | None = None) -> tuple[UInt32s, Integers]:
        """The buckets of a sentence's arcs, or of one head's, and where each arc's start and stop."""
        nodes = slice(self._starts[k], self._starts[k + 1])
        size = len(self._tags[nodes])
        first, count = (0, size) if head is None else (head, 1)
        ends = (
            self._heads[nodes],
            self._words[nodes],
            self._tags[nodes],
            np.zeros(BETWEEN + _MOST_BETWEEN, np.uint64),
        )
        buckets, spans = np.empty(count * size * _WIDTH, np.uint32), np.zeros((count, size, 2), np.int64)
        return buckets[: _list(ends, first, buckets, spans)], spans

    def scores(self, k: int, weights: NDArray[np.floating]) -> Floats:
        """By a weight for every bucket. A long sentence goes head by head, to take little memory."""
        size = self._starts[k + 1] - self._starts[k]
        heads = [None] if size < 100 else range(size)
        return np.concatenate([scores_of(*self.listed(k, head), weights) for head in heads])


def scores_of(buckets: UInt32s, spans: Integers, weights: NDArray[np.floating]) -> Floats:
    scores = np.empty(spans.shape[:2])
    _sum(buckets, spans, weights, scores)
    return scores


@kernel
def _sum(buckets: UInt32s, spans: Integers, weights: NDArray[np.floating], scores: Floats) -> None:
    for head in range(len(spans)):
        for word in range(spans.shape[1]):
            score = 0.0
            for bucket in buckets[spans[head, word, 0] : spans[head, word, 1]]:
                score += weights[bucket]
            scores[head, word] = score * VALUE


@kernel
def _list(ends: Ends, first: int, buckets: UInt32s, spans: Integers) -> int:
    """Walk away from each head, both ways, keeping count of what has been passed."""
    tags, contexts, count = ends[2], ends[3], 0
    for head in range(first, first + len(spans)):
        for way in range(-1, 2, 2):
            word, between, head_rivals = head + way, 0, 0
            while 0 < word < len(tags):
                passed, rivals = word - way, 0
                while passed != head and rivals < _MOST_RIVALS:
                    passed, rivals = passed - way, rivals + (tags[passed] == tags[word])
                contexts[DISTANCE] = _DISTANCES[min(abs(word - head), len(_DISTANCES) - 1)]
                contexts[HEAD_RIVALS], contexts[DEPENDENT_RIVALS] = min(head_rivals, _MOST_RIVALS), rivals
                spans[head - first, word, 0] = count
                count = _arc(ends, head, word, between, buckets, count)
                spans[head - first, word, 1] = count
                if not rivals and between < _MOST_BETWEEN:
                    contexts[BETWEEN + between] = tags[word]
                    between += 1
                word, head_rivals = word + way, head_rivals + (tags[word] == tags[head])
    return count


@helper
def _arc(ends: Ends, head: int, word: int, between: int, buckets: UInt32s, count: int) -> int:
    heads, words, _, contexts = ends
    direction = np.uint64((word > head) + (head == 0))
    for t in range(len(_CONTEXTS)):
        if heads[head, t] and words[word, t]:
            kind, both = _CONTEXTS[t], (heads[head, t] ^ words[word, t]) + direction
            for place in range(kind, kind + (between if kind == BETWEEN else 1)):
                joined = (both + contexts[place] * np.uint64(3)) * ODD
                buckets[count] = (joined ^ joined >> np.uint64(29)) * ODD >> _SHIFT
                count += 1
    return count
