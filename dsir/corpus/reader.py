"""Where a row's text is, and what to do about a row that has none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dsir.errors import UsageError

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
        # A release's ledger may hold rows that failed their checksum, under another word for skipping.
        return [self.fields[0], "skip, verified" if self.skips else self.on_error, *self.fields[1:]]


def checked_field(flag: str, field: object) -> str:
    if not isinstance(field, str) or not field or not field.isprintable():
        raise UsageError(f"{flag} must name a field, such as text or meta.body, not {field!r}.")
    return field


def domain_field_of(given: str | None) -> str | None:
    return None if given is None else checked_field("--domain-field", given)


def _listed(fields: Any) -> tuple[str, ...]:
    return tuple(fields) if isinstance(fields, list | tuple) else (fields,)
