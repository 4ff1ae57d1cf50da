"""Finished work, filed under a digest of everything that it depends on.

An entry is one .npz file of facts (JSON) and arrays. It appears whole or not at all, so its
presence is the record that the work is done.
"""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError
from dsir.runtime.files import atomic

FORMAT_VERSION = 1
# Raise this with any change that gives other rows, buckets, scores or draws for the same input.
KERNELS_VERSION = 1

Facts = dict[str, Any]


def digest(*ingredients: object) -> str:
    text = json.dumps([FORMAT_VERSION, KERNELS_VERSION, *ingredients], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Ledger:
    folder: Path

    def put(self, key: str, facts: Facts, **arrays: Any) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **facts}).encode()
        with atomic(self._path(key)) as file:
            np.savez(file, facts=np.frombuffer(text, np.uint8), **arrays)

    def get(self, key: str, *names: str) -> tuple[Facts, list[NDArray[Any]]] | None:
        """An entry's facts and named arrays, or None if the work is still to do."""
        try:
            with self._open(key) as entry:
                return json.loads(entry["facts"].tobytes()), [entry[name] for name in names]
        except DsirError:
            return None

    def arrays(self, key: str, *names: str) -> list[NDArray[Any]]:
        """Arrays of an entry that this run has already counted on."""
        with self._open(key) as entry:
            return [entry[name] for name in names]

    @contextmanager
    def _open(self, key: str) -> Iterator[Any]:
        path = self._path(key)
        try:
            with open(path, "rb") as file, np.load(file) as entry:
                yield entry
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            path.unlink(missing_ok=True)
            raise DsirError(
                f"The work file {path} was lost or damaged. Run again to redo that part."
            ) from error

    def _path(self, key: str) -> Path:
        return self.folder / "ledger" / key[:2] / f"{key}.npz"


def sparse(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Counts as two rows, buckets and their counts: a shard of a large pool adds to few."""
    used = np.flatnonzero(counts)
    return np.stack([used, counts[used]])
