"""A cursor for each format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import TABLES
from dsir.io.formats.base import Cursor, Partitioned, Unreadable
from dsir.io.formats.csv import Delimited
from dsir.io.formats.detection import format_of
from dsir.io.formats.json_array import JsonArray
from dsir.io.formats.jsonl import CarriageReturnLines, JsonLines
from dsir.io.formats.text import Text, holds_records
from dsir.io.records import Reader
from dsir.io.shards import Span


@contextmanager
def open_span(
    span: Span,
    reader: Reader,
    progress: Callable[[int], None] = lambda _: None,
    keep: Sequence[str] | None = (),
    verify: bool = True,
) -> Iterator[Cursor]:
    """Open a span for one pass. A table's records have the text and the fields to `keep`; with None, all.

    A reader that skips damage first checks the file's compressed streams, which unpacks all of it. Pass
    `verify=False` to read only a file's head, or rows that an earlier pass has found.
    """
    with OpenFile(span, progress) as stored:
        if verify and reader.skips and span.file.format not in TABLES:
            stored.verify()
        cursor = _cursor(stored, reader, keep)
        yield Partitioned(cursor) if span.file.partition else cursor


def _cursor(stored: OpenFile, reader: Reader, keep: Sequence[str] | None) -> Cursor:
    try:
        format = format_of(stored)
    except Damaged as why:
        return Unreadable(stored, reader, why)
    match format:
        case "parquet":
            from dsir.io.formats.parquet import Parquet

            return Parquet(stored, reader, keep)
        case "arrow" | "dataset":
            from dsir.io.formats.arrow import Arrow

            return Arrow(stored, reader)
        case "held":
            from dsir.io.formats.arrow import Held

            return Held(stored, reader, keep)
        case "wet":
            from dsir.io.formats.wet import Wet

            return Wet(stored, reader)
        case "csv" | "tsv":
            return Delimited(stored, reader)
        case "text" if not holds_records(stored, reader):
            return Text(stored, reader)
        case "json":
            return JsonArray(stored, reader)
        case "jsonl with CR":
            return CarriageReturnLines(stored, reader)
        case _:
            return JsonLines(stored, reader)
