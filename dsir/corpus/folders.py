"""Folders and files as a search sees them: on a disk, or in a store."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import takewhile

from dsir.corpus.files import File
from dsir.stores.systems import Object, is_url
from dsir.stores.url import Url


class Tree(ABC):
    """It remembers what it has seen, so it serves one search."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def is_folder(self, name: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> Iterable[str]: ...

    @abstractmethod
    def real(self, folder: str) -> str:
        """The same for every name of one folder."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def file(self, name: str) -> File: ...


def tree_of(name: str) -> Tree:
    return _Store() if is_url(name) else _Disk()


class _Disk(Tree):
    def __init__(self) -> None:
        self._real: dict[str, str] = {}

    def exists(self, name: str) -> bool:
        return os.path.exists(name)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

    def names(self, folder: str) -> Iterable[str]:
        return os.listdir(folder)

    def real(self, folder: str) -> str:
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        return self._real[folder]

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def file(self, name: str) -> File:
        return File.at(name, self.real(os.path.dirname(name)))


class _Store(Tree):
    """One listing tells of everything below a folder, with sizes and versions."""

    def __init__(self) -> None:
        self._objects: dict[str, Object] = {}
        self._folders: dict[str, set[str]] = {}
        self._asked: set[str] = set()

    def exists(self, name: str) -> bool:
        return self.is_folder(name) or name in self._objects

    def is_folder(self, name: str) -> bool:
        folder = self.real(name)
        if not (name in self._objects or folder in self._asked or os.path.dirname(folder) in self._folders):
            self._asked.add(folder)
            if name == folder and (found := Url(name).found()):
                self._objects[name] = found
            else:
                self._list(folder)
        return folder in self._folders

    def names(self, folder: str) -> Iterable[str]:
        return self._folders[self.real(folder)]

    def real(self, folder: str) -> str:
        return folder.rstrip("/")

    def glob(self, pattern: str) -> list[str]:
        folder = "/".join(takewhile(lambda part: glob.escape(part) == part, pattern.split("/")))
        rest, matches = pattern[len(folder) + 1 :], []
        for name, found in Url(folder).matches(rest).items():
            if "/." not in f"/{name}" or "/." in f"/{rest}":  # as in a shell
                matches.append(f"{folder}/{name}")
                self._objects |= {matches[-1]: found} if found else {}
        return matches

    def file(self, name: str) -> File:
        return File.of_object(name, self._objects[name]) if name in self._objects else File.at(name)

    def _list(self, top: str) -> None:
        for rest, found in Url(top).below().items():
            self._objects[f"{top}/{rest}"], folder = found, top
            for part in filter(None, rest.split("/")):
                self._folders.setdefault(folder, set()).add(part)
                folder = f"{folder}/{part}"
