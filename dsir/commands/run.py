"""A report in a notebook.

Where a job may write: not over an input, nor where the next run would take the output for input.

The options that say where a job runs. None of them can change its result.
"""

import html
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dsir.errors import DsirError, UsageError
from dsir.io.sources import PathLike, Source
from dsir.io.writer import SUFFIXES
from dsir.options import one_of
from dsir.pipeline.report import PAGE, REPORT
from dsir.runtime.atomic import as_json, read_json
from dsir.runtime.executor import Executor, Threads
from dsir.runtime.output_folder import OUR_NAMES, WORK
from dsir.stores.client import is_url
from dsir.stores.url import AnyPath, to_path


def executor_of(executor: str | None, address: str | None, workers: int | None, quiet: bool) -> Executor:
    """An address implies Ray."""
    if one_of("--executor", executor or ("local" if address is None else "ray"), ("local", "ray")) == "ray":
        from dsir.runtime.ray_executor import Ray

        if address == "":
            raise UsageError("--address is empty. Give a cluster's HOST:PORT, or auto.")
        return Ray(address, workers, quiet)
    if address is not None:
        raise UsageError("--address is for --executor ray.")
    return Threads(workers, quiet)


def folder_places(
    out: PathLike, work_dir: PathLike | None, sources: Sequence[Source], inner: str | None = None
) -> tuple[AnyPath, AnyPath]:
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
def work_folder(given: AnyPath | None) -> Iterator[AnyPath]:
    """The folder that was given, or a temporary one."""
    if given is not None:
        yield given
        return
    with TemporaryDirectory(prefix="dsir-") as name:
        yield Path(name)


def checked(
    flag: str, given: PathLike, sources: Sequence[Source], contents: Iterable[str] = ("",)
) -> AnyPath:
    """The place that `flag` names. `contents` are typical files below it; by default it is itself one."""
    if not os.fspath(given):
        raise UsageError(f"{flag} is empty. Name a place to write.")
    place = to_path(given)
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


# A frame keeps the page's style from the notebook, and the notebook's from the page.
_FRAME = '<iframe sandbox title="Report" srcdoc="{}" width="100%" height="720" style="border: 0"></iframe>'


class Displayed:
    """A base for the results that have a report."""

    out: AnyPath
    report: dict[str, Any]

    def _repr_html_(self) -> str | None:
        """None for a dry run, and for a run whose page is gone or is now another's."""
        if not (self.out / PAGE).is_file() or read_json(self.out / REPORT) != json.loads(
            as_json(self.report)
        ):
            return None
        return _FRAME.format(html.escape((self.out / PAGE).read_bytes().decode()))
