"""Reading an object by ranges, each of which can be asked for again.

Making a request to a store, and making it again if the failure may pass.

Until work has begun, only a server that says it is busy is asked again, so that a wrong address fails at
once. From then on any outage is waited out, for a bounded time. A refusal is never repeated.

From a URL to the file system that serves it.
"""

import errno
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from io import RawIOBase
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dsir.errors import DsirError

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_CHECKSUMS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_TIMES = ("LastModified", "Last-Modified", "last_modified", "mtime", "created")
# fsspec takes any :: for a chain of file systems, but it is one only before another protocol.
_LITERAL_COLONS = re.compile(r"::(?![a-z][a-z0-9+]+://)")
_STAND_IN = "\0"

PARALLEL_REQUESTS = 32


class Object(NamedTuple):
    size: int
    version: str  # changes with the contents; empty if the store tells nothing of the kind

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Object":
        if info["size"] is None:
            raise DsirError(f"{info['name']} has no size that its server will tell. Download it first.")
        version = next((info[key] for key in (*_CHECKSUMS, *_TIMES) if info.get(key)), "")
        if isinstance(version, datetime):  # a store may list as a number what it describes as a time
            version = version.timestamp()
        return cls(info["size"], str(version).strip('"'))


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_http(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def without_query(name: str) -> str:
    """A path or URL, less what follows the path in an HTTP address, such as ?download=true."""
    return re.split("[?#]", name, maxsplit=1)[0] if is_http(name) else name


def system_of(url: str) -> tuple[Any, str]:
    """The file system, and its own name for the URL."""
    import fsspec

    try:
        system, path = fsspec.url_to_fs(_LITERAL_COLONS.sub(_STAND_IN, url))
    except ImportError as error:
        fix = "In dsir's folder, run: pip install '.[s3]'" if url.startswith("s3") else f"{error}."
        raise DsirError(f"{url} needs a package that is not installed. {fix}") from None
    except ValueError as error:
        raise DsirError(f"{url}: {error}. Check the address.") from None
    return system, path.replace(_STAND_IN, "::")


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


# A request costs about as much time as this many bytes do, so a shorter gap is read through.
_NEAR = 1 << 20
_LEAST, _MOST = 128 << 10, 16 << 20


class Remote(RawIOBase):
    """Ranges grow while reading goes forward, but not past `stop`. An object that changes is refused."""

    def __init__(self, url: str, name: str, known: Object | None = None, stop: int | None = None) -> None:
        self._url, self._name, self._known = url, name, known
        self._file: Any = None
        self._position = self._start = 0
        self._held, self._ahead = memoryview(b""), _LEAST
        self._size = known.size if known else asked(name, "fetched", self._open).size
        self._stop = self._size if stop is None else stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._held):
            near = self._held and 0 <= self._position - self._start - len(self._held) < _NEAR
            self._ahead = min(8 * self._ahead, _MOST) if near else _LEAST
            size = max(len(buffer), min(self._ahead, max(self._stop - self._position, 0) + _LEAST))
            size = min(size, self._size - self._position)
            self._held = memoryview(asked(self._name, "fetched", lambda: self._fetch(size)))
            self._start = self._position
        piece = self._held[self._position - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _open(self) -> Object:
        system, path = system_of(self._url)
        found = Object.of(system.info(path))
        known = self._known = self._known or found
        versions = {known.version, found.version} - {""}
        if found.size != known.size or len(versions) > 1:
            raise DsirError(f"{self._name} changed during the run. Run again once nothing writes to it.")
        self._file = system.open(path, "rb", cache_type="none")
        return found

    def _fetch(self, size: int) -> bytes:
        if self._file is None:
            self._open()
        file, self._file = self._file, None  # after a failure it is opened, and so checked, again
        file.seek(self._position)
        data: bytes = file.read(size)
        if len(data) != size:
            raise ConnectionError(f"{len(data):,} of {size:,} bytes came")
        self._file = file
        return data
