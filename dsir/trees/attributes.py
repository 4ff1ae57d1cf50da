"""Hashes of each word's form, suffix and tags. Stored parsers depend on these hashes: they cannot change."""

import zlib
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dsir.trees.sentence import BLANK, TAG_COLUMNS, Sentence

Hashes = NDArray[np.uint64]
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ROOT = "\t"  # the root's value for every attribute; no CoNLL-U column can hold a tab


class WordAttributes:
    """The hashed attributes of several sentences' nodes, end to end: each sentence's root, then its words.

    A hash of 0 stands for no value. Tag columns that are not in `tag_columns` count as blank.
    """

    def __init__(self, sentences: Sequence[Sentence], tag_columns: Collection[str] = TAG_COLUMNS) -> None:
        self.sentence_count = len(sentences)
        self.starts = np.cumsum([0, *(len(sentence) + 1 for sentence in sentences)])
        forms = [[word.lower() for word in sentence.words] for sentence in sentences]
        suffixes = [[word[-3:] for word in words] for words in forms]
        self._columns = {"word": _hash_nodes(forms), "suffix": _hash_nodes(suffixes)}
        for name in TAG_COLUMNS:
            hashes = _hash_nodes([sentence.column(name) for sentence in sentences])
            hashes[(hashes == _hash_text(BLANK)) | (name not in tag_columns)] = 0
            self._columns[name] = hashes
        self._columns["tag"] = np.where(self["upos"] > 0, self["upos"], np.maximum(self["xpos"], 1))

    def __getitem__(self, name: str) -> Hashes:
        """Return an attribute. "tag" is UPOS, or else XPOS; "tag-" is the previous tag, "tag+" the next."""
        if name in self._columns:
            return self._columns[name]
        # A root stands on either side of each sentence, and is its own neighbour.
        unshifted = self._columns[name[:-1]]
        shifted = np.roll(unshifted, 1 if name.endswith("-") else -1)
        shifted[self.starts[:-1]] = unshifted[0]
        return shifted

    def conjunction(self, names: str, salt: str) -> Hashes:
        """Return each node's hash of `salt` and the attributes in `names`, which spaces separate."""
        hashes = scramble(np.full(self.starts[-1], _hash_text(salt), np.uint64))
        for name in names.split():
            hashes = combine(hashes, self[name])
        return hashes


def scramble(hashes: Hashes) -> Hashes:
    """Mix the bits of each hash."""
    hashes = hashes * HASH_MULTIPLIER
    return hashes ^ hashes >> np.uint64(29)


def combine(first: Hashes, second: Hashes) -> Hashes:
    """Return one hash of each pair of hashes, which is 0 where either has no value."""
    return np.where((first > 0) & (second > 0), scramble(first + second), np.uint64(0))


def _hash_nodes(columns: Sequence[Sequence[str]]) -> Hashes:
    return np.array([_hash_text(text) for column in columns for text in (_ROOT, *column)], np.uint64)


@lru_cache(1 << 16)
def _hash_text(text: str) -> int:
    """Return a hash that is never 0."""
    return zlib.crc32(text.encode("utf-8", "surrogatepass")) + 1
