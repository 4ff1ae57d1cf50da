"""Hashes of what is known of each word. Stored models depend on them, so they cannot change."""

import zlib
from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dsir.trees.sentence import BLANK, TAGS, Sentence

Hashes = NDArray[np.uint64]
ODD = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(1 << 16)
def text_hash(text: str) -> int:
    """Never 0, which stands for no value."""
    return zlib.crc32(text.encode("utf-8", "surrogatepass")) + 1


def mixed(hashes: Hashes) -> Hashes:
    hashes = hashes * ODD
    return hashes ^ hashes >> np.uint64(29)


class Attributes:
    """The hashed attributes of several sentences' nodes, in a row: each one's root, and then its words."""

    def __init__(self, sentences: Sequence[Sentence], tagged: Collection[str] = TAGS) -> None:
        """Of the columns of tags, only those in `tagged` are seen."""
        self.starts = np.cumsum([0, *(len(sentence) + 1 for sentence in sentences)])
        words = [[word.lower() for word in sentence.words] for sentence in sentences]
        self._columns = {"word": self._hashed(words)}
        self._columns["suffix"] = self._hashed([[word[-3:] for word in its] for its in words])
        for name in TAGS:
            hashes = self._hashed([sentence.column(name) for sentence in sentences])
            self._columns[name] = hashes * (hashes != text_hash(BLANK)) * (name in tagged)
        self._columns["tag"] = np.where(self["upos"] > 0, self["upos"], np.maximum(self["xpos"], 1))

    def _hashed(self, columns: Sequence[Sequence[str]]) -> Hashes:
        return np.array([text_hash(text) for column in columns for text in ("\t", *column)], np.uint64)

    def __getitem__(self, name: str) -> Hashes:
        """The tag is UPOS, or else XPOS. "tag-" is the tag before, and "tag+" the one after."""
        if name in self._columns:
            return self._columns[name]
        # A root stands on either side of each sentence, and is its own neighbour.
        plain = self._columns[name[:-1]]
        shifted = np.roll(plain, 1 if name.endswith("-") else -1)
        shifted[self.starts[:-1]] = plain[0]
        return shifted

    def joined(self, names: str, salt: str) -> Hashes:
        """One hash of several attributes, which is 0 where any has no value."""
        hashes = mixed(np.full(self.starts[-1], text_hash(salt), np.uint64))
        for name in names.split():
            hashes = mixed(hashes + self[name]) * ((hashes > 0) & (self[name] > 0))
        return hashes
