"""Folders and files as a search sees them: on a disk, or in a store."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from dsir.io.files import File
from dsir.stores.client import Object, is_http, is_url
from dsir.stores.url import Url


class Tree(ABC):
    """It remembers what it has seen, so it serves one search."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> Collection[str]: ...

    @abstractmethod
    def real(self, folder: str) -> str:
        """The same for every name of one folder."""

    @abstractmethod
    def file(self, name: str) -> File: ...

    @abstractmethod
    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        """What a pattern of these parts matches in the folder `root`, whose own name is no pattern."""

    def prefetch(self, folder: str) -> None:  # noqa: B027
        """Say that everything below a folder is about to be looked at."""

    def split(self, pattern: str) -> tuple[str, list[str]]:
        """A pattern's fixed folder, and its parts after that. A name that is no pattern has no parts.

        A folder that exists is taken as it is spelled, even with [, * or ? in its name.
        """
        parts = pattern.split("/")
        for depth, part in enumerate(parts):
            is_fixed = glob.escape(part) == part or is_http(pattern)
            if not is_fixed and ("*" in part or not self.exists("/".join(parts[: depth + 1]))):
                return "/".join(parts[:depth]) or "/" * bool(depth), parts[depth:]
        return pattern, []

    def glob(self, pattern: str) -> list[str]:
        """The files and folders that match, as in a shell. `**` stands for any folders."""
        root, parts = self.split(pattern)
        return list(self._matches(root, parts)) if parts else [root] * self.exists(root)


def tree_of(name: str) -> Tree:
    return _Store() if is_url(name) else _Disk()


class _Disk(Tree):
    def __init__(self) -> None:
        self._real: dict[str, str] = {}
        self._names: dict[str, list[str]] = {}

    def exists(self, name: str) -> bool:
        return os.path.exists(name)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

    def names(self, folder: str) -> Collection[str]:
        if folder not in self._names:
            self._names[folder] = os.listdir(folder or os.curdir)
        return self._names[folder]

    def real(self, folder: str) -> str:
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        return self._real[folder]

    def file(self, name: str) -> File:
        return File.at(name, self.real(os.path.dirname(name)))

    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        return glob.iglob(os.path.join(glob.escape(root), *parts), recursive=True)


class _Store(Tree):
    """One listing tells of a folder's entries, or of everything below it, with sizes and versions."""

    def __init__(self) -> None:
        self._objects: dict[str, Object] = {}
        self._folders: set[str] = set()
        self._names: dict[str, set[str]] = {}  # of the folders that have been listed
        self._whole: set[str] = set()  # the folders of which everything below is known

    def exists(self, name: str) -> bool:
        return self.is_folder(name) or name in self._objects

    def is_folder(self, name: str) -> bool:
        folder = self.real(name)
        if not (name in self._objects or folder in self._names or os.path.dirname(folder) in self._names):
            if name == folder and (found := Url(name).found()):
                self._objects[name] = found
            else:
                self.prefetch(folder)
        return folder in self._folders

    def names(self, folder: str) -> Collection[str]:
        folder = self.real(folder)
        if is_http(folder):
            return ()
        if folder not in self._names:
            entries = Url(folder).entries()
            self._names[folder] = set(entries)
            for name, found in entries.items():
                if found:
                    self._objects[f"{folder}/{name}"] = found
                else:
                    self._folders.add(f"{folder}/{name}")
            self._folders.update([folder] if entries else [])
        return self._names[folder]

    def real(self, folder: str) -> str:
        return folder.rstrip("/")

    def file(self, name: str) -> File:
        return File.of_object(name, self._objects[name]) if name in self._objects else File.at(name)

    def prefetch(self, folder: str) -> None:
        top = self.real(folder)
        if top in self._whole or is_http(top):  # a web server has no listings
            return
        self._whole.add(top)
        self._names.setdefault(top, set())
        for rest, found in Url(top).below().items():
            self._objects[f"{top}/{rest}"] = found
            folder = top
            for part in filter(None, rest.split("/")):
                self._names.setdefault(folder, set()).add(part)
                self._folders.add(folder)
                self._whole.add(folder)
                folder = f"{folder}/{part}"

    def _matches(self, root: str, parts: Sequence[str]) -> Iterator[str]:
        if not any(parts):
            yield root
            return
        part, *rest = parts
        if part == "**":
            self.prefetch(root)
            yield from self._matches(root, rest)
        for name in sorted(self.names(root)):
            path = f"{root}/{name}"
            if not fnmatchcase(name, part) or (name.startswith(".") and not part.startswith(".")):
                continue
            if not rest:
                yield path
            if self.is_folder(path) and (rest or part == "**"):
                yield from self._matches(path, parts if part == "**" else rest)
