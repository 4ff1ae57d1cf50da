"""One pass forward through a file, in blocks of whole lines.

Many small reads of a file in one call. Threads that give up the GIL for each read queue for it.
"""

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

_external: Any = types.ExternalFunction
_pread = _external("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


def read_stretches(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    """Fill `out[bounds[k] : bounds[k + 1]]` from `starts[k]`, and say how many were filled.

    It stops at the first that one call does not fill, so that an ordinary read may find out why.
    """
    if len(bounds) != len(starts) + 1 or bounds[0] < 0 or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("bounds must rise, and be one more than the starts")
    if bounds[-1] > len(out) or not out.flags.carray:
        raise ValueError("a stretch lies outside the buffer")
    return _read(descriptor, starts, bounds, out) if hasattr(os, "pread") else 0


@kernel
def _read(descriptor: int, starts: Integers, bounds: Integers, out: Bytes) -> int:
    for k in range(len(starts)):
        size = bounds[k + 1] - bounds[k]
        if _pread(descriptor, out[bounds[k] :].ctypes.data, size, starts[k]) != size:
            return k
    return len(starts)


BLOCK_BYTES = 2 << 20
# Each block costs 0.3 ms of Python, for which all threads queue. Lines so long that their number costs little
# memory come several blocks at a time.
_LONG_LINE, _BLOCKS_OF_LONG = 512, 4
LONGEST_ROW = 256 << 20
_SHORT_GAP = 16 << 10  # reading through this much costs no more than a seek
_NEWLINE = ord("\n")
_ONE_A_LINE = "Put one record on each line"


class TooLong(BadRecord):
    def __init__(self, fix: str = "Split it into several") -> None:
        super().__init__(f"this row is longer than the limit of {LONGEST_ROW >> 20} MB.", fix)


class LineBlock(NamedTuple):
    offset: int
    data: Bytes  # padded
    size: int  # up to and with a newline


class Gap(NamedTuple):
    """A line that cannot be had."""

    offset: int
    why: BadRecord
    start: bytes = b""  # what there is of it before the damage, which may be all but its newline


class Stream:
    """A file, unpacked. Calls must ask for ever later places, since a compressed file cannot rewind.

    A `wary` stream also tells of the gaps that it meets on the way to a range.
    """

    def __init__(self, stored: OpenFile, wary: bool = True) -> None:
        self.exhausted = False
        self._stored, self._wary = stored, wary
        self._data, self._position = stored.data, 0

    def blocks(self, start: int, stop: int | None) -> Iterator[LineBlock | Gap]:
        """The lines that begin in `[start, stop)`."""
        if self._position < start:
            self._seek(start - 1)
            yield from self._pass_line(self._wary)
            if self.exhausted and self._stored.damage and self._wary:
                yield Gap(self._position, self._stored.damage)
        while not self.exhausted and (stop is None or self._position < stop):
            offset = self._position
            most = _BLOCKS_OF_LONG * BLOCK_BYTES
            wanted = most if stop is None else min(most, stop - offset)
            block = padded(wanted + _SHORT_GAP)
            size = self._read_into(block[: min(wanted, BLOCK_BYTES)])
            head = block[: size // 32]
            if size == BLOCK_BYTES and np.count_nonzero(head == _NEWLINE) * _LONG_LINE <= len(head):
                size += self._read_into(block[size:wanted])
            rest = self._read_line(LONGEST_ROW + 1) if size and block[size - 1] != _NEWLINE else b""
            damage = self._stored.damage if self.exhausted else None
            if damage or size + len(rest) > LONGEST_ROW:
                whole = block[:size].tobytes().rfind(b"\n") + 1
                if damage or size - whole + len(rest) - rest.endswith(b"\n") > LONGEST_ROW:
                    if whole:
                        yield LineBlock(offset, block, whole)
                    last = block[whole:size].tobytes() + rest if damage else b""
                    yield Gap(offset + whole, damage or TooLong(_ONE_A_LINE), last)
                    if not (damage or rest.endswith(b"\n")):
                        yield from self._pass_line(False)
                        if self.exhausted and self._stored.damage:
                            yield Gap(self._position, self._stored.damage)
                    continue
            if len(rest) >= _SHORT_GAP:
                block, head = padded(size + len(rest) + 1), block
                block[:size] = head[:size]
            block.data[size : size + len(rest)] = rest
            size, rest = size + len(rest), b""
            if size:
                block[size] = _NEWLINE  # which the file's last line may lack
                yield LineBlock(offset, block, size + int(block[size - 1] != _NEWLINE))

    def lines(self, starts: Integers, sizes: Integers) -> Iterator[tuple[slice, Batch]]:
        """Known lines, newline included, a block at a time, with which of them the block holds."""
        gaps = np.diff(starts, prepend=0) - np.append(0, sizes[:-1])
        jumps = gaps > _SHORT_GAP
        # Where each line would end in one endless buffer that leaves out the long gaps.
        ends = np.cumsum(np.where(jumps, 0, gaps) + sizes)
        first, room = 0, BLOCK_BYTES * (_BLOCKS_OF_LONG if sizes.sum() >= _LONG_LINE * len(sizes) else 1)
        while first < len(starts):
            origin = ends[first] - sizes[first]
            these = slice(first, max(first + 1, int(np.searchsorted(ends, origin + room, "right"))))
            places, size = ends[these] - sizes[these] - origin, ends[these.stop - 1] - origin
            block = padded(size)
            block[size - 1] = _NEWLINE  # which the file's last line may lack
            runs = np.append(0, np.flatnonzero(jumps[these][1:]) + 1)
            whole = self._read_runs(starts[these][runs], np.append(places[runs], size), block)
            self._stored.report_progress()
            self._stored.refuse_change()
            if not whole or (block[places + sizes[these] - 1] != _NEWLINE).any():
                raise self._stored.file.not_as_scored()
            yield these, Batch.gather(block, places, sizes[these])
            first = these.stop

    def line_at(self, offset: int) -> int:
        """Found by reading the file again."""
        line, block = 1, np.empty(1 << 16, np.uint8)
        with OpenFile(Span(self._stored.file)) as stored:
            again = Stream(stored)
            while size := again._read_into(block[: offset - again._position]):
                line += int(np.count_nonzero(block[:size] == _NEWLINE))
                self._stored.report_progress(0)
        return line

    def _read_runs(self, starts: Integers, bounds: Integers, block: Bytes) -> bool:
        """Whether each run was there, but for its last byte."""
        data, done, whole = self._data, 0, True
        if data is self._stored.raw and not self._stored.file.remote:
            done = read_stretches(data.fileno(), starts[:-1], bounds[:-1], block)  # the last moves `data` on
        for start, (begin, end) in zip(starts[done:].tolist(), pairwise(bounds[done:].tolist()), strict=True):
            self._position = data.seek(start) + data.readinto(block.data[begin:end])
            whole = whole and self._position >= start + end - begin - 1
        return whole

    def _pass_line(self, wary: bool) -> Iterator[Gap]:
        start = self._position
        while not (self._read_line(BLOCK_BYTES).endswith(b"\n") or self.exhausted):
            if wary and self._position > start + LONGEST_ROW:
                yield Gap(start, TooLong(_ONE_A_LINE))

    def _seek(self, offset: int) -> None:
        if self._position != offset and not self.exhausted:
            self._position = self._data.seek(offset)
            self._moved(self._position < offset)

    def _read_into(self, buffer: Bytes) -> int:
        size = self._data.readinto(buffer.data)
        self._position += size
        self._moved(size < len(buffer))
        return size

    def _read_line(self, limit: int) -> bytes:
        line = self._data.readline(limit)
        self._position += len(line)
        self._moved(len(line) < limit and not line.endswith(b"\n"))
        return line

    def _moved(self, to_the_end: bool) -> None:
        if to_the_end:
            self.exhausted = True
            self._stored.refuse_change()
        self._stored.report_progress()
