"""Copies: which documents have most of their text in better ones. Arrays in, arrays out.

A document's *sketch* is the hashes of some of its runs of RUN_WORDS words. The best document that has a run
*owns* it. A document is a copy if

- better documents own most of its sketch, or
- it has most of one better document's sketch, and that is a quarter or more of its own.

A sketch of level n has the runs whose hashes begin with n zero bits. Short documents have low levels, so that
their sketches are not too small. Two documents are compared on the runs that the higher of their levels
keeps.

`find_copies` has all the steps of one search. `pipeline/dedupe.py` takes them on more documents than fit in
memory, and searches again where a copy is what owns another document's text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import STIR, digests
from dsir.features.words import Words, hash_runs
from dsir.simd.jit import Bytes, Floats, Integers, helper, kernel
from dsir.simd.vectors import get, multiply, put

# In a large corpus, most runs of five words are in some other document by chance. Few runs of eight are.
RUN_WORDS = 8
COPY_SHARE = 0.6  # of a sketch; replacing one word in 50 leaves 85% of the runs
HELD_SHARE = 0.25
LEVELS = 5
MAX_HOLDERS = 8  # a document that this many different ones hold is boilerplate, and makes none a copy
NO_OWNER = -1
_WANTED_HASHES = 32  # in a sketch, on average at least
_MIN_COMPARED = 8  # hashes; fewer count as this many, so that one shared phrase decides nothing
_IS_OPERATOR = np.isin(np.arange(256), list(b"+-*/=<>%^&|#"))
_MAX_REPEAT_WORDS = 1 << 21
_LEVEL_BITS = 3
_LEVEL_MASK = (1 << _LEVEL_BITS) - 1

# The columns of an array of pairs, which each are a document and a better one that owns some of its sketch.
RANK, OWNER, SHARED, RELATION = range(4)
# The bits of RELATION.
_HALF = 1  # this owner has half of the document's sketch
_COVERED = 2  # all its owners together have most of it
_LARGEST = 4  # no other owner has more of it


class Sketches(NamedTuple):
    """The sketches of some documents."""

    hashes: Integers  # end to end, and distinct within a sketch
    levels: Integers
    counts: Integers  # documents × LEVELS: how many of a sketch's hashes each level keeps

    @classmethod
    def of(cls, texts: Batch, words: Words) -> "Sketches":
        """Sketch some texts, given their words. One too short for a run has one hash, of the whole."""
        wholes = words.whole_hashes
        _add_operators(texts.data, texts.offsets, words.bounds, _IS_OPERATOR, wholes)
        wordless = words.counts == 0
        if wordless.any():
            wholes[wordless] = digests(texts.take(wordless))[:, 0]
        longest = int(words.counts.max(initial=0)) + 1
        sketches = cls(
            hashes=np.empty(len(words.codes) + len(texts), np.int64),
            levels=np.empty(len(texts), np.int64),
            counts=np.zeros((len(texts), LEVELS), np.int64),
        )
        used = _sketch(words, wholes, np.empty(longest, np.int64), np.empty(4 * longest, np.int64), sketches)
        return sketches._replace(hashes=sketches.hashes[:used].copy())

    @classmethod
    def join(cls, parts: list["Sketches"]) -> "Sketches":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays to store, by the names of the fields."""
        return {
            "hashes": self.hashes,
            "levels": self.levels.astype(np.int8),
            "counts": self.counts.astype(np.int32),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> "Sketches":
        return cls(*(arrays[name].astype(np.int64, copy=False) for name in cls._fields))

    def take(self, mask: NDArray[np.bool_]) -> "Sketches":
        return Sketches(self.hashes[np.repeat(mask, self.counts[:, 0])], self.levels[mask], self.counts[mask])


@dataclass(frozen=True)
class Ranking:
    """Packs a document's order, number and level into its *rank*: one integer, lowest for the best."""

    documents: int  # more than any document's number
    # Documents from this number on are in an earlier selection. They own text, and are never copies.
    first_earlier: int | None = field(default=None, kw_only=True)

    def ranks(self, orders: NDArray[np.uint64], numbers: Integers, levels: Integers) -> Integers:
        """Only the high bits of `orders` count. Where those are equal, the earliest document is best."""
        shift = self._order_shift
        return (orders >> np.uint64(shift + 1)).view(np.int64) << shift | numbers << _LEVEL_BITS | levels

    def numbers(self, ranks: Integers) -> Integers:
        return (ranks & (1 << self._order_shift) - 1) >> _LEVEL_BITS

    def levels(self, ranks: Integers) -> Integers:
        return ranks & _LEVEL_MASK

    def of_possible_copies(self, links: Integers) -> Integers:
        """Return the `links` whose documents are not in an earlier selection."""
        return links if self.first_earlier is None else links[self.numbers(links[:, 0]) < self.first_earlier]

    def have_equal_orders(self, ranks: Integers, others: Integers) -> NDArray[np.bool_]:
        equal: NDArray[np.bool_] = (ranks ^ others) >> self._order_shift == 0
        return equal

    @property
    def order_bits(self) -> int:
        """How many of an order's high bits count."""
        return 63 - self._order_shift

    @property
    def _order_shift(self) -> int:
        return self.documents.bit_length() + _LEVEL_BITS


def find_copies(sketches: Sketches, positions: Integers) -> Integers:
    """Return the index of the document that each is a copy of, or NO_OWNER. A low position is better."""
    numbers = np.arange(len(positions))
    ranking = Ranking(len(numbers))
    orders = positions.astype(np.uint64) << np.uint64(64 - len(positions).bit_length())
    records = records_of(
        sketches.hashes, sketches.counts[:, 0], ranking.ranks(orders, numbers, sketches.levels)
    )
    repeats = Repeats(len(records))
    repeats.add(records)
    records = repeats.among(records)
    owners = Owners(len(records))
    owners.add(records)
    links = owners.links(records)
    pairs = pairs_of(links, ranking.numbers(links[:, 0]), sketches.counts)
    owner_indices = ranking.numbers(pairs[:, OWNER])
    owner_counts = sketches.counts[owner_indices]
    holders = np.bincount(owner_indices[are_holders(pairs, owner_counts)], minlength=len(numbers))
    is_copy = are_copies(pairs, owner_counts, holders[owner_indices])
    copies, firsts = np.unique(ranking.numbers(pairs[is_copy, RANK]), return_index=True)
    originals = np.full(len(numbers), NO_OWNER)
    originals[copies] = owner_indices[is_copy][firsts]
    return originals


def records_of(hashes: Integers, sizes: Integers, ranks: Integers) -> Integers:
    """Return a row for each hash of some sketches of these `sizes`: the hash, and its document's rank.

    A document that may own nothing is given as `~rank`, which is negative.
    """
    return np.column_stack([hashes, np.repeat(ranks, sizes)])


class Repeats:
    """Tells which of `count` records may share their hash with another. Most do not, and need no owner.

    Each of many slots has two bits, which say whether a hash has fallen in it, and whether a second has.
    """

    def __init__(self, count: int) -> None:
        self._words = np.zeros(min(1 << (count // 4).bit_length(), _MAX_REPEAT_WORDS), np.int64)

    def add(self, records: Integers) -> None:
        _mark_repeats(self._words, records)

    def among(self, records: Integers) -> Integers:
        """Return those of the added `records` that may share their hash."""
        kept = np.empty((len(records), 2), np.int64)
        return kept[: _list_repeats(self._words, records, kept)].copy()


class Owners:
    """A hash table of the best rank for each of at most `distinct` hashes, or by chance a few more."""

    def __init__(self, distinct: int) -> None:
        self._slots = np.full((1 << (2 * distinct + 256).bit_length(), 2), NO_OWNER)

    def add(self, records: Integers) -> None:
        _add_records(self._slots, records)

    def links(self, records: Integers) -> Integers:
        """Return a row for each record that a better document owns: its rank, and the owner's."""
        links = np.empty((len(records), 2), np.int64)
        return links[: _list_links(self._slots, records, links)]


def pairs_of(links: Integers, indices: Integers, counts: Integers) -> Integers:
    """Return the pairs that may make a document a copy, in order of document and then of owner.

    `links` must be all those of their documents, and `indices` has each one's row in `counts`.
    """
    owners, owner_indices = np.unique(links[:, 1], return_inverse=True)
    keys, shared = np.unique(indices * len(owners) + owner_indices, return_counts=True)
    ranks = np.zeros(len(counts), np.int64)
    ranks[indices] = links[:, 0]
    documents, owner_indices = np.divmod(keys, max(len(owners), 1))
    pair_owners = owners[owner_indices]
    shares = shares_of(shared, counts[documents], pair_owners)
    is_covered = (np.bincount(documents, shares, len(counts)) >= COPY_SHARE)[documents]
    largest = np.zeros(len(counts))
    np.maximum.at(largest, documents, shares)
    relations = _HALF * (shares >= 0.5) | _COVERED * is_covered | _LARGEST * (shares == largest[documents])
    pairs: Integers = np.column_stack([ranks[documents], pair_owners, shared, relations])
    return pairs[is_covered | (shares >= HELD_SHARE)]


def are_covered(pairs: Integers) -> NDArray[np.bool_]:
    """Return whether better documents own most of each pair's document."""
    is_covered: NDArray[np.bool_] = pairs[:, RELATION] & _COVERED != 0
    return is_covered


def are_holders(pairs: Integers, owner_counts: Integers) -> NDArray[np.bool_]:
    """Return whether each pair's document has most of its owner, and much text of its own besides."""
    return _have_most_of_owner(pairs, owner_counts) & ~are_covered(pairs)


def are_copies(pairs: Integers, owner_counts: Integers, holders: Integers) -> NDArray[np.bool_]:
    """Return whether each pair makes its document a copy. `holders` counts each owner's among all pairs."""
    is_copy: NDArray[np.bool_] = are_covered(pairs) & (pairs[:, RELATION] & _LARGEST != 0)
    return is_copy | (are_holders(pairs, owner_counts) & (holders < MAX_HOLDERS))


def are_same_text(pairs: Integers, owner_counts: Integers) -> NDArray[np.bool_]:
    """Return whether the documents of each pair are versions of one text: each has much of the other."""
    is_mutual: NDArray[np.bool_] = _have_most_of_owner(pairs, owner_counts) & (
        pairs[:, RELATION] & _HALF != 0
    )
    return is_mutual


def _have_most_of_owner(pairs: Integers, owner_counts: Integers) -> NDArray[np.bool_]:
    return shares_of(pairs[:, SHARED], owner_counts, pairs[:, RANK]) >= COPY_SHARE


def shares_of(shared: Integers, counts: Integers, other_ranks: Integers) -> Floats:
    """Return the share of each document that another has, from the hashes that the other's level keeps.

    The others' levels will do for `other_ranks`.
    """
    compared = counts[np.arange(len(counts)), other_ranks & _LEVEL_MASK]
    shares: Floats = shared / np.minimum(np.maximum(compared, _MIN_COMPARED), counts[:, 0])
    return shares


@kernel
def _add_operators(
    data: Bytes, offsets: Integers, bounds: Integers, is_operator: NDArray[np.bool_], wholes: Integers
) -> None:
    """Mix each short text's operators into its hash, since they are all that tells "12+5" from "12-5"."""
    for text in range(len(wholes)):
        if bounds[text + 1] - bounds[text] < RUN_WORDS:
            for at in range(offsets[text], offsets[text + 1]):
                if is_operator[data[at]]:
                    wholes[text] = multiply(wholes[text] ^ get(data, at), STIR)


@kernel
def _sketch(words: Words, wholes: Integers, runs: Integers, slots: Integers, out: Sketches) -> int:
    used = 0
    for text in range(len(wholes)):
        count = hash_runs(words, text, RUN_WORDS, runs, 0)
        if not count:
            runs[0] = wholes[text]
            count = 1
        level = 0
        while level < LEVELS - 1 and count >> level + 1 >= _WANTED_HASHES:
            level += 1
        size = _keep_level(runs, count, level, slots, out.hashes, used)
        while level and size < _WANTED_HASHES // 2:  # a text that repeats itself has few distinct runs
            level -= 1
            size = _keep_level(runs, count, level, slots, out.hashes, used)
        out.levels[text] = level
        for other in range(LEVELS):
            kept = 0
            for k in range(used, used + size):
                kept += get(out.hashes, k) & _leading_bits(other) == 0
            out.counts[text, other] = kept
        used += size
    return used


@helper
def _leading_bits(count: int) -> int:
    return ~(-1 << count) << 63 - count << 1


@helper
def _keep_level(runs: Integers, count: int, level: int, slots: Integers, hashes: Integers, to: int) -> int:
    """Put the distinct runs that a level keeps in `hashes`, from `to` on. Returns their number."""
    leading = _leading_bits(level)
    stop = to
    for k in range(count):
        put(hashes, stop, get(runs, k))
        stop += get(runs, k) & leading == 0
    mask = 1
    while mask < 2 * (stop - to) - 1:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        put(slots, slot, 0)
    size = 0
    for k in range(to, stop):
        run = get(hashes, k)
        slot = run >> 24 & mask
        while get(slots, slot) != 0 and get(slots, slot) != run:
            slot = slot + 1 & mask
        if get(slots, slot) == 0:
            put(slots, slot, run)
            put(hashes, to + size, run)
            size += 1
    return size


@helper
def _repeat_slot(words: Integers, run: int) -> tuple[int, int]:
    """Return the index of the word that has a run's slot, and the lower of the slot's two bits."""
    return run >> 37 & len(words) - 1, 1 << 2 * (run >> 32 & 31)


@kernel
def _mark_repeats(words: Integers, records: Integers) -> None:
    for k in range(len(records)):
        at, bit = _repeat_slot(words, records[k, 0])
        word = get(words, at)
        put(words, at, word | bit | (word & bit) << 1)


@kernel
def _list_repeats(words: Integers, records: Integers, kept: Integers) -> int:
    count = 0
    for k in range(len(records)):
        at, bit = _repeat_slot(words, records[k, 0])
        if get(words, at) & bit << 1:
            kept[count, 0] = records[k, 0]
            kept[count, 1] = records[k, 1]
            count += 1
    return count


@helper
def _slot_of(slots: Integers, run: int) -> int:
    """Return the slot that has `run`, or the free one that would."""
    mask = len(slots) - 1
    slot = run >> 32 & mask
    while slots[slot, 1] != NO_OWNER and slots[slot, 0] != run:
        slot = slot + 1 & mask
    return slot


@kernel
def _add_records(slots: Integers, records: Integers) -> None:
    for k in range(len(records)):
        slot = _slot_of(slots, records[k, 0])
        if records[k, 1] >= 0 and (slots[slot, 1] == NO_OWNER or records[k, 1] < slots[slot, 1]):
            slots[slot, 0] = records[k, 0]
            slots[slot, 1] = records[k, 1]


@kernel
def _list_links(slots: Integers, records: Integers, links: Integers) -> int:
    count = 0
    for k in range(len(records)):
        rank = max(records[k, 1], ~records[k, 1])
        owner = slots[_slot_of(slots, records[k, 0]), 1]
        if owner != NO_OWNER and owner < rank:
            links[count, 0] = rank
            links[count, 1] = owner
            count += 1
    return count
