"""The one whole pass: every row's log-weights, sizes and place, into the ledger."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.compiled.jit import Floats, Integers
from dsir.corpus import shards
from dsir.corpus.files import File
from dsir.corpus.formats import opened
from dsir.corpus.formats.cursor import Unparsed
from dsir.corpus.losses import Losses
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Rows
from dsir.corpus.shards import OnShard, Shard
from dsir.features.digests import digests
from dsir.jobs.inputs import Source
from dsir.jobs.passes.legs import Mark, Step, finished, legs
from dsir.jobs.passes.reading import Joined, together
from dsir.jobs.passes.scored import MATCHES, UNITS, ScoredPool
from dsir.jobs.screen import Documents, Screen
from dsir.pile import Pile
from dsir.runtime.crew import helped
from dsir.runtime.executor import Executor, Tick, ordered
from dsir.runtime.ledger import Facts, Ledger, digest
from dsir.selection.model import Model, Scorer

log = logging.getLogger(__name__)

_Entries = list[tuple[Facts, str]]  # of a shard's legs, with their keys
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
class _Work(OnShard):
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
    plan = [_Work(shard, (lenders or {}).get(shard.spans[0].file)) for shard in shards.plan(pool.files)]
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
    reader: Reader, scorings: Sequence[Scoring], ledger: Ledger, work: _Work, tick: Tick
) -> tuple[list[tuple[bool, _Entries]], int]:
    """For each scoring, whether its entries are lent, and those; and how many documents were reused."""
    shard, found = work.shard, list[tuple[bool, _Entries]]()
    waiting: dict[tuple[int, ...], list[int]] = {}  # a crash may leave some scorings a leg behind
    for k, scoring in enumerate(scorings):
        if lender := work.lender:
            theirs = replace(scoring, screen=replace(scoring.screen, dedupe=lender.dedupe))
            entries, mark = finished(shard, partial(_entry, lender.ledger, theirs.key(shard, reader)))
            if mark is None:
                found.append((True, entries))
                continue
        entries, mark = finished(shard, partial(_entry, ledger, scoring.key(shard, reader)))
        found.append((False, entries))
        if mark is not None:
            waiting.setdefault(tuple(mark), []).append(k)
    reused = sum(facts["documents"] for _, entries in found for facts, _ in entries)
    for start, which in waiting.items():
        these = [scorings[k] for k in which]
        for leg in legs(list(start), partial(_steps, shard, reader, these, tick)):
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


def _entry(ledger: Ledger, work: str, mark: Mark) -> tuple[Facts, str] | None:
    entry = ledger.get(key := digest(work, mark))
    return entry and (entry[0], key)


_Scored = tuple[list[tuple[int, Rows]], Joined, list[_Columns]]


def _steps(
    shard: Shard, reader: Reader, scorings: Sequence[Scoring], tick: Tick, start: Mark
) -> Iterator[Step[_Scored]]:
    """This thread reads and unpacks, and any idle ones parse and score."""

    def blocks() -> Iterator[tuple[int, Unparsed]]:
        for index, span in enumerate(shard.spans[start[0] :], start[0]):
            with opened(span, reader, tick) as cursor:
                yield from ((index, its) for its in cursor.unparsed(start[1] if index == start[0] else None))

    def step(group: list[tuple[int, Unparsed]]) -> Step[_Scored]:
        parsed = [(span, block.rows()) for span, block in group]
        rows, (span, last) = Joined.of([its for _, its in parsed]), parsed[-1]
        each = _score(scorings, rows.batch)
        most = max(len(documents.rows) for documents, *_ in each)
        return Step((parsed, rows, each), [span, last.stop], int(rows.sizes.sum()), most)

    return helped(partial(step, group) for group in together(blocks(), lambda block: block[1].size))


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
        self._matches: list[Pile] = []
        self._runs: dict[int, Facts] = {}
        self._totals = Counter(dict.fromkeys(UNITS, 0))
        self._losses = Losses()

    def note(self, span: int, file: File, rows: Rows) -> None:
        self._runs.setdefault(span, {"span": span, "rows": 0})["rows"] += len(rows.batch)
        self._losses.note(file, rows)

    def add(
        self,
        rows: Joined,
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
            self._matches.append(Pile(document=firsts, words=found.words, owner=found.owners))
        self._totals.update(documents=len(tokens), tokens=int(tokens.sum()), bytes=int(sizes.sum()))

    def file(self, ledger: Ledger, key: str, following: Mark | None) -> Facts:
        names = self._columns[0] if self._columns else ()
        arrays = {name: np.concatenate([c[name] for c in self._columns], -1) for name in names}
        arrays |= Pile.join(self._matches).arrays(MATCHES)
        optional = sorted(arrays.keys() - {"log_weights", "tokens", "bytes", "line_starts", "line_sizes"})
        facts: Facts = {**self._totals, "runs": list(self._runs.values()), "losses": self._losses.stored()}
        facts |= {"next": following, "optional": optional}
        ledger.put(key, facts, **arrays)
        return facts
