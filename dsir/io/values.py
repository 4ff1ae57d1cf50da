"""What a field's value means as a number, a time or a list, whichever format it comes from.

CSV has only strings, so a string that spells a number or a time counts as one in every format. This plain
code defines what the faster code in `columns.py` must give.
"""

import json
import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"  # Python and Arrow read this pattern alike
QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.|'')*'|“[^”]*”|\u2018[^\u2019]*\u2019"""
DAY = 86_400_000_000  # in microseconds, as all times are

_NUMBER = re.compile(f"{NUMBER}|[+-]?inf(inity)?|nan", re.IGNORECASE | re.ASCII)
_INTEGER = re.compile("[+-]?[0-9]{1,600}")  # Python may be set to refuse more than 640 digits
_TIME = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}([T ].+)?")
_QUOTED = re.compile(QUOTED)
_LIST = re.compile(rf"\[\s*((?>{QUOTED})[,\s]*)*\]")
_BOOLEANS = {"true": True, "false": False}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHOWN_CHARACTERS = 60


def boolean_of(value: Any) -> bool | None:
    """Return the boolean that a value is or spells, if any."""
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def exact_number_of(value: Any) -> int | float | None:
    """Return the number that a value is or spells, if any. Integers keep all their digits."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, str):
        text = value.strip()
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _NUMBER.fullmatch(text) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def number_of(value: Any) -> float:
    """Return a value as a float: 0 or 1 for a boolean, NaN if it is missing, and infinity if no number."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return math.nan
    number = exact_number_of(value)
    if number is None:
        number = boolean_of(value)
    return math.inf if number is None else as_float(number)


def as_float(number: int | float) -> float:
    """Return the nearest float, which for a huge integer is infinite."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def time_of(value: Any) -> int | None:
    """Return the microseconds since 1970 of a string in ISO 8601, or else None. The default zone is UTC."""
    if not (isinstance(value, str) and _TIME.fullmatch(value.strip())):
        return None
    try:
        time = datetime.fromisoformat(value.strip().removesuffix(" UTC"))
    except ValueError:
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def unquoted(text: str) -> str | None:
    """Return what is inside a quoted string, with its escapes decoded, or None if it is not one."""
    if not _QUOTED.fullmatch(text):
        return None
    if text[0] == '"':
        with suppress(ValueError):
            return str(json.loads(text))
    if text[0] == "'":
        return re.sub(r"\\(['\\])|'(')", r"\1\2", text[1:-1])
    return text[1:-1]


def list_in_cell(cell: str) -> list[str | None] | None:
    """Return the list of strings that a cell of CSV spells as JSON or Python would, if any."""
    return list(map(unquoted, _QUOTED.findall(cell))) if _LIST.fullmatch(cell) else None


def shown(value: Any) -> str:
    """Return a value for a message: as JSON, shortened, and with nothing that a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
