"""A cursor for each format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dsir.corpus.files import is_spread_out
from dsir.corpus.formats.cursor import Cursor
from dsir.corpus.formats.delimited import Delimited
from dsir.corpus.formats.json_array import JsonArray
from dsir.corpus.formats.jsonl import JsonLines
from dsir.corpus.formats.text import Text, holds_records
from dsir.corpus.reader import Reader
from dsir.corpus.shards import Span
from dsir.corpus.stored import Stored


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
            case "held":
                from dsir.corpus.formats.held import Held

                yield Held(stored, reader, keep)
            case "csv" | "tsv":
                yield Delimited(stored, reader)
            case "text" if not holds_records(stored, reader):
                yield Text(stored, reader)
            case "json" if is_spread_out(stored.data.peek()):
                yield JsonArray(stored, reader)
            case _:
                yield JsonLines(stored, reader)
