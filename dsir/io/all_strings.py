"""The text of a record whose fields nobody named: its text field if it has one, and otherwise its strings.

Benchmarks keep their questions under many names, so this is how --exclude reads them by default.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dsir.batch import Batch
from dsir.io.records import (
    BETWEEN_FIELDS,
    BETWEEN_ITEMS,
    BETWEEN_STRINGS,
    CONTENT_KEYS,
    NotText,
    as_text,
    find_field,
    has_speaker,
    not_utf8,
    without_surrogates,
)


def text_or_strings(record: Any, fields: Sequence[str]) -> str:
    """Return the text in a record's `fields`, or if it has none, its strings joined by BETWEEN_STRINGS.

    Raises BadRecord if one of the `fields` holds bytes that are not UTF-8.
    """
    if isinstance(record, str):
        return without_surrogates(record)
    text = _text_in_fields(record, fields)
    if not text.strip():
        text = BETWEEN_STRINGS.join(_strings_in(record))
    return without_surrogates(text)


def blank_rows(texts: Batch) -> list[int]:
    """Return the rows whose text is empty or only white space."""
    return [row for row in range(len(texts)) if not texts[row].strip()]


def with_replaced(texts: Batch, replacements: dict[int, str]) -> Batch:
    """Return `texts` with other strings at some rows."""
    if not replacements:
        return texts
    return Batch.of([replacements.get(row, texts[row]) for row in range(len(texts))])


def _text_in_fields(record: Any, fields: Sequence[str]) -> str:
    """Return the `fields` joined, or nothing if one of them is missing or is not text."""
    parts = []
    for field in fields:
        keys, value = find_field(record, field)
        if not keys:
            return ""
        try:
            parts.append(as_text(value) or "")
        except NotText:
            return ""
        except UnicodeDecodeError as error:
            raise not_utf8(error) from None
    return BETWEEN_FIELDS.join(parts)


def _strings_in(record: Any) -> Iterator[str]:
    """Yield the strings of a record that may be text, in order. A list of strings gives one, joined."""
    waiting = [record]
    while waiting:
        value = _decoded(waiting.pop())
        if isinstance(value, str):
            if _may_be_text(value):
                yield value
        elif isinstance(value, dict):
            waiting += reversed(value.values())
        elif isinstance(value, list):
            items = [_decoded(item) for item in value if item is not None]
            if not all(isinstance(item, str) for item in items):
                waiting += map(_content_if_message, reversed(items))
            elif any(map(_may_be_text, items)) and not all(map(_is_label, items)):
                yield BETWEEN_ITEMS.join(items)


def _decoded(value: Any) -> Any:
    """Return bytes as a string, or None if they are not UTF-8, as an image is not. Other values stay."""
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return None


def _content_if_message(item: Any) -> Any:
    """Return the content of a chat message, without its role. Any other item of a list stays."""
    if has_speaker(item) and not item.keys().isdisjoint(CONTENT_KEYS):
        with suppress(NotText, UnicodeDecodeError):
            return as_text([item])
    return item


def _may_be_text(string: str) -> bool:
    """Return False for a blank string, and for one word of ASCII that is an id, a URL, a hash or the like."""
    words = string.split(maxsplit=1)
    if len(words) != 1:
        return bool(words)
    return not words[0].isascii() or words[0].isalpha() or words[0].isdigit()


def _is_label(string: str) -> bool:
    return len(string) == 1 and string.isascii()
