"""What a pass reads of each row besides its text: the numbers that a scorer needs, and the group of --per."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.documents import Documents
from dsir.io.condition_check import check_conditions, check_field
from dsir.io.reading import JoinedRows
from dsir.io.records import Reader
from dsir.io.rows import RowBlock
from dsir.io.sources import Source
from dsir.runtime.executor import Executor
from dsir.simd.jit import Floats

SCORE_FLAG = "--score-field"


@dataclass(frozen=True)
class WantedFields:
    """The names of those fields."""

    numbers: tuple[str, ...] = ()
    per: str | None = None

    @property
    def names(self) -> list[str]:
        """The fields that a file must be opened to keep."""
        return [*self.numbers, self.per] if self.per else list(self.numbers)

    def check(self, pool: Source, executor: Executor) -> None:
        """Raise DsirError if no row has one of these fields, or could meet a condition of --where."""
        check_conditions(pool, executor)
        for field in self.numbers:
            check_field(pool, field, SCORE_FLAG, executor)
        if self.per:
            check_field(pool, self.per, "--per", executor)

    def documents(
        self, blocks: Sequence[RowBlock], rows: JoinedRows, reader: Reader, chunk: int | None
    ) -> tuple[Documents, Batch | None]:
        """Return the documents of `blocks`, whose `rows` are joined, and under --per each one's group's name.

        A row without a number raises DsirError, unless the reader skips bad records.
        """
        documents = Documents.of(rows.batch, chunk)
        numbers = {}
        for field in self.numbers:
            of_rows = np.concatenate([_numbers(block, field, reader) for block in blocks])
            numbers[field] = of_rows[documents.rows]
        matches = None if rows.matches is None else rows.matches[documents.rows]
        documents = replace(documents, fields=numbers, matches=matches)
        if self.per is None:
            return documents, None
        return documents, Batch.join([block.strings(self.per) for block in blocks]).take(documents.rows)


def _numbers(block: RowBlock, field: str, reader: Reader) -> Floats:
    """Return a field of each row, or NaN. A row without text, as one that fails --where, needs no number."""
    if reader.skips and len(block.batch):
        found = block.fields.values(field).numbers()
        return np.where(np.isfinite(found), found, np.nan)
    with_text = np.flatnonzero(block.batch.sizes)
    numbers = np.full(len(block.batch), np.nan)
    if len(with_text):
        numbers[with_text] = block.numbers(field, SCORE_FLAG, with_text)
    missing = with_text[np.isnan(numbers[with_text])]
    if len(missing):
        raise DsirError(
            f'{block.where(int(missing[0]))}: the field "{field}" is missing or empty, so the row has no '
            f"score.\nCheck {SCORE_FLAG}, or add --on-error skip to leave such rows out."
        )
    return numbers
