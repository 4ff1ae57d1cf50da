"""Rows that are lines of JSON: the scanner reads them, and Python's parser those that it leaves.

Changing one part of a line of JSON, and keeping the rest byte for byte.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from dsir.batch import PAD, Batch, padded
from dsir.io.files import MARK, Partition
from dsir.io.records import BETWEEN_FIELDS, BadRecord, Reader, as_text, find, label_of, spelled, text_of
from dsir.io.scanner import scan
from dsir.simd.jit import Bytes, Integers

_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')  # all before a value
_DECODER = json.JSONDecoder()


def with_pieces(source: str, fields: Sequence[str], stretches: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """A row once for each stretch of its text's characters. All but the text stays byte for byte.

    The piece is a string in the first field, and any others are left empty.
    """
    record = json.loads(source)
    if isinstance(record, str):
        text, places = record, {(0, len(source.rstrip("\r\n"))): True}
    else:
        found = [find(record, field) for field in fields]
        text = BETWEEN_FIELDS.join(as_text(value) or "" for _, value in found)
        places = {_bounds(source, keys): k == 0 for k, (keys, _) in reversed(list(enumerate(found)))}
    for first, last in stretches:
        row = source
        for (start, stop), holds in sorted(places.items(), reverse=True):
            row = row[:start] + json.dumps(text[first:last] * holds, ensure_ascii=False) + row[stop:]
        yield row.encode(errors="backslashreplace")


def with_members(lines: Iterable[str], partition: Partition, text_field: str) -> Iterator[str]:
    """Each valid row, with the partition's columns as its last members, unless it has such keys already.

    A row that is a bare string becomes an object, with that string in `text_field`.
    """
    members = []
    for name, value in partition:
        key = json.dumps(name, ensure_ascii=False)
        members.append((name, key, f", {key}: {json.dumps(value, ensure_ascii=False, default=spelled)}"))
    for line in lines:
        if line.lstrip().startswith('"'):
            line = f"{{{json.dumps(text_field)}: {line.strip()}}}\n"
        added = [member for name, key, member in members if key not in line or name not in json.loads(line)]
        end = line.rindex("}")
        yield line[:end] + "".join(added) + line[end:]


def _bounds(source: str, keys: Sequence[str]) -> tuple[int, int]:
    """Of the value that `keys` lead to in a valid object. Of two equal keys, the last counts."""
    start, stop = source.index("{"), 0
    for key in keys:
        at = start
        while member := _MEMBER.match(source, at):
            at = _DECODER.raw_decode(source, member.end())[1]
            if json.loads(member[1]) == key:
                start, stop = member.end(), at
    return start, stop


_SHORT_ROW = 32


class Bad(NamedTuple):
    line: int  # how many of the block's lines come before it
    at: int
    why: BadRecord


class Parsed(NamedTuple):
    batch: Batch
    starts: Integers
    sizes: Integers  # with the newline, without a byte-order mark
    lines: int
    bad: list[Bad]


@dataclass(frozen=True)
class LineRecords:
    batch: Batch
    reader: Reader
    header: Sequence[str] = ()  # of the CSV file that they are from, whose letter case does not count

    def __len__(self) -> int:
        return len(self.batch)

    def take(self, rows: Integers) -> Self:
        return replace(self, batch=self.batch.take(rows))

    def texts(self) -> tuple[Batch, list[tuple[int, BadRecord]]]:
        parsed = parse(self.reader, self.batch.data, int(self.batch.offsets[-1]))
        return parsed.batch, [(bad.line, bad.why) for bad in parsed.bad]

    def labels(self, field: str) -> Batch:
        field = next(iter(columns_named(field, self.header)), field)
        size = int(self.batch.offsets[-1])
        return _parse(self.batch.data, size, field, False, partial(label_of, field=field), True).batch

    def sizes(self, texts: Batch) -> Integers:
        return self.batch.sizes

    def lines(self) -> Batch:
        return self.batch

    def with_columns(self, partition: Partition) -> Self:
        lines = (self.batch[row] for row in range(len(self)))
        return replace(self, batch=Batch.of(with_members(lines, partition, self.reader.fields[0])))

    def with_pieces(self, rows: Integers, pieces: Batch, starts: Integers, ends: Integers) -> Self:
        stretches = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
        lines = [
            line
            for row, its in groupby(stretches, lambda stretch: stretch[0])
            for line in with_pieces(self.batch[row], self.reader.fields, (stretch[1:] for stretch in its))
        ]
        return replace(self, batch=Batch.of_bytes(lines))


def columns_named(field: str, header: Sequence[str]) -> list[str]:
    """In another letter case only if none has the same."""
    return [name for name in header if name == field] or [
        n for n in header if n.casefold() == field.casefold()
    ]


def parse(reader: Reader, block: Bytes, size: int) -> Parsed:
    """The rows of `block[:size]`. A reader that does not skip gets no further than the first bad line."""
    each = [
        _parse(block, size, field, True, read, reader.skips)
        for field in reader.fields
        for read in [partial(text_of, field=field, flag=reader.flag, alone=len(reader.fields) == 1)]
    ]
    if len(each) == 1:
        return each[0]
    bad = {its.line: its for parsed in reversed(each) for its in parsed.bad}
    starts = reduce(np.intersect1d, (parsed.starts for parsed in each)) if bad else each[0].starts
    batches = [parsed.batch.take(np.isin(parsed.starts, starts)) if bad else parsed.batch for parsed in each]
    sizes = each[0].sizes[np.searchsorted(each[0].starts, starts)]
    text = Batch.side_by_side(batches, BETWEEN_FIELDS)
    return Parsed(text, starts, sizes, each[0].lines, [bad[line] for line in sorted(bad)])


@cache
def _keys(field: str) -> Batch:
    return Batch.of(field.split("."))


def _parse(
    block: Bytes, size: int, field: str, lists: bool, read: Callable[[bytes], str], goes_on: bool
) -> Parsed:
    if len(block) < size + PAD or (size and block[size - 1] != ord("\n")):
        raise ValueError("the scanner needs a final newline, and padding after it")
    keys, text = _keys(field), padded(size)
    # Room for the worst case would get huge pages, which take longer to clear than the block to scan.
    offsets, starts, ends = (np.empty(size // _SHORT_ROW + 2, np.int64) for _ in range(3))
    at = rows = lines = offsets[0] = 0
    bad: list[Bad] = []
    raw = b""
    while goes_on or not bad:
        at, rows, passed = scan(
            block, at, size, keys.data, keys.offsets, lists, rows, text, offsets, starts, ends
        )
        lines += passed
        if at == size:
            break
        if rows + 1 == len(offsets):
            offsets, starts, ends = (np.resize(its, 2 * len(its)) for its in (offsets, starts, ends))
            continue
        raw = raw or block[:size].tobytes()
        line = raw[at : raw.index(b"\n", at) + 1]
        try:
            found = read(line).encode()
        except BadRecord as why:
            bad.append(Bad(lines, at, BadRecord(why.problem, why.fix)))  # without the frames that it holds
        else:
            offsets[rows + 1] = offsets[rows] + len(found)
            text.data[offsets[rows] : offsets[rows + 1]] = found
            starts[rows], ends[rows] = at + len(MARK) * line.startswith(MARK), at + len(line)
            rows += 1
        at, lines = at + len(line), lines + 1
    return Parsed(Batch(text, offsets[: rows + 1]), starts[:rows], ends[:rows] - starts[:rows], lines, bad)
