"""A cursor for each format."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from dsir.corpus.files import File, is_spread_out
from dsir.corpus.formats.cursor import Cursor
from dsir.corpus.formats.delimited import Delimited, NoColumn
from dsir.corpus.formats.json_array import JsonArray
from dsir.corpus.formats.jsonl import JsonLines
from dsir.corpus.formats.text import Text
from dsir.corpus.reader import Reader
from dsir.corpus.records import has_field
from dsir.corpus.shards import Span
from dsir.corpus.stored import Stored

_LONGEST_NOTE = 16 << 20


@contextmanager
def opened(
    span: Span, reader: Reader, tick: Callable[[int], None] = lambda _: None, keep: Sequence[str] | None = ()
) -> Iterator[Cursor]:
    """A table's records have the text and the fields to `keep`; with None, all of them."""
    with Stored(span, tick) as stored:
        match span.file.format:
            case "parquet":
                from dsir.corpus.formats.parquet import Parquet

                yield Parquet(stored, reader, keep)
            case "arrow" | "dataset":
                from dsir.corpus.formats.arrow import Arrow

                yield Arrow(stored, reader)
            case "csv" | "tsv":
                yield Delimited(stored, reader)
            case "text":
                yield Text(stored, reader)
            case "json" if is_spread_out(stored.data.peek()):
                yield JsonArray(stored, reader)
            case _:
                yield JsonLines(stored, reader)


def lacks_text(reader: Reader, name: str) -> bool:
    """Whether a file is a table, or a single JSON object, without the reader's fields."""
    with Stored(Span(File.at(name))) as stored:
        if stored.file.format != "json":
            return isinstance(next(Delimited(stored, reader).records(), (0, b""))[1], NoColumn)
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(stored.data.read(_LONGEST_NOTE)), dict):
                return not all(has_field(record, field) for field in reader.fields)
        return False
