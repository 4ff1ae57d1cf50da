"""Checks of single options, each under the name by which the user gave it."""

import math
from collections.abc import Collection

from dsir.errors import UsageError


def whole_number(flag: str, value: object, least: int = 0) -> int:
    if not str(value).isdecimal() or int(str(value)) < least:
        raise UsageError(f"{flag} must be a whole number, {least} or more, not {value}.")
    return int(str(value))


def positive_number(flag: str, given: object) -> float:
    if not 0 < (number := _number(given)) < math.inf:
        raise UsageError(f"{flag} must be a number above 0, not {given!r}.")
    return number


def number_up_to(flag: str, given: object, most: float = math.inf) -> float:
    if not (0 <= (number := _number(given)) <= most and math.isfinite(number)):
        limits = f"from 0 to {most:g}" if math.isfinite(most) else "that is 0 or more"
        raise UsageError(f"{flag} must be a number {limits}, not {given!r}.")
    return number


def share(flag: str, given: object) -> float:
    if not 0 < (number := _number(given)) <= 1:
        raise UsageError(f"{flag} must be a number above 0 and at most 1, not {given!r}.")
    return number


def one_of(flag: str, given: str, choices: Collection[str]) -> str:
    if given not in choices:
        raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {given!r}.")
    return given


def _number(given: object) -> float:
    try:
        return float(str(given))
    except ValueError:
        return math.nan
