"""`Url`, a path in an object store, with as much of the interface of `pathlib.Path` as dsir needs."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, TypeVar

from dsir.errors import DsirError
from dsir.stores.client import PARALLEL_REQUESTS, ObjectInfo, RemoteFile, is_url, resolve_url, with_retries
from dsir.thread_pool import ThreadPool

R = TypeVar("R")


@dataclass(frozen=True)
class Url:
    """An object or a prefix. A store has no folders and no rename, but an object appears whole or not at all.

    `fence` is a lease file and a run's id. Writes at or below this URL fail unless the lease names that run.
    """

    text: str
    fence: "tuple[Url, str] | None" = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    def with_name(self, name: str) -> Self:
        return replace(self, text=self.text.rpartition("/")[0]) / name

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self

    def stat(self) -> ObjectInfo | None:
        """Return the size and version of the object with exactly this name, or None if there is none."""
        try:
            info = self._request("read", lambda system, path: system.info(path))
        except FileNotFoundError:
            return None
        return ObjectInfo.from_info(info) if info["type"] == "file" else None

    def is_file(self) -> bool:
        return self.stat() is not None

    def entries(self) -> dict[str, ObjectInfo | None]:
        """List the names directly below this prefix. A folder's value is None."""
        return self._list(lambda system, path: system.ls(path, detail=True))

    def objects_below(self) -> dict[str, ObjectInfo]:
        """List the objects at any depth below this prefix, by their relative names."""
        entries = self._list(lambda system, path: system.find(path, detail=True).values())
        return {name: entry for name, entry in entries.items() if entry}

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Open one of dsir's own files. Those that are read from their start are read to their end."""
        return BufferedReader(RemoteFile(self.text, self.text, whole_from=0))

    def read_bytes(self) -> bytes:
        return bytes(self._request("read", lambda system, path: system.cat_file(path)))

    def write_bytes(self, data: bytes, exclusive: bool = False) -> None:
        """Store `data`. An `exclusive` write raises FileExistsError rather than replace an object."""

        def write(system: Any, path: str) -> None:
            try:
                system.pipe_file(path, data, **({"mode": "create"} if exclusive else {}))
            except OSError:
                if exclusive and system.exists(path):  # stores word this refusal in different ways
                    raise FileExistsError(self.text) from None
                raise

        self._modify(write)

    def upload(self, file: str) -> None:
        """Store the contents of the local `file`."""
        self._modify(lambda system, path: system.put_file(file, path))

    def unlink(self, missing_ok: Literal[True]) -> None:
        self._modify(_remove_object)

    def clear(self) -> None:
        """Remove every object below this prefix, one by one, because fsspec's `rm` expands patterns."""
        names = list(self.objects_below())

        def remove_all(system: Any, path: str) -> None:
            with ThreadPool(PARALLEL_REQUESTS) as threads:
                threads.call_each(lambda name: _remove_object(system, f"{path}/{name}"), names)

        if names:
            self._modify(remove_all)

    def _modify(self, request: Callable[[Any, str], object]) -> None:
        def fenced(system: Any, path: str) -> None:
            if self.fence:
                lease, run = self.fence
                if read_lease(lease).get("run") != run:
                    raise DsirError(
                        f"Another run has taken over the folder of {lease}. Choose another --out."
                    )
            request(system, path)

        self._request("written", fenced)

    def _list(self, request: Callable[[Any, str], Any]) -> dict[str, ObjectInfo | None]:
        def listing(system: Any, path: str) -> dict[str, ObjectInfo | None]:
            system.invalidate_cache()  # other machines write here too
            try:
                infos = list(request(system, path))
            except FileNotFoundError:
                return {}
            finally:
                system.invalidate_cache()
            folder = path.rstrip("/") + "/"
            entries = {}
            for info in infos:
                name = info["name"].removeprefix(folder)
                if name and info["name"].startswith(folder):
                    is_file = info["type"] == "file" and not name.endswith("/")
                    entries[name.rstrip("/")] = ObjectInfo.from_info(info) if is_file else None
            return entries

        return self._request("listed", listing)

    def _request(self, verb: str, request: Callable[[Any, str], R]) -> R:
        """Call `request` with the fsspec file system and the path within it, with retries."""
        return with_retries(self.text, verb, lambda: request(*resolve_url(self.text)))


AnyPath = Path | Url


def to_path(given: str | os.PathLike[str]) -> AnyPath:
    """Return a Url if `given` is the address of something remote, and a Path otherwise."""
    name = strip_file_scheme(os.fspath(given))
    return Url(name.rstrip("/")) if is_url(name) else Path(name)


def strip_file_scheme(name: str) -> str:
    """Turn a file:// URL into a local path. Any other name stays as it is."""
    return name.removeprefix("file://")


def size_of(path: AnyPath) -> int | None:
    """Return the bytes in the file or object at `path`, or None if there is none."""
    if isinstance(path, Url):
        stored = path.stat()
        return stored.size if stored else None
    return path.stat().st_size if path.is_file() else None


def read_lease(lease: Url) -> dict[str, Any]:
    """Read the lease file, which names the run that holds a folder. A missing or broken one gives {}."""
    try:
        return dict(json.loads(lease.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def _remove_object(system: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        system.rm_file(path)
