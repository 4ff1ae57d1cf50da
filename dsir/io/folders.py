"""One interface for listing folders and matching patterns, on a disk or in an object store."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from dsir.io.files import File
from dsir.stores.client import ObjectInfo, is_http, is_url
from dsir.stores.url import Url


class FolderTree(ABC):
    """A view of folders and files. It caches listings, so each search for input files makes a new one."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def names_in(self, folder: str) -> Collection[str]: ...

    @abstractmethod
    def real_path(self, folder: str) -> str:
        """Return a path that is the same for every way to name `folder`."""

    @abstractmethod
    def file(self, name: str) -> File: ...

    @abstractmethod
    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        """Yield the matches of a pattern's `parts` in the folder `root`, whose name is taken literally."""

    def prefetch(self, folder: str) -> None:  # noqa: B027
        """Announce that everything below `folder` is about to be listed."""

    def split_pattern(self, pattern: str) -> tuple[str, list[str]]:
        """Return a pattern's fixed folder, and its parts after that. A name that is no pattern has no parts.

        A folder that exists is taken literally, even with [ or ? in its name.
        """
        parts = pattern.split("/")
        for depth, part in enumerate(parts):
            is_fixed = glob.escape(part) == part or is_http(pattern)
            if not is_fixed and ("*" in part or not self.exists("/".join(parts[: depth + 1]))):
                root = "/" if parts[:depth] == [""] else "/".join(parts[:depth])
                return root, parts[depth:]
        return pattern, []

    def glob(self, pattern: str) -> list[str]:
        """Return the files and folders that match `pattern`, as in a shell. `**` stands for any folders."""
        root, parts = self.split_pattern(pattern)
        if parts:
            return list(self._matches(root, parts))
        return [root] if self.exists(root) else []


def tree_for(name: str) -> FolderTree:
    """Return a new tree of the kind that serves the path or URL `name`."""
    return _StoreTree() if is_url(name) else _DiskTree()


class _DiskTree(FolderTree):
    def __init__(self) -> None:
        self._listdir = cache(lambda folder: os.listdir(folder or os.curdir))
        self._realpath = cache(lambda folder: os.path.realpath(folder))

    def exists(self, name: str) -> bool:
        return os.path.exists(name)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

    def names_in(self, folder: str) -> Collection[str]:
        return self._listdir(folder)

    def real_path(self, folder: str) -> str:
        return str(self._realpath(folder))

    def file(self, name: str) -> File:
        return File.at(name, self.real_path(os.path.dirname(name)))

    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        return glob.iglob(os.path.join(glob.escape(root), *parts), recursive=True)


class _StoreTree(FolderTree):
    """A listing gives sizes and versions too, so an object that was listed needs no request of its own."""

    def __init__(self) -> None:
        self._objects: dict[str, ObjectInfo] = {}
        self._folders: set[str] = set()
        self._listings: dict[str, set[str]] = {}  # the names in each folder that has been listed
        self._prefetched: set[str] = set()  # the folders that have been listed to any depth

    def exists(self, name: str) -> bool:
        return self.is_folder(name) or name in self._objects

    def is_folder(self, name: str) -> bool:
        folder = self.real_path(name)
        is_listed = folder in self._listings or os.path.dirname(folder) in self._listings
        if not is_listed and name not in self._objects:
            stored = None if name.endswith("/") else Url(name).stat()
            if stored:
                self._objects[name] = stored
            else:
                self.prefetch(folder)
        return folder in self._folders

    def names_in(self, folder: str) -> Collection[str]:
        folder = self.real_path(folder)
        if is_http(folder):  # a web server has no listings
            return ()
        if folder not in self._listings:
            entries = Url(folder).entries()
            self._listings[folder] = set(entries)
            for name, stored in entries.items():
                self._folders.add(folder)
                if stored:
                    self._objects[f"{folder}/{name}"] = stored
                else:
                    self._folders.add(f"{folder}/{name}")
        return self._listings[folder]

    def real_path(self, folder: str) -> str:
        return folder.rstrip("/")

    def file(self, name: str) -> File:
        return File.of_object(name, self._objects[name]) if name in self._objects else File.at(name)

    def prefetch(self, folder: str) -> None:
        top = self.real_path(folder)
        if top in self._prefetched or is_http(top):
            return
        self._prefetched.add(top)
        self._listings.setdefault(top, set())
        for relative, stored in Url(top).objects_below().items():
            self._objects[f"{top}/{relative}"] = stored
            folder = top
            for part in filter(None, relative.split("/")):
                self._listings.setdefault(folder, set()).add(part)
                self._folders.add(folder)
                self._prefetched.add(folder)
                folder = f"{folder}/{part}"

    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        if not any(parts):
            yield root
            return
        part, *rest = parts
        if part == "**":
            self.prefetch(root)
            yield from self._matches(root, rest)
        for name in sorted(self.names_in(root)):
            path = f"{root}/{name}"
            if not fnmatchcase(name, part) or (name.startswith(".") and not part.startswith(".")):
                continue
            if not rest:
                yield path
            if self.is_folder(path) and (rest or part == "**"):
                yield from self._matches(path, parts if part == "**" else rest)
