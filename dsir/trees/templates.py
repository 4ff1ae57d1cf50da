"""Hashed features of arcs, from the two words, their tags, and the tags between them.

Stored parsers depend on every template here. A change needs a new format version that still reads these.
"""

import numpy as np
from numpy.typing import NDArray

from dsir.simd.jit import Floats, Integers, UInt32s, helper, kernel
from dsir.trees.attributes import HASH_MULTIPLIER, Hashes, WordAttributes

BUCKETS = 1 << 23
_SHIFT = np.uint64(64 - 23)
# An arc has about 64 features, so with this value their vector has about unit length, as the paper's has.
FEATURE_VALUE = 1 / 8

# The contexts that a template can join to the attributes of an arc's two words. All include the direction.
# SAME_AS_HEAD and SAME_AS_DEPENDENT count the words in between that have the head's or the dependent's tag.
# BETWEEN makes one feature for each distinct tag in between.
DIRECTION, DISTANCE, SAME_AS_HEAD, SAME_AS_DEPENDENT, BETWEEN = range(5)
_DISTANCE_BINS = np.searchsorted([1, 2, 3, 4, 5, 7, 10, 15, 25], np.arange(27))
_MAX_SAME_TAG = 2
_MAX_BETWEEN = 16

_DIRECTED = (DIRECTION,)
_WITH_DISTANCE = DIRECTION, DISTANCE
_ALL = DIRECTION, DISTANCE, SAME_AS_HEAD, SAME_AS_DEPENDENT, BETWEEN
# The head's attributes, the dependent's attributes, and the contexts to which they are joined.
TEMPLATES = [
    ("", "", _ALL[:-1]),
    ("tag", "", _ALL),
    ("", "tag", _ALL),
    ("tag", "tag", _ALL),
    ("tag- tag", "tag", _WITH_DISTANCE),
    ("tag tag+", "tag", _WITH_DISTANCE),
    ("tag", "tag- tag", _WITH_DISTANCE),
    ("tag", "tag tag+", _WITH_DISTANCE),
    ("tag- tag", "", _DIRECTED),
    ("tag tag+", "", _DIRECTED),
    ("", "tag- tag", _WITH_DISTANCE),
    ("", "tag tag+", _WITH_DISTANCE),
    ("tag", "tag-", _DIRECTED),
    ("tag", "tag+", _DIRECTED),
    ("tag-", "tag", _DIRECTED),
    ("tag+", "tag", _DIRECTED),
    ("xpos", "xpos", _WITH_DISTANCE),
    ("xpos", "tag", _DIRECTED),
    ("tag", "xpos", _DIRECTED),
    ("feats", "feats", _DIRECTED),
    ("feats", "tag", _DIRECTED),
    ("tag", "feats", _DIRECTED),
    ("word", "", _DIRECTED),
    ("", "word", _WITH_DISTANCE),
    ("word", "tag", _WITH_DISTANCE),
    ("tag", "word", _WITH_DISTANCE),
    ("word", "word", _DIRECTED),
    ("suffix", "tag", _DIRECTED),
    ("tag", "suffix", _DIRECTED),
    ("word- tag", "tag", _DIRECTED),
    ("tag word+", "tag", _DIRECTED),
    ("tag", "word- tag", _DIRECTED),
    ("tag", "tag word+", _DIRECTED),
]
_EXPANDED = [(head, word, context) for head, word, contexts in TEMPLATES for context in contexts]
_CONTEXT_OF = np.array([context for _, _, context in _EXPANDED])
_MAX_FEATURES = len(_EXPANDED) + int((_CONTEXT_OF == BETWEEN).sum()) * (_MAX_BETWEEN - 1)  # of one arc


class Templates:
    """The template features of several sentences."""

    def __init__(self, attributes: WordAttributes) -> None:
        self._starts = attributes.starts
        self._tags = attributes["tag"]
        # Each node's hash under each template, as a head and as a dependent.
        self._as_head = np.stack(
            [attributes.conjunction(head, f"{head} > {word} {kind}") for head, word, kind in _EXPANDED], 1
        )
        self._as_word = np.stack(
            [attributes.conjunction(word, f"{head} < {word} {kind}") for head, word, kind in _EXPANDED], 1
        )

    def arc_buckets(self, index: int, head: int | None = None) -> tuple[UInt32s, Integers]:
        """Return the buckets of the arcs in the sentence at `index`, and each arc's start and stop in them.

        With `head`, only the arcs from that node are listed.
        """
        nodes = slice(self._starts[index], self._starts[index + 1])
        tags = self._tags[nodes]
        head_count = len(tags) if head is None else 1
        contexts = np.zeros(BETWEEN + _MAX_BETWEEN, np.uint64)
        buckets = np.empty(head_count * len(tags) * _MAX_FEATURES, np.uint32)
        spans = np.zeros((head_count, len(tags), 2), np.int64)
        first = head or 0
        count = _hash_arcs(self._as_head[nodes], self._as_word[nodes], tags, contexts, first, buckets, spans)
        return buckets[:count], spans

    def scores(self, index: int, weights: NDArray[np.floating]) -> Floats:
        """Return the arc scores of the sentence at `index`, given a weight for every bucket."""
        size = self._starts[index + 1] - self._starts[index]
        if size < 100:
            return arc_scores(*self.arc_buckets(index), weights)
        # A long sentence goes head by head, to take little memory.
        return np.concatenate([arc_scores(*self.arc_buckets(index, head), weights) for head in range(size)])


def arc_scores(buckets: UInt32s, spans: Integers, weights: NDArray[np.floating]) -> Floats:
    """Return the score of each arc: the sum of the weights of its span of `buckets`, times FEATURE_VALUE."""
    scores = np.empty(spans.shape[:2])
    _sum_weights(buckets, spans, weights, scores)
    return scores


@kernel
def _sum_weights(buckets: UInt32s, spans: Integers, weights: NDArray[np.floating], scores: Floats) -> None:
    for head in range(len(spans)):
        for word in range(spans.shape[1]):
            score = 0.0
            for bucket in buckets[spans[head, word, 0] : spans[head, word, 1]]:
                score += weights[bucket]
            scores[head, word] = score * FEATURE_VALUE


@kernel
def _hash_arcs(
    as_head: Hashes,
    as_word: Hashes,
    tags: Hashes,
    contexts: Hashes,
    first_head: int,
    buckets: UInt32s,
    spans: Integers,
) -> int:
    """Walk away from each head in both directions, counting the tags passed. Return the number of buckets."""
    count = 0
    for head in range(first_head, first_head + len(spans)):
        for step in range(-1, 2, 2):
            word = head + step
            between = same_as_head = 0
            while 0 < word < len(tags):
                passed = word - step
                same_as_word = 0
                while passed != head and same_as_word < _MAX_SAME_TAG:
                    same_as_word += tags[passed] == tags[word]
                    passed -= step
                contexts[DISTANCE] = _DISTANCE_BINS[min(abs(word - head), len(_DISTANCE_BINS) - 1)]
                contexts[SAME_AS_HEAD] = min(same_as_head, _MAX_SAME_TAG)
                contexts[SAME_AS_DEPENDENT] = same_as_word
                spans[head - first_head, word, 0] = count
                count = _hash_arc(as_head, as_word, contexts, head, word, between, buckets, count)
                spans[head - first_head, word, 1] = count
                if not same_as_word and between < _MAX_BETWEEN:
                    contexts[BETWEEN + between] = tags[word]
                    between += 1
                same_as_head += tags[word] == tags[head]
                word += step
    return count


@helper
def _hash_arc(
    as_head: Hashes,
    as_word: Hashes,
    contexts: Hashes,
    head: int,
    word: int,
    between: int,
    buckets: UInt32s,
    count: int,
) -> int:
    """Write one arc's buckets from `buckets[count]` on, and return the new count."""
    direction = np.uint64((word > head) + (head == 0))
    for template in range(len(_CONTEXT_OF)):
        if as_head[head, template] and as_word[word, template]:
            kind = _CONTEXT_OF[template]
            pair = (as_head[head, template] ^ as_word[word, template]) + direction
            for index in range(kind, kind + (between if kind == BETWEEN else 1)):
                feature = (pair + contexts[index] * np.uint64(3)) * HASH_MULTIPLIER
                buckets[count] = (feature ^ feature >> np.uint64(29)) * HASH_MULTIPLIER >> _SHIFT
                count += 1
    return count
