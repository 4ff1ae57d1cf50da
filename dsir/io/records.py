"""Where a record's text is, and how to get it with Python's own JSON parser, or say why it has none.

This plain code defines what the scanner and the Arrow kernels must give.
"""

import base64
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, time
from difflib import get_close_matches
from typing import Any

from dsir.errors import DsirError, UsageError, some_of
from dsir.io.conditions import Condition

CONVERT = "Convert the file, as with `iconv -f ITS-ENCODING -t UTF-8`"  # the fix for text that is not UTF-8
BETWEEN_FIELDS = "\n"  # joins a record's text fields
BETWEEN_ITEMS = "\n\n"  # joins a list's paragraphs or chat messages
BETWEEN_STRINGS = "\n\x1e\n"  # joins all the strings of a record; U+001E is ASCII's record separator
CONTENT_KEYS = ("content", "value", "text")  # where a chat message has its text, in order of preference
# An object with any of these keys is a chat message or a part of one, even if it has no text.
_MESSAGE_KEYS = (*CONTENT_KEYS, "type", "tool_calls", "function_call")
_TOOL_ROLES = ("tool", "function")  # a message with such a role may have no text either
_MAX_DEPTH = 500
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

Fields = str | Sequence[str]


@dataclass(frozen=True)
class Reader:
    """Which fields hold a record's text, which records count, and what to do about a bad record."""

    fields: tuple[str, ...] = ("text",)  # dotted paths
    on_error: str = "fail"
    flag: str = "--text-field"  # the flag that a message names if the fields are wrong
    may_skip: bool = True  # whether a message may suggest --on-error skip
    all_strings: bool = False  # whether a record without text in `fields` gives all its strings
    between_fields: str = BETWEEN_FIELDS  # examples are read with BETWEEN_STRINGS, to tell their fields apart
    where: tuple[Condition, ...] = ()  # a row that fails any of these is read with empty text

    def __post_init__(self) -> None:
        if self.on_error not in ("fail", "skip"):
            raise UsageError(f"--on-error must be fail or skip, not {self.on_error!r}.")
        for field in self.fields or [""]:
            checked_field(self.flag, field)

    @classmethod
    def of(cls, fields: Fields, on_error: str) -> "Reader":
        """Return a reader of one field or several, as the user gave them."""
        return cls(_as_tuple(fields), on_error)

    def on(self, fields: Fields | None, flag: str) -> "Reader":
        """Return a reader of the `fields` that the user gave with `flag`; by default, of this one's.

        It has no conditions, since those are for the pool alone.
        """
        is_given = isinstance(fields, str) or fields
        return replace(self, fields=_as_tuple(fields) if is_given else self.fields, flag=flag, where=())

    def with_where(self, expressions: str | Sequence[str] | None) -> "Reader":
        """Return a reader with the conditions that the user gave with --where, or raise UsageError.

        Their order and any repeats do not count.
        """
        conditions = set(map(Condition.parse, () if expressions is None else _as_tuple(expressions)))
        return replace(self, where=tuple(sorted(conditions, key=str)))

    def error(self, place: str, bad: "BadRecord", skip_to: str = "leave such records out") -> DsirError:
        """Return the error that stops a run at a bad record. `place` is its file and line."""
        or_skip = f", or add --on-error skip to {skip_to}" if self.may_skip else ""
        return DsirError(f"{place}: {bad.problem}\n{bad.fix}{or_skip}.")

    def or_all_strings(self) -> "Reader":
        """Return a reader that gives all the strings of a record that has no text in this one's fields."""
        return replace(self, all_strings=True)

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    @property
    def setting(self) -> str | list[str]:
        """The fields as a manifest stores them: one string, or a list of several."""
        return list(self.fields) if len(self.fields) > 1 else self.fields[0]

    @property
    def identity(self) -> list[str]:
        """The reader's part of a digest. The order is fixed: a stored model's `fitted_on` includes it."""
        parts = [self.fields[0], self.on_error, *self.fields[1:]]
        if self.all_strings:
            parts.append("")  # no field has this name
        parts += (f"\n{condition}" for condition in self.where)  # nor a line break in its name
        return parts


class BadRecord(Exception):
    """A record has no text. `problem` is a sentence without its capital, and `fix` one without its stop."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix


class TooDeep(BadRecord):
    def __init__(self) -> None:
        super().__init__(
            f"the record is nested more than {_MAX_DEPTH} deep, which is the limit.", "Flatten it"
        )


class NotText(Exception):
    """The argument is a value that cannot be read as text."""


def checked_field(flag: str, field: object) -> str:
    """Return the value given for `flag`, or raise UsageError if it cannot name a field."""
    if not isinstance(field, str) or not field or not field.isprintable():
        raise UsageError(f"{flag} must name a field, such as text or meta.body, not {field!r}.")
    return field


def domain_field_of(given: str | None) -> str | None:
    """Check and return the value of --domain-field, which is optional."""
    return None if given is None else checked_field("--domain-field", given)


def record_of(line: bytes) -> Any:
    """Parse a line of JSON, or raise BadRecord."""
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
    if line.count(b"[") + line.count(b"{") > _MAX_DEPTH and _depth(record) > _MAX_DEPTH:
        raise TooDeep
    return record


def text_of(line: bytes, field: str, flag: str, only_field: bool = True) -> str:
    """Return the text in a line of JSON, as `text_in` does. For an `only_field`, a bare string will do."""
    record = record_of(line)
    if isinstance(record, str) and only_field:
        return without_surrogates(record)
    if not isinstance(record, dict):
        problem = f"the record is {_JSON_TYPES[type(record)]}, not an object."
        if isinstance(record, list):
            raise BadRecord(problem, f'Put it in an object, as in {{"{field}": [...]}}')
        raise BadRecord(problem, f'Write one object such as {{"{field}": "..."}} on each line')
    return text_in(record, field, flag)


def text_in(record: dict[str, Any], field: str, flag: str) -> str:
    """Return the text at the dotted path `field`, or raise a BadRecord that suggests a value for `flag`."""
    try:
        keys, value = find_field(record, field)
        if not keys:
            raise BadRecord(_no_such_field(record, field), _suggest_field(record, field, flag))
        return without_surrogates(as_text(value) or "")
    except NotText as error:
        what = _JSON_TYPES.get(type(error.args[0]), "another type")
        if error.args[0] is value:
            problem = f'the field "{field}" is {what}, not a string.'
        else:
            problem = f'the field "{field}" is a list that holds {what}, not paragraphs or chat messages.'
        raise BadRecord(problem, _suggest_field(record, field, flag)) from None
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None


def as_label(value: Any) -> str:
    """Return a value of any type as a string, such as a domain's name. A missing value is empty."""
    if isinstance(value, str):
        return without_surrogates(value)
    return "" if is_missing(value) else json.dumps(value)


def why_no_label(line: bytes, field: str) -> str:
    """Say why the label of a line of JSON is empty."""
    record = record_of(line)
    return f'the field "{field}" is empty.' if has_field(record, field) else _no_such_field(record, field)


def has_field(record: dict[str, Any], field: str) -> bool:
    """Return whether a record has the dotted path `field`, even if its value is null."""
    return bool(find_field(record, field)[0])


def field_names(record: Any) -> list[str]:
    """Return the dotted paths of a record's values."""
    if isinstance(record, list) and record:
        return field_names(record[0])
    if not isinstance(record, dict):
        return []
    names = []
    for key, value in record.items():
        names += [f"{key}.{inner}" for inner in field_names(value)] or [key]
    return names


def nearest_name(field: str, names: Sequence[str]) -> str | None:
    """Return the one of the dotted `names` that a user may have meant by `field`, if any is like it."""
    by_spelling = {name.rpartition(".")[2].casefold(): name for name in names}
    by_spelling |= {name.casefold(): name for name in names}
    nearest = get_close_matches(field.casefold(), by_spelling, 1, cutoff=0.55)
    return by_spelling[nearest[0]] if nearest else None


def find_field(record: Any, field: str) -> tuple[list[str], Any]:
    """Return the keys that lead to the dotted path `field`, and its value. A missing field has no keys.

    At a list the keys end, and the rest of the path is followed in each item.
    """
    value = record
    keys = field.split(".")
    for depth, key in enumerate(keys):
        if depth and isinstance(value, list):
            rest = ".".join(keys[depth:])
            matches = [_find_in_item(item, rest) for item in value]
            if not matches or any(item_keys for item_keys, _ in matches):
                return keys[:depth], [item_value for _, item_value in matches]
        if not isinstance(value, dict) or key not in value:
            key_has_dots = isinstance(record, dict) and field in record
            return ([field], record[field]) if key_has_dots else ([], None)
        value = value[key]
    return keys, value


def as_text(value: Any, nested: bool = False) -> str | None:
    """Return a value's text, or None if it is missing. A list's paragraphs or chat messages are joined.

    A `nested` value lies inside a list or a message.
    """
    if isinstance(value, str):
        return value
    if is_missing(value):
        return None
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, list):
        raise NotText(value)
    lack_content = (isinstance(item, dict) and item.keys().isdisjoint(CONTENT_KEYS) for item in value)
    if not nested and value and all(lack_content):
        raise NotText(value[0])  # one message may lack text, but if all do, it is under another key
    parts = []
    for item in value:
        if isinstance(item, dict) and (item.keys() & _MESSAGE_KEYS or item.get("role") in _TOOL_ROLES):
            key = next((key for key in CONTENT_KEYS if not is_missing(item.get(key))), None)
            if key is None:
                continue
            item = _message_text(item, key) if has_speaker(item) or nested else item[key]
        parts.append(as_text(item, nested=True))
    return BETWEEN_ITEMS.join(part for part in parts if part is not None)


def is_missing(value: Any) -> bool:
    """Return whether a value is null, or NaN as pandas writes a missing one."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_json_string(value: Any) -> str:
    """Return a string for a value that JSON has no type for: bytes in base64, and times in ISO 8601."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def without_surrogates(text: str) -> str:
    """Replace each lone surrogate, which UTF-8 cannot hold, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def not_utf8(error: UnicodeDecodeError) -> BadRecord:
    """Return the error for bytes that are not UTF-8."""
    column = error.start - error.object.rfind(b"\n", 0, error.start)
    return BadRecord(f"not UTF-8 (byte 0x{error.object[error.start]:02x} at column {column}).", CONVERT)


def not_json(error: json.JSONDecodeError, column: int) -> BadRecord:
    """Return the error for invalid JSON at this column of its line."""
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {column}, in {near!r})."
    if error.doc.startswith("[") or error.doc.strip() == "{":
        fix = "Put one record on each line, as `jq -c` does, or only one JSON array in the file"
    else:
        fix = "Write one whole JSON object on each line, in UTF-8, and end all the lines alike"
    return BadRecord(problem, fix)


def not_a_download(head: bytes) -> BadRecord | None:
    """Return an error if `head` begins what a failed download leaves in place of data."""
    if not _NOT_A_DOWNLOAD.match(head):
        return None
    start = head[:40].strip().decode(errors="replace")
    return BadRecord(f"this is a web page or a Git LFS pointer, not data ({start!r}).", "Download it again")


def _as_tuple(fields: Any) -> tuple[str, ...]:
    return tuple(fields) if isinstance(fields, list | tuple) else (fields,)


def _find_in_item(item: Any, field: str) -> tuple[list[str], Any]:
    if has_speaker(item) and field in CONTENT_KEYS and field in item:
        return [field], _message_text(item, field)
    return find_field(item, field)


def has_speaker(item: Any) -> bool:
    """Return whether a value is an object that says who speaks, as a chat message does."""
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _message_text(message: dict[str, Any], key: str) -> str | None:
    """Return the text of a message's content, under `key`. Data, such as a tool's result, is its JSON.

    In a list of parts, those without text, such as images, are left out.
    """
    content = message[key]
    parts = [content] if isinstance(content, dict) else content
    if isinstance(parts, list) and parts:
        # A tool's own data may well have a "type" or a "value".
        from_tool = message.get("role") in _TOOL_ROLES or message.get("type") == "tool_result"
        keys = ("text", "content") if from_tool else _MESSAGE_KEYS
        parts = [part for part in parts if not isinstance(part, dict) or not part.keys().isdisjoint(keys)]
    with suppress(NotText):
        if parts != [] or content == []:
            return as_text(parts, nested=True)
    return json.dumps(content, ensure_ascii=False, default=as_json_string)


def _depth(record: Any) -> int:
    depth = 0
    level = [record]
    while level := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    return depth


def _no_such_field(record: Any, field: str) -> str:
    names = some_of([name[:60] for name in _flattened(record)], 12) if isinstance(record, dict) else ""
    return f'no field "{field}". This record has: {names or "no fields"}.'


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record's values by dotted path, two levels deep."""
    fields = {}
    for key, value in record.items():
        nested = isinstance(value, dict) and value
        fields.update({f"{key}.{inner}": item for inner, item in value.items()} if nested else {key: value})
    return fields


def _suggest_field(record: dict[str, Any], field: str, flag: str) -> str:
    """Return the fix for a wrong `field`, which is usually to name the field with the longest text."""
    lengths = {}
    for name, value in _flattened(record).items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and field in first and name not in ("messages", "conversations"):
            return f"If each item of {name[:60]} is a document, take them out with `jq -c '.{name[:60]}[]'`"
        inner_paths = [f"{name}.{key}" for key in first] if isinstance(first, dict) else []
        for path in (name, *inner_paths):
            with suppress(NotText, UnicodeDecodeError):
                lengths[path] = len(as_text(find_field(record, path)[1]) or "")
                if path == name:
                    break
    if not any(lengths.values()):
        return f"Use {flag} FIELD, for a field that holds a string"
    return f"Use {flag} {max(lengths, key=lengths.__getitem__)[:60]}"
