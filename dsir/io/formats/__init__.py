"""The file formats, one to a module. `open_span` picks a file's class from `dsir.io.FORMATS`."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from dsir.io import FORMATS
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.formats.base import Format
from dsir.io.formats.detection import format_of, text_is_json_lines
from dsir.io.formats.wrappers import Filtered, Partitioned
from dsir.io.records import Reader
from dsir.io.shards import Span
from dsir.io.tables import OptionalField

_import_class: Callable[[str], type[Format]] = cache(pkgutil.resolve_name)


@contextmanager
def open_span(
    span: Span,
    reader: Reader,
    progress: Callable[[int], None] = lambda _: None,
    keep: Sequence[str] | None = (),
    verify: bool = True,
    whole: bool = False,
) -> Iterator[Format]:
    """Open a span of a file for one forward pass.

    Args:
        span: The file, or a range of its bytes.
        reader: Which fields hold the text, which rows count, and whether bad records are skipped.
        progress: Called with each number of stored bytes that the pass gets through.
        keep: The fields that a table's records need besides the text and the conditions' fields.
            None is all of them.
        verify: Whether a reader that skips damage first checks the compressed streams, which unpacks the
            whole file. Pass False to read only a file's head, or rows that an earlier pass has found.
        whole: Whether all of the span's rows will be read, so that a store may send them in large ranges.
    """
    if keep is not None:
        keep = [*keep, *(OptionalField(condition.field) for condition in reader.where)]
    with OpenFile(span, progress, whole) as opened:
        if verify and reader.skips and not span.file.is_table:
            opened.verify()
        try:
            name = format_of(opened)
        except Damaged as damage:
            opened.damage = damage
            name = "foreign"
        if name == "text" and text_is_json_lines(opened, reader):
            name = "jsonl"
        format = _import_class(FORMATS[name].class_path)(opened, reader, keep)
        if span.file.partition:
            format = Partitioned(format)
        yield Filtered(format) if reader.where else format
