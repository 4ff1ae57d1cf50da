"""What happens to rows before they are scored: cutting them into chunks, and the filters that need text."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.errors import UsageError
from dsir.features import chunks
from dsir.filters.contamination import RUN, Matches, Runs, runs_of
from dsir.filters.quality import QualityFilter
from dsir.io import shards
from dsir.io.reading import read_blocks
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard
from dsir.io.sources import Data, Source, find_each, in_use
from dsir.pipeline.candidates import EXCLUDED, LOW_QUALITY
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import digest
from dsir.scorers.model import Scorer
from dsir.simd.jit import Bytes, Floats, Integers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Documents:
    """Rows, or their chunks."""

    batch: Batch
    rows: Integers  # which row each is from
    stretches: dict[str, Integers]  # of chunks: `start` and `end`
    uncut: Batch | None = None  # the chunks' rows
    screened: Bytes | None = None  # verdicts
    matches: Matches | None = None

    def novelty(self, scorer: Scorer) -> Floats:
        """The most that each may claim. A chunk cannot show that its row says it over and over."""
        if self.uncut is None or scorer.usual is None:
            return np.ones(len(self.rows))
        return scorer.novelty(scorer.features.extract(self.uncut, fresh=True))[self.rows]

    def score(self, scorer: Scorer, tables: Floats) -> tuple[Floats, Integers]:
        return scorer.score(self.batch, tables, novelty=self.novelty(scorer))


@dataclass(frozen=True)
class Exclusion:
    runs: Runs
    paths: list[str]
    firsts: Integers  # the number of each file's first row among all

    def origin(self, owner: int) -> dict[str, Any]:
        file = int(np.searchsorted(self.firsts, owner, "right")) - 1
        return {"source": self.paths[file], "row": owner - int(self.firsts[file])}


@dataclass(frozen=True)
class Screen:
    chunk: int | None = None
    quality: QualityFilter | None = None
    exclusion: Exclusion | None = None
    dedupe: bool = False

    @property
    def identity(self) -> list[object]:
        quality, exclusion = (
            self.quality and self.quality.dull,
            self.exclusion and self.exclusion.runs.identity,
        )
        parts = in_use(chunk=self.chunk, quality=quality, exclusion=exclusion, dedupe=self.dedupe)
        return [digest(parts)] if parts else []

    def apply(self, batch: Batch) -> Documents:
        documents = Documents(batch, np.arange(len(batch)), {})
        if self.chunk:
            pieces = chunks.cut(batch, self.chunk)
            documents = Documents(
                pieces.batch, pieces.rows, {"start": pieces.starts, "end": pieces.ends}, batch
            )
        if not (self.quality or self.exclusion):
            return documents
        screened, matches = np.zeros(len(documents.rows), np.uint8), None
        if self.quality:
            screened[~self.quality.passes(documents.batch)] = LOW_QUALITY
        if self.exclusion:  # whole rows, since a shared run may lie across a cut
            matches = self.exclusion.runs.matches(batch)
            screened[np.isin(documents.rows, matches.rows)] = EXCLUDED
        return replace(documents, screened=screened, matches=matches)


@dataclass(frozen=True)
class Filters:
    """The filters as they were asked for."""

    quality_filter: bool
    dedupe: bool
    sources: list[Source]  # to exclude

    @classmethod
    def plan(
        cls,
        quality_filter: bool,
        dedupe: bool,
        exclude: Data | None,
        exclude_field: Fields | None,
        reader: Reader,
        targets: Sequence[Source],
    ) -> "Filters":
        sources = find_each(exclude, reader.on(exclude_field, "--exclude-field"), which_splits="all")
        if exclude_field and not sources:
            raise UsageError("--exclude-field needs --exclude.")
        for k, source in enumerate([] if exclude_field else sources):
            for target in targets:
                if {file.real for file in source.files} & {file.real for file in target.files}:
                    sources[k] = replace(source, reader=replace(target.reader, flag="--exclude-field"))
        return cls(bool(quality_filter), bool(dedupe), sources)

    @property
    def flags(self) -> list[str]:
        used = in_use(quality_filter=self.quality_filter, dedupe=self.dedupe, exclude=self.sources)
        return ["--" + name.replace("_", "-") for name in used]

    @property
    def settings(self) -> dict[str, Any]:
        return in_use(quality_filter=self.quality_filter, dedupe=self.dedupe)

    @property
    def inputs(self) -> dict[str, Any]:
        return in_use(exclude=[{"files": s.identity, "field": s.reader.setting} for s in self.sources])

    def screen(self, chunk: int | None, executor: Executor) -> Screen:
        exclusion = _read_exclusion(self.sources, executor) if self.sources else None
        return Screen(chunk, QualityFilter() if self.quality_filter else None, exclusion, self.dedupe)


def _read_exclusion(sources: Sequence[Source], executor: Executor) -> Exclusion:
    paths, hashes = [], []
    counts: list[Integers] = []
    for source in sources:
        plan, before = shards.plan_shards(source.files, split=False), len(counts)
        found = executor.local.map(
            partial(_runs_by_file, source.reader), plan, "Reading --exclude", brief=True
        )
        losses, short = SkippedRecords(), 0
        for path, its_hashes, its_counts, its_short, bad in (
            file for files in in_order(found) for file in files
        ):
            paths.append(path)
            hashes.append(its_hashes)
            counts.append(its_counts)
            losses.add(bad)
            short += its_short
        each = np.concatenate(counts[before:])
        if not len(each):
            raise source.no_text("--exclude", losses)
        if short:
            log.warning(
                f"{short:,} of the {len(each):,} rows of --exclude {source.name} have under {RUN} words, "
                "and exclude only rows of just those words. Repeat --exclude-field to join several fields."
            )
        losses.warn(f"--exclude {source.name}")
    each = np.concatenate(counts)
    runs = Runs(np.concatenate(hashes), np.repeat(np.arange(len(each)), each))
    return Exclusion(runs, paths, np.cumsum([0, *map(len, counts[:-1])]))


def _runs_by_file(
    reader: Reader, shard: Shard, progress: Progress
) -> list[tuple[str, Integers, Integers, int, SkippedRecords]]:
    """Each file's path, runs, their number by row, how many rows were short, and the bad ones."""
    files = []
    for span, blocks in read_blocks(shard, reader, progress):
        hashes, counts, short, losses = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0, SkippedRecords()
        for rows in blocks:
            found = runs_of(rows.batch)
            hashes.append(found[0])
            counts.append(found[1])
            short += found[2]
            losses.note(span.file, rows)
        files.append((span.file.path, np.concatenate(hashes), np.concatenate(counts), short, losses))
    return files
