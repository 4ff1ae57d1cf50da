"""The cache folder: log-weights and metadata as a .npy file for each virtual shard, and a stamp of origin."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.compat.numbered import numbered_files, publish, staging_folder
from dsir.errors import DsirError
from dsir.runtime.atomic import atomic_write
from dsir.runtime.locks import wait_for_lock

FORMAT_VERSION = 1
_SUFFIX = ".npy"
# The stored name of each field of `Stamp`. The probe's arrays are stored as arr_0, arr_1 and so on.
_STAMP_KEYS = {"pool": "pool", "estimator": "estimator", "settings": "recipe", "builtin": "stock"}

Array = NDArray[Any]


@dataclass(frozen=True)
class Stamp:
    """What the cached weights depend on. Code has no digest, so it is known by its results on a few rows."""

    pool: str  # a digest of the raw files and their virtual shards
    settings: str  # a digest of the targets and settings of the fit
    estimator: str = ""  # a digest of the fitted estimator, if dsir can see it
    builtin: bool = False  # None of the user's code affected the weights.
    probe: Sequence[Array] = ()  # a few rows' weights and metadata; empty if the code does not repeat them


@dataclass(frozen=True)
class Cache:
    """The folders of the weights and of the metadata. In each, a file is named by its shard's number."""

    weights: Path
    metadata: Path

    @property
    def lock(self) -> AbstractContextManager[None]:
        """Held while the cache is in use, so that scripts which share it take turns."""
        self.weights.mkdir(parents=True, exist_ok=True)
        return wait_for_lock(self._sibling(".lock"))

    @property
    def ledger_folder(self) -> Path:
        return self._sibling(".work")

    def paths(self, shard: int) -> tuple[Path, Path]:
        """Return the paths of a shard's weights and metadata."""
        return self.weights / f"{shard}{_SUFFIX}", self.metadata / f"{shard}{_SUFFIX}"

    def write(self, shard: int, columns: Sequence[Array]) -> None:
        """Store a shard's weights, and its metadata if `columns` has a second array."""
        for path, column in zip(self.paths(shard), columns, strict=False):
            with atomic_write(path) as file:
                np.save(file, column, allow_pickle=False)

    def read(self, shard: int) -> list[Array]:
        """Return a shard's weights, and its metadata if there is any, as memory maps."""
        weights, metadata = self.paths(shard)
        return [_mapped(weights), _mapped(metadata)] if metadata.exists() else [_mapped(weights)]

    def has_weights(self) -> bool:
        return bool(numbered_files(self.weights, _SUFFIX))

    def unchanged_since_stamp(self) -> bool:
        """Return whether there is a stamp, and no weights were written after it."""
        last_write = max(path.stat().st_mtime_ns for path in numbered_files(self.weights, _SUFFIX))
        return self._stamp_path.exists() and self._stamp_path.stat().st_mtime_ns >= last_write

    @contextmanager
    def refilling(self) -> Iterator["Cache"]:
        """Yield an empty cache, whose files replace this one's only once all of them are written."""
        with staging_folder(self.weights) as weights, staging_folder(self.metadata) as metadata:
            yield Cache(weights, metadata)
            self._stamp_path.unlink(missing_ok=True)
            publish(weights, self.weights, _SUFFIX)
            publish(metadata, self.metadata, _SUFFIX)

    def write_stamp(self, stamp: Stamp) -> None:
        values = {key: getattr(stamp, field) for field, key in _STAMP_KEYS.items()}
        with atomic_write(self._stamp_path) as file:
            np.savez(file, *stamp.probe, format_version=FORMAT_VERSION, **values)

    def read_stamp(self) -> Stamp | None:
        """Return the stamp, or None if it is missing, damaged or of another format version."""
        with (
            suppress(FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile),
            np.load(self._stamp_path) as stored,
        ):
            if stored["format_version"] == FORMAT_VERSION:
                values = {field: stored[key].item() for field, key in _STAMP_KEYS.items()}
                return Stamp(**values, probe=[stored[key] for key in stored if key.startswith("arr_")])
        return None

    @property
    def _stamp_path(self) -> Path:
        return self._sibling(".stamp.npz")

    def _sibling(self, suffix: str) -> Path:
        """Return a path next to the weights' folder, since scripts take every file inside for weights."""
        return self.weights.with_name(f".{self.weights.name}{suffix}")


def _mapped(path: Path) -> Array:
    try:
        array: Array = np.load(path, mmap_mode="r")
    except (FileNotFoundError, EOFError, ValueError) as error:
        raise DsirError(f"{path} is missing or damaged. Call compute_importance_weights().") from error
    return array
