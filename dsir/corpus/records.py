"""The text of one line, by Python's own JSON parser, or in plain words why it has none."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from dsir.corpus.paths import some_of

_SURROGATE = re.compile("[\ud800-\udfff]")
_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')  # all before a value
_DECODER = json.JSONDecoder()
_JSON_TYPES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}


class BadRecord(Exception):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem, self.fix = problem, fix


def text_of(line: bytes, field: str, flag: str, *joined: str) -> str:
    """The string at the dotted path `field`, which `flag` sets. Null is empty; a lone surrogate is U+FFFD."""
    record = _parse(line)
    if not isinstance(record, dict):
        problem = f"the record is {_JSON_TYPES[type(record)]}, not an object."
        raise BadRecord(problem, f'Write one object such as {{"{field}": "..."}} on each line')
    return "\n".join(_string(record, name, flag) for name in (field, *joined))


def label_of(line: bytes, field: str) -> str:
    """A row's value of any type as a name, such as a domain's; empty if it has none."""
    value = _find(_parse(line), field)[1]
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    return "" if value is None else json.dumps(value)[: len(line)]


def why_no_label(line: bytes, field: str) -> str:
    record = _parse(line)
    return f'the field "{field}" is empty.' if _find(record, field)[0] else _lacks(record, field)


def with_pieces(source: str, field: str, stretches: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """A row once for each stretch of its text's characters. All but the text stays byte for byte."""
    keys, text = _find(json.loads(source), field)
    start, stop = source.index("{"), 0
    for key in keys:
        start, stop = _value_at(source, start, key)
    for first, last in stretches:
        piece = json.dumps(text[first:last], ensure_ascii=False)
        yield (source[:start] + piece + source[stop:]).encode(errors="backslashreplace")


def _value_at(source: str, at: int, key: str) -> tuple[int, int]:
    """The bounds of `key`'s last value in the valid object that opens at `at`."""
    found = (0, 0)
    while member := _MEMBER.match(source, at):
        at = _DECODER.raw_decode(source, member.end())[1]
        if json.loads(member[1]) == key:
            found = member.end(), at
    return found


def _find(record: dict[str, Any], field: str) -> tuple[list[str], Any]:
    """The keys that lead to a field, and its value. A missing field has no keys."""
    value: Any = record
    for key in field.split("."):
        if not isinstance(value, dict) or key not in value:
            return ([field], record[field]) if field in record else ([], None)  # a key with dots in it
        value = value[key]
    return field.split("."), value


def _string(record: dict[str, Any], field: str, flag: str) -> str:
    keys, value = _find(record, field)
    if not keys:
        raise BadRecord(_lacks(record, field), _suggest(record, flag))
    if value is not None and not isinstance(value, str):
        problem = f'the field "{field}" is {_JSON_TYPES[type(value)]}, not a string.'
        raise BadRecord(problem, _suggest(record, flag))
    return _SURROGATE.sub("\ufffd", value or "")


def _lacks(record: dict[str, Any], field: str) -> str:
    has = some_of([name[:60] for name in _fields(record)], 12) or "no fields"
    return f'no field "{field}". This record has: {has}.'


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError as error:
        problem = f"not UTF-8 (byte 0x{error.object[error.start]:02x} at column {error.start + 1})."
        raise BadRecord(problem, "Convert the file, as with `iconv -f ITS-ENCODING -t UTF-8`") from None
    except json.JSONDecodeError as error:
        reason, near = error.msg.removesuffix(" at"), error.doc[max(error.pos - 20, 0) : error.pos + 20]
        problem = f"not valid JSON ({reason} at column {error.colno}, in {near!r})."
        if error.doc.startswith("["):
            raise BadRecord(problem, "If the file is one JSON array, convert it with `jq -c '.[]'`") from None
        raise BadRecord(problem, "Write one whole JSON object on each line, ending in LF or CRLF") from None
    except RecursionError:
        raise BadRecord("the record is nested too deeply.", "Flatten it") from None
    except ValueError:
        raise BadRecord("a number has too many digits.", "Put it in quotes") from None


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """The record's values by dotted path, two levels deep."""
    fields = {}
    for key, value in record.items():
        nested = isinstance(value, dict) and value
        fields.update({f"{key}.{inner}": item for inner, item in value.items()} if nested else {key: value})
    return fields


def _suggest(record: dict[str, Any], flag: str) -> str:
    lengths = {name: len(value) for name, value in _fields(record).items() if isinstance(value, str)}
    if not lengths:
        return f"Name a field that holds a string with {flag}"
    return f"Use {flag} {max(lengths, key=lengths.__getitem__)[:60]}"
