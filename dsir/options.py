"""Parsing and checking single options. A wrong value raises a UsageError that names its `flag`."""

import math
import re
from collections.abc import Collection, Mapping
from fractions import Fraction

from dsir.errors import UsageError

Amount = int | float | str

_MIN_SHARD_BYTES = 1000
_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(\D*)")  # a number and a suffix
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZES = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtp", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SUFFIXES: dict[str, Mapping[str, int | Fraction]] = {
    "docs": _COUNTS,
    "tokens": _COUNTS,
    "bytes": _SIZES,
    "fraction": {"": 1, "%": Fraction(1, 100)},
}
_EXPECTED = {
    "docs": "a whole number above 0, such as 5000 or 10M",
    "tokens": "a whole number above 0, such as 5000 or 2.5B",
    "bytes": "a size above 0, such as 5000 or 40GB",
    "fraction": "above 0 and at most 1, such as 0.1",
}


def amount_of(unit: str, value: Amount, flag: str) -> Fraction:
    """Parse an amount such as 10M, 40GB or 5%. `unit` is "docs", "tokens", "bytes" or "fraction"."""
    match = _AMOUNT.fullmatch(str(value).lower().replace("_", ""))
    amount = Fraction(match[1]) * _SUFFIXES[unit].get(match[2], 0) if match else Fraction(0)
    if unit == "bytes":
        amount = Fraction(int(amount))  # 1.3GiB is no whole number
    is_valid = amount <= 1 if unit == "fraction" else amount.denominator == 1
    if amount <= 0 or not is_valid:
        raise UsageError(f"{flag} must be {_EXPECTED[unit]}, not {value}.")
    return amount


def shard_size_of(given: Amount | None) -> int | None:
    """Return --shard-size in bytes, if it is given."""
    if given is None:
        return None
    size = int(amount_of("bytes", given, "--shard-size"))
    if size < _MIN_SHARD_BYTES:
        raise UsageError(f"--shard-size is in bytes, such as 500MB, and {given} would make too many files.")
    return size


def whole_number(flag: str, value: object, least: int = 0) -> int:
    """Return `value` as an int of `least` or more."""
    if not str(value).isdecimal() or int(str(value)) < least:
        raise UsageError(f"{flag} must be a whole number, {least} or more, not {value}.")
    return int(str(value))


def positive_number(flag: str, given: object) -> float:
    """Return `given` as a finite float above 0."""
    if not 0 < _number(given) < math.inf:
        raise UsageError(f"{flag} must be a number above 0, not {given!r}.")
    return _number(given)


def number_up_to(flag: str, given: object, most: float = math.inf) -> float:
    """Return `given` as a finite float from 0 to `most`."""
    number = _number(given)
    if not (0 <= number <= most and math.isfinite(number)):
        limits = f"from 0 to {most:g}" if math.isfinite(most) else "that is 0 or more"
        raise UsageError(f"{flag} must be a number {limits}, not {given!r}.")
    return number


def finite_numbers(flag: str, given: object) -> tuple[float, ...]:
    """Return `given` as finite floats. It is a number, a list of them, or a string with commas between."""
    items = given if isinstance(given, list | tuple) else str(given).split(",")
    numbers = tuple(map(_number, items))
    if not numbers or not all(map(math.isfinite, numbers)):
        raise UsageError(f"{flag} must be a number, such as 2.5, not {given!r}.")
    return numbers


def share(flag: str, given: object) -> float:
    """Return `given` as a float above 0 and at most 1."""
    if not 0 < _number(given) <= 1:
        raise UsageError(f"{flag} must be a number above 0 and at most 1, not {given!r}.")
    return _number(given)


def one_of(flag: str, given: str, choices: Collection[str]) -> str:
    """Return `given`, which must be one of `choices`."""
    if given not in choices:
        raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {given!r}.")
    return given


def _number(given: object) -> float:
    try:
        return float(str(given))
    except ValueError:
        return math.nan
