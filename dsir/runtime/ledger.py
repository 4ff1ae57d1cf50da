"""The ledger: a cache of finished work, in which a key is a digest of everything that the work depends on.

An entry is one zip file of metadata (JSON) and raw arrays, each with a checksum. It appears whole or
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
# Raise this with any change that gives other rows, buckets, scores or random draws for the same input.
RESULTS_VERSION = 2

_DIGEST_PREFIX = (1, 1)
_HEADER = "header.json"
_LAST_DOWNLOAD = threading.local()

JsonObject = dict[str, Any]
LedgerEntry = tuple[JsonObject, dict[str, NDArray[Any]]]  # metadata, and arrays by name


def digest(*ingredients: object, as_json: Callable[[Any], Any] | None = None) -> str:
    """Hash JSON values, to 32 hexadecimal digits. `as_json` converts any other value.

    Manifests and models store such digests too, so how it hashes must never change. What a caller
    puts into a ledger key may.
    """
    text = json.dumps([*_DIGEST_PREFIX, *ingredients], sort_keys=True, default=as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Ledger:
    """The entries in a work folder. A damaged entry is removed when it is read, and counts as missing."""

    folder: AnyPath
    durable: bool = True  # whether entries are flushed to the disk, which short-lived ones are not worth

    def put(self, key: str, metadata: JsonObject, /, **arrays: NDArray[Any]) -> None:
        """Store an entry under `key`."""
        layout = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
        header = {"format_version": FORMAT_VERSION, "metadata": metadata, "arrays": layout}
        with atomic_write(self._path(key), self.durable) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            for name, array in arrays.items():
                archive.writestr(
                    zipfile.ZipInfo(name), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                )

    def load(self, key: str, names: Sequence[str] | None = None) -> LedgerEntry | None:
        """Return an entry with the named arrays, or with all, or None if the work is still to do."""
        return self._load(key, names, Url.read_bytes)

    def has_all(self, *keys: str | None) -> bool:
        """Return whether the entries of these keys are all there, and undamaged. None stands for no entry."""
        return all(self.load(key) for key in keys if key)

    def get(self, key: str, *names: str) -> tuple[JsonObject, list[NDArray[Any]]] | None:
        """Return an entry's metadata and a list of the named arrays, or None if the work is still to do."""
        entry = self.load(key, names)
        return entry and (entry[0], [entry[1][name] for name in names])

    def arrays(self, key: str, *names: str) -> list[NDArray[Any]]:
        """Return the named arrays of an entry that must exist, since this run has already relied on it."""
        if entry := self._load(key, names, _download_once):
            return [entry[1][name] for name in names]
        raise DsirError(f"The work file {self._path(key)} was lost or damaged. Run again to redo that part.")

    def put_written(
        self, key: str, paths: Sequence[AnyPath], metadata: JsonObject, /, **arrays: NDArray[Any]
    ) -> None:
        """Store an entry for work that wrote the files at `paths`, with their sizes."""
        self.put(key, metadata | {"sizes": list(map(size_of, paths))}, **arrays)

    def load_written(self, key: str, paths: Sequence[AnyPath]) -> LedgerEntry | None:
        """Return an entry that `put_written` stored, if the files at `paths` still have the same sizes."""
        entry = self.load(key)
        return entry if entry and entry[0].get("sizes") == list(map(size_of, paths)) else None

    def drop(self, key: str) -> None:
        """Remove an entry, if it exists."""
        self._path(key).unlink(missing_ok=True)

    def _load(
        self, key: str, names: Sequence[str] | None, download: Callable[[Url], bytes]
    ) -> LedgerEntry | None:
        path = self._path(key)
        try:
            with zipfile.ZipFile(io.BytesIO(download(path)) if isinstance(path, Url) else path) as archive:
                header = json.loads(archive.read(_HEADER))
                arrays = {}
                for name in header["arrays"] if names is None else names:
                    dtype, shape = header["arrays"][name]
                    arrays[name] = np.frombuffer(archive.read(name), dtype).reshape(shape)
                return header["metadata"], arrays
        except FileNotFoundError:
            return None
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile):
            vars(_LAST_DOWNLOAD).clear()
            self.drop(key)
            return None

    def _path(self, key: str) -> AnyPath:
        return self.folder / "ledger" / key[:2] / f"{key}.{FORMAT_VERSION}.{RESULTS_VERSION}.zip"


def _download_once(url: Url) -> bytes:
    """Keep this thread's last download, since a task asks for an entry's arrays a few at a time."""
    if getattr(_LAST_DOWNLOAD, "url", None) != url:
        _LAST_DOWNLOAD.data = url.read_bytes()
        _LAST_DOWNLOAD.url = url
    return bytes(_LAST_DOWNLOAD.data)


def sparse(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return two rows: the buckets whose count is not zero, and their counts. A small shard has few."""
    used = np.flatnonzero(counts)
    return np.stack([used, counts[used]])
