"""Folders of numbered files, such as 0.jsonl and 1.jsonl, in which one set replaces another."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dsir.runtime.atomic import UNFINISHED


def numbered(folder: Path, suffix: str) -> list[Path]:
    """In order."""
    found = (path for path in folder.glob(f"*{suffix}") if re.fullmatch("0|[1-9][0-9]*", path.stem))
    return sorted(found, key=lambda path: int(path.stem))


@contextmanager
def aside(folder: Path) -> Iterator[Path]:
    """A hidden folder inside, to write a set in. One that a killed run left is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f".*{UNFINISHED}/"):
        shutil.rmtree(leftover, ignore_errors=True)
    with TemporaryDirectory(UNFINISHED, ".", folder.absolute(), ignore_cleanup_errors=True) as name:
        yield Path(name)


def publish(staged: Path, folder: Path, suffix: str) -> None:
    """Put a whole set in place of the last. File 0 goes last and comes first, so any remnant has it."""
    for path in reversed(numbered(folder, suffix)):
        path.unlink()
    for path in numbered(staged, suffix):
        path.replace(folder / path.name)
