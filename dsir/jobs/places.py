"""Where a job may write: not over an input, nor where the next run would take the output for input."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from dsir.corpus.writer import SUFFIXES
from dsir.errors import DsirError, UsageError
from dsir.jobs.inputs import PathLike, Source
from dsir.runtime.folder import OUR_NAMES, WORK


def folder_places(out: PathLike, work_dir: PathLike | None, sources: Sequence[Source]) -> tuple[Path, Path]:
    """The output folder and the work folder."""
    path = checked("--out", out, sources, [f"data/part-00000{suffix}" for suffix in SUFFIXES])
    if work_dir is None:
        return path, path / WORK
    work = checked("--work-dir", work_dir, sources)
    if work.resolve() == path.resolve() or any(
        work.resolve().is_relative_to(path.resolve() / n) for n in OUR_NAMES
    ):
        raise UsageError(f"--work-dir {work} is where the results go. Choose another, or leave it out.")
    return path, work


@contextmanager
def work_folder(given: Path | None, parent: Path | None = None) -> Iterator[Path]:
    """The folder that was given, or a temporary one."""
    if given is not None:
        yield given
        return
    with TemporaryDirectory(prefix=".dsir-", dir=parent) as name:
        yield Path(name)


def checked(flag: str, given: PathLike, sources: Sequence[Source], contents: Iterable[str] = ("",)) -> Path:
    """The place that `flag` names. `contents` are typical files below it; by default it is itself one."""
    if not os.fspath(given):
        raise UsageError(f"{flag} is empty. Name a place to write.")
    place = Path(given).resolve()
    written = [(place / name).parts for name in contents]
    inside = os.path.join(place, "")
    for source in sources:
        patterns = [Path(name).resolve().parts for name in source.names if not os.path.exists(name)]
        if (
            any(
                (path + os.sep).startswith(inside) for file in source.files for path in (file.path, file.real)
            )
            or source.folders.intersection(map(str, (place, *place.parents)))
            or any(_reaches(pattern, parts) for pattern in patterns for parts in written)
        ):
            raise DsirError(
                f"{flag} {given} overlaps the input {source.name}, and inputs are never written to.\n"
                f"Choose another {flag}."
            )
    return Path(given)


def _reaches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a pattern matches a path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _reaches(pattern[1:], parts) or _reaches(pattern, parts[1:])
    return (pattern[0] == parts[0] or fnmatch(parts[0], pattern[0])) and _reaches(pattern[1:], parts[1:])
