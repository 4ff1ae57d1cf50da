"""Requests to object stores and web servers, through fsspec: retries, errors, and reading by ranges.

Until work has begun, a request is retried only if the server says that it is busy, so that a wrong address
fails at once. From then on any outage is waited out, for a bounded time. A refusal is never retried.
"""

import errno
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from io import RawIOBase
from threading import Event, Thread, current_thread
from typing import Any, NamedTuple, TypeVar

from dsir.errors import DsirError
from dsir.stores.ranges import MAX_RANGE, ByteRange, RangePlanner

log = logging.getLogger(__name__)
R = TypeVar("R")

PARALLEL_REQUESTS = 32
RETRY_SECONDS = 120.0
# While work is under way, an executor sets this in its threads to the event that cancels the run.
STOPPED: ContextVar[Event | None] = ContextVar("stopped", default=None)

_URL = re.compile(r"[a-z][a-z0-9+]+://")
# fsspec takes any :: for a chain of file systems, but it is a chain only before another protocol.
_LITERAL_COLONS = re.compile(r"::(?![a-z][a-z0-9+]+://)")
_CHECKSUM_KEYS = ("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest")
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "mtime", "created")

_PASSED_THROUGH = (DsirError, FileNotFoundError, FileExistsError, MemoryError)
_NEVER_RETRIED = (*_PASSED_THROUGH, PermissionError, ValueError, TypeError, NotImplementedError)
_MISSING = (404, 410)
_DENIED = (401, 403)
_BUSY = (408, 429, 500, 502, 503, 504)


class ObjectInfo(NamedTuple):
    """The size and version of an object in a store."""

    size: int
    version: str  # changes with the contents; empty if the store gives neither a checksum nor a time

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "ObjectInfo":
        """Convert the result of fsspec's `info`."""
        if info["size"] is None:
            raise DsirError(f"{info['name']} has no size that its server will tell. Download it first.")
        version = next((info[key] for key in (*_CHECKSUM_KEYS, *_TIME_KEYS) if info.get(key)), "")
        if isinstance(version, datetime):  # a store may give a number in listings and a datetime in `info`
            version = version.timestamp()
        return cls(info["size"], str(version).strip('"'))


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_http(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def without_query(name: str) -> str:
    """Remove the query and fragment, such as ?download=true, if `name` is an HTTP address."""
    return re.split("[?#]", name, maxsplit=1)[0] if is_http(name) else name


def resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system that serves `url`, and the path within that file system."""
    import fsspec

    try:
        system, path = fsspec.url_to_fs(_LITERAL_COLONS.sub("\0", url))
    except ImportError as error:
        fix = "In dsir's folder, run: pip install '.[s3]'" if url.startswith("s3") else f"{error}."
        raise DsirError(f"{url} needs a package that is not installed. {fix}") from None
    except ValueError as error:
        raise DsirError(f"{url}: {error}. Check the address.") from None
    return system, path.replace("\0", "::")


def with_retries(url: str, verb: str, request: Callable[[], R]) -> R:
    """Return the result of `request`, or raise "`url` could not be `verb`" once retries are over.

    A store's failure becomes a DsirError, so that it is never taken for a damaged file, which may be skipped.
    """
    import tenacity

    stopped = STOPPED.get() or Event()

    def sleep(seconds: float) -> None:
        stopped.wait(seconds)

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            reason = state.outcome.exception()
            log.warning("%s: %s. Trying again for up to %.0f s.", url, reason, RETRY_SECONDS)

    retrying = tenacity.Retrying(
        sleep,
        tenacity.stop_after_delay(RETRY_SECONDS) | tenacity.stop_when_event_set(stopped),
        tenacity.wait_random_exponential(0.25, 10),
        tenacity.retry_if_exception(_is_transient),
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        return retrying(lambda: _with_true_error(request))
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from error
    except _PASSED_THROUGH:
        raise
    except Exception as error:  # each file system has errors of its own
        reason = str(error) or type(error).__name__
        raise DsirError(f"{url} could not be {verb}: {reason}\n{_advice(url, error)}") from error


def _with_true_error(request: Callable[[], R]) -> R:
    """Call `request`. The HTTP and Hub file systems report any failure as a missing file; undo that."""
    try:
        return request()
    except FileNotFoundError as error:
        cause = error.__cause__
        status = _http_status(cause)
        is_network_error = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
        if cause is not None and status not in _MISSING and (status or is_network_error):
            raise cause from None
        raise


def _http_status(error: BaseException | None) -> int | None:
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


def _is_transient(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, _NEVER_RETRIED):
        return False
    status = _http_status(error)
    work_has_begun = STOPPED.get() is not None
    return status in _BUSY or (work_has_begun and status not in (*_DENIED, *_MISSING))


def _advice(url: str, error: Exception) -> str:
    denied = isinstance(error, PermissionError) or _http_status(error) in _DENIED
    if url.startswith("hf:") and denied:
        return "Log in with `hf auth login`, and accept the dataset's terms on its page if it is gated."
    if url.startswith("s3") and (denied or type(error).__name__ == "NoCredentialsError"):
        return (
            "Check the credentials and what they allow. "
            "To read a public bucket anonymously, without keys, set FSSPEC_S3_ANON=true."
        )
    if "range requests" in str(error):
        return "Download the file first."
    if _is_transient(error):
        return "Run the same command again to carry on."
    return "Check the address, the credentials and what they allow, and run again."


class RemoteFile(RawIOBase):
    """A seekable file that reads an object by ranges, each of which is retried on its own.

    While reading moves forward, a thread fetches the next range. It tries once, and leaves a range that
    fails to the reader, so that only the reader's thread waits out an outage or raises an error.

    Args:
        url: The object.
        name: What messages call it.
        known: Reading fails if the object no longer has this size and version.
        stop: An offset past which little will be read.
        whole_from: If reading begins at or before this offset, it will take every byte from there to `stop`.
    """

    def __init__(
        self,
        url: str,
        name: str,
        known: ObjectInfo | None = None,
        stop: int | None = None,
        whole_from: int | None = None,
    ) -> None:
        self._name = name
        self._position = 0
        self._background: Thread | None = None
        self._fetcher = _RangeFetcher(url, name, known)
        self._size = known.size if known else with_retries(name, "fetched", self._fetcher.open).size
        self._planner = RangePlanner(self._size, self._size if stop is None else stop, whole_from)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        pieces = []
        while piece := self._take(MAX_RANGE):
            pieces.append(piece)
        return b"".join(pieces)

    def close(self) -> None:
        # The garbage collector may close a file on any thread, even one that the request needs.
        if self._background and self._background is not current_thread() and not _in_event_loop():
            self._background.join()
        with suppress(AttributeError):  # there is none if the object could not be opened
            self._planner.clear()
        super().close()

    def _take(self, wanted: int) -> memoryview:
        """Return the next bytes: at most `wanted`, and none only at the object's end."""
        if self._position >= self._size or not wanted:
            return memoryview(b"")
        current = self._planner.range_for(self._position, wanted)
        if current.data is None and self._background:
            self._background.join()
        if current.data is None:
            current.data = with_retries(self._name, "fetched", lambda: self._fetcher.fetch(current))
        data = memoryview(current.data)[self._position - current.start :][:wanted]
        self._position += len(data)
        self._fetch_ahead(current)
        return data

    def _fetch_ahead(self, current: ByteRange) -> None:
        stopped = STOPPED.get()
        if (self._background and self._background.is_alive()) or (stopped and stopped.is_set()):
            return
        if ahead := self._planner.range_ahead(current, self._position):
            self._background = Thread(target=self._fetcher.try_once, args=[ahead], name="dsir-read-ahead")
            self._background.start()


class _RangeFetcher:
    """Makes the requests for one object, one at a time."""

    def __init__(self, url: str, name: str, known: ObjectInfo | None) -> None:
        self._url = url
        self._name = name
        self._known = known
        self._file: Any = None

    def open(self) -> ObjectInfo:
        system, path = resolve_url(self._url)
        current = ObjectInfo.from_info(system.info(path))
        self._known = self._known or current
        versions = {self._known.version, current.version} - {""}
        if current.size != self._known.size or len(versions) > 1:
            raise DsirError(f"{self._name} changed during the run. Run again once nothing writes to it.")
        self._file = system.open(path, "rb", cache_type="none")
        return current

    def fetch(self, wanted: ByteRange) -> bytes:
        if self._file is None:
            self.open()
        file = self._file
        self._file = None  # so that after a failure the object is opened, and its version checked, again
        file.seek(wanted.start)
        data: bytes = file.read(wanted.size)
        if len(data) != wanted.size:
            raise ConnectionError(f"only {len(data):,} of {wanted.size:,} bytes arrived")
        self._file = file
        return data

    def try_once(self, wanted: ByteRange) -> None:
        """Give the range its data, unless the request fails."""
        with suppress(Exception):
            wanted.data = self.fetch(wanted)


def _in_event_loop() -> bool:
    import asyncio  # fsspec has loaded it; a local run need not

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
