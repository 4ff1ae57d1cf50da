"""The text of one line, by Python's own JSON parser, or in plain words why it has none."""

import json
import re
from typing import Any

from dsir.corpus.paths import some_of

_SURROGATE = re.compile("[\ud800-\udfff]")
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


def text_of(line: bytes, field: str, flag: str) -> str:
    """The string at the dotted path `field`, which `flag` sets. Null is empty; a lone surrogate is U+FFFD."""
    record = _parse(line)
    if not isinstance(record, dict):
        problem = f"the record is {_JSON_TYPES[type(record)]}, not an object."
        raise BadRecord(problem, f'Write one object such as {{"{field}": "..."}} on each line')
    value: Any = record
    for key in field.split("."):
        if not isinstance(value, dict) or key not in value:
            if field not in record:
                has = some_of([name[:60] for name in _fields(record)], 12) or "no fields"
                raise BadRecord(f'no field "{field}". This record has: {has}.', _suggest(record, flag))
            value = record[field]  # a key with dots in it
            break
        value = value[key]
    if value is not None and not isinstance(value, str):
        problem = f'the field "{field}" is {_JSON_TYPES[type(value)]}, not a string.'
        raise BadRecord(problem, _suggest(record, flag))
    return _SURROGATE.sub("\ufffd", value or "")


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
