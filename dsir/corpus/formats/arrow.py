"""Arrow files and streams, and the tables of a Hugging Face loader. A place is about an offset in memory."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dsir.corpus import stream
from dsir.corpus.formats.decoded import Block, Decoded
from dsir.corpus.hub import Dataset
from dsir.corpus.stored import Damaged
from dsir.corpus.table import Table, workable

_MAGIC = b"ARROW1"
_FEATHER_1_MAGIC = b"FEA1"


class Arrow(Decoded):
    def blocks(self) -> Iterator[Block]:
        batches, place, line = self._batches(), 0, 1
        while True:
            try:
                with self.stored.reading():
                    if (batch := next(batches, None)) is None:
                        return
                    batch.validate(full=True)  # nothing else checks offsets, which Arrow's kernels trust
                    batch = workable(batch)
            except Damaged as damage:
                yield self.lost(place + 1, line, damage)
                return
            self.stored.passed(place if self.stored.file.format == "dataset" else None)
            width = batch.nbytes // max(batch.num_rows, 1) + 1
            for first in range(0, batch.num_rows, step := stream.BLOCK_BYTES // width + 1):
                table = Table(batch.slice(first, step), self.reader, self.stored.file.name)
                rows, lines = np.arange(len(table)), range(line, line + len(table))
                yield Block(table, place + width * rows, line + rows, place + width * len(table), lines)
                place, line = place + width * len(table), lines.stop

    def _batches(self) -> Iterator[pa.RecordBatch]:
        file, raw = self.stored.file, self.stored.raw
        if file.format == "dataset" and file.dataset:
            for table in Dataset.parse(file.dataset).streamed(file):
                yield from table.combine_chunks().to_batches()
            return
        magic = raw.read(len(_MAGIC))
        raw.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        if magic.startswith(_FEATHER_1_MAGIC):  # which has no batches, so it is read whole
            from pyarrow import feather

            yield from feather.read_table(raw, use_threads=False).to_batches()
            return
        if magic == _MAGIC:
            whole = pa.ipc.open_file(raw, options=options)
            yield from map(whole.get_batch, range(whole.num_record_batches))
            return
        while True:  # streams may be joined, and anything else after one is damage
            yield from pa.ipc.open_stream(raw, options=options)
            if raw.tell() >= file.size:
                return
