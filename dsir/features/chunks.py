"""Cutting rows into pieces of so many words. A row's pieces, end to end, are the row.

A word is what lies between white space, or one character of a script that is written without it.
"""

from dataclasses import dataclass

import numpy as np

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.tokenizer import SINGLE, SPACE, WORD, Table, kind_of
from dsir.simd.jit import Bytes, Integers, kernel
from dsir.simd.vectors import get

_NEWLINE = ord("\n")


@dataclass(frozen=True)
class Pieces:
    batch: Batch
    rows: Integers  # which row each is from
    starts: Integers  # in characters of that row
    ends: Integers


def cut(batch: Batch, words: int) -> Pieces:
    room = len(batch.joined) // words + len(batch) + 1
    offsets, rows, starts, ends = (np.empty(room, np.int64) for _ in range(4))
    count = _cut(batch.data, batch.offsets, tokenizer.frozen(), words, (offsets, rows, starts, ends))
    return Pieces(Batch(batch.data, offsets[: count + 1]), rows[:count], starts[:count], ends[:count])


@kernel
def _cut(
    data: Bytes, bounds: Integers, table: Table, most: int, out: tuple[Integers, Integers, Integers, Integers]
) -> int:
    offsets, rows, starts, ends = out
    count = 0
    for row in range(len(bounds) - 1):
        at, stop = bounds[row], bounds[row + 1]
        offsets[count], rows[count], starts[count] = at, row, 0
        words = chars = 0
        before = SPACE
        line = line_chars = -1  # where the last line began, if only white space has come since
        while at < stop:
            kind, width = kind_of(data, at, table)
            if kind == SPACE:
                if get(data, at) == _NEWLINE:
                    line, line_chars = at + 1, chars + 1
                before = SPACE
            else:
                words += (before == SPACE) | (kind == SINGLE) | ((before == SINGLE) & (kind == WORD))
                if words > most:
                    # Indentation stays with its line.
                    ends[count] = starts[count + 1] = chars if line < 0 else line_chars
                    offsets[count + 1], rows[count + 1] = at if line < 0 else line, row
                    count, words = count + 1, 1
                line = -1
                # Marks and punctuation go with the word before them.
                before = kind if kind == SINGLE else before if kind != WORD and before == SINGLE else WORD
            at, chars = at + width, chars + 1
        ends[count] = chars
        count += 1
    offsets[count] = bounds[-1]
    return count
