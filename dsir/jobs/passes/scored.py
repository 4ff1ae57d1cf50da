"""A pool's scores, as they lie in the ledger."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from dsir.compiled.jit import Integers
from dsir.corpus.losses import Losses
from dsir.corpus.shards import Shard
from dsir.pile import Pile
from dsir.runtime.ledger import Facts, Ledger
from dsir.selection.draw import Scores

UNITS = ("documents", "tokens", "bytes")
MATCHES = "matches."


@dataclass(frozen=True, slots=True)
class Segment:
    """The scores of one leg of a shard."""

    ledger: Ledger
    key: str
    first: int  # its first document's number in the pool
    documents: int
    runs: list[tuple[int, int, int]]  # a span of the shard, the first row's number in its file, how many rows
    optional: frozenset[str]  # the arrays that a screen added

    def scores(self) -> Scores:
        names = ["log_weights", "tokens", "bytes", *self.optional & {"screened"}]
        log_weights, tokens, sizes, *screened = self.ledger.arrays(self.key, *names)
        numbers = np.arange(self.first, self.first + len(tokens))
        return Scores(
            numbers, log_weights, tokens.astype(np.int64), sizes.astype(np.int64), next(iter(screened), None)
        )

    def origins(self) -> tuple[Integers, Integers]:
        """Each document's span, and its row's number in that span's file."""
        spans = np.concatenate([np.full(rows, span) for span, _, rows in self.runs])
        rows = np.concatenate([np.arange(first, first + rows) for _, first, rows in self.runs])
        which = np.cumsum(self.stretches()["start"] == 0) - 1 if "start" in self.optional else slice(None)
        return spans[which], rows[which]

    def stretches(self) -> dict[str, Integers]:
        """If the documents are chunks, the `start` and `end` of each in its row's characters."""
        names = ("start", "end") if "start" in self.optional else ()
        return dict(zip(names, self._integers(*names), strict=True))

    def lines(self) -> list[Integers]:
        """The place of each document's row in its span, and that row's size."""
        return self._integers("line_starts", "line_sizes")

    def whole_sizes(self) -> Integers:
        """About how many bytes each document takes when it is written, with its row's other fields."""
        whole, texts = self._integers("line_sizes", "bytes")
        if "start" not in self.optional:
            return whole
        rows = np.cumsum(self.stretches()["start"] == 0) - 1
        others: Integers = whole - np.bincount(rows, texts).astype(np.int64)[rows]
        return texts + np.maximum(others, 1)

    def digests(self) -> Integers:
        return self._integers("digests")[0].T

    def matches(self) -> Pile:
        """For each excluded row: its first `document` here, the `words` that it shares, and their `owner`."""
        names = [name for name in self.optional if name.startswith(MATCHES)]
        return Pile.from_arrays(MATCHES, dict(zip(names, self.ledger.arrays(self.key, *names), strict=True)))

    def _integers(self, *names: str) -> list[Integers]:
        return [array.astype(np.int64) for array in self.ledger.arrays(self.key, *names)] if names else []


@dataclass(frozen=True, slots=True)
class ScoredShard:
    shard: Shard
    segments: list[Segment]
    files: list[int]  # each span's number among the pool's files
    share: float = 1.0  # of the shard, that the segments are

    @property
    def size(self) -> int:
        return int(self.shard.size * self.share)

    @property
    def name(self) -> str:
        return self.shard.name

    def by_segment(self) -> list["ScoredShard"]:
        return [replace(self, segments=[its], share=1 / len(self.segments)) for its in self.segments]


@cache
def _names(*names: str) -> frozenset[str]:
    """One set for all the segments, of which the driver may hold a million."""
    return frozenset(names)


@dataclass
class ScoredPool:
    shards: list[ScoredShard] = field(default_factory=list)  # those that have rows
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(UNITS, 0))
    losses: Losses = field(default_factory=Losses)
    _rows: Counter[str] = field(default_factory=Counter)  # so far, of the last file

    def add(self, shard: Shard, files: list[int], ledger: Ledger, entries: list[tuple[Facts, str]]) -> None:
        """The next shard, whose rows get their numbers now that all before them are counted."""
        segments, last = [], shard.spans[-1].file.path
        for facts, key in entries:
            runs = []
            for run in facts["runs"]:
                path = shard.spans[run["span"]].file.path
                runs.append((run["span"], self._rows[path], run["rows"]))
                self._rows[path] += run["rows"]
            if facts["documents"]:
                first, optional = self.totals["documents"], _names(*facts.get("optional", ()))
                segments.append(Segment(ledger, key, first, facts["documents"], runs, optional))
            self.losses.add(Losses(**facts.get("losses", {})))
            for unit in UNITS:
                self.totals[unit] += facts[unit]
        self._rows = Counter({last: self._rows[last]})
        if segments:
            self.shards.append(ScoredShard(shard, segments, files))

    def facts(self) -> Facts:
        """What a manifest says of the pool."""
        facts: Facts = {unit: {"read": total} for unit, total in self.totals.items()}
        facts["documents"]["skipped"] = self.losses.count
        return facts | self.losses.facts()
