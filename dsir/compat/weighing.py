"""Three ways to fill the cache, from the fastest to the one that calls a script's code for every example."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat.cache import Array, Folders
from dsir.compat.examples import Strand, by_input
from dsir.compat.hashing import Hashing
from dsir.compat.workers import results, threads
from dsir.errors import DsirError
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.io.files import File
from dsir.io.sources import Source
from dsir.pipeline.score import ScoreConfig, Segment, score_pool
from dsir.runtime.atomic import atomic_write, remove_folder
from dsir.runtime.executor import Progress
from dsir.runtime.ledger import Ledger
from dsir.scorers.dsir import DsirScorer
from dsir.simd.jit import Floats, Integers

# From an example and its text to its log-weights, and its metadata if there is any.
Weigh = Callable[[Any, Any], tuple[Any, ...]]

_AT_ONCE = 1 << 12
_LABEL = "Scoring"


@dataclass(frozen=True)
class Table:
    """The package's own estimator: `log_diff`, summed over a text's n-grams."""

    hashing: Hashing
    features: Features
    log_diff: Floats
    identity: str

    @property
    def tables(self) -> Floats:
        return np.ascontiguousarray(np.atleast_2d(self.log_diff))

    def columns(self, sums: Floats, tokens: Integers) -> tuple[Array, Array]:
        return sums.T if self.log_diff.ndim == 2 else sums[0], self.hashing.length(
            self.features.ngram_count(tokens)
        )


def by_pipeline(table: Table, strands: Sequence[Strand], out: Folders, work: Path, num_proc: int) -> None:
    """As `dsir score` does: all workers share any file, and a run that was killed resumes."""
    for other in work.glob("*/"):
        if other.name != table.identity:
            remove_folder(other)
    inputs = [its[0].input for its in by_input(strands)]
    files = list(dict.fromkeys(its.file for its in inputs if its.file))
    scoring = ScoreConfig(DsirScorer(table.features, table.tables), len(table.tables))
    with threads(num_proc) as executor:
        source = Source([file.name for file in files], files, set(), inputs[0].reader)
        (scored,) = score_pool(source, [scoring], Ledger(work / table.identity), executor)
    pieces: dict[File | None, list[tuple[Segment, slice]]] = defaultdict(list)
    for shard in scored.shards:
        for segment in shard.segments:
            first = 0
            for span, _, rows in segment.row_ranges:
                pieces[shard.shard.spans[span].file].append((segment, slice(first, first := first + rows)))
    for its in by_input(strands):
        _deal(table, pieces[its[0].input.file], its, out)


def _deal(
    table: Table, pieces: Sequence[tuple[Segment, slice]], strands: Sequence[Strand], out: Folders
) -> None:
    """One file's scores into its strands' arrays, a segment at a time."""
    total, seen = sum(rows.stop - rows.start for _, rows in pieces), 0
    with ExitStack() as stack:
        files = [
            [stack.enter_context(atomic_write(path)) for path in out.paths(its.number)] for its in strands
        ]
        for its, pair in zip(strands, files, strict=True):
            for file, more in zip(pair, (table.log_diff.shape[:-1], ()), strict=True):
                shape = len(range(its.first, total, its.step)), *more
                header = {"descr": np.dtype(float).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
        for segment, rows in pieces:
            scores = segment.scores()
            columns = table.columns(scores.scores[:, rows], scores.tokens[rows])
            for its, pair in zip(strands, files, strict=True):
                for file, column in zip(pair, columns, strict=True):
                    file.write(column[(its.first - seen) % its.step :: its.step].tobytes())
            seen += rows.stop - rows.start


def by_batch(table: Table, strands: Sequence[Strand], out: Folders, num_proc: int) -> None:
    """Callbacks give the text, and the kernel scores it."""
    list(results(partial(_weigh_batches, table, out), strands, _LABEL, num_proc, in_threads=False))


def _weigh_batches(table: Table, out: Folders, strand: Strand, progress: Progress) -> None:
    scorer = DsirScorer(table.features, table.tables)
    _put(
        out, strand, (table.columns(*scorer.score(Documents.of(batch))) for batch in strand.batches(progress))
    )


def by_example(weigh: Weigh, strands: Sequence[Strand], out: Folders, num_proc: int) -> None:
    list(results(partial(_weigh_examples, weigh, out), strands, _LABEL, num_proc, in_threads=False))


def _weigh_examples(weigh: Weigh, out: Folders, strand: Strand, _: Progress) -> None:
    weighed = strand.map(weigh)
    _put(out, strand, iter(lambda: columns_of(islice(weighed, _AT_ONCE)), []))


def columns_of(weighed: Iterable[tuple[Any, ...]]) -> list[Array]:
    columns = [np.asarray(column) for column in zip(*weighed, strict=False)]
    for column, method in zip(columns, ("importance_estimator", "get_perexample_metadata"), strict=False):
        if column.dtype.hasobject:
            raise DsirError(
                f"{method} must return a number or an array, not an object such as {column[0]!r}."
            )
    return columns


def _put(out: Folders, strand: Strand, parts: Iterable[Sequence[Array]]) -> None:
    columns = [np.concatenate(column) for column in zip(*parts, strict=False)] or [np.empty(0)] * 2
    out.put(strand.number, columns[0], columns[1] if len(columns) > 1 else None)
