"""Sparse rows in temporary files, so that a fit can go over more of them than memory holds."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from threading import Lock
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dsir.errors import DsirError
from dsir.scorers.regression import SparseRows
from dsir.simd.jit import Integers

BLOCK_ENTRIES = 1 << 22
MEMORY_BYTES = 256 << 20  # of blocks that stay in memory


class _ArrayFile:
    """A growing array in a file that has no name, so that a crash leaves nothing behind."""

    def __init__(self, dtype: DTypeLike, stack: ExitStack) -> None:
        self._dtype = np.dtype(dtype)
        self._file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115

    def write(self, start: int, items: NDArray[Any]) -> None:
        data = items.astype(self._dtype, copy=False).view(np.uint8)
        offset = start * self._dtype.itemsize
        try:
            while len(data):
                written = os.pwrite(self._file.fileno(), data.data, offset)
                data = data[written:]
                offset += written
        except OSError as error:
            raise DsirError(
                f"Cannot write the labelled rows' n-grams to {tempfile.gettempdir()}: {error.strerror}.\n"
                "Set TMPDIR to a folder with room for twice the size of their text."
            ) from error

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> NDArray[Any]:
        """Return some ranges of the array, end to end."""
        items = np.empty(sum(sizes), self._dtype)
        unfilled = items.view(np.uint8).data
        width = self._dtype.itemsize
        for start, size in zip(starts, sizes, strict=True):
            os.preadv(self._file.fileno(), [unfilled[: size * width]], start * width)
            unfilled = unfilled[size * width :]
        return items


class RowStore:
    """Takes rows with byte values from any thread. After `arrange`, it gives them back in blocks."""

    def __init__(self, width: int) -> None:
        self._stack = ExitStack()
        self._columns = _ArrayFile(np.uint16 if width <= 1 << 16 else np.uint32, self._stack)
        self._values = _ArrayFile(np.uint8, self._stack)
        self._entries = 0
        self._lock = Lock()
        # Each block is in memory, or is given by its rows' bounds in the files.
        self._blocks: list[SparseRows | Integers] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, rows: SparseRows) -> Integers:
        """Write some rows. Returns their bounds in the files."""
        with self._lock:
            start = self._entries
            self._entries += len(rows.columns)
        self._columns.write(start, rows.columns)
        self._values.write(start, rows.values)
        return start + rows.bounds

    def arrange(self, starts: Integers, sizes: Integers) -> Integers:
        """Gather some added rows into blocks, in the order given. Returns `SparseMatrix.first_rows`."""
        block_of_row = (np.cumsum(sizes) - sizes) // BLOCK_ENTRIES
        first_rows = np.append(np.unique(block_of_row, return_index=True)[1], len(sizes))
        gathered_bytes = 0
        for first, stop in pairwise(first_rows):
            ranges = starts[first:stop].tolist(), sizes[first:stop].tolist()
            bounds = np.concatenate([[0], np.cumsum(sizes[first:stop])])
            block = SparseRows(bounds, self._columns.read(*ranges), self._values.read(*ranges))
            gathered_bytes += block.columns.nbytes + block.values.nbytes
            self._blocks.append(block if gathered_bytes <= MEMORY_BYTES else self.add(block))
        return first_rows

    def block(self, index: int) -> SparseRows:
        """Return one of the blocks that `arrange` made."""
        block = self._blocks[index]
        if isinstance(block, SparseRows):
            return block
        whole = [int(block[0])], [int(block[-1] - block[0])]
        return SparseRows(block - block[0], self._columns.read(*whole), self._values.read(*whole))
