"""Finished work, filed under a digest of everything that it depends on.

An entry is one zip file of facts (JSON) and raw arrays, each with a checksum. It appears whole or
not at all, so its presence is the record that the work is done.

It is not an .npz file because workers read entries at the same time: `np.load` parses headers with
`ast`, which on Python 3.11 raises SystemError now and then when two threads are in it.
"""

import hashlib
import io
import json
import threading
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError
from dsir.runtime.atomic import atomic_write
from dsir.stores.url import AnyPath, Url, size_of

FORMAT_VERSION = 1
# Raise this with any change that gives other rows, buckets, scores or draws for the same input.
KERNELS_VERSION = 1

_HEADER = "header.json"
_LAST = threading.local()

JsonObject = dict[str, Any]


def digest(*ingredients: object) -> str:
    text = json.dumps([FORMAT_VERSION, KERNELS_VERSION, *ingredients], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Ledger:
    folder: AnyPath

    def put(self, key: str, facts: JsonObject, **arrays: NDArray[Any]) -> None:
        layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
        header = {"format_version": FORMAT_VERSION, "facts": facts, "arrays": layout}
        with atomic_write(self._path(key)) as file, zipfile.ZipFile(file, "w") as entry:
            entry.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            for name, array in arrays.items():
                entry.writestr(zipfile.ZipInfo(name), array.tobytes())

    def get(self, key: str, *names: str) -> tuple[JsonObject, list[NDArray[Any]]] | None:
        """An entry's facts and named arrays, or None if the work is still to do."""
        entry = self.load(key, names)
        return entry and (entry[0], [entry[1][name] for name in names])

    def load(
        self, key: str, names: Sequence[str] | None = None
    ) -> tuple[JsonObject, dict[str, NDArray[Any]]] | None:
        """The same, with the arrays by name; by default all of them."""
        return self._load(key, names, lambda url: io.BytesIO(url.read_bytes()))

    def _load(
        self, key: str, names: Sequence[str] | None, fetch: Callable[[Url], io.BytesIO]
    ) -> tuple[JsonObject, dict[str, NDArray[Any]]] | None:
        path = self._path(key)
        try:
            with zipfile.ZipFile(fetch(path) if isinstance(path, Url) else path) as entry:
                header = json.loads(entry.read(_HEADER))
                arrays = {}
                for name in header["arrays"] if names is None else names:
                    dtype, shape = header["arrays"][name]
                    arrays[name] = np.frombuffer(entry.read(name), dtype).reshape(shape)
                return header["facts"], arrays
        except FileNotFoundError:
            return None
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
            vars(_LAST).clear()
            self.drop(key)
            return None

    def arrays(self, key: str, *names: str) -> list[NDArray[Any]]:
        """Arrays of an entry that this run has already counted on."""
        if entry := self._load(key, names, _fetched_once):
            return [entry[1][name] for name in names]
        raise DsirError(f"The work file {self._path(key)} was lost or damaged. Run again to redo that part.")

    def put_written(
        self, key: str, paths: Sequence[AnyPath], facts: JsonObject, **arrays: NDArray[Any]
    ) -> None:
        """An entry for work that left files."""
        self.put(key, facts | {"sizes": list(map(size_of, paths))}, **arrays)

    def load_written(
        self, key: str, paths: Sequence[AnyPath]
    ) -> tuple[JsonObject, dict[str, NDArray[Any]]] | None:
        """Such an entry, if its files are still there."""
        entry = self.load(key)
        return entry if entry and entry[0].get("sizes") == list(map(size_of, paths)) else None

    def drop(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> AnyPath:
        return self.folder / "ledger" / key[:2] / f"{key}.zip"


def _fetched_once(url: Url) -> io.BytesIO:
    """A task asks for an entry's arrays a few at a time, and a store is asked for all at once."""
    if getattr(_LAST, "url", None) != url:
        _LAST.data, _LAST.url = url.read_bytes(), url
    return io.BytesIO(_LAST.data)


def sparse(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Counts as two rows, buckets and their counts: a shard of a large pool adds to few."""
    used = np.flatnonzero(counts)
    return np.stack([used, counts[used]])
