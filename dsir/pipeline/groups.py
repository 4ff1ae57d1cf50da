"""The groups of --per: documents whose rows have the same value in a field. Each has its own quota."""

from typing import NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.features.hashing import digests
from dsir.pipeline.budget import UNITS
from dsir.reporting.text import excerpt
from dsir.simd.jit import Integers

MAX_GROUPS = 10_000  # each has its own bins in the histograms of `cutoffs.py`
_MAX_NAME_CHARS = 200

GroupEntry = tuple[int, str, list[int]]  # a group's id, its name, and its size in each of UNITS


def group_ids(names: Batch) -> Integers:
    """Return the number that stands for each group's name in arrays."""
    return digests(names)[:, 0]


class GroupSizes(NamedTuple):
    """Some groups, sorted by id. Rows that lack the field are the group with the empty name."""

    ids: Integers
    names: list[str]
    sizes: Integers  # groups × UNITS

    def in_unit(self, unit: str) -> Integers:
        return self.sizes[:, UNITS.index(unit)]


class GroupCounter:
    """Adds up the sizes of groups."""

    def __init__(self) -> None:
        self._entries: dict[int, GroupEntry] = {}

    @property
    def entries(self) -> list[GroupEntry]:
        """The groups so far, sorted by id, as a ledger entry stores them."""
        return sorted(self._entries.values())

    def add(self, entries: list[GroupEntry]) -> None:
        """Add the sizes of some more documents. Raises if that makes too many groups."""
        for group, name, sizes in entries:
            if known := self._entries.get(group):
                sizes = [size + more for size, more in zip(known[2], sizes, strict=True)]
            self._entries[group] = group, name, sizes
        if len(self._entries) > MAX_GROUPS:
            names = some_of([excerpt(name, 40) for _, name, _ in self.entries[:3]])
            raise DsirError(
                f"The field of --per has more than {MAX_GROUPS:,} different values, such as {names}.\n"
                "Name a field with fewer, such as a topic or a language."
            )

    def sizes(self) -> GroupSizes:
        """Return the totals. There must be a group."""
        ids, names, sizes = zip(*self.entries, strict=True)
        return GroupSizes(np.array(ids, np.int64), list(names), np.array(sizes, np.int64))


def group_entries(names: Batch, ids: Integers, tokens: Integers, text_bytes: Integers) -> list[GroupEntry]:
    """Return the sizes of the groups of some documents. Empty documents belong to none."""
    at = np.flatnonzero(tokens)
    groups, firsts, indices = np.unique(ids[at], return_index=True, return_inverse=True)
    sizes = np.array(
        [np.bincount(indices, weights) for weights in (None, tokens[at], text_bytes[at])], np.int64
    )
    return [
        (int(groups[k]), excerpt(names[at[firsts[k]]], _MAX_NAME_CHARS), sizes[:, k].tolist())
        for k in range(len(groups))
    ]
