"""The one whole pass: every row's log-weights, sizes and place, into the ledger.

A pool's scores, as they lie in the ledger.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.filters.base import Documents, Screen
from dsir.io import shards
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.formats.base import UnparsedBlock
from dsir.io.reading import JoinedRows, Position, SegmentBlock, finished_segments, group_small, read_segments
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.shards import Shard, ShardTask
from dsir.io.sources import Source
from dsir.pipeline.candidates import Scores
from dsir.runtime.executor import Executor, Progress, ordered, run_on_idle_workers
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.sampling import RowSample
from dsir.scorers.model import Model, Scorer
from dsir.simd.jit import Floats, Integers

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

    def matches(self) -> RowSample:
        """For each excluded row: its first `document` here, the `words` that it shares, and their `owner`."""
        names = [name for name in self.optional if name.startswith(MATCHES)]
        return RowSample.from_arrays(
            MATCHES, dict(zip(names, self.ledger.arrays(self.key, *names), strict=True))
        )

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
    losses: SkippedRecords = field(default_factory=SkippedRecords)
    _rows: Counter[str] = field(default_factory=Counter)  # so far, of the last file

    def add(
        self, shard: Shard, files: list[int], ledger: Ledger, entries: list[tuple[JsonObject, str]]
    ) -> None:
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
            self.losses.add(SkippedRecords(**facts.get("losses", {})))
            for unit in UNITS:
                self.totals[unit] += facts[unit]
        self._rows = Counter({last: self._rows[last]})
        if segments:
            self.shards.append(ScoredShard(shard, segments, files))

    def facts(self) -> JsonObject:
        """What a manifest says of the pool."""
        facts: JsonObject = {unit: {"read": total} for unit, total in self.totals.items()}
        facts["documents"]["skipped"] = self.losses.count
        return facts | self.losses.facts()


log = logging.getLogger(__name__)

_Entries = list[tuple[JsonObject, str]]  # of a shard's legs, with their keys
_Columns = tuple[Documents, Floats, Integers, Integers | None]  # with log-weights, tokens and digests


@dataclass(frozen=True)
class Scoring:
    """A model and a screen, with no more than a worker needs."""

    scorer: Scorer
    tables: Floats
    screen: Screen
    model: list[object]

    @classmethod
    def of(cls, model: Model, screen: Screen) -> "Scoring":
        return cls(model.scorer, model.tables, screen, model.identity)

    def key(self, shard: Shard, reader: Reader) -> str:
        return digest("score", shard.identity, reader.identity, [*self.model, *self.screen.identity])


class Lender(NamedTuple):
    """Another run's ledger. Scores that have digests also serve a run that needs none."""

    ledger: Ledger
    dedupe: bool


@dataclass(frozen=True)
class _Work(ShardTask):
    lender: Lender | None


def score_pool(
    pool: Source,
    scorings: Sequence[Scoring],
    ledger: Ledger,
    executor: Executor,
    lenders: Mapping[File, Lender] | None = None,
    expected: bool = False,
) -> list[ScoredPool]:
    """Score what no ledger has yet, reading it once for all `scorings`.

    Says how much was reused, if any was or was `expected` to be.
    """
    plan = [
        _Work(shard, (lenders or {}).get(shard.spans[0].file)) for shard in shards.plan_shards(pool.files)
    ]
    found, reused = [ScoredPool() for _ in scorings], 0
    numbers = {file: k for k, file in enumerate(pool.files)}
    results = executor.map(partial(_score_shard, pool.reader, scorings, ledger), plan, "Scoring")
    for work, (each, its_reused) in zip(plan, ordered(results), strict=True):
        files, reused = [numbers[span.file] for span in work.shard.spans], reused + its_reused
        for scored, (lent, entries) in zip(found, each, strict=True):
            scored.add(work.shard, files, work.lender.ledger if lent and work.lender else ledger, entries)
    if reused or expected:
        fresh = sum(scored.totals["documents"] for scored in found) - reused
        log.info(f"Scores reused: {reused:,}. Scored now: {fresh:,}.")
    return found


def _score_shard(
    reader: Reader, scorings: Sequence[Scoring], ledger: Ledger, work: _Work, progress: Progress
) -> tuple[list[tuple[bool, _Entries]], int]:
    """For each scoring, whether its entries are lent, and those; and how many documents were reused."""
    shard, found = work.shard, list[tuple[bool, _Entries]]()
    waiting: dict[tuple[int, ...], list[int]] = {}  # a crash may leave some scorings a leg behind
    for k, scoring in enumerate(scorings):
        if lender := work.lender:
            theirs = replace(scoring, screen=replace(scoring.screen, dedupe=lender.dedupe))
            entries, mark = finished_segments(
                shard, partial(_entry, lender.ledger, theirs.key(shard, reader))
            )
            if mark is None:
                found.append((True, entries))
                continue
        entries, mark = finished_segments(shard, partial(_entry, ledger, scoring.key(shard, reader)))
        found.append((False, entries))
        if mark is not None:
            waiting.setdefault(tuple(mark), []).append(k)
    reused = sum(facts["documents"] for _, entries in found for facts, _ in entries)
    for start, which in waiting.items():
        these = [scorings[k] for k in which]
        for leg in read_segments(list(start), partial(_steps, shard, reader, these, progress)):
            drafts = [_Draft() for _ in these]
            for blocks, rows, each in leg:
                for draft, columns in zip(drafts, each, strict=True):
                    for span, its in blocks:
                        draft.note(span, shard.spans[span].file, its)
                    draft.add(rows, *columns)
            for k, draft in zip(which, drafts, strict=True):
                key = digest(scorings[k].key(shard, reader), leg.start)
                found[k][1].append((draft.file(ledger, key, leg.next), key))
    return found, reused


def _entry(ledger: Ledger, work: str, mark: Position) -> tuple[JsonObject, str] | None:
    entry = ledger.get(key := digest(work, mark))
    return entry and (entry[0], key)


_Scored = tuple[list[tuple[int, RowBlock]], JoinedRows, list[_Columns]]


def _steps(
    shard: Shard, reader: Reader, scorings: Sequence[Scoring], progress: Progress, start: Position
) -> Iterator[SegmentBlock[_Scored]]:
    """This thread reads and unpacks, and any idle ones parse and score."""

    def blocks() -> Iterator[tuple[int, UnparsedBlock]]:
        for index, span in enumerate(shard.spans[start[0] :], start[0]):
            with open_span(span, reader, progress) as cursor:
                yield from ((index, its) for its in cursor.unparsed(start[1] if index == start[0] else None))

    def step(group: list[tuple[int, UnparsedBlock]]) -> SegmentBlock[_Scored]:
        parsed = [(span, block.rows()) for span, block in group]
        rows, (span, last) = JoinedRows.of([its for _, its in parsed]), parsed[-1]
        each = _score(scorings, rows.batch)
        most = max(len(documents.rows) for documents, *_ in each)
        return SegmentBlock((parsed, rows, each), [span, last.stop], int(rows.sizes.sum()), most)

    return run_on_idle_workers(
        partial(step, group) for group in group_small(blocks(), lambda block: block[1].size)
    )


def _score(scorings: Sequence[Scoring], batch: Batch) -> list[_Columns]:
    """Models that see text alike share the hashing, the bulk of the work. Screens differ only in chunks."""
    alike: dict[object, list[int]] = {}
    for k, its in enumerate(scorings):
        alike.setdefault((its.scorer.features, its.scorer.usual is None, its.screen.chunk), []).append(k)
    found: dict[int, _Columns] = {}
    for which in alike.values():
        these = [scorings[k] for k in which]
        scorer, tables, screen = these[0].scorer, these[0].tables, these[0].screen
        if len(these) > 1:
            scorer = replace(
                scorer, usual=scorer.usual and [u for its in these for u in its.scorer.usual or ()]
            )
            tables = np.concatenate([its.tables for its in these])
        documents = screen.apply(batch)
        log_weights, tokens = documents.score(scorer, tables)
        its_digests = digests(documents.batch).T if screen.dedupe else None
        parts = np.split(log_weights, np.cumsum([len(its.tables) for its in these])[:-1])
        found |= {k: (documents, part, tokens, its_digests) for k, part in zip(which, parts, strict=True)}
    return [found[k] for k in range(len(scorings))]


class _Draft:
    """A segment in the making."""

    def __init__(self) -> None:
        self._columns: list[dict[str, NDArray[Any]]] = []
        self._matches: list[RowSample] = []
        self._runs: dict[int, JsonObject] = {}
        self._totals = Counter(dict.fromkeys(UNITS, 0))
        self._losses = SkippedRecords()

    def note(self, span: int, file: File, rows: RowBlock) -> None:
        self._runs.setdefault(span, {"span": span, "rows": 0})["rows"] += len(rows.batch)
        self._losses.note(file, rows)

    def add(
        self,
        rows: JoinedRows,
        documents: Documents,
        log_weights: Floats,
        tokens: Integers,
        its_digests: Integers | None,
    ) -> None:
        sizes = documents.batch.sizes
        narrow = {"tokens": tokens, "bytes": sizes, "line_sizes": rows.sizes[documents.rows]}
        columns = {name: column.astype(np.uint32) for name, column in (narrow | documents.stretches).items()}
        self._columns.append(
            {"log_weights": log_weights, "line_starts": rows.starts[documents.rows], **columns}
        )
        optional = {"screened": documents.screened, "digests": its_digests}
        self._columns[-1] |= {name: column for name, column in optional.items() if column is not None}
        if (found := documents.matches) is not None:
            firsts = self._totals["documents"] + np.searchsorted(documents.rows, found.rows)
            self._matches.append(RowSample(document=firsts, words=found.words, owner=found.owners))
        self._totals.update(documents=len(tokens), tokens=int(tokens.sum()), bytes=int(sizes.sum()))

    def file(self, ledger: Ledger, key: str, following: Position | None) -> JsonObject:
        names = self._columns[0] if self._columns else ()
        arrays = {name: np.concatenate([c[name] for c in self._columns], -1) for name in names}
        arrays |= RowSample.join(self._matches).arrays(MATCHES)
        optional = sorted(arrays.keys() - {"log_weights", "tokens", "bytes", "line_starts", "line_sizes"})
        facts: JsonObject = {
            **self._totals,
            "runs": list(self._runs.values()),
            "losses": self._losses.stored(),
        }
        facts |= {"next": following, "optional": optional}
        ledger.put(key, facts, **arrays)
        return facts
