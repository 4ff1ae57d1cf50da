"""A place in an object store, which can stand where a Path does."""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, TypeVar

from dsir.errors import DsirError
from dsir.stores.client import PARALLEL_REQUESTS, Object, Remote, asked, is_url, system_of

R = TypeVar("R")


@dataclass(frozen=True)
class Url:
    """A store has no folders and no rename, but an object appears whole or not at all.

    A `fence` is a lease and a run. Nothing at or below this place is changed unless the lease names that run.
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

    def found(self) -> Object | None:
        """The object of this very name."""
        try:
            info = self._ask("read", lambda system, path: system.info(path))
        except FileNotFoundError:
            return None
        return Object.of(info) if info["type"] == "file" else None

    def is_file(self) -> bool:
        return self.found() is not None

    def entries(self) -> dict[str, Object | None]:
        """The names directly below; None is a folder."""
        return self._listed(lambda system, path: system.ls(path, detail=True))

    def below(self) -> dict[str, Object]:
        """Every object below, by the rest of its name."""
        found = self._listed(lambda system, path: system.find(path, detail=True).values())
        return {name: its for name, its in found.items() if its}

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return BufferedReader(Remote(self.text, self.text))

    def read_bytes(self) -> bytes:
        return bytes(self._ask("read", lambda system, path: system.cat_file(path)))

    def write_bytes(self, data: bytes, exclusive: bool = False) -> None:
        """An `exclusive` write raises FileExistsError rather than replace an object."""

        def write(system: Any, path: str) -> None:
            try:
                system.pipe_file(path, data, **({"mode": "create"} if exclusive else {}))
            except OSError:
                if exclusive and system.exists(path):  # stores word this refusal in different ways
                    raise FileExistsError(self.text) from None
                raise

        self._change(write)

    def upload(self, file: str) -> None:
        self._change(lambda system, path: system.put_file(file, path))

    def unlink(self, missing_ok: Literal[True]) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda system, path: system.rm_file(path))

    def clear(self) -> None:
        """Remove every object below. Each is named singly, since fsspec's `rm` expands patterns."""

        def remove_all(system: Any, path: str) -> None:
            def remove(name: str) -> None:
                with suppress(FileNotFoundError):
                    system.rm_file(f"{path}/{name}")

            with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
                list(threads.map(remove, names))

        if names := list(self.below()):
            self._change(remove_all)

    def _change(self, request: Callable[[Any, str], object]) -> None:
        def fenced(system: Any, path: str) -> None:
            if self.fence and holder_of(self.fence[0]).get("run") != self.fence[1]:
                raise DsirError(
                    f"Another run has taken over the folder of {self.fence[0]}. Choose another --out."
                )
            request(system, path)

        self._ask("written", fenced)

    def _listed(self, request: Callable[[Any, str], Any]) -> dict[str, Object | None]:
        def listing(system: Any, path: str) -> dict[str, Object | None]:
            system.invalidate_cache()  # other machines write here too
            try:
                infos, folder = list(request(system, path)), path.rstrip("/") + "/"
            except FileNotFoundError:
                return {}
            finally:
                system.invalidate_cache()
            return {
                name.rstrip("/"): Object.of(info) if info["type"] == "file" and name[-1] != "/" else None
                for info in infos
                if info["name"].startswith(folder) and (name := info["name"].removeprefix(folder))
            }

        return self._ask("listed", listing)

    def _ask(self, verb: str, request: Callable[[Any, str], R]) -> R:
        return asked(self.text, verb, lambda: request(*system_of(self.text)))


AnyPath = Path | Url


def to_path(given: str | os.PathLike[str]) -> AnyPath:
    name = plain(os.fspath(given))
    return Url(name.rstrip("/")) if is_url(name) else Path(name)


def plain(name: str) -> str:
    """A file:// URL as the path that it is."""
    return name.removeprefix("file://")


def size_of(place: AnyPath) -> int | None:
    if isinstance(place, Url):
        return found.size if (found := place.found()) else None
    return place.stat().st_size if place.is_file() else None


def holder_of(lease: Url) -> dict[str, Any]:
    try:
        return dict(json.loads(lease.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}
