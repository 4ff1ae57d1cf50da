"""The cache folder: each strand's log-weights and metadata as .npy files, and a stamp of their origin."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.compat.numbered import aside, numbered, publish
from dsir.errors import DsirError
from dsir.runtime.atomic import atomic_write
from dsir.runtime.locks import taking_turns

FORMAT_VERSION = 1
SUFFIX = ".npy"

Array = NDArray[Any]


@dataclass(frozen=True)
class Stamp:
    """Digests of what the weights depend on. Code has none, so it is known by what it makes of a few rows."""

    pool: str  # the raw files, and how they are cut
    estimator: str  # what was fitted, if that can be told
    recipe: str  # the targets and settings that it was fitted with
    stock: bool  # no code of the script's had a say
    probe: Sequence[Array]  # those rows' weights and metadata; none if the code does not repeat them


@dataclass(frozen=True)
class Folders:
    weights: Path
    metadata: Path

    def paths(self, strand: int) -> tuple[Path, Path]:
        return self.weights / f"{strand}{SUFFIX}", self.metadata / f"{strand}{SUFFIX}"

    def put(self, strand: int, weights: Array, metadata: Array | None) -> None:
        for path, array in zip(self.paths(strand), (weights, metadata), strict=True):
            if array is not None:
                with atomic_write(path) as file:
                    np.save(file, array, allow_pickle=False)

    def get(self, strand: int) -> list[Array]:
        """The weights, and the metadata if there is any; mapped, not read."""
        weights, metadata = self.paths(strand)
        return [_mapped(path) for path in (weights, *([metadata] if metadata.exists() else []))]


class Cache(Folders):
    @property
    def used(self) -> bool:
        return bool(numbered(self.weights, SUFFIX))

    @property
    def as_stamped(self) -> bool:
        """Whether no weights were written after the stamp."""
        last = max(path.stat().st_mtime_ns for path in numbered(self.weights, SUFFIX))
        return self._stamp.exists() and self._stamp.stat().st_mtime_ns >= last

    @property
    def lock(self) -> AbstractContextManager[None]:
        """Scripts that share the folder take turns."""
        self.weights.mkdir(parents=True, exist_ok=True)
        return taking_turns(self._beside(".lock"))

    @property
    def work(self) -> Path:
        return self._beside(".work")

    @contextmanager
    def refilling(self) -> Iterator[Folders]:
        """The files that are there stay until all the new ones are written."""
        with aside(self.weights) as weights, aside(self.metadata) as metadata:
            yield Folders(weights, metadata)
            self._stamp.unlink(missing_ok=True)
            publish(weights, self.weights, SUFFIX)
            publish(metadata, self.metadata, SUFFIX)

    def stamp(self, stamp: Stamp) -> None:
        facts: dict[str, Any] = {name: value for name, value in vars(stamp).items() if name != "probe"}
        with atomic_write(self._stamp) as file:
            np.savez(file, *stamp.probe, format_version=FORMAT_VERSION, **facts)

    def stamped(self) -> Stamp | None:
        with (
            suppress(FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile),
            np.load(self._stamp) as stored,
        ):
            if stored["format_version"] == FORMAT_VERSION:
                facts = {name: stored[name].item() for name in ("pool", "estimator", "recipe", "stock")}
                return Stamp(**facts, probe=[stored[name] for name in stored if name.startswith("arr_")])
        return None

    @property
    def _stamp(self) -> Path:
        return self._beside(".stamp.npz")

    def _beside(self, suffix: str) -> Path:
        """Scripts take all that is in the folder itself for weights."""
        return self.weights.with_name(f".{self.weights.name}{suffix}")


def _mapped(path: Path) -> Array:
    try:
        array: Array = np.load(path, mmap_mode="r")
    except (FileNotFoundError, EOFError, ValueError) as error:
        raise DsirError(f"{path} is missing or damaged. Call compute_importance_weights().") from error
    return array
