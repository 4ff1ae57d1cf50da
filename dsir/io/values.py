"""What a field's value means as a number. This plain code defines what the faster readers must give."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from dsir.io.records import as_json_string

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"  # Python and Arrow read this pattern alike
_NUMBER = re.compile(NUMBER)
_WORDS = {"": math.nan, "nan": math.nan, "true": 1.0, "false": 0.0}
_SHOWN_CHARACTERS = 60


def number_of(value: Any) -> float:
    """Return a value as a number: NaN if it is missing, and infinity if it is no finite number."""
    if value is None:
        return math.nan
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        text = value.strip().lower()
        return float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, math.inf)
    if not isinstance(value, int | float | Decimal):
        return math.inf
    try:
        return float(value)
    except OverflowError:
        return math.inf


def shown(value: Any) -> str:
    """Return a value for a message: as JSON, shortened, and with nothing that a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False, default=as_json_string)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + "..."
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
