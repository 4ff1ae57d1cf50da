"""Documents, which scorers and filters work on: whole rows, or with --chunk pieces of so many words.

A row's chunks, end to end, are the row. A word is what lies between white space, or one character of a script
that is written without white space.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features import tokenizer
from dsir.features.ngrams import Features, NgramResult
from dsir.features.tokenizer import SINGLE, SPACE, WORD, CharacterTable, kind_of
from dsir.simd.jit import Bytes, Floats, Integers, kernel
from dsir.simd.vectors import get

_NEWLINE = ord("\n")


@dataclass(frozen=True)
class Documents:
    """A batch of documents, and the rows that they come from."""

    texts: Batch
    row_texts: Batch  # the same as `texts`, unless the documents are chunks
    rows: Integers  # for each document, its row's index in `row_texts`
    char_ranges: dict[str, Integers] = field(
        default_factory=dict
    )  # each chunk's `start` and `end` in its row
    known_novelty: dict[Features, Floats] = field(default_factory=dict)  # results of `row_novelty`
    # Each document's number in the fields that the scorer reads. NaN is a missing one.
    fields: dict[str, Floats] = field(default_factory=dict)
    matches: NDArray[np.bool_] | None = None  # whether each document's row meets the conditions of --where

    @classmethod
    def of(cls, row_texts: Batch, chunk: int | None = None) -> "Documents":
        """Make a document of each row, or cut each row into chunks of `chunk` words."""
        if chunk is None:
            return cls(row_texts, row_texts, np.arange(len(row_texts)))
        capacity = len(row_texts.joined) // chunk + len(row_texts) + 1
        offsets, rows, starts, ends = np.empty((4, capacity), np.int64)
        count = _cut(
            row_texts.data, row_texts.offsets, tokenizer.frozen_table(), chunk, (offsets, rows, starts, ends)
        )
        texts = Batch(row_texts.data, offsets[: count + 1])
        return cls(texts, row_texts, rows[:count], {"start": starts[:count], "end": ends[:count]})

    def __len__(self) -> int:
        return len(self.rows)

    def row_novelty(self, features: Features) -> Floats:
        """Return the novelty of each chunk's whole row, since a chunk is too short to reveal repetition.

        Documents that are whole rows get 1: their own novelty says all.
        """
        if features not in self.known_novelty:
            novelty = np.ones(len(self))
            if self.char_ranges:
                novelty = novelty_of(features, features.extract(self.row_texts, fresh=True))[self.rows]
            self.known_novelty[features] = novelty
        return self.known_novelty[features]


def novelty_of(features: Features, ngrams: NgramResult) -> Floats:
    """Return the share of each text's n-grams that do not repeat an earlier one. Repetitive text has few."""
    return ngrams.novel / np.maximum(features.ngram_count(ngrams.tokens), 1)


@kernel
def _cut(
    data: Bytes,
    bounds: Integers,
    table: CharacterTable,
    most: int,
    out: tuple[Integers, Integers, Integers, Integers],
) -> int:
    """Fill `out` with each chunk's byte offset, row, start and end. Returns the number of chunks."""
    offsets, rows, starts, ends = out
    count = 0
    for row in range(len(bounds) - 1):
        at = bounds[row]
        stop = bounds[row + 1]
        offsets[count] = at
        rows[count] = row
        starts[count] = 0
        words = chars = 0
        before = SPACE
        line = line_chars = -1  # where the last line began, if only white space has come since
        while at < stop:
            kind, width = kind_of(data, at, table)
            if kind == SPACE:
                if get(data, at) == _NEWLINE:
                    line = at + 1
                    line_chars = chars + 1
                before = SPACE
            else:
                words += (before == SPACE) | (kind == SINGLE) | ((before == SINGLE) & (kind == WORD))
                if words > most:
                    # Indentation stays with its line.
                    ends[count] = starts[count + 1] = chars if line < 0 else line_chars
                    count += 1
                    offsets[count] = at if line < 0 else line
                    rows[count] = row
                    words = 1
                line = -1
                # Combining marks and punctuation belong to the word before them.
                in_single = kind == SINGLE or (kind != WORD and before == SINGLE)
                before = SINGLE if in_single else WORD
            at += width
            chars += 1
        ends[count] = chars
        count += 1
    offsets[count] = bounds[-1]
    return count
