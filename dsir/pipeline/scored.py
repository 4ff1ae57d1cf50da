"""A scored pool: where the ledger has the scores of each segment of each shard, and how to read them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.filters.base import reason_code
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard
from dsir.pipeline.budget import UNITS
from dsir.pipeline.candidates import DocumentScores
from dsir.pipeline.cutoffs import ONE_GROUP
from dsir.pipeline.findings import Findings
from dsir.pipeline.groups import GroupCounter, GroupSizes
from dsir.pipeline.spooling import pool_priorities
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.simd.jit import Bytes, Integers


class SegmentEntry(NamedTuple):
    """A segment's entry in the ledger, without its arrays."""

    metadata: JsonObject
    key: str


@dataclass(frozen=True, slots=True)
class Segment:
    """The scores of one segment of a shard. Each method reads arrays from the ledger."""

    ledger: Ledger
    ledger_key: str
    first: int  # the number of its first document in the pool
    documents: int
    # Its rows, file by file: the index of a span of the shard, the first row's number in that file, and a
    # count.
    row_ranges: list[tuple[int, int, int]]
    array_names: frozenset[str]
    digest_before: int  # of the document before its first
    findings: Findings | None = None  # of the checks for leaks and copies
    exact_copies: tuple[Ledger, str] | None = None  # the entry that `number_copies` made

    def scores(self) -> DocumentScores:
        """Return its documents' scores, with the findings."""
        names = ["scores", "tokens", "bytes", "digests", *self.array_names & {"drop_reasons", "groups"}]
        arrays = dict(zip(names, self.ledger.arrays(self.ledger_key, *names), strict=True))
        numbers = np.arange(self.first, self.first + self.documents)
        copies = None
        if self.exact_copies:
            ledger, key = self.exact_copies
            (found,) = ledger.arrays(key, "copies")
            copies = np.zeros((2, self.documents), np.int64)
            copies[:, found[:, 0] - self.first] = found[:, 1:].T
        scores = DocumentScores(
            numbers=numbers,
            scores=arrays["scores"],
            tokens=arrays["tokens"].astype(np.int64),
            bytes=arrays["bytes"].astype(np.int64),
            digests=arrays["digests"],
            drop_reasons=arrays.get("drop_reasons"),
            copies=copies,
            groups=arrays.get("groups"),
        )
        return self.findings.applied_to(scores) if self.findings else scores

    def in_pool_sample(self, rate: float, seed: int) -> NDArray[np.bool_]:
        """Return whether each document is in the report's sample of the pool, which has this `rate`."""
        (text_digests,) = self.ledger.arrays(self.ledger_key, "digests")
        in_sample = pool_priorities(text_digests, self.digest_before, seed) < rate
        if "drop_reasons" in self.array_names:
            in_sample &= self.ledger.arrays(self.ledger_key, "drop_reasons")[0] != reason_code("where")
        return in_sample

    def leak_reasons(self) -> Bytes:
        """Return each document's drop reason from `ScoringJob.contamination`, which the job must have had."""
        return self.ledger.arrays(self.ledger_key, "leak_reasons")[0]

    def origins(self) -> tuple[Integers, Integers]:
        """Return the index of each document's span, and the number of its row in that span's file."""
        spans = np.concatenate([np.full(count, span) for span, _, count in self.row_ranges])
        rows = np.concatenate([np.arange(first, first + count) for _, first, count in self.row_ranges])
        at = self.row_indices()
        return spans[at], rows[at]

    def char_ranges(self) -> dict[str, Integers]:
        """Return each chunk's `start` and `end` in its row, or nothing if the documents are whole rows."""
        if "start" not in self.array_names:
            return {}
        starts, ends = self._integers("start", "end")
        return {"start": starts, "end": ends}

    def row_locations(self) -> list[Integers]:
        """Return the offset and the size of each document's row, by which a format fetches the row again."""
        return self._integers("row_offsets", "row_sizes")

    def output_sizes(self) -> Integers:
        """Return about how many bytes each document takes when it is written, with its row's other fields."""
        row_sizes, text_sizes = self._integers("row_sizes", "bytes")
        if "start" not in self.array_names:
            return row_sizes
        rows = self.row_indices()
        other_fields: Integers = row_sizes - np.bincount(rows, text_sizes).astype(np.int64)[rows]
        return text_sizes + np.maximum(other_fields, 1)

    def row_indices(self) -> Integers:
        """Return the index of each document's row among the segment's rows."""
        if "start" not in self.array_names:
            return np.arange(self.documents)
        rows: Integers = np.cumsum(self._integers("start")[0] == 0) - 1
        return rows

    def _integers(self, *names: str) -> list[Integers]:
        return [array.astype(np.int64) for array in self.ledger.arrays(self.ledger_key, *names)]


@dataclass(frozen=True, slots=True)
class ScoredShard:
    """A shard, and the scores of all or some of its segments."""

    shard: Shard
    segments: list[Segment]
    files: list[int]  # for each span, the index of its file in the pool
    share: float = 1.0  # of the shard, that the segments cover

    @property
    def size(self) -> int:
        return int(self.shard.size * self.share)

    @property
    def name(self) -> str:
        return self.shard.name


@dataclass
class ScoredPool:
    """Where a pool's scores are in the ledger, and the pool's totals."""

    shards: list[ScoredShard] = field(default_factory=list)  # those that have documents
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(UNITS, 0))
    skipped: SkippedRecords = field(default_factory=SkippedRecords)
    reused: int = 0  # documents whose scores were in a ledger already
    unmatched: int = 0  # documents that fail --where; they count as empty in `totals`
    _groups: GroupCounter = field(default_factory=GroupCounter)
    _rows_so_far: Counter[str] = field(default_factory=Counter)  # of the last file
    _last_digest: int = 0

    def add(self, shard: Shard, files: list[int], ledger: Ledger, entries: list[SegmentEntry]) -> None:
        """Add the next shard. Its documents get their numbers here, once all earlier ones are counted."""
        segments = []
        for metadata, key in entries:
            row_ranges = []
            for span, count in metadata["row_counts"]:
                path = shard.spans[span].file.path
                row_ranges.append((span, self._rows_so_far[path], count))
                self._rows_so_far[path] += count
            if metadata["documents"]:
                names = _shared_set(*metadata["arrays"])
                first = self.totals["documents"]
                segments.append(
                    Segment(ledger, key, first, metadata["documents"], row_ranges, names, self._last_digest)
                )
                self._last_digest = metadata["last_digest"]
            self.skipped.add(SkippedRecords(**metadata["skipped"]))
            self.unmatched += metadata["unmatched"]
            self._groups.add(metadata["groups"])
            for unit in UNITS:
                self.totals[unit] += metadata[unit]
        last_path = shard.spans[-1].file.path
        self._rows_so_far = Counter({last_path: self._rows_so_far[last_path]})
        if segments:
            self.shards.append(ScoredShard(shard, segments, files))

    @property
    def matching_totals(self) -> dict[str, int]:
        """The totals without the documents that fail --where."""
        return self.totals | {"documents": self.totals["documents"] - self.unmatched}

    def group_sizes(self) -> GroupSizes:
        """Return the groups of --per, or else all documents that meet --where as one group."""
        if self._groups.entries:
            return self._groups.sizes()
        return GroupSizes(ONE_GROUP, [""], np.array([[self.matching_totals[unit] for unit in UNITS]]))

    @property
    def segments(self) -> list[Segment]:
        return [segment for shard in self.shards for segment in shard.segments]

    @property
    def segment_keys(self) -> list[str]:
        return [segment.ledger_key for segment in self.segments]

    def with_segments(self, change: Callable[[Segment], Segment]) -> "ScoredPool":
        """Return the pool with what `change` gives in place of each segment."""
        shards = [replace(shard, segments=list(map(change, shard.segments))) for shard in self.shards]
        return replace(self, shards=shards)

    def for_manifest(self) -> JsonObject:
        """Return what a manifest says of the pool."""
        summary: JsonObject = {unit: {"read": total} for unit, total in self.totals.items()}
        summary["documents"]["skipped"] = self.skipped.count
        return summary | self.skipped.for_manifest()


@cache
def _shared_set(*names: str) -> frozenset[str]:
    """Return one set object for all segments, of which a run may hold a million."""
    return frozenset(names)
