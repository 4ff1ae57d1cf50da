"""The spool: the records that could still be selected, so that no file need be unpacked or downloaded again.

A segment's spool file is a series of blocks. Each is a line of JSON, the indices of its rows in the segment,
and its records: lines of JSON with their sizes, or an Arrow stream.

A spool can always be made again from the pool. So it has checksums, and is not flushed to the disk.
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32

from dsir.batch import Batch, padded
from dsir.errors import DsirError
from dsir.io.files import IN_MEMORY, File
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader
from dsir.io.rows import Records
from dsir.io.shards import Shard
from dsir.io.tables import TableRecords, with_used_dictionaries
from dsir.runtime.atomic import atomic_write
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.sampling import is_among
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

_ROOM = 2  # times a spool's size must be free, since the output may go to the same disk

SpooledBlock = tuple[Integers, Records]  # the rising indices of some rows of a segment, and their records


def needs_spool(file: File) -> bool:
    """Return whether fetching some of a file's rows takes decoding or downloading the others too."""
    return file.format != IN_MEMORY and (file.format != "jsonl" or bool(file.compression) or file.remote)


def is_spooled(shard: Shard) -> bool:
    """Return whether a shard's rows go into the spool, as they do if any of its files needs one."""
    return any(needs_spool(span.file) for span in shard.spans)


@dataclass(frozen=True)
class Spool:
    """The spool files in `folder`. Each is known by its segment's ledger key."""

    folder: AnyPath

    @property
    def ledger(self) -> Ledger:
        """The entries that say which rows the files hold."""
        return Ledger(self.folder, durable=False)

    def has_room(self, size: float) -> bool:
        """Return whether the disk can take a spool of `size` bytes, counting what is there already."""
        if not isinstance(self.folder, Path):
            return True
        existing = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        written = sum(path.stat().st_size for path in self.folder.glob("*"))
        return shutil.disk_usage(existing).free + written >= _ROOM * size

    @contextmanager
    def writing(self, segment_key: str) -> Iterator[Callable[[Integers, Records], None]]:
        """Give a function that appends a block to a segment's file. The file replaces any earlier one."""
        path = self._path(segment_key)
        all_rows = [np.empty(0, np.int64)]

        def add(rows: Integers, records: Records) -> None:
            _write_block(file, rows, records)
            all_rows.append(rows)

        self.remove([segment_key])
        try:
            with atomic_write(path, durable=False) as file:
                yield add
            self.ledger.put_written(segment_key, [path], {}, rows=np.concatenate(all_rows))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise DsirError(
                f"{error.filename or path}: {error.strerror}, while keeping the rows that may be selected.\n"
                "Free some space and run the same command again, or give a --work-dir on a larger disk."
            ) from error

    def holds(self, segment_key: str, rows: Integers) -> bool:
        """Return whether a segment's file has all of these rows."""
        entry = self.ledger.load_written(segment_key, [self._path(segment_key)])
        return entry is not None and bool(np.isin(rows, entry[1]["rows"]).all())

    def read(self, segment_key: str, rows: Integers, reader: Reader) -> Generator[SpooledBlock, None, None]:
        """Yield these rows, which the file must hold, in the blocks that they were written in."""
        path = self._path(segment_key)
        left = len(rows)
        with path.open("rb") as file:
            while left:
                try:
                    block = _read_block(file, rows, reader)
                except (ValueError, KeyError, TypeError):
                    self.remove([segment_key])
                    raise DsirError(f"The work file {path} is damaged. Run again to redo it.") from None
                if block:
                    left -= len(block[0])
                    yield block

    def remove(self, segment_keys: Sequence[str]) -> None:
        """Remove some segments' files, if they exist."""
        for key in segment_keys:
            self.ledger.drop(key)
            self._path(key).unlink(missing_ok=True)

    def _path(self, segment_key: str) -> AnyPath:
        return self.folder / digest("spool", segment_key)


def _write_block(file: BinaryIO, rows: Integers, records: Records) -> None:
    header: JsonObject = {"rows": len(rows)}
    sizes = np.zeros(len(rows), np.int64)
    if isinstance(records, TableRecords):
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, records.batch.schema) as writer:
            writer.write_batch(with_used_dictionaries(records.batch))
        payload = memoryview(stream.getvalue())
        header["table"] = [records.source, records.unread_bytes, records.is_partial]
    else:
        lines = records.lines()
        payload = lines.joined
        sizes = lines.sizes
        header["columns"] = list(records.header) if isinstance(records, LineRecords) else []
    index = np.array([rows, sizes], "<i8").tobytes()
    header |= {"bytes": len(payload), "checksums": [crc32(index), crc32(payload)]}
    file.write(json.dumps(header).encode() + b"\n" + index)
    file.write(payload)


def _read_block(file: Any, wanted: Integers, reader: Reader) -> SpooledBlock | None:
    """Return the `wanted` rows of the next block, if it has any. Raises ValueError if it is damaged."""
    header = json.loads(file.readline())
    index = file.read(16 * header["rows"])
    if crc32(index) != header["checksums"][0]:
        raise ValueError("a wrong checksum")
    rows, sizes = np.frombuffer(index, "<i8").reshape(2, -1)
    at = np.flatnonzero(is_among(rows, wanted))
    if not len(at):
        file.seek(header["bytes"], os.SEEK_CUR)
        return None
    data = padded(header["bytes"])
    payload = data.data[: header["bytes"]]
    if file.readinto(payload) != len(payload) or crc32(payload) != header["checksums"][1]:
        raise ValueError("a wrong checksum")
    records: Records
    if "table" in header:
        records = TableRecords(
            pa.ipc.open_stream(pa.py_buffer(payload)).read_next_batch(), reader, *header["table"]
        )
    else:
        records = LineRecords(Batch(data, np.append(0, np.cumsum(sizes))), reader, tuple(header["columns"]))
    return rows[at], records if len(at) == len(rows) else records.take(at)
