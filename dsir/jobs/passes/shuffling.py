"""Holding rows on disk between their shard and their output part, and shuffling them there.

Each row has a `place`, whose whole part is the number of its part. A shard's rows go to an Arrow file in
sorted runs. A part is then its stretch of every run, sorted once more. Where there are many parts, a group
of them gathers its stretch first, which bounds how often a run is visited.
"""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dsir.runtime.executor import Executor, Tick, in_order
from dsir.runtime.files import atomic
from dsir.runtime.ledger import Ledger, digest

PART_BYTES = 128 << 20  # before compression
RUN_BYTES = 16 << 20
MOST_GROUPS = 256

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Part:
    number: int
    paths: tuple[Path, ...]  # its data, and any index
    size: int  # about


@dataclass(frozen=True)
class Spills:
    """A run's files between passes."""

    folder: Path
    ledger: Ledger
    run: str = ""

    @classmethod
    def of(cls, work: Path, out: Path, run: str) -> "Spills":
        return cls(
            work / "spills" / digest(os.fspath(out.resolve())), Ledger(work), run
        )  # runs may share `work`

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class _Group:
    parts: Sequence[Part]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def spill(path: Path, batches: Batches) -> None:
    """As a stream, whose batches may each have dictionaries of their own."""
    with atomic(path) as file:
        writer = None
        for batch in batches:
            writer = writer or pa.ipc.new_stream(file, batch.schema)
            writer.write_batch(batch)
        if writer:
            writer.close()


def spilled(files: Sequence[Path], tick: Tick) -> Iterator[pa.RecordBatch]:
    for path in files:
        with pa.memory_map(bytes(path)) as file:
            for batch in pa.ipc.open_stream(file) if file.size() else ():
                yield batch
                tick(0)


def sorted_runs(batches: Batches) -> Iterator[pa.RecordBatch]:
    waiting: list[pa.RecordBatch] = []
    held = 0
    for batch in batches:
        waiting.append(batch)
        if (held := held + batch.nbytes) >= RUN_BYTES:
            yield pa.concat_batches(waiting).sort_by("place")
            waiting, held = [], 0
    if waiting:
        yield pa.concat_batches(waiting).sort_by("place")


def deal(
    spills: Spills,
    files: Sequence[Path],
    parts: Sequence[Part],
    write: Callable[[Part, Batches], None],
    executor: Executor,
) -> None:
    """Write each part from files of sorted runs."""
    each = math.ceil(len(parts) / MOST_GROUPS) or 1
    groups = [_Group(parts[at : at + each]) for at in range(0, len(parts), each)]
    inputs = digest(spills.run, [file.name for file in files])
    in_order(executor.map(partial(_write_group, spills, files, inputs, write), groups, "Shuffling"))


def _write_group(
    spills: Spills,
    files: Sequence[Path],
    inputs: str,
    write: Callable[[Part, Batches], None],
    group: _Group,
    tick: Tick,
) -> None:
    keys = {part: digest("shuffled", inputs, part.number) for part in group.parts}
    parts = [part for part in group.parts if not spills.ledger.load_written(keys[part], part.paths)]
    gathered = spills.folder / keys[group.parts[0]]
    if len(parts) > 1:
        spill(gathered, sorted_runs(_stretch(files, parts, tick)))
        files = [gathered]
    for part in parts:
        write(part, _in_order(part, _stretch(files, [part], tick)))
        spills.ledger.put_written(keys[part], part.paths, {})
        tick(part.size)
    gathered.unlink(missing_ok=True)


def _stretch(files: Sequence[Path], parts: Sequence[Part], tick: Tick) -> Iterator[pa.RecordBatch]:
    """From the first of the parts to the last; copied, so that no file stays mapped."""
    for run in spilled(files, tick):
        start, stop = np.searchsorted(run["place"].to_numpy(), [parts[0].number, parts[-1].number + 1])
        yield run.take(np.arange(start, stop))


def _in_order(part: Part, batches: Batches) -> Iterator[pa.RecordBatch]:
    """Slice by slice of the places, so that the part is in memory only once."""
    runs = list(sorted_runs(batches))
    edges = np.linspace(part.number, part.number + 1, 8 * len(runs) + 1)
    bounds = [np.searchsorted(run["place"].to_numpy(), edges).tolist() for run in runs]
    for k in range(len(edges) - 1):
        pieces = [run[its[k] : its[k + 1]] for run, its in zip(runs, bounds, strict=True)]
        yield pa.concat_batches(pieces).sort_by("place")
