"""Holding rows on disk between their shard and their output part, and shuffling them there.

Each row has a `place`, whose whole part is the number of its part. The parts are in at most MOST_GROUPS
groups. A shard's rows go to a file in sorted runs, each cut into an Arrow stream for each group, with the
cuts listed at the end of the file. So a group reads its own rows alone, in a store too. It deals them once
more if it has several parts.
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

from dsir.runtime.atomic import atomic_write, remove_folder, scratch_file
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import Ledger, digest
from dsir.stores.url import AnyPath

PART_BYTES = 128 << 20  # before compression
RUN_BYTES = 16 << 20
MOST_GROUPS = 256

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Part:
    number: int
    paths: tuple[AnyPath, ...]  # its data, and any index
    size: int  # about


@dataclass(frozen=True)
class SpillFolder:
    """A run's files between passes."""

    folder: AnyPath
    ledger: Ledger
    run: str = ""

    @classmethod
    def of(cls, work: AnyPath, out: AnyPath, run: str) -> "SpillFolder":
        return cls(work / "spills" / digest(str(out.resolve())), Ledger(work), run)  # runs may share `work`

    def clear(self) -> None:
        remove_folder(self.folder)


@dataclass(frozen=True)
class _Group:
    number: int
    parts: Sequence[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def name(self) -> str:
        return str(self.parts[0].paths[0])


def write_spill(path: AnyPath, batches: Batches) -> None:
    """In order."""
    with atomic_write(path) as file:
        _write_stream(file, batches)


def read_spills(files: Sequence[AnyPath], progress: Progress) -> Iterator[pa.RecordBatch]:
    for path in files:
        with path.open("rb") as file:
            for batch in pa.ipc.open_stream(file) if file.read(1) and not file.seek(0) else ():
                yield batch
                progress(0)


def write_shuffled_spill(path: AnyPath, batches: Batches, parts: int) -> None:
    with atomic_write(path) as file:
        _write_runs(file, batches, range(0, parts + _each(parts), _each(parts)))


def _each(parts: int) -> int:
    return math.ceil(parts / MOST_GROUPS)


def _write_stream(file: BinaryIO, batches: Batches) -> None:
    """In a stream, each batch may have dictionaries of its own."""
    writer = None
    for batch in batches:
        writer = writer or pa.ipc.new_stream(file, batch.schema)
        writer.write_batch(batch)
    if writer:
        writer.close()


def _write_runs(file: BinaryIO, batches: Batches, edges: Sequence[int]) -> None:
    """After the runs come the offsets of each one's cuts, and then how many runs and cuts there are."""
    offsets = []
    for run in sorted_runs(batches):
        offsets.append(file.tell())
        for start, stop in pairwise(np.searchsorted(run["shuffle_key"].to_numpy(), edges).tolist()):
            _write_stream(file, [run[start:stop]] if start < stop else [])
            offsets.append(file.tell())
    file.write(np.array([*offsets, len(offsets) // len(edges), len(edges)], "<i8").tobytes())


def _read_runs(file: BinaryIO, piece: int, progress: Progress) -> Iterator[pa.RecordBatch]:
    end = file.seek(-16, os.SEEK_END)
    runs, cuts = np.frombuffer(file.read(16), "<i8").tolist()
    file.seek(end - 8 * runs * cuts)
    offsets = np.frombuffer(file.read(8 * runs * cuts), "<i8").reshape(runs, cuts)
    for start, stop in offsets[:, piece : piece + 2].tolist():
        if start < stop:
            file.seek(start)
            yield from pa.ipc.open_stream(file.read(stop - start))
        progress(0)


def sorted_runs(batches: Batches) -> Iterator[pa.RecordBatch]:
    waiting: list[pa.RecordBatch] = []
    held = 0
    for batch in batches:
        waiting.append(batch)
        if (held := held + batch.nbytes) >= RUN_BYTES:
            yield pa.concat_batches(waiting).sort_by("shuffle_key")
            waiting, held = [], 0
    if waiting:
        yield pa.concat_batches(waiting).sort_by("shuffle_key")


def write_shuffled_parts(
    spills: SpillFolder,
    files: Sequence[AnyPath],
    parts: Sequence[Part],
    count: int,
    write: Callable[[Part, Batches], None],
    executor: Executor,
) -> None:
    """Write each part from files that were shuffled for `count` parts."""
    groups = [_Group(k, list(its)) for k, its in groupby(parts, lambda part: part.number // _each(count))]
    inputs = digest(spills.run, [file.name for file in files])
    in_order(executor.map(partial(_write_group, spills, files, inputs, write), groups, "Shuffling"))


def _write_group(
    spills: SpillFolder,
    files: Sequence[AnyPath],
    inputs: str,
    write: Callable[[Part, Batches], None],
    group: _Group,
    progress: Progress,
) -> None:
    def rows() -> Iterator[pa.RecordBatch]:
        for path in files:
            with path.open("rb") as file:
                yield from _read_runs(file, group.number, progress)

    keys = {part: digest("shuffled", inputs, part.number) for part in group.parts}
    left = [part for part in group.parts if not spills.ledger.load_written(keys[part], part.paths)]
    first, last = group.parts[0].number, group.parts[-1].number
    with scratch_file(spills.folder) as gathered:
        if left and first < last:
            _write_runs(gathered, rows(), range(first, last + 2))
        for part in left:
            write(
                part,
                _in_order(
                    part, _read_runs(gathered, part.number - first, progress) if first < last else rows()
                ),
            )
            spills.ledger.put_written(keys[part], part.paths, {})
            progress(part.size)


def _in_order(part: Part, batches: Batches) -> Iterator[pa.RecordBatch]:
    """Slice by slice of the places, so that the part is in memory only once."""
    runs = list(sorted_runs(batches))
    edges = np.linspace(part.number, part.number + 1, 8 * len(runs) + 1)
    bounds = [np.searchsorted(run["shuffle_key"].to_numpy(), edges).tolist() for run in runs]
    for k in range(len(edges) - 1):
        pieces = [run[its[k] : its[k + 1]] for run, its in zip(runs, bounds, strict=True)]
        yield pa.concat_batches(pieces).sort_by("shuffle_key")
