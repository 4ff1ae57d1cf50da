"""One pass forward through a file, in blocks of whole lines."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from typing import Self, cast

import numpy as np
from xopen import xopen

from dsir.batch import Batch, padded
from dsir.compiled.jit import Bytes, Integers
from dsir.corpus.shards import Span
from dsir.errors import DsirError

BLOCK_BYTES = 2 << 20
LONGEST_LINE = 256 << 20
_SHORT_GAP = 16 << 10  # reading through this much costs no more than a seek
_NEWLINE = ord("\n")


class Stream:
    """A span's file, unpacked. Calls must ask for ever later places, since a compressed file cannot rewind.

    `tick` hears of each stored byte that is passed.
    """

    def __init__(self, span: Span, tick: Callable[[int], None] = lambda _: None) -> None:
        self.file = span.file
        self.exhausted = False
        self._position = 0
        self._tick, self._ticked = tick, span.start

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._stored = stack.enter_context(open(self.file.path, "rb"))
            self._refuse_change()
            with self._reading():
                unpacked = xopen(self._stored, "rb", threads=0, format=self.file.compression)
            self._data = cast(BufferedReader, stack.enter_context(unpacked))
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def blocks(self, start: int, stop: int | None) -> Iterator[tuple[int, Bytes, int]]:
        """The lines that begin in `[start, stop)`, as (offset, padded buffer, size), ending in newlines."""
        if self._position < start:
            self._seek(start - 1)
            while self._read_line(BLOCK_BYTES)[-1:] not in (b"\n", b""):
                if stop is not None and self._position > stop + LONGEST_LINE:
                    raise self._too_long(start - 1)
        while not self.exhausted and (stop is None or self._position < stop):
            offset = self._position
            wanted = BLOCK_BYTES if stop is None else min(BLOCK_BYTES, stop - offset)
            block = padded(wanted + _SHORT_GAP)
            size = self._read_into(block[:wanted])
            if size and block[size - 1] != _NEWLINE:
                rest = self._read_line(LONGEST_LINE)
                if not rest.endswith(b"\n"):
                    if len(rest) == LONGEST_LINE:
                        raise self._too_long(offset + size)
                    rest += b"\n"
                if len(rest) > _SHORT_GAP:
                    block, head = padded(size + len(rest)), block
                    block[:size] = head[:size]
                block.data[size : size + len(rest)] = rest
                size += len(rest)
            if size:
                yield offset, block, size

    def lines(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Batch]]:
        """Known lines, newline included, a block at a time, with which of them the block holds."""
        gaps = np.diff(starts, prepend=0) - np.append(0, sizes[:-1])
        jumps = gaps > _SHORT_GAP
        # Where each line would end in one endless buffer that leaves out the long gaps.
        ends = np.cumsum(np.where(jumps, 0, gaps) + sizes)
        first = 0
        while first < len(starts):
            origin = ends[first] - sizes[first]
            these = slice(first, max(first + 1, int(np.searchsorted(ends, origin + BLOCK_BYTES, "right"))))
            places, size = ends[these] - sizes[these] - origin, ends[these.stop - 1] - origin
            block = padded(size)
            block[size - 1] = _NEWLINE  # which the file's last line may lack
            runs = np.append(0, np.flatnonzero(jumps[these][1:]) + 1)
            bounds = np.append(places[runs], size).tolist()
            for start, begin, end in zip(starts[these][runs].tolist(), bounds, bounds[1:], strict=False):
                self._seek(start)
                self._read_into(block[begin:end])
            self._refuse_change()
            if (block[places + sizes[these] - 1] != _NEWLINE).any():
                raise self.not_as_scored()
            yield these, Batch.gather(block, places, sizes[these])
            first = these.stop

    def error_at(self, offset: int, problem: str) -> DsirError:
        """An error that names the line at `offset`, which it finds by reading the file again."""
        line = 1
        with suppress(DsirError), Stream(Span(self.file)) as again:
            block = np.empty(1 << 16, np.uint8)
            while size := again._read_into(block[: offset - again._position]):
                line += int(np.count_nonzero(block[:size] == _NEWLINE))
                self._tick(0)
        return DsirError(f"{self.file.name}, line {line}: {problem}")

    def not_as_scored(self) -> DsirError:
        return DsirError(
            f"{self.file.name} changed after it was scored, but kept its size and time.\n"
            "Give it a new time with `touch`, and run again with --overwrite."
        )

    def _too_long(self, offset: int) -> DsirError:
        problem = f"this line is longer than the limit of {LONGEST_LINE >> 20} MB."
        return self.error_at(offset, f"{problem}\nJSON Lines has one record on each line; split this one.")

    def _seek(self, offset: int) -> None:
        while self._position != offset and not self.exhausted:
            # Seeking in a compressed file unpacks all on the way, so progress is told in between.
            step = min(offset, self._position + 8 * BLOCK_BYTES) if self.file.compression else offset
            with self._reading():
                self._position = self._data.seek(step)
            self.exhausted = self._position < step

    def _read_into(self, buffer: Bytes) -> int:
        with self._reading():
            size = self._data.readinto(buffer.data)
        self._position += size
        if size < len(buffer):
            self.exhausted = True
            self._refuse_change()
        return size

    def _read_line(self, limit: int) -> bytes:
        with self._reading():
            line = self._data.readline(limit)
        self._position += len(line)
        return line

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # the decompressors' errors have no narrower class in common
            raise DsirError(
                f"{self.file.name} is damaged or cut short: {error}\n"
                "Copy or download it again, or leave it out."
            ) from error
        stored = self._stored.tell()
        self._tick(max(stored - self._ticked, 0))
        self._ticked = max(stored, self._ticked)

    def _refuse_change(self) -> None:
        status = os.fstat(self._stored.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.file.size, self.file.modified_ns):
            raise DsirError(f"{self.file.name} changed during the run. Run again once nothing writes to it.")
