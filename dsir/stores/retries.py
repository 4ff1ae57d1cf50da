"""Asking a store again.

Until work has begun, a request is made once, so that a wrong address fails at once. From then on an outage
is waited out, for a bounded time.
"""

import errno
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from dsir.errors import DsirError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
# An executor sets this in its threads, to the event by which it gives up a run.
STOPPED: ContextVar[Event | None] = ContextVar("stopped", default=None)
_ANSWERS = (DsirError, FileNotFoundError, FileExistsError, MemoryError)
_REFUSALS = (PermissionError, ValueError, TypeError, NotImplementedError)

R = TypeVar("R")


def asked(name: str, verb: str, request: Callable[[], R]) -> R:
    """A store's failure becomes a DsirError: it must not pass for damage to a file, which may be skipped."""
    try:
        return _patiently(name, request)
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
    except _ANSWERS:
        raise
    except Exception as error:  # each file system has errors of its own
        fix = (
            "Check the address, the credentials and what they allow, and run again."
            if isinstance(error, _REFUSALS) or STOPPED.get() is None
            else "Run the same command again to carry on."
        )
        raise DsirError(f"{name} could not be {verb}: {error or type(error).__name__}\n{fix}") from error


def _patiently(name: str, request: Callable[[], R]) -> R:
    if (stopped := STOPPED.get()) is None:
        return request()
    import tenacity

    def note(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            reason = state.outcome.exception()
            log.warning("%s: %s. Trying again for up to %.0f s.", name, reason, PATIENCE_SECONDS)

    def sleep(seconds: float) -> None:
        stopped.wait(seconds)

    retrying = tenacity.Retrying(
        sleep,
        tenacity.stop_after_delay(PATIENCE_SECONDS) | tenacity.stop_when_event_set(stopped),
        tenacity.wait_random_exponential(0.25, 10),
        tenacity.retry_if_exception_type() & tenacity.retry_if_not_exception_type((*_ANSWERS, *_REFUSALS)),
        before_sleep=note,
        reraise=True,
    )
    return retrying(request)
