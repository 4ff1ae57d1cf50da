"""The one whole pass: every row's log-weights, sizes and place, into the ledger."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.compiled.jit import Floats, Integers
from dsir.corpus import shards
from dsir.corpus.files import File
from dsir.corpus.formats import opened
from dsir.corpus.losses import Losses
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Rows
from dsir.corpus.shards import Shard
from dsir.features.digests import digests
from dsir.jobs.inputs import Source
from dsir.jobs.passes.reading import Joined, together
from dsir.jobs.screen import Documents, Screen
from dsir.pile import Pile
from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.ledger import Facts, Ledger, digest
from dsir.selection.draw import Scores
from dsir.selection.model import Model, Scorer

# A segment is what a crash can cost a worker, and what any later pass holds in memory.
SEGMENT_BYTES = 256 << 20
SEGMENT_ROWS = 1 << 19
UNITS = ("documents", "tokens", "bytes")
_MATCHES = "matches."


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a shard, whose scores are one ledger entry."""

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
        names = [name for name in self.optional if name.startswith(_MATCHES)]
        return Pile.from_arrays(_MATCHES, dict(zip(names, self.ledger.arrays(self.key, *names), strict=True)))

    def _integers(self, *names: str) -> list[Integers]:
        return [array.astype(np.int64) for array in self.ledger.arrays(self.key, *names)] if names else []


@dataclass(frozen=True)
class ScoredShard:
    shard: Shard
    segments: list[Segment]
    files: list[int]  # each span's number among the pool's files

    @property
    def size(self) -> int:
        return self.shard.size


@dataclass
class ScoredPool:
    shards: list[ScoredShard] = field(default_factory=list)  # those that have rows
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(UNITS, 0))
    losses: Losses = field(default_factory=Losses)

    def facts(self) -> Facts:
        """What a manifest says of the pool."""
        facts: Facts = {unit: {"read": total} for unit, total in self.totals.items()}
        facts["documents"]["skipped"] = self.losses.count
        return facts | self.losses.facts()


def score_pool(pool: Source, model: Model, screen: Screen, ledger: Ledger, executor: Executor) -> ScoredPool:
    """Score what is not yet in the ledger; then, with all counts known, number the rows."""
    plan = shards.plan(pool.files)
    identity = [*model.identity, *screen.identity]
    task = partial(_score_shard, pool.reader, screen, model.scorer, model.tables, identity, ledger)
    scored = ScoredPool()
    rows_before: Counter[str] = Counter()
    numbers = {file: k for k, file in enumerate(pool.files)}
    for shard, entries in zip(plan, in_order(executor.map(task, plan, "Scoring")), strict=True):
        segments = []
        for key, facts in entries:
            runs = []
            for run in facts["runs"]:
                path = shard.spans[run["span"]].file.path
                runs.append((run["span"], rows_before[path], run["rows"]))
                rows_before[path] += run["rows"]
            if facts["documents"]:
                first, optional = scored.totals["documents"], frozenset(facts.get("optional", ()))
                segments.append(Segment(ledger, key, first, facts["documents"], runs, optional))
            scored.losses.add(Losses(**facts.get("losses", {})))
            for unit in UNITS:
                scored.totals[unit] += facts[unit]
        if segments:
            scored.shards.append(ScoredShard(shard, segments, [numbers[span.file] for span in shard.spans]))
    if not scored.totals["tokens"]:
        raise pool.no_text("pool", scored.losses)
    return scored


def _score_shard(
    reader: Reader,
    screen: Screen,
    scorer: Scorer,
    tables: Floats,
    identity: list[object],
    ledger: Ledger,
    shard: Shard,
    tick: Tick,
) -> list[tuple[str, Facts]]:
    """The shard's ledger entries. Each names the place where the next begins, which is in that one's key."""
    work = digest("score", shard.identity, reader.identity, identity)
    entries: list[tuple[str, Facts]] = []
    place = [0, shard.spans[0].start]
    while entry := ledger.get(key := digest(work, place)):
        entries.append((key, entry[0]))
        if (place := entry[0]["next"]) is None:
            return entries
    draft = _Draft()
    blocks = _read_from(shard, place[0], place[1], reader, tick)
    for group in together(blocks, lambda block: int(block[1].sizes.sum())):
        for span, rows in group:
            draft.note(span, shard.spans[span].file, rows)
        joined = Joined.of([rows for _, rows in group])
        documents = screen.apply(joined.batch)
        draft.add(joined, documents, *documents.score(scorer, tables))
        if screen.dedupe:
            draft.attach(digests=digests(documents.batch).T)
        if draft.full:
            entries.append((key, draft.file(ledger, key, [span, rows.stop])))
            key, draft = digest(work, [span, rows.stop]), _Draft()
    return [*entries, (key, draft.file(ledger, key, None))]


def _read_from(
    shard: Shard, first: int, offset: int, reader: Reader, tick: Tick
) -> Iterator[tuple[int, Rows]]:
    for index, span in enumerate(shard.spans[first:], first):
        with opened(span, reader, tick) as cursor:
            for rows in cursor.rows(offset if index == first else None):
                yield index, rows


class _Draft:
    """A segment in the making."""

    def __init__(self) -> None:
        self._columns: list[dict[str, NDArray[Any]]] = []
        self._matches: list[Pile] = []
        self._runs: dict[int, Facts] = {}
        self._totals = Counter(dict.fromkeys(UNITS, 0))
        self._losses = Losses()
        self._read = 0

    @property
    def full(self) -> bool:
        return self._read >= SEGMENT_BYTES or self._totals["documents"] >= SEGMENT_ROWS

    def note(self, span: int, file: File, rows: Rows) -> None:
        self._runs.setdefault(span, {"span": span, "rows": 0})["rows"] += len(rows.batch)
        self._losses.note(file, rows)

    def add(self, rows: Joined, documents: Documents, log_weights: Floats, tokens: Integers) -> None:
        sizes = documents.batch.sizes
        narrow = {"tokens": tokens, "bytes": sizes, "line_sizes": rows.sizes[documents.rows]}
        columns = {name: column.astype(np.uint32) for name, column in (narrow | documents.stretches).items()}
        self._columns.append(
            {"log_weights": log_weights, "line_starts": rows.starts[documents.rows], **columns}
        )
        if documents.screened is not None:
            self.attach(screened=documents.screened)
        if (found := documents.matches) is not None:
            firsts = self._totals["documents"] + np.searchsorted(documents.rows, found.rows)
            self._matches.append(Pile(document=firsts, words=found.words, owner=found.owners))
        self._totals.update(documents=len(tokens), tokens=int(tokens.sum()), bytes=int(sizes.sum()))
        self._read += int(rows.sizes.sum())

    def attach(self, **columns: NDArray[Any]) -> None:
        """More columns for the documents that were added last."""
        self._columns[-1].update(columns)

    def file(self, ledger: Ledger, key: str, following: list[int] | None) -> Facts:
        names = self._columns[0] if self._columns else ()
        arrays = {name: np.concatenate([c[name] for c in self._columns], -1) for name in names}
        arrays |= Pile.join(self._matches).arrays(_MATCHES)
        optional = sorted(arrays.keys() - {"log_weights", "tokens", "bytes", "line_starts", "line_sizes"})
        facts: Facts = {**self._totals, "runs": list(self._runs.values()), "losses": self._losses.stored()}
        facts |= {"next": following, "optional": optional}
        ledger.put(key, facts, **arrays)
        return facts
