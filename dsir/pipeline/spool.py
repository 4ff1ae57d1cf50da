"""The spool: the candidates' records, kept as they are checked, so that writing need not unpack a file again.

A segment's spool file is a series of blocks. Each is a line of JSON, the ids of its rows, and its records:
lines of JSON with their sizes, or an Arrow stream.
"""

import json
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.io.files import IN_MEMORY, File
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader
from dsir.io.rows import Records
from dsir.io.spills import SpillFolder
from dsir.io.tables import TableRecords
from dsir.runtime.atomic import atomic_write
from dsir.runtime.ledger import digest
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

MAX_SHARE = 1 / 3  # of the pool; more candidates would take much disk, and save little of the run's time

SpooledBlock = tuple[Integers, Records]  # the rows' ids, which rise through a segment, and their records


def is_decoded(file: File) -> bool:
    """Return whether fetching some of a file's rows takes decoding the others too."""
    return file.format not in ("jsonl", IN_MEMORY) or bool(file.compression)


@dataclass(frozen=True)
class Spool:
    """The spool files of one round of checks, which `key` stands for. They replace an earlier round's."""

    spills: SpillFolder
    key: str

    def write(self, segment_key: str, blocks: Iterable[SpooledBlock]) -> Generator[SpooledBlock, None, None]:
        """Yield the blocks, and keep them once the last has been yielded."""
        path = self._path(segment_key)
        with atomic_write(path) as file:
            for ids, records in blocks:
                _write_block(file, ids, records)
                yield ids, records
        self.spills.ledger.put_written(self._entry_key(segment_key), [path], {})

    def has(self, segment_key: str) -> bool:
        return (
            self.spills.ledger.load_written(self._entry_key(segment_key), [self._path(segment_key)])
            is not None
        )

    def read(self, segment_key: str, ids: Integers, reader: Reader) -> Generator[SpooledBlock, None, None]:
        """Yield the rows that have these ids, in the blocks that they were written in."""
        with self._path(segment_key).open("rb") as file:
            while header := file.readline():
                block_ids, records = _read_block(file, header, reader)
                rows = np.flatnonzero(ids[np.searchsorted(ids, block_ids) % len(ids)] == block_ids)
                if len(rows):
                    yield block_ids[rows], records if len(rows) == len(records) else records.take(rows)

    def _path(self, segment_key: str) -> AnyPath:
        return self.spills.folder / digest("spool", segment_key)

    def _entry_key(self, segment_key: str) -> str:
        return digest("spool", self.key, str(self._path(segment_key)))


def _write_block(file: BinaryIO, ids: Integers, records: Records) -> None:
    header: dict[str, object] = {"rows": len(ids)}
    if isinstance(records, TableRecords):
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, records.batch.schema) as writer:
            writer.write_batch(records.batch)
        payload = memoryview(stream.getvalue())
        header |= {"source": records.source, "unread_bytes": records.unread_bytes}
        arrays = [ids]
    else:
        lines = records.lines()
        payload = lines.joined
        header["columns"] = list(records.header) if isinstance(records, LineRecords) else []
        arrays = [ids, lines.sizes]
    file.write(json.dumps(header | {"bytes": len(payload)}).encode() + b"\n")
    file.write(np.array(arrays, "<i8").tobytes())
    file.write(payload)


def _read_block(file: BinaryIO, header_line: bytes, reader: Reader) -> SpooledBlock:
    header = json.loads(header_line)
    ids = np.frombuffer(file.read(8 * header["rows"]), "<i8")
    if "source" in header:
        batch = pa.ipc.open_stream(file.read(header["bytes"])).read_next_batch()
        return ids, TableRecords(batch, reader, header["source"], header["unread_bytes"])
    sizes = np.frombuffer(file.read(8 * header["rows"]), "<i8")
    lines = Batch.from_sizes([memoryview(file.read(header["bytes"]))], sizes)
    return ids, LineRecords(lines, reader, tuple(header["columns"]))
