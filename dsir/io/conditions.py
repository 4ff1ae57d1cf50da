"""The conditions of --where: how they are written, and whether one value meets one.

This plain code defines what the faster code in `matching.py` must give. A condition's own value decides how
a row's value is read, since CSV has no types: `year > 2020` reads it as a number, whatever the format.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from dsir.errors import UsageError
from dsir.io.values import NUMBER, QUOTED, boolean_of, exact_number_of, shown, time_of, unquoted

FLAG = "--where"
ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NEGATED = ("!=", "not in", "!~")
_OTHER_SPELLINGS = {"==": "=", "<>": "!=", "=~": "~", "is": "=", "is not": "!="}
_OPERATOR = r"[=!<>~]+|(?<=\s)(?:not\s+)?in(?=[\s(\[]|$)|(?<=\s)is(?:\s+not)?(?=\s+null$)"
_CONDITION = re.compile(rf"({QUOTED}|`[^`]+`|[^=!<>~]+?)\s*({_OPERATOR})\s*(.*)", re.IGNORECASE | re.DOTALL)
_SECOND_CONDITION = re.compile(rf"(\s(and|or)\s|&&|\|\||\s[&|]\s).*({_OPERATOR})", re.IGNORECASE)
_ITEM = re.compile(rf"\s*({QUOTED}|[^,]*?)\s*(?:,|\Z)", re.DOTALL)
_QUOTE_MARKS = "\"'“\u2018"
_HOW_TO_WRITE = "Write FIELD OP VALUE, as in 'language = en'. OP is one of: = != < <= > >= in, not in, ~ !~"
_FIX_BY_KIND_OF_VALUE = {
    "number": "Compare it with a number, as in 1234.5",
    "boolean": "Compare it with true or false",
    "time": "Compare it with a date or a time, as in 2024-01-31 or 2024-01-31T12:00",
}
_FIX_FOR_TEXT = {  # by the kind of the condition
    "number": "Store numbers as in 1234.5, or compare this field with a word or with = and a value in quotes",
    "boolean": "Store true or false, or compare this field with a word or a value in quotes",
    "time": "Store dates in ISO 8601, as in 2024-01-31, or search the string with ~",
}

Kind = Literal["number", "boolean", "time", "text", "pattern"]
_READERS: dict[Kind, Callable[[Any], Any]] = {
    "number": exact_number_of,
    "boolean": boolean_of,
    "time": time_of,
}


class WrongType(Exception):
    """A row's value cannot be compared with a condition's."""


@dataclass(frozen=True)
class Condition:
    """One FIELD OP VALUE. `str` gives a form that does not depend on the spacing, and parses to the same."""

    field: str  # a dotted path
    operator: str
    values: tuple[str, ...]  # without their quotes, and without null
    kind: Kind
    has_null: bool = False  # whether null is among the values
    is_quoted: bool = False  # of times: whether a string that is no time is merely unequal to them

    @classmethod
    def parse(cls, expression: object) -> "Condition":
        """Return the condition that a user wrote, or raise UsageError."""
        if not isinstance(expression, str):
            raise UsageError(f"{FLAG} must be a string or a list of strings, not {expression!r}.")
        try:
            expression.encode()
            return _parse(expression.strip())
        except UnicodeEncodeError:
            raise UsageError(f"{FLAG} {expression!r} is not valid Unicode. Type it in UTF-8.") from None
        except ValueError as error:
            raise UsageError(f"{FLAG} {expression!r}: {error}.") from None

    def __str__(self) -> str:
        field = self.field
        if not re.fullmatch(r"[\w.-]+", field):
            field = json.dumps(field, ensure_ascii=False)
        values = list(self.values)
        if self.kind == "pattern":
            values = [f'"{self.values[0]}"']
        elif self.kind == "text" or self.is_quoted:
            values = [json.dumps(value, ensure_ascii=False) for value in values]
        listed = ", ".join(values + ["null"] * self.has_null)
        if self.operator.endswith("in"):
            listed = f"[{listed}]"
        return f"{field} {self.operator} {listed}"

    @property
    def is_negated(self) -> bool:
        return self.operator in _NEGATED

    @property
    def matches_missing(self) -> bool:
        return self.has_null and not self.is_negated

    @cached_property
    def operands(self) -> frozenset[Any]:
        """The values, read as the condition's kind. A time is a number of microseconds."""
        return frozenset(map(_READERS.get(self.kind, str), self.values))

    def matches(self, value: Any) -> bool:
        """Return whether a row's value meets the condition, or raise WrongType.

        A list meets it if any item does, and meets a negated one if all do.
        """
        items = list(self._items(value))
        if not items and value != []:
            return self.matches_missing
        if not self.values:
            return self.is_negated
        results = list(map(self._holds_for, items))
        return any(results) != self.is_negated

    def suits(self, value: Any) -> bool | None:
        """Return whether a value has the type that the condition asks for, or None if it is missing.

        This is stricter than `matches`: "2020" may be a title, but a field of such strings holds numbers.
        """
        items = list(self._items(value))
        if not items:
            return None
        try:
            self.matches(items)
        except WrongType:
            return False
        if self.kind != "text" or not self.values:
            return True
        kinds = set(map(_spelled_kind, self.values))
        return any(kind == "text" or kinds == {kind} for kind in map(_spelled_kind, items))

    def mismatch(self, value: Any) -> tuple[str, str]:
        """Return the problem with a value of the wrong type, and the fix, as a `BadRecord` has them."""
        problem = f'the field "{self.field}" is {shown(value)}, which {FLAG} {str(self)!r} cannot compare.'
        item = next(self._items(value), None)
        if isinstance(item, dict):
            inner = next(iter(item), "NAME")
            return problem, "Name a field inside it, as in " + shown(f"{self.field}.{inner}")
        if _spelled_kind(item) == "text":
            return problem, _FIX_FOR_TEXT.get(self.kind, "Name another field")
        return problem, _FIX_BY_KIND_OF_VALUE[_spelled_kind(item)]

    def _items(self, value: Any) -> Iterator[Any]:
        """Yield the value, or the items of a list, less those that are missing."""
        if isinstance(value, list):
            for item in value:
                yield from self._items(item)
            return
        number = exact_number_of(value) if self.kind == "number" else value
        is_nan = number != number
        if value is not None and value != "" and not is_nan:
            yield value

    def _holds_for(self, item: Any) -> bool:
        """Apply the operator, without its negation, to one value that is not missing."""
        if self.kind == "pattern":
            if not isinstance(item, str):
                raise WrongType
            return self.pattern.search(item) is not None
        key, operands = self._comparable(item)
        if key is None or not operands:
            raise WrongType
        if self.operator in ORDERS:
            return bool(ORDERS[self.operator](key, *operands))
        return key in operands

    def _comparable(self, item: Any) -> tuple[Any, frozenset[Any]]:
        """Return a value and the condition's values in one type. Either is empty if there is none."""
        if self.kind == "text":
            if isinstance(item, str):
                return item, self.operands
            # So that year = "2020" finds the number.
            read: Callable[[Any], Any] = _READERS.get(_spelled_kind(item), exact_number_of)
            return read(item), frozenset(map(read, self.values)) - {None}
        key = _READERS[self.kind](item)
        if key is None and self.is_quoted and isinstance(item, str):
            key = item
        if key is None and self.kind == "boolean" and exact_number_of(item) in (0, 1):
            key = exact_number_of(item)
        if key is None and self.kind == "number" and self.operands <= {0, 1}:
            key = boolean_of(item)
        return key, self.operands

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """The regular expression of ~ or !~."""
        return re.compile(self.values[0])


def _spelled_kind(value: Any) -> Kind:
    if isinstance(value, str) and value.strip().lstrip("+-").lower() in ("nan", "inf", "infinity"):
        return "text"  # nan is also a language
    return next((kind for kind, read in _READERS.items() if read(value) is not None), "text")


def _parse(expression: str) -> Condition:
    """Raises ValueError with the problem and the fix."""
    match = _CONDITION.fullmatch(expression)
    if not match:
        raise ValueError(f"this is no condition.\n{_HOW_TO_WRITE}. Put the whole condition in quotes")
    field = unquoted(match[1]) or match[1].strip("`")
    name = " ".join(match[2].lower().split())
    name = _OTHER_SPELLINGS.get(name, name)
    text = match[3]
    if name not in ("=", "in", "~", *_NEGATED, *ORDERS):
        raise ValueError(f"{name} is no operator.\n{_HOW_TO_WRITE}")
    if not field.isprintable():
        raise ValueError(f"{field!r} cannot be a field's name")
    if not text:
        raise ValueError(f"a value must follow {name}. For a missing one, write null")
    if re.fullmatch(NUMBER, field) and re.search("[<>]", text):
        raise ValueError(f"this is more than one condition.\nRepeat {FLAG} for each, and put the field first")
    if name.endswith("~"):
        return Condition(field, name, (_checked_pattern(text),), "pattern")
    if _SECOND_CONDITION.search(re.sub(QUOTED, "x", text)):
        raise ValueError(
            f"this is more than one condition.\nRepeat {FLAG} for each that must hold. For one of several "
            "values, write FIELD in a,b"
        )
    written = _list_items(text) if name.endswith("in") else [_single_value(text)]
    return _typed(field, name, written)


def _checked_pattern(text: str) -> str:
    """Return a regular expression without the quotes around it. Its backslashes are its own."""
    if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”", "\u2018\u2019"):
        text = text[1:-1]
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"this is no regular expression ({error}).\nWrite .* for any text, and \\ before a sign that "
            "stands for itself"
        ) from None
    return text


def _single_value(text: str) -> str:
    if unquoted(text) is None and ("," in text or text[0] + text[-1] in ("[]", "()")):
        raise ValueError(
            "this looks like several values.\nUse in or not in for a list. Write a number as in 1234.5, and "
            "put any other value with a comma in quotes"
        )
    return text


def _list_items(text: str) -> list[str]:
    """Return the items of a list as they were written. Its brackets are optional."""
    if text[0] + text[-1] in ("[]", "()", "{}"):
        text = text[1:-1]
    elif text[0] in "[({":
        raise ValueError("the list's bracket is not closed")
    elif "," not in text and " " in text and unquoted(text) is None:
        raise ValueError("put commas between the values, or quotes around one that has a space")
    items = [item for item in _ITEM.findall(text) if item]
    if not items:
        raise ValueError("the list is empty. Write it as in en,de")
    return list(dict.fromkeys(items))


def _typed(field: str, name: str, written: list[str]) -> Condition:
    """Return the condition whose kind suits all the values. Quotes make a number text, except to order it."""
    values = []
    has_null = False
    is_quoted = False
    for item in written:
        value = unquoted(item)
        if value is None and item[0] in _QUOTE_MARKS:
            raise ValueError(f"the quotes of {item!r} do not enclose it. Put one pair around each value")
        if value == "" or item.lower() == "null":
            has_null = True
            continue
        is_quoted |= value is not None and name not in ORDERS
        values.append(item if value is None else value)
    "".join(values).encode()  # an escape may have made a lone surrogate
    kind: Kind = "text"
    if values and all(time_of(value) is not None for value in values):
        kind = "time"
    elif values and not is_quoted and all(re.fullmatch(NUMBER, value) for value in values):
        kind = "number"
    elif values and not is_quoted and all(boolean_of(value) is not None for value in values):
        kind = "boolean"
        values = [value.lower() for value in values]
    if name in ORDERS and (has_null or kind == "boolean"):
        raise ValueError(f"null, true and false have no order. Use = or != in place of {name}")
    if name in ORDERS and kind == "text" and re.match(r"[0-9]{4}-[0-9]{1,2}-[0-9]|[0-9]+/[0-9]+/", values[0]):
        raise ValueError("this is no valid date or time. Write it as in 2024-01-31 or 2024-01-31T12:00")
    return Condition(field, name, tuple(values), kind, has_null, is_quoted and kind == "time")
