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
from dsir.stores.systems import is_url
from dsir.stores.url import Place, place_of


def folder_places(
    out: PathLike, work_dir: PathLike | None, sources: Sequence[Source], inner: str | None = None
) -> tuple[Place, Place]:
    """The output folder, which may be an `inner` one of `out`, and the work folder."""
    path = checked("--out", out, sources, [f"data/part-00000{suffix}" for suffix in SUFFIXES])
    path = path / inner if inner else path
    if work_dir is None:
        return path, path.absolute() / WORK
    work = checked("--work-dir", work_dir, sources)
    ours, its = _parts(str(path)), _parts(str(work))
    if its[: len(ours)] == ours and (its == ours or its[len(ours)] in OUR_NAMES):
        raise UsageError(f"--work-dir {work} is where the results go. Choose another, or leave it out.")
    return path, work.absolute()


@contextmanager
def work_folder(given: Place | None) -> Iterator[Place]:
    """The folder that was given, or a temporary one."""
    if given is not None:
        yield given
        return
    with TemporaryDirectory(prefix="dsir-") as name:
        yield Path(name)


def checked(flag: str, given: PathLike, sources: Sequence[Source], contents: Iterable[str] = ("",)) -> Place:
    """The place that `flag` names. `contents` are typical files below it; by default it is itself one."""
    if not os.fspath(given):
        raise UsageError(f"{flag} is empty. Name a place to write.")
    place = place_of(given)
    real = _parts(str(place))
    written = [[*real, *filter(None, name.split("/"))] for name in contents]
    inside, above = "/".join([*real, ""]), {"/".join(real[: k + 1]) or "/" for k in range(len(real))}
    for source in sources:
        patterns = [_parts(name) for name in source.names if not os.path.exists(name)]
        if (
            any(f"{path}/".startswith(inside) for file in source.files for path in (file.path, file.real))
            or source.folders & above
            or any(_reaches(pattern, parts) for pattern in patterns for parts in written)
        ):
            raise DsirError(
                f"{flag} {given} overlaps the input {source.name}, and inputs are never written to.\n"
                f"Choose another {flag}."
            )
    return place


def _parts(name: str) -> list[str]:
    return (name if is_url(name) else os.path.realpath(name)).rstrip("/").split("/")


def _reaches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a pattern matches a path, or a folder above it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _reaches(pattern[1:], parts) or _reaches(pattern, parts[1:])
    return (pattern[0] == parts[0] or fnmatch(parts[0], pattern[0])) and _reaches(pattern[1:], parts[1:])
