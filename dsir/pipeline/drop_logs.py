"""excluded.log and duplicates.log, which list each dropped leak and copy. And the report's counts."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson

from dsir.filters.base import KEPT
from dsir.filters.contamination import Contamination
from dsir.io.records import without_surrogates
from dsir.logs import Log
from dsir.pipeline.candidates import NOT_SELECTED, Draw
from dsir.pipeline.cutoffs import Cutoff
from dsir.pipeline.findings import Findings, load_leaks
from dsir.pipeline.scored import ScoredShard, Segment
from dsir.pipeline.sketch_blocks import BlockCopies
from dsir.pipeline.threshold import Selection
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor, Progress, ordered
from dsir.runtime.ledger import JsonObject
from dsir.sampling import RowSample
from dsir.stores.url import AnyPath

log = Log(__name__)

FORMAT_VERSION = 1
LEAKS_LOG = "excluded.log"
COPIES_LOG = "duplicates.log"
ROWS_SHOWN = 10  # of each kind, in the report
_COPY_BYTES = 1 << 24


class Tally:
    """Counts the leaks or the copies of a selection, and keeps the first entries for the report."""

    def __init__(self) -> None:
        self.removed = 0
        self.remaining = 0
        self.removed_rows: list[JsonObject] = []
        self.remaining_rows: list[JsonObject] = []

    def add(self, other: "Tally") -> None:
        """Add the tally of later rows."""
        self.removed += other.removed
        self.remaining += other.remaining
        self.removed_rows = (self.removed_rows + other.removed_rows)[:ROWS_SHOWN]
        self.remaining_rows = (self.remaining_rows + other.remaining_rows)[:ROWS_SHOWN]

    def for_report(self) -> JsonObject:
        """Return the tally as report.json stores it."""
        counts = {"removed": self.removed, "remaining": self.remaining}
        return counts | {"removed_rows": self.removed_rows, "remaining_rows": self.remaining_rows}


def log_names(contamination: Contamination, dedupe: bool) -> list[str]:
    """Return the names of the logs that a run writes."""
    return [name for name, is_on in ((LEAKS_LOG, contamination.drops_rows), (COPIES_LOG, dedupe)) if is_on]


def write_logs(
    out: AnyPath,
    selection: Selection,
    contamination: Contamination,
    sources: Sequence[str],
    executor: Executor,
    earlier_sizes: Mapping[str, int],
) -> Mapping[str, Tally]:
    """Write the logs to `out`, and return a tally by each log's name.

    `sources` are the pool's paths. `earlier_sizes` is as for `write_log_pieces`.
    """
    entries = [
        _Entry(shard, segment, segment.findings, key)
        for shard in selection.pool.shards
        for segment in shard.segments
        if segment.findings
        for key in segment.findings.keys
    ]
    task = _LogTask(selection.draw, selection.cutoffs, contamination, list(map(without_surrogates, sources)))
    pieces = ordered(executor.map(task.run, entries, "Listing drops", brief=True, unit="row"))
    return write_log_pieces(out, log_names(contamination, selection.draw.dedupe), pieces, earlier_sizes)


def write_log_pieces(
    out: AnyPath,
    names: Sequence[str],
    pieces: Iterable[tuple[str, bytes, Tally]],
    earlier_sizes: Mapping[str, int],
) -> Mapping[str, Tally]:
    """Write the logs `names` to `out`, from pieces that each have a log's name, some lines, and their tally.

    The lines follow the first `earlier_sizes[name]` bytes of the log that is there. Returns the total tally
    by each log's name.
    """
    tallies = {LEAKS_LOG: Tally(), COPIES_LOG: Tally()}
    with ExitStack() as stack:
        files = {name: stack.enter_context(atomic_write(out / name)) for name in names}
        for name in files.keys() & earlier_sizes.keys():
            if (out / name).is_file():
                with (out / name).open("rb") as earlier:
                    for at in range(0, earlier_sizes[name], _COPY_BYTES):
                        files[name].write(earlier.read(min(earlier_sizes[name] - at, _COPY_BYTES)))
        for name, lines, tally in pieces:
            tallies[name].add(tally)
            if lines:
                files[name].write(lines)
    if rows := tallies[LEAKS_LOG].removed_rows:
        first = '{source}, row {row}: "{words}"'.format(**rows[0])
        log.info("Rows that hold an example are listed in %s. The first is %s", out / LEAKS_LOG, first)
    return tallies


def leak_details(contamination: Contamination, leaks: RowSample, k: int) -> JsonObject:
    """Return what a log says of leak `k`, besides where it is. `leaks` has the columns LEAK_COLUMNS."""
    index = int(leaks["index"][k])
    return {
        "reason": contamination.reason(index),
        "words": " ".join(leaks["words"][k].split()),
        "shared_with": contamination.origin(index, int(leaks["example"][k])),
    }


def copy_details(source: str, row: int) -> JsonObject:
    """Return what a log says of a copy, besides where it is, given the file and the row of its original."""
    return {"reason": "duplicate", "shared_with": {"source": source, "row": row}}


def log_lines(drops: Iterable[JsonObject]) -> bytes:
    """Return a log's line for each drop, which has its `source` and `row` and then its details."""
    header = {"format_version": FORMAT_VERSION}
    return b"".join(orjson.dumps(header | drop, option=orjson.OPT_APPEND_NEWLINE) for drop in drops)


class _Entry(NamedTuple):
    """One ledger entry of a segment's findings."""

    shard: ScoredShard
    segment: Segment
    findings: Findings
    key: str

    @property
    def size(self) -> int:
        return self.segment.documents

    @property
    def name(self) -> str:
        return self.shard.name


@dataclass(frozen=True)
class _LogTask:
    draw: Draw
    cutoffs: Sequence[Cutoff]
    contamination: Contamination
    sources: Sequence[str]

    def run(self, entry: _Entry, _: Progress) -> tuple[str, bytes, Tally]:
        """Return the name of the entry's log, its lines, and its tally."""
        segment = entry.segment
        if entry.key == entry.findings.leaks_key:
            name = LEAKS_LOG
            leaks = load_leaks(entry.findings.ledger, entry.key)
            indices = leaks["number"] - segment.first
            is_of_this_log = leaks["reason"] != KEPT

            def details(k: int) -> JsonObject:
                return leak_details(self.contamination, leaks, k)
        else:
            name = COPIES_LOG
            found = BlockCopies.load(entry.findings.ledger, entry.key)
            indices = found.numbers - segment.first
            is_of_this_log = np.full(len(indices), self.draw.dedupe)

            def details(k: int) -> JsonObject:
                return copy_details(self.sources[found.original_files[k]], int(found.original_rows[k]))

        scores = segment.scores()
        selected_by = self.draw.selected_by(scores, self.cutoffs)
        was_dropped = self.draw.drop_reasons(scores, self.cutoffs)[indices] != KEPT
        removed = np.flatnonzero(is_of_this_log & was_dropped).tolist()
        remaining = np.flatnonzero(selected_by[indices] != NOT_SELECTED).tolist()
        spans, rows = (column[indices].tolist() for column in segment.origins())
        char_ranges = {key: column[indices].tolist() for key, column in segment.char_ranges().items()}

        def described(k: int) -> JsonObject:
            origin = {"source": self.sources[entry.shard.files[spans[k]]], "row": rows[k]}
            return origin | {key: column[k] for key, column in char_ranges.items()} | details(k)

        tally = Tally()
        tally.removed = len(removed)
        tally.remaining = len(remaining)
        tally.removed_rows = list(map(described, removed[:ROWS_SHOWN]))
        tally.remaining_rows = list(map(described, remaining[:ROWS_SHOWN]))
        return name, log_lines(map(described, removed)), tally
