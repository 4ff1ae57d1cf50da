"""The text of one record, by Python's own JSON parser, or in plain words why it has none.

This defines what the scanner and the Arrow kernels must give.

Where a row's text is, and what to do about a row that has none.
"""

import base64
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, time
from typing import Any

from dsir.errors import UsageError, some_of

Fields = str | Sequence[str]


@dataclass(frozen=True)
class Reader:
    """`flag` is the one to name when the fields are wrong."""

    fields: tuple[str, ...] = ("text",)
    on_error: str = "fail"
    flag: str = "--text-field"
    may_skip: bool = True  # whether the user has --on-error to turn to

    def __post_init__(self) -> None:
        if self.on_error not in ("fail", "skip"):
            raise UsageError(f"--on-error must be fail or skip, not {self.on_error!r}.")
        for field in self.fields or [""]:
            checked_field(self.flag, field)

    @classmethod
    def of(cls, fields: Fields, on_error: str) -> "Reader":
        return cls(_listed(fields), on_error)

    def on(self, fields: Fields | None, flag: str) -> "Reader":
        """A reader of the fields that `flag` gives; by default, of this one's."""
        given = isinstance(fields, str) or fields
        return replace(self, fields=_listed(fields) if given else self.fields, flag=flag)

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    @property
    def setting(self) -> str | list[str]:
        """The fields, as a stored file has them."""
        return list(self.fields) if len(self.fields) > 1 else self.fields[0]

    @property
    def identity(self) -> list[str]:
        """The reader's part of a digest. The order is fixed: a stored model's `fitted_on` includes it."""
        return [self.fields[0], self.on_error, *self.fields[1:]]


def checked_field(flag: str, field: object) -> str:
    if not isinstance(field, str) or not field or not field.isprintable():
        raise UsageError(f"{flag} must name a field, such as text or meta.body, not {field!r}.")
    return field


def domain_field_of(given: str | None) -> str | None:
    return None if given is None else checked_field("--domain-field", given)


def _listed(fields: Any) -> tuple[str, ...]:
    return tuple(fields) if isinstance(fields, list | tuple) else (fields,)


DEEPEST = 500
CONVERT = "Convert the file, as with `iconv -f ITS-ENCODING -t UTF-8`"
BETWEEN_FIELDS, BETWEEN_ITEMS = "\n", "\n\n"
SAID = ("content", "value", "text")  # where a chat message has its words
_WORDLESS = (*SAID, "type", "tool_calls", "function_call")  # keys of a message or a part that may have none
_TOOLS = ("tool", "function")  # roles whose messages may have none either
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_A_DOWNLOAD = re.compile(
    rb"\s*(<(!doctype|html|\?xml|error|head)|version https://git-lfs)", re.IGNORECASE
)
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


class TooDeep(BadRecord):
    def __init__(self) -> None:
        super().__init__(f"the record is nested more than {DEEPEST} deep, which is the limit.", "Flatten it")


class _NotText(Exception):
    pass


def text_of(line: bytes, field: str, flag: str, alone: bool = True) -> str:
    """The text at the dotted path `field`, which `flag` sets. Read `alone`, it may be a bare string."""
    record = record_of(line)
    if isinstance(record, str) and alone:
        return without_surrogates(record)
    if not isinstance(record, dict):
        problem = f"the record is {_JSON_TYPES[type(record)]}, not an object."
        if isinstance(record, list):
            raise BadRecord(problem, f'Put it in an object, as in {{"{field}": [...]}}')
        raise BadRecord(problem, f'Write one object such as {{"{field}": "..."}} on each line')
    return text_in(record, field, flag)


def text_in(record: dict[str, Any], field: str, flag: str) -> str:
    """Null and NaN are empty, a list is its items' text, and a lone surrogate is U+FFFD."""
    try:
        keys, value = find(record, field)
        if not keys:
            raise BadRecord(_lacks(record, field), _suggest(record, field, flag))
        return without_surrogates(as_text(value) or "")
    except _NotText as error:
        what = _JSON_TYPES.get(type(error.args[0]), "another type")
        if error.args[0] is value:
            problem = f'the field "{field}" is {what}, not a string.'
        else:
            problem = f'the field "{field}" is a list that holds {what}, not paragraphs or chat messages.'
        raise BadRecord(problem, _suggest(record, field, flag)) from None
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def has_field(record: dict[str, Any], field: str) -> bool:
    return bool(find(record, field)[0])


def label_of(line: bytes, field: str) -> str:
    """A row's value of any type as a name, such as a domain's; empty if it has none."""
    value = find(record_of(line), field)[1]
    if isinstance(value, str):
        return without_surrogates(value)
    return "" if is_missing(value) else json.dumps(value)[: len(line)]


def why_no_label(line: bytes, field: str) -> str:
    record = record_of(line)
    return f'the field "{field}" is empty.' if has_field(record, field) else _lacks(record, field)


def is_missing(value: Any) -> bool:
    """Whether a value is null, or NaN as pandas writes a missing one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def spelled(value: Any) -> str:
    """A value that JSON has no type for, as a string: bytes in base64, and times in ISO 8601."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def without_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def not_utf8(error: UnicodeDecodeError) -> BadRecord:
    column = error.start - error.object.rfind(b"\n", 0, error.start)
    return BadRecord(f"not UTF-8 (byte 0x{error.object[error.start]:02x} at column {column}).", CONVERT)


def not_a_download(head: bytes) -> BadRecord | None:
    if _NOT_A_DOWNLOAD.match(head):
        start = head[:40].strip().decode(errors="replace")
        return BadRecord(
            f"this is a web page or a Git LFS pointer, not data ({start!r}).", "Download it again"
        )
    return None


def find(record: Any, field: str) -> tuple[list[str], Any]:
    """The keys that lead to a field, and its value. A missing field has no keys.

    At a list the keys end, and the rest of the path is followed in each item.
    """
    value, keys = record, field.split(".")
    for depth, key in enumerate(keys):
        if depth and isinstance(value, list):
            rest = ".".join(keys[depth:])
            items = [
                (keys, _words(item, rest))
                if _is_message(item) and rest in SAID and rest in item
                else find(item, rest)
                for item in value
            ]
            if not items or any(found for found, _ in items):
                return keys[:depth], [item for _, item in items]
        if not isinstance(value, dict) or key not in value:
            dotted = isinstance(record, dict) and field in record  # a key with dots in it
            return ([field], record[field]) if dotted else ([], None)
        value = value[key]
    return keys, value


def as_text(value: Any, inside: bool = False) -> str | None:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return None
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, list):
        raise _NotText(value)
    if (
        not inside
        and value
        and all(isinstance(item, dict) and item.keys().isdisjoint(SAID) for item in value)
    ):
        raise _NotText(value[0])  # a message may lack words, but if all do they are under another key
    parts = []
    for item in value:
        if isinstance(item, dict) and (any(key in item for key in _WORDLESS) or item.get("role") in _TOOLS):
            if (said := next((key for key in SAID if not is_missing(item.get(key))), None)) is None:
                continue
            item = _words(item, said) if _is_message(item) or inside else item[said]
        if (part := as_text(item, True)) is not None:
            parts.append(part)
    return BETWEEN_ITEMS.join(parts)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _words(message: dict[str, Any], key: str) -> str | None:
    """The text of a message's content, under `key`. Data, such as a tool's result, is its JSON.

    In a list of parts, those without words, such as images, are left out.
    """
    content = message[key]
    parts = [content] if isinstance(content, dict) else content
    if isinstance(parts, list) and parts:
        # A tool's own data may well have a "type" or a "value".
        from_tool = message.get("role") in _TOOLS or message.get("type") == "tool_result"
        keys = ("text", "content") if from_tool else _WORDLESS
        parts = [part for part in parts if not isinstance(part, dict) or not part.keys().isdisjoint(keys)]
    with suppress(_NotText):
        if parts != [] or content == []:
            return as_text(parts, True)
    return json.dumps(content, ensure_ascii=False, default=spelled)


def record_of(line: bytes) -> Any:
    try:
        record = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    except json.JSONDecodeError as error:
        raise not_a_download(line) or not_json(error, error.colno) from None
    except RecursionError:
        raise TooDeep from None
    except ValueError:
        raise BadRecord("a number has too many digits.", "Put it in quotes") from None
    if line.count(b"[") + line.count(b"{") > DEEPEST and _depth(record) > DEEPEST:
        raise TooDeep
    return record


def not_json(error: json.JSONDecodeError, column: int) -> BadRecord:
    reason, near = error.msg.removesuffix(" at"), error.doc[max(error.pos - 20, 0) : error.pos + 20]
    problem = f"not valid JSON ({reason} at column {column}, in {near!r})."
    if error.doc.startswith("[") or error.doc.strip() == "{":
        return BadRecord(
            problem, "Put one record on each line, as `jq -c` does, or only one JSON array in the file"
        )
    return BadRecord(
        problem, "Write one whole JSON object on each line, in UTF-8, and end all the lines alike"
    )


def _depth(record: Any) -> int:
    depth, level = 0, [record]
    while level := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    return depth


def _lacks(record: Any, field: str) -> str:
    has = some_of([name[:60] for name in _fields(record)], 12) if isinstance(record, dict) else ""
    return f'no field "{field}". This record has: {has or "no fields"}.'


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """The record's values by dotted path, two levels deep."""
    fields = {}
    for key, value in record.items():
        nested = isinstance(value, dict) and value
        fields.update({f"{key}.{inner}": item for inner, item in value.items()} if nested else {key: value})
    return fields


def _suggest(record: dict[str, Any], field: str, flag: str) -> str:
    lengths = {}
    for name, value in _fields(record).items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and field in first and name not in ("messages", "conversations"):
            return f"If each item of {name[:60]} is a document, take them out with `jq -c '.{name[:60]}[]'`"
        inner = [f"{name}.{key}" for key in first] if isinstance(first, dict) else []
        for path in (name, *inner):
            try:
                lengths[path] = len(as_text(find(record, path)[1]) or "")
            except (_NotText, UnicodeDecodeError):
                continue
            if path == name:
                break
    if not any(lengths.values()):
        return f"Use {flag} FIELD, for a field that holds a string"
    return f"Use {flag} {max(lengths, key=lengths.__getitem__)[:60]}"
