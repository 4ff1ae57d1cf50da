"""Folders of numbered files, such as 0.jsonl and 1.jsonl, in which a whole new set replaces the last."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from dsir.runtime.atomic import UNFINISHED


def numbered_files(folder: Path, suffix: str) -> list[Path]:
    """Return the files in `folder` whose names are a number and `suffix`, in order."""
    paths = (path for path in folder.glob(f"*{suffix}") if re.fullmatch("0|[1-9][0-9]*", path.stem))
    return sorted(paths, key=lambda path: int(path.stem))


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden temporary folder inside `folder`, after removing any that a killed run left."""
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f".*{UNFINISHED}/"):
        shutil.rmtree(leftover, ignore_errors=True)
    with TemporaryDirectory(UNFINISHED, ".", folder.absolute(), ignore_cleanup_errors=True) as name:
        yield Path(name)


def publish(staged: Path, folder: Path, suffix: str) -> None:
    """Replace the numbered files in `folder` by those in `staged`. A crash leaves no gap in the numbers."""
    for path in reversed(numbered_files(folder, suffix)):
        path.unlink()
    for path in numbered_files(staged, suffix):
        path.replace(folder / path.name)
