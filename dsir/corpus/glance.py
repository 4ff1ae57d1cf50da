"""A look at the head of a file, to tell data from what lies beside it."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from dsir.corpus.detection import settled
from dsir.corpus.files import TABLES, File
from dsir.corpus.formats import opened
from dsir.corpus.reader import Reader
from dsir.corpus.records import has_field
from dsir.corpus.rows import Rows
from dsir.corpus.shards import Span
from dsir.corpus.stored import Stored

_LONGEST_NOTE = 16 << 20


@dataclass(frozen=True)
class Glance:
    reader: Reader

    def first_text(self, file: File) -> str | None:
        rows = self._head(file)
        return rows.batch[0] if rows and len(rows.batch) else None

    def lacks_text(self, file: File) -> bool:
        """Whether a file is sound, but without the reader's fields. A broken one must not go unsaid."""
        if file.format == "json":
            with Stored(Span(file)) as stored, suppress(ValueError, RecursionError):
                value = json.loads(stored.data.read(_LONGEST_NOTE))
                objects = [
                    its for its in (value if isinstance(value, list) else [value]) if type(its) is dict
                ]
                return not any(has_field(its, field) for its in objects for field in self.reader.fields)
        if (rows := self._head(file)) is None or len(rows.batch):
            return False
        return any(loss.problem.startswith(("no field", "no column")) for loss in rows.losses[:1])

    def is_table(self, file: File) -> bool:
        """Whether a file whose name tells no format is Parquet or Arrow."""
        return settled(file).format in TABLES

    def _head(self, file: File) -> Rows | None:
        with opened(Span(file), replace(self.reader, on_error="skip"), verify=False) as cursor:
            return next(cursor.rows(), None)
