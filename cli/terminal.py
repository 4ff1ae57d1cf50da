"""Running a command for a person at a terminal: its notes, its errors and its exit status."""

import json
import logging
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from dsir import DsirError, UsageError
from dsir.reporting.text import counted as counted
from dsir.reporting.text import printable

R = TypeVar("R")


class _TerminalHandler(logging.Handler):
    """Writes log records to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from dsir.progress import ProgressBar

        label = "Warning: " if record.levelno >= logging.WARNING else ""
        ProgressBar.write(label + printable(record.getMessage()), sys.stderr)


def run(command: Callable[..., R], options: dict[str, Any]) -> R:
    """Call a command's function with the options that were given, and turn its errors into click's."""
    log = logging.getLogger("dsir")
    notes = _TerminalHandler()
    level = log.level
    log.setLevel(logging.WARNING if options.get("quiet") else logging.INFO)
    log.addHandler(notes)
    _limit_library_threads()
    _skip_numba_extensions()
    try:
        with click_errors():
            return command(**{name: value for name, value in options.items() if value not in (None, ())})
    except EOFError as error:  # click takes this for the end of the user's typing, and prints "Aborted!"
        raise click.ClickException(printable(_ended_early(error))) from None
    except KeyboardInterrupt:
        can_resume = "work_dir" in options
        advice = " Run the same command again to carry on." if can_resume else ""
        raise click.ClickException(f"Interrupted.{advice}") from None
    finally:
        log.removeHandler(notes)
        log.setLevel(level)


@contextmanager
def click_errors() -> Iterator[None]:
    """Turn dsir's errors into click's, which are printed without a traceback."""
    try:
        yield
    except UsageError as error:
        raise click.UsageError(printable(str(error))) from None
    except DsirError as error:
        raise click.ClickException(printable(str(error))) from None


def _limit_library_threads() -> None:
    """Hold BLAS, OpenMP, Arrow and PyTorch to a CPU quota, unless the user has set their threads.

    They start a thread for each of the host's cores, and those use up the quota while they spin.
    """
    from dsir.runtime.resources import cpu_quota, visible_cores

    quota = cpu_quota()
    if quota is None or quota >= visible_cores() or "OMP_NUM_THREADS" in os.environ:
        return
    from threadpoolctl import ThreadpoolController

    threads = math.ceil(quota)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for the libraries that are not loaded yet
    for library in ThreadpoolController().lib_controllers:
        library.set_num_threads(min(library.num_threads, threads))


def _skip_numba_extensions() -> None:
    """Keep Numba from importing the extensions of other packages, which no kernel uses.

    gigatoken installs one that adds a quarter of a second to every start. Numba has no public setting.
    """
    from numba.core import entrypoints

    entrypoints._already_initialized = True


def _ended_early(error: EOFError) -> str:
    """The message for an EOFError that no reader explained. It names no file, so this names the reader."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    reason = f": {error}" if str(error) else ""
    return (
        f"A file or a connection ended early while {modules[-1]} was reading it{reason}.\n"
        "Replace any input or model that is empty or cut short, and run the same command again."
    )


def show(as_json: bool, result: dict[str, Any], lines: list[str]) -> None:
    text = "\n".join(printable(line).replace("\n", "\\n") for line in lines)
    click.echo(json.dumps(result, indent=2, default=str) if as_json else text)


def table(rows: list[list[str]]) -> list[str]:
    """Names on the left, figures on the right, and a last column of remarks."""
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths), remark]).rstrip()
        for name, *figures, remark in rows
    ]


def size(count: int) -> str:
    from tqdm import tqdm

    return f"{count} B" if count < 1000 else tqdm.format_sizeof(count, "B")
