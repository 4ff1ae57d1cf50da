"""Making a request to a store, and making it again if the failure may pass.

Until work has begun, only a server that says it is busy is asked again, so that a wrong address fails at
once. From then on any outage is waited out, for a bounded time. A refusal is never repeated.
"""

import errno
import logging
import os
from collections.abc import Callable
from contextvars import ContextVar
from threading import Event
from typing import TYPE_CHECKING, TypeVar

from dsir.errors import DsirError

if TYPE_CHECKING:
    import tenacity

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
# An executor sets this in its threads, to the event by which it gives up a run.
STOPPED: ContextVar[Event | None] = ContextVar("stopped", default=None)
_ANSWERS = (DsirError, FileNotFoundError, FileExistsError, MemoryError)
_REFUSALS = (PermissionError, ValueError, TypeError, NotImplementedError)
_MISSING = (404, 410)
_DENIED = (401, 403)
_BUSY = (408, 429, 500, 502, 503, 504)

R = TypeVar("R")


def asked(name: str, verb: str, request: Callable[[], R]) -> R:
    """Return the result of `request`, which concerns the URL `name`. `verb` is for the error message.

    A store's failure becomes a DsirError: it must not pass for damage to a file, which may be skipped.
    """
    import tenacity

    stopped = STOPPED.get() or Event()

    def sleep(seconds: float) -> None:
        stopped.wait(seconds)

    def warn_once(state: "tenacity.RetryCallState") -> None:
        if state.attempt_number == 1 and state.outcome:
            reason = state.outcome.exception()
            log.warning("%s: %s. Trying again for up to %.0f s.", name, reason, PATIENCE_SECONDS)

    retrying = tenacity.Retrying(
        sleep,
        tenacity.stop_after_delay(PATIENCE_SECONDS) | tenacity.stop_when_event_set(stopped),
        tenacity.wait_random_exponential(0.25, 10),
        tenacity.retry_if_exception(_may_pass),
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        return retrying(lambda: _with_true_error(request))
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
    except _ANSWERS:
        raise
    except Exception as error:  # each file system has errors of its own
        reason = str(error) or type(error).__name__
        raise DsirError(f"{name} could not be {verb}: {reason}\n{_advice(name, error)}") from error


def _with_true_error(request: Callable[[], R]) -> R:
    """Call `request`. The HTTP and Hub file systems report any failure as a missing file; undo that."""
    try:
        return request()
    except FileNotFoundError as error:
        cause = error.__cause__
        status = _status(cause)
        if cause is None or status in _MISSING:
            raise
        if status or isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp"):
            raise cause from None
        raise


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore or the Hub's client, if a server answered."""
    while error is not None:
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(error, "status", None)
        if isinstance(status, int):
            return status
        error = error.__cause__
    return None


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, (*_ANSWERS, *_REFUSALS)):
        return False
    status = _status(error)
    if status in (*_DENIED, *_MISSING):
        return False
    return status in _BUSY or STOPPED.get() is not None


def _advice(url: str, error: Exception) -> str:
    denied = isinstance(error, PermissionError) or _status(error) in _DENIED
    if url.startswith("hf:") and denied:
        return "Log in with `hf auth login`, and accept the dataset's terms on its page if it is gated."
    if url.startswith("s3") and (denied or type(error).__name__ == "NoCredentialsError"):
        return (
            "Check the credentials and what they allow. "
            "To read a public bucket anonymously, without keys, set FSSPEC_S3_ANON=true."
        )
    if "range requests" in str(error):
        return "Download the file first."
    if _may_pass(error):
        return "Run the same command again to carry on."
    return "Check the address, the credentials and what they allow, and run again."
