"""Records that are lines of JSON: extracting their text, and editing them without writing them anew.

The scanner reads nearly every line, and Python's parser reads those that the scanner is unsure of.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from dsir.batch import PAD, Batch, padded
from dsir.io.all_strings import blank_rows, text_or_strings, with_replaced
from dsir.io.columns import FieldValues
from dsir.io.files import Partition
from dsir.io.json_fields import JsonFields
from dsir.io.records import (
    BETWEEN_FIELDS,
    BadRecord,
    Reader,
    as_json_string,
    as_text,
    find_field,
    record_of,
    text_of,
)
from dsir.io.scanner import scan
from dsir.simd.jit import Bytes, Integers

_SHORT_ROW_BYTES = 32  # the arrays for a block's rows grow if rows are shorter than this
_BEFORE_VALUE = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')  # in an object; the group is the key
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class LineRecords:
    """`Records` that are lines of JSON, each with its newline."""

    batch: Batch
    reader: Reader
    header: Sequence[str] = ()  # if the records are from CSV: the column names, whose case does not count

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, rows: Integers) -> Self:
        return replace(self, batch=self.batch.take(rows))

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        parsed = parse(self.reader, self.batch.data, int(self.batch.offsets[-1]))
        return parsed.batch, [(bad.line, bad.why) for bad in parsed.bad]

    def labels(self, field: str) -> Batch:
        return self._fields.labels(field)

    def values(self, field: str) -> FieldValues:
        return self._fields.values(field)

    @property
    def _fields(self) -> JsonFields:
        return JsonFields(self.batch.data, self.batch.offsets[:-1], self.batch.sizes, self.header)

    def sizes(self, texts: Batch) -> Integers:
        return self.batch.sizes

    def lines(self) -> Batch:
        return self.batch

    def with_columns(self, partition: Partition) -> Self:
        lines = (self.batch[row] for row in range(len(self)))
        return replace(self, batch=Batch.of(_with_members(lines, partition, self.reader.fields[0])))

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        chunks = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
        lines: list[bytes] = []
        for row, row_chunks in groupby(chunks, lambda chunk: chunk[0]):
            lines += with_pieces(self.batch[row], self.reader.fields, (chunk[1:] for chunk in row_chunks))
        return replace(self, batch=Batch.of_bytes(lines))


class RejectedLine(NamedTuple):
    line: int  # how many of the block's lines come before it
    offset: int  # in the block
    why: BadRecord


class ParsedLines(NamedTuple):
    batch: Batch  # the text of the good lines
    row_offsets: Integers  # from the start of the block
    sizes: Integers  # with the newline, without a byte-order mark
    lines: int  # how many lines were read, blank and bad ones too
    bad: list[RejectedLine]


def parse(reader: Reader, block: Bytes, size: int) -> ParsedLines:
    """Extract the text of the lines in `block[:size]`. A reader that does not skip stops at a bad line."""
    if reader.all_strings:
        return _parse_all_strings(reader, block, size)
    by_field = []
    for field in reader.fields:
        fallback = partial(text_of, field=field, flag=reader.flag, only_field=len(reader.fields) == 1)
        by_field.append(_parse_field(block, size, field, fallback, skip_bad=reader.skips))
    first = by_field[0]
    if len(by_field) == 1:
        return first
    # A line is bad if any of its fields is, and the first such field gives the reason.
    bad = {rejected.line: rejected for parsed in reversed(by_field) for rejected in parsed.bad}
    starts = reduce(np.intersect1d, (parsed.row_offsets for parsed in by_field)) if bad else first.row_offsets
    texts = [
        parsed.batch.take(np.isin(parsed.row_offsets, starts)) if bad else parsed.batch for parsed in by_field
    ]
    sizes = first.sizes[np.searchsorted(first.row_offsets, starts)]
    joined = Batch.side_by_side(texts, reader.between_fields)
    return ParsedLines(joined, starts, sizes, first.lines, [bad[line] for line in sorted(bad)])


def _parse_all_strings(reader: Reader, block: Bytes, size: int) -> ParsedLines:
    """Parse lines as `text_or_strings` does. The scanner reads those with text in the reader's only field."""

    def text_of_line(line: bytes) -> str:
        return text_or_strings(record_of(line), reader.fields)

    parsed = _parse_field(block, size, reader.fields[0], text_of_line, skip_bad=reader.skips)
    unfinished = blank_rows(parsed.batch) if len(reader.fields) == 1 else range(len(parsed.batch))
    texts = {}
    for row in unfinished:
        start = parsed.row_offsets[row]
        texts[row] = text_of_line(block[start : start + parsed.sizes[row]].tobytes())
    return parsed._replace(batch=with_replaced(parsed.batch, texts))


def _parse_field(
    block: Bytes, size: int, field: str, fallback: Callable[[bytes], str], skip_bad: bool
) -> ParsedLines:
    """Run the scanner for one field, and call `fallback` on each line at which it stops."""
    if len(block) < size + PAD or (size and block[size - 1] != ord("\n")):
        raise ValueError("the scanner needs a final newline, and padding after it")
    keys = _keys(field)
    text = padded(size)
    # Arrays for the worst case would get huge pages, which take longer to clear than the block to scan.
    text_bounds, starts, ends = (np.empty(size // _SHORT_ROW_BYTES + 2, np.int64) for _ in range(3))
    at = rows = lines = text_bounds[0] = 0
    bad: list[RejectedLine] = []
    as_bytes = b""
    while skip_bad or not bad:
        at, rows, scanned_lines = scan(
            block, at, size, keys.data, keys.offsets, rows, text, text_bounds, starts, ends
        )
        lines += scanned_lines
        if at == size:
            break
        if rows + 1 == len(text_bounds):
            text_bounds, starts, ends = (
                np.resize(array, 2 * len(array)) for array in (text_bounds, starts, ends)
            )
            continue
        as_bytes = as_bytes or block[:size].tobytes()
        line = as_bytes[at : as_bytes.index(b"\n", at) + 1]
        try:
            value = fallback(line).encode()
        except BadRecord as why:  # a copy of the error does not keep its traceback's frames alive
            bad.append(RejectedLine(lines, at, BadRecord(why.problem, why.fix)))
        else:
            text_bounds[rows + 1] = text_bounds[rows] + len(value)
            text.data[text_bounds[rows] : text_bounds[rows + 1]] = value
            starts[rows] = at + len(BOM_UTF8) if line.startswith(BOM_UTF8) else at
            ends[rows] = at + len(line)
            rows += 1
        at += len(line)
        lines += 1
    texts = Batch(text, text_bounds[: rows + 1])
    return ParsedLines(texts, starts[:rows], ends[:rows] - starts[:rows], lines, bad)


@cache
def _keys(field: str) -> Batch:
    return Batch.of(field.split("."))


def with_pieces(line: str, fields: Sequence[str], chunks: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yield `line` once for each range of its text's characters. All but the text stays byte for byte.

    The chunk becomes a string in the first of the `fields`, and any others are left empty.
    """
    record = json.loads(line)
    if isinstance(record, str):
        text = record
        bounds = [(0, len(line.rstrip("\r\n")))]
    else:
        matches = [find_field(record, field) for field in fields]
        text = BETWEEN_FIELDS.join(as_text(value) or "" for _, value in matches)
        bounds = [_value_bounds(line, keys) for keys, _ in matches]
    for first, last in chunks:
        edited = line
        for start, stop in sorted(set(bounds), reverse=True):  # from the end, so that no edit moves the next
            value = text[first:last] if (start, stop) == bounds[0] else ""
            edited = edited[:start] + json.dumps(value, ensure_ascii=False) + edited[stop:]
        yield edited.encode(errors="backslashreplace")


def _value_bounds(line: str, keys: Sequence[str]) -> tuple[int, int]:
    """Return where the value at `keys` starts and stops in a valid object. Of equal keys, the last counts."""
    start = line.index("{")
    stop = 0
    for key in keys:
        at = start
        while member := _BEFORE_VALUE.match(line, at):
            at = _DECODER.raw_decode(line, member.end())[1]
            if json.loads(member[1]) == key:
                start = member.end()
                stop = at
    return start, stop


def _with_members(lines: Iterable[str], partition: Partition, text_field: str) -> Iterator[str]:
    """Yield each valid line with the partition's columns as its last members, less any that it has already.

    A line that is a bare string becomes an object, with that string in `text_field`.
    """
    members = []
    for name, value in partition:
        key = json.dumps(name, ensure_ascii=False)
        members.append(
            (name, key, f", {key}: {json.dumps(value, ensure_ascii=False, default=as_json_string)}")
        )
    for line in lines:
        if line.lstrip().startswith('"'):
            line = f"{{{json.dumps(text_field)}: {line.strip()}}}\n"
        added = [member for name, key, member in members if key not in line or name not in json.loads(line)]
        end = line.rindex("}")
        yield line[:end] + "".join(added) + line[end:]
