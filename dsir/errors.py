"""The errors that a user can act on. Each message says what is wrong, where, and how to fix it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class DsirError(Exception):
    """Bad data, or a run that cannot go on."""


class UsageError(DsirError, ValueError):
    """An option that is wrong whatever the data."""


class DataError(DsirError, ValueError):
    """Arrays that cannot be fitted. scikit-learn and its users expect a ValueError."""


def some_of(names: Sequence[str], most: int = 3) -> str:
    """List the first `most` names for a message, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def flag_of(option: str) -> str:
    """Return the flag of a keyword, such as --min-tokens for min_tokens."""
    return "--" + option.replace("_", "-")


def needs_extra(what: str, extra: str) -> str:
    """Return the message that the feature `what` needs an optional dependency, and how to install it."""
    return f"{what} needs an extra. In dsir's folder, run: pip install '.[{extra}]'"


def check_format_version(name: object, version: int, known: int) -> None:
    """Raise if the stored file `name` has a later format version than the latest `known` one."""
    if version > known:
        raise DsirError(f"{name} was written by a later version of dsir. Upgrade to use it.")


@contextmanager
def plain_os_errors() -> Iterator[None]:
    """Turn an OSError into a DsirError: a missing file or a full disk needs a fix, not a traceback."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise DsirError(
            f"{where}{error.strerror or error}. Fix that and run the same command again."
        ) from error
