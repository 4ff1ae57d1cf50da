"""Finding the copies to drop, so that dropping them loses no text.

In one search, a document may be a copy of another that is itself dropped. Take the pages A, A+C and C, from
the best down: the second holds the first and owns all of the third, so C would be lost. If that can have
happened, the copies and their owners are searched twice more:

- in the second search, the first one's copies own nothing. That frees C, and any copies of C;
- in the third, the second one's copies own nothing. That finds the copies of C again.

A document is dropped if the first search and one of the others found it to be a copy.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dsir.errors import DsirError
from dsir.filters.copies import Ranking
from dsir.pipeline.copy_search import CopySearch, SearchedBlock, SearchResult
from dsir.pipeline.sketch_blocks import BlockCopies, SketchBlock, remove_entries
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest


def find_duplicates(
    blocks: Sequence[SketchBlock], ranking: Ranking, ledger: Ledger, key: str, executor: Executor
) -> dict[str, str]:
    """Find the copies among `blocks`, which are in the order of their numbers.

    Returns the ledger key of a `BlockCopies` for the key of each block in which anything was found. `key`
    must stand for all that the blocks depend on.
    """
    searches: list[CopySearch] = []

    def search(searched: list[SearchedBlock]) -> SearchResult:
        searches.append(CopySearch(searched, ranking, ledger, digest(key, len(searches)), executor))
        return searches[-1].run()

    def clear() -> None:
        for done in searches:
            done.clear()

    try:
        first, copies_own = search(list(map(SearchedBlock, blocks))) if blocks else ({}, False)
        if not copies_own:
            clear()
            return first
        blocks = [block for block in blocks if block.key in first]
        second = search([SearchedBlock(block, first[block.key], first[block.key]) for block in blocks]).found
        third = search(
            [SearchedBlock(block, first[block.key], second.get(block.key)) for block in blocks]
        ).found
        items = [_Searched(first[block.key], second.get(block.key), third.get(block.key)) for block in blocks]
        keys = in_order(
            executor.map(partial(_confirm, ledger), items, "Finding copies", brief=True, unit="block")
        )
    except DsirError:  # a work file is lost, so the next run must not trust the receipts
        clear()
        raise
    clear()
    remove_entries([*first.values(), *second.values(), *third.values()], ledger, executor)
    return dict(zip((block.key for block in blocks), keys, strict=True))


class _Searched(NamedTuple):
    """The ledger keys of what each search found in one block."""

    first: str
    second: str | None
    third: str | None
    size: int = 1
    name: str = "the copies that were found"


def _confirm(ledger: Ledger, searched: _Searched, _: Progress) -> str:
    """Store the first search's copies that a later one found too, and return the entry's key."""
    key = digest("confirmed", searched.first)
    if ledger.load(key):
        return key
    first, *later = (BlockCopies.load(ledger, found) for found in searched[:3])
    again = BlockCopies(*map(np.concatenate, zip(*later, strict=True)))
    at = np.unique(again.numbers, return_index=True)[1]
    at = at[np.isin(again.numbers[at], first.numbers)]
    confirmed = BlockCopies(
        numbers=again.numbers[at],
        original_files=again.original_files[at],
        original_rows=again.original_rows[at],
        with_versions=np.union1d(first.with_versions, again.with_versions),
        owners=first.owners,
    )
    ledger.put(key, {}, **confirmed._asdict())
    return key
