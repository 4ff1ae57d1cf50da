"""A cursor for each format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dsir.corpus.detection import format_of
from dsir.corpus.files import TABLES
from dsir.corpus.formats.cursor import Cursor
from dsir.corpus.formats.decoded import Unreadable
from dsir.corpus.formats.delimited import Delimited
from dsir.corpus.formats.json_array import JsonArray
from dsir.corpus.formats.jsonl import CarriageReturnLines, JsonLines
from dsir.corpus.formats.partitioned import Partitioned
from dsir.corpus.formats.text import Text, holds_records
from dsir.corpus.reader import Reader
from dsir.corpus.shards import Span
from dsir.corpus.stored import Damaged, Stored


@contextmanager
def opened(
    span: Span,
    reader: Reader,
    tick: Callable[[int], None] = lambda _: None,
    keep: Sequence[str] | None = (),
    verify: bool = True,
) -> Iterator[Cursor]:
    """Open a span for one pass. A table's records have the text and the fields to `keep`; with None, all.

    A reader that skips damage first checks the file's compressed streams, which unpacks all of it. Pass
    `verify=False` to read only a file's head, or rows that an earlier pass has found.
    """
    with Stored(span, tick) as stored:
        if verify and reader.skips and span.file.format not in TABLES:
            stored.verify()
        cursor = _cursor(stored, reader, keep)
        yield Partitioned(cursor) if span.file.partition else cursor


def _cursor(stored: Stored, reader: Reader, keep: Sequence[str] | None) -> Cursor:
    try:
        format = format_of(stored)
    except Damaged as why:
        return Unreadable(stored, reader, why)
    match format:
        case "parquet":
            from dsir.corpus.formats.parquet import Parquet

            return Parquet(stored, reader, keep)
        case "arrow" | "dataset":
            from dsir.corpus.formats.arrow import Arrow

            return Arrow(stored, reader)
        case "held":
            from dsir.corpus.formats.held import Held

            return Held(stored, reader, keep)
        case "wet":
            from dsir.corpus.formats.wet import Wet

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
