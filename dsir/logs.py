"""A logger whose warnings are also recorded for the report of the run that raised them.

A recording belongs to one thread's context, so runs in other threads do not add to it, and it does not depend
on how logging is configured. A task starts without one: it records its own warnings, stores them with its
result, and the run repeats them. So they reach the report from any worker, and from the ledger.

`runtime` and `stores` use plain loggers. Their warnings, such as a retry, are about one attempt and not about
its result, and would make the reports of equal runs differ.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The lists of the recordings that are open, the innermost last.
_RECORDINGS: ContextVar[tuple[list[str], ...]] = ContextVar("recordings", default=())
_IS_SILENT = ContextVar("is_silent", default=False)


class Log:
    """Writes to the standard logger called `name`. Arguments are put into a message with `%`."""

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def info(self, message: str, *arguments: object) -> None:
        """Log a note, which no report keeps."""
        self._logger.info(message, *arguments, stacklevel=2)

    def warning(self, message: str, *arguments: object) -> None:
        """Add a warning to the open recordings, and log it unless one of them has it already."""
        text = message % arguments if arguments else message
        recordings = _RECORDINGS.get()
        lacking = [recording for recording in recordings if text not in recording]
        for recording in lacking:
            recording.append(text)
        if len(lacking) == len(recordings) and not _IS_SILENT.get():
            self._logger.warning(text, stacklevel=2)

    def repeat(self, warnings: Iterable[str]) -> None:
        """Raise warnings that were recorded elsewhere: by a task, or by an earlier run."""
        for text in warnings:
            self.warning(text)


@contextmanager
def recording_warnings(silent: bool = False) -> Iterator[list[str]]:
    """Yield a list that gets each distinct warning raised in the block. This also decorates a function.

    A task is `silent`: its warnings are logged only when the run repeats them.
    """
    recording: list[str] = []
    token = _RECORDINGS.set((*_RECORDINGS.get(), recording))
    silent_token = _IS_SILENT.set(silent)
    try:
        yield recording
    finally:
        _IS_SILENT.reset(silent_token)
        _RECORDINGS.reset(token)


def recorded_warnings() -> list[str]:
    """Return the warnings of the innermost recording so far, in the order in which they were raised."""
    recordings = _RECORDINGS.get()
    return list(recordings[-1]) if recordings else []
