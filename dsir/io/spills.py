"""Spill files, which hold records on disk between their shard and their output part, and shuffle them there.

A plain spill is one Arrow stream. To shuffle, each record has a `shuffle_key`, whose integer part is the
number of its output part, and the parts form at most MAX_GROUPS groups. A shuffled spill is a series of
sorted runs, each cut into an Arrow stream for every group, with the offsets at the end of the file. So a
group reads only its own records, in a store too. A group of several parts spills them once more, cut by part.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from dsir.io.shards import group_by_size
from dsir.runtime.atomic import atomic_write, remove_folder, scratch_file
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.stores.url import AnyPath

PART_BYTES = 128 << 20  # before compression
RUN_BYTES = 16 << 20
MAX_GROUPS = 256
_MIN_SHUFFLED_ROWS = 32  # for each part on average, so that chance leaves no part empty

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Part:
    """One numbered file of a command's output."""

    number: int
    paths: tuple[AnyPath, ...]  # the data file, and the index file if there is one
    size: int  # estimated bytes
    rows: int = 0  # estimated too


@dataclass(frozen=True)
class SpillFolder:
    """The folder of a run's spill files, and the ledger that records which are finished."""

    folder: AnyPath
    ledger: Ledger
    run: str = ""  # the digest of the run's settings and inputs

    @classmethod
    def of(cls, work: AnyPath, out: AnyPath, run: str) -> "SpillFolder":
        """Return the folder for the run that writes to `out`. Several runs may share the folder `work`."""
        return cls(work / "spills" / digest(str(out.resolve())), Ledger(work), run)

    def clear(self) -> None:
        remove_folder(self.folder)


@dataclass(frozen=True)
class _PartGroup:
    """Consecutive parts that one task writes."""

    number: int
    parts: Sequence[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def name(self) -> str:
        return str(self.parts[0].paths[0])


def shuffled_part_count(rows: float, size: float, part_bytes: int) -> int:
    """Return into how many parts to shuffle some `rows` of this total `size`."""
    return max(min(math.ceil(size / part_bytes), int(rows) // _MIN_SHUFFLED_ROWS), 1)


def write_spill(path: AnyPath, batches: Batches) -> None:
    """Write `batches` to a plain spill, which keeps their order."""
    with atomic_write(path) as file:
        _write_stream(file, batches)


def read_spills(files: Sequence[AnyPath], progress: Progress) -> Iterator[pa.RecordBatch]:
    """Yield the batches of the plain spills `files`, in order."""
    for path in files:
        with path.open("rb") as file:
            if file.read(1):  # a spill of no batches is empty, without even a schema
                file.seek(0)
                for batch in pa.ipc.open_stream(file):
                    yield batch
                    progress(0)


def write_shuffled_spill(path: AnyPath, batches: Batches, parts: int) -> None:
    """Write `batches` to a shuffled spill, for an output of this many `parts`."""
    step = _parts_per_group(parts)
    with atomic_write(path) as file:
        _write_runs(file, batches, range(0, parts + step, step))


def write_shuffled_parts(
    spills: SpillFolder,
    files: Sequence[AnyPath],
    parts: Sequence[Part],
    count: int,
    write: Callable[[Part, Batches], None],
    executor: Executor,
) -> None:
    """Call `write` with each of `parts` and its sorted records, from `files` shuffled for `count` parts."""
    by_group = groupby(parts, lambda part: part.number // _parts_per_group(count))
    groups = [_PartGroup(number, list(members)) for number, members in by_group]
    inputs_key = digest(spills.run, [file.name for file in files])
    in_order(executor.map(partial(_write_group, spills, files, inputs_key, write), groups, "Shuffling"))


def _write_group(
    spills: SpillFolder,
    files: Sequence[AnyPath],
    inputs_key: str,
    write: Callable[[Part, Batches], None],
    group: _PartGroup,
    progress: Progress,
) -> None:
    def group_batches() -> Iterator[pa.RecordBatch]:
        for path in files:
            with path.open("rb") as file:
                yield from _read_runs(file, group.number, progress)

    keys = {part: digest("shuffled", inputs_key, part.number) for part in group.parts}
    unwritten = [part for part in group.parts if not spills.ledger.load_written(keys[part], part.paths)]
    first = group.parts[0].number
    last = group.parts[-1].number
    with scratch_file(spills.folder) as by_part:
        if unwritten and first < last:
            _write_runs(by_part, group_batches(), range(first, last + 2))
        for part in unwritten:
            batches = _read_runs(by_part, part.number - first, progress) if first < last else group_batches()
            write(part, _sort_part(part, batches))
            spills.ledger.put_written(keys[part], part.paths, {})
            progress(part.size)


def _sort_part(part: Part, batches: Batches) -> Iterator[pa.RecordBatch]:
    """Sort a part's records, one narrow range of keys at a time, so that the part is in memory only once."""
    runs = list(_sorted_runs(batches))
    edges = np.linspace(part.number, part.number + 1, 8 * len(runs) + 1)
    for slices in zip(*(_cut_run(run, edges) for run in runs), strict=True):
        yield _sort_by_key(slices)


def _write_runs(file: BinaryIO, batches: Batches, edges: Sequence[int]) -> None:
    """Write sorted runs cut at the keys `edges`, then the cuts' offsets and the counts of runs and edges."""
    offsets = []
    for run in _sorted_runs(batches):
        offsets.append(file.tell())
        for batch in _cut_run(run, edges):
            _write_stream(file, [batch] if len(batch) else [])
            offsets.append(file.tell())
    file.write(np.array([*offsets, len(offsets) // len(edges), len(edges)], "<i8").tobytes())


def _read_runs(file: BinaryIO, index: int, progress: Progress) -> Iterator[pa.RecordBatch]:
    """Yield each run's records between the edge `index` and the next, from a file of `_write_runs`."""
    end = file.seek(-16, os.SEEK_END)
    runs, edges = np.frombuffer(file.read(16), "<i8").tolist()
    file.seek(end - 8 * runs * edges)
    offsets = np.frombuffer(file.read(8 * runs * edges), "<i8").reshape(runs, edges)
    for start, stop in offsets[:, index : index + 2].tolist():
        if start < stop:
            file.seek(start)
            yield from pa.ipc.open_stream(file.read(stop - start))
        progress(0)


def _write_stream(file: BinaryIO, batches: Batches) -> None:
    """Write Arrow's stream format, in which each batch may have dictionaries of its own."""
    writer = None
    for batch in batches:
        writer = writer or pa.ipc.new_stream(file, batch.schema)
        writer.write_batch(batch)
    if writer:
        writer.close()


def _sorted_runs(batches: Batches) -> Iterator[pa.RecordBatch]:
    return map(_sort_by_key, group_by_size(batches, lambda batch: batch.nbytes, RUN_BYTES))


def _sort_by_key(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(batches).sort_by("shuffle_key")


def _cut_run(run: pa.RecordBatch, edges: ArrayLike) -> Iterator[pa.RecordBatch]:
    cuts = np.searchsorted(run["shuffle_key"].to_numpy(), edges).tolist()
    return (run[start:stop] for start, stop in pairwise(cuts))


def _parts_per_group(parts: int) -> int:
    return math.ceil(parts / MAX_GROUPS)
