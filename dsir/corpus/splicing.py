"""Changing one part of a line of JSON, and keeping the rest byte for byte."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from dsir.corpus.files import Partition
from dsir.corpus.records import BETWEEN_FIELDS, as_text, find, spelled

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
