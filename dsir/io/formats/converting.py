"""What CSV and JSON arrays share: a buffer of the file's bytes, from which a kernel and Python read in turn.

The kernel converts ordinary records to lines of JSON, and stops before any other. Python's parser then reads
that record, or words its error. Both give the same bytes for a record, so it never matters which one read it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsir.batch import PAD, Batch, padded
from dsir.io import stream
from dsir.io.decompress import OpenFile
from dsir.simd.jit import Bytes, Integers

_FIRST_READ = 64 << 10
_OUTPUT_BYTES = 3 << 20  # more while a long row is read; a record whose JSON does not fit is left to Python
_OUTPUT_ROWS = 1 << 14
# A call of the kernel costs as much as Python takes for a few short rows. So where the kernel gets through
# fewer than this many bytes, Python keeps as many again.
_WORTH_A_CALL = 2 << 10


class KernelOutput(NamedTuple):
    """The arrays that a kernel fills. After the last row's entry comes one for the place where it stopped."""

    data: Bytes  # the lines of JSON
    offsets: Integers  # where each begins in `data`
    starts: Integers  # where each row begins in the input
    line_numbers: Integers  # the line of the file in which each row begins


# Takes the input, where it stops, and the four arrays, whose first entries say where to begin. Returns the
# number of rows converted, and whether the next one goes on past the input.
Kernel = Callable[[Bytes, int, Bytes, Integers, Integers, Integers], tuple[int, bool]]


class InputBuffer:
    """Some of a file's unpacked bytes, of which those from `position` on have not been used yet."""

    def __init__(self, opened: OpenFile) -> None:
        self.opened = opened
        self.data = memoryview(b"")
        self.position = 0  # in `data`
        self.line = 1  # the line of the file that `position` is in
        self.dropped = 0  # how many of the file's bytes come before `data`
        self._padded = np.zeros(PAD, np.uint8)  # `data`, and zeros after it
        self._read_size = _FIRST_READ
        self._kernel_from = 0  # the offset in the file before which the kernel is not called
        rows = (np.empty(_OUTPUT_ROWS + 1, np.int64) for _ in range(3))
        self._output = KernelOutput(padded(_OUTPUT_BYTES), *rows)

    @property
    def unused(self) -> int:
        """How many bytes have been read and not used."""
        return len(self.data) - self.position

    def read_more(self) -> bool:
        """Drop the used bytes, read on, and return whether that added any. It adds none to too long a row."""
        unused = self.unused
        wanted = min(max(self._read_size, 3 * unused), stream.LONGEST_ROW + 1 - unused)
        self._read_size = min(2 * self._read_size, stream.BLOCK_BYTES)
        buffer = padded(unused + wanted)
        size = unused + self.opened.data.readinto(buffer.data[unused : unused + wanted])
        self.opened.report_progress()
        if size == unused:
            return False
        buffer.data[:unused] = self.data[self.position :]
        buffer[size : size + PAD] = 0
        self._padded = buffer[: size + PAD]
        self.data = buffer.data[:size]
        output_bytes = max(_OUTPUT_BYTES, size + size // 4)
        if output_bytes + PAD != len(self._output.data):
            self._output = self._output._replace(data=padded(output_bytes))
        self.dropped += self.position
        self.position = 0
        return True

    def convert(
        self, kernel: Kernel, count_valid: Callable[[Batch], int] = len
    ) -> Iterator[tuple[Integers, Batch]]:
        """Run `kernel` as far as it goes, and yield line numbers and lines, which the next call overwrites.

        `count_valid` says how many lines at the head of a batch may be kept.
        """
        start = self.dropped + self.position
        if start < self._kernel_from:
            return
        while True:
            output = self._output
            output.offsets[0] = 0
            output.starts[0] = self.position
            output.line_numbers[0] = self.line
            converted, is_cut = kernel(self._padded, len(self.data), *output)
            rows = count_valid(Batch(output.data, output.offsets[: converted + 1])) if converted else 0
            self.position = int(output.starts[rows])
            self.line = int(output.line_numbers[rows])
            if rows:
                yield output.line_numbers[:rows], Batch(output.data, output.offsets[: rows + 1])
            is_full = rows == _OUTPUT_ROWS or output.offsets[rows] > len(output.data) // 2
            if rows < converted or not (is_full or (is_cut and self.read_more())):
                break
        stop = self.dropped + self.position
        if stop - start < _WORTH_A_CALL:
            self._kernel_from = stop + _WORTH_A_CALL
