"""One forward pass through the lines of an unpacked file: all those in a range, or chosen ones by offset."""

import os
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import types

from dsir.batch import Batch, padded
from dsir.io.decompress import OpenFile
from dsir.io.records import BadRecord
from dsir.io.shards import Span
from dsir.simd.jit import Bytes, Integers, kernel

BLOCK_BYTES = 2 << 20
LONGEST_ROW = 256 << 20
# Each block costs 0.3 ms of Python, for which all threads queue. So blocks are several times as large where
# lines are long, and their number costs little memory.
_LONG_LINE_BYTES = 512
_LONG_LINE_FACTOR = 4
_SHORT_GAP = 16 << 10  # reading through this many bytes costs no more than a seek
_NEWLINE = ord("\n")
_ONE_A_LINE = "Put one record on each line"

_external: Any = types.ExternalFunction
_pread = _external("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


def block_bytes(row_bytes: float) -> int:
    """Return how many bytes to read at once of rows of this mean size."""
    return BLOCK_BYTES * (_LONG_LINE_FACTOR if row_bytes >= _LONG_LINE_BYTES else 1)


class TooLong(BadRecord):
    def __init__(self, fix: str = "Split it into several") -> None:
        super().__init__(f"this row is longer than the limit of {LONGEST_ROW >> 20} MB.", fix)


class LineBlock(NamedTuple):
    """Whole lines, as they are in the unpacked file."""

    offset: int
    data: Bytes  # with padding after the lines
    size: int  # of the lines, with the final newline


class Gap(NamedTuple):
    """A line that cannot be read, because it is too long or the file is damaged there."""

    offset: int
    why: BadRecord
    partial_line: bytes = b""  # the part before the damage, which may be all but the newline


class Stream:
    """Reads the lines of an open file. Calls must ask for rising offsets: a compressed file cannot rewind.

    A `strict` stream also yields the gaps that it meets on the way to a range.
    """

    def __init__(self, opened: OpenFile, strict: bool = True) -> None:
        self.exhausted = False
        self._opened = opened
        self._strict = strict
        self._data = opened.data
        self._position = 0

    def blocks(self, start: int, stop: int | None) -> Iterator[LineBlock | Gap]:
        """Yield the lines that begin in `[start, stop)`. A `stop` of None is the file's end."""
        if self._position < start:
            self._seek(start - 1)
            yield from self._skip_line(self._strict)
            if self.exhausted and self._opened.damage and self._strict:
                yield Gap(self._position, self._opened.damage)
        while not self.exhausted and (stop is None or self._position < stop):
            offset = self._position
            block, size = self._read_block(None if stop is None else stop - offset)
            # The block's last line is read to its end.
            rest = self._read_line(LONGEST_ROW + 1) if size and block[size - 1] != _NEWLINE else b""
            damage = self._opened.damage if self.exhausted else None
            if damage or size + len(rest) > LONGEST_ROW:
                last_line = block[:size].tobytes().rfind(b"\n") + 1
                if damage or size - last_line + len(rest) - rest.endswith(b"\n") > LONGEST_ROW:
                    if last_line:
                        yield LineBlock(offset, block, last_line)
                    partial_line = block[last_line:size].tobytes() + rest if damage else b""
                    yield Gap(offset + last_line, damage or TooLong(_ONE_A_LINE), partial_line)
                    if not (damage or rest.endswith(b"\n")):
                        yield from self._skip_line(strict=False)
                        if self.exhausted and self._opened.damage:
                            yield Gap(self._position, self._opened.damage)
                    continue
            if len(rest) >= _SHORT_GAP:  # more than the buffer has to spare
                head = block[:size]
                block = padded(size + len(rest) + 1)
                block[:size] = head
                del head
            block.data[size : size + len(rest)] = rest
            size += len(rest)
            del rest  # it may be huge, and this generator is about to pause
            if size:
                block[size] = _NEWLINE  # which the file's last line may lack
                yield LineBlock(offset, block, size + int(block[size - 1] != _NEWLINE))

    def lines(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Batch]]:
        """Yield the lines with these offsets and sizes, in blocks, each with the slice of them it holds."""
        gaps = np.diff(starts, prepend=0) - np.append(0, sizes[:-1])
        needs_seek = gaps > _SHORT_GAP
        # Where each line would end in one endless buffer that leaves out the long gaps.
        ends = np.cumsum(np.where(needs_seek, 0, gaps) + sizes)
        max_bytes = block_bytes(sizes.sum() / max(len(sizes), 1))
        first = 0
        while first < len(starts):
            origin = ends[first] - sizes[first]
            rows = slice(first, max(first + 1, int(np.searchsorted(ends, origin + max_bytes, "right"))))
            positions = ends[rows] - sizes[rows] - origin
            size = ends[rows.stop - 1] - origin
            block = padded(size)
            block[size - 1] = _NEWLINE  # which the file's last line may lack
            runs = np.append(0, np.flatnonzero(needs_seek[rows][1:]) + 1)  # the first line after each seek
            complete = self._read_runs(starts[rows][runs], np.append(positions[runs], size), block)
            self._opened.report_progress()
            self._opened.refuse_change()
            if not complete or (block[positions + sizes[rows] - 1] != _NEWLINE).any():
                raise self._opened.file.not_as_scored()
            yield rows, Batch.gather(block, positions, sizes[rows])
            first = rows.stop

    def line_at(self, offset: int) -> int:
        """Return the number of the line at `offset`, from 1, by reading the file again."""
        line = 1
        block = np.empty(1 << 16, np.uint8)
        with OpenFile(Span(self._opened.file)) as reopened:
            again = Stream(reopened)
            while size := again._read_into(block[: offset - again._position]):
                line += int(np.count_nonzero(block[:size] == _NEWLINE))
                self._opened.report_progress(0)
        return line

    def _read_block(self, limit: int | None) -> tuple[Bytes, int]:
        """Read a block of at most `limit` bytes. Return a buffer with space to spare, and the size read."""
        max_bytes = _LONG_LINE_FACTOR * BLOCK_BYTES
        if limit is not None:
            max_bytes = min(max_bytes, limit)
        block = padded(max_bytes + _SHORT_GAP)
        size = self._read_into(block[: min(max_bytes, BLOCK_BYTES)])
        head = block[: size // 32]
        if size == BLOCK_BYTES and np.count_nonzero(head == _NEWLINE) * _LONG_LINE_BYTES <= len(head):
            size += self._read_into(block[size:max_bytes])
        return block, size

    def _read_runs(self, starts: Integers, bounds: Integers, block: Bytes) -> bool:
        """Fill `block` as `read_stretches` does. Return whether no run lacked more than its last byte."""
        data = self._data
        done = 0
        if data is self._opened.raw and not self._opened.file.remote:
            # The last run is left to the loop below, which moves the file's position on.
            done = read_ranges(data.fileno(), starts[:-1], bounds[:-1], block)
        complete = True
        for start, (begin, end) in zip(starts[done:].tolist(), pairwise(bounds[done:].tolist()), strict=True):
            self._position = data.seek(start) + data.readinto(block.data[begin:end])
            complete = complete and self._position >= start + end - begin - 1
        return complete

    def _skip_line(self, strict: bool) -> Iterator[Gap]:
        start = self._position
        while not (self._read_line(BLOCK_BYTES).endswith(b"\n") or self.exhausted):
            if strict and self._position > start + LONGEST_ROW:
                yield Gap(start, TooLong(_ONE_A_LINE))

    def _seek(self, offset: int) -> None:
        if self._position != offset and not self.exhausted:
            self._position = self._data.seek(offset)
            self._after_move(at_end=self._position < offset)

    def _read_into(self, buffer: Bytes) -> int:
        size = self._data.readinto(buffer.data)
        self._position += size
        self._after_move(at_end=size < len(buffer))
        return size

    def _read_line(self, limit: int) -> bytes:
        line = self._data.readline(limit)
        self._position += len(line)
        self._after_move(at_end=len(line) < limit and not line.endswith(b"\n"))
        return line

    def _after_move(self, at_end: bool) -> None:
        if at_end:
            self.exhausted = True
            self._opened.refuse_change()
        self._opened.report_progress()


def read_ranges(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    """Fill each `out[bounds[k] : bounds[k + 1]]` from offset `starts[k]`, and return how many were filled.

    One kernel makes all the reads, because threads that give up the GIL for each read queue to get it back.
    It stops at the first read that comes up short, so that an ordinary read may find out why.
    """
    if len(bounds) != len(starts) + 1 or bounds[0] < 0 or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("bounds must rise, and be one more than the starts")
    if bounds[-1] > len(out) or not out.flags.carray:
        raise ValueError("a range lies outside the buffer")
    return _pread_ranges(descriptor, starts, bounds, out) if hasattr(os, "pread") else 0


@kernel
def _pread_ranges(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    for k in range(len(starts)):
        size = bounds[k + 1] - bounds[k]
        if _pread(descriptor, out[bounds[k] :].ctypes.data, size, starts[k]) != size:
            return k
    return len(starts)
