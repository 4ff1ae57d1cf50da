"""A fitted model: for each target, a table with a number for each bucket."""

import hashlib
import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dsir.compiled.jit import Floats, Integers
from dsir.errors import DsirError
from dsir.features.ngrams import Features

FORMAT_VERSION = 1
METHODS = ("dsir",)
_ARRAYS = ("tables", "target_counts", "pool_counts", "heldout_counts")


@dataclass(frozen=True)
class Target:
    name: str
    share: float  # of the budget, relative to the other targets'
    documents: int
    tokens: int
    skipped: int
    in_sample: bool  # nothing was held out, so the report judges by the text that was fitted


@dataclass(frozen=True)
class Model:
    method: str
    features: Features
    min_tokens: int
    targets: tuple[Target, ...]
    tables: Floats
    target_counts: Integers
    pool_counts: Integers
    pool_skipped: int  # bad records in the part of the pool that was counted
    judge: Features  # of `heldout_counts`, by which a selection is measured
    heldout_counts: Integers
    fitted_on: str  # a digest of the inputs and settings

    @property
    def identity(self) -> list[object]:
        """All that a document's scores depend on."""
        return [self.method, self.features.identity, hashlib.sha256(self.tables.tobytes()).hexdigest()]

    def save(self, file: BinaryIO) -> None:
        header = {
            "method": self.method,
            "features": asdict(self.features),
            "min_tokens": self.min_tokens,
            "targets": [asdict(target) for target in self.targets],
            "pool_skipped": self.pool_skipped,
            "judge": asdict(self.judge),
            "fitted_on": self.fitted_on,
        }
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        np.savez_compressed(file, format_version=FORMAT_VERSION, header=json.dumps(header), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Model":
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
                if int(stored["format_version"]) > FORMAT_VERSION:
                    raise DsirError(f"{path} was written by a later version of dsir. Upgrade to use it.")
                header = json.loads(str(stored["header"]))
                header.update({name: np.ascontiguousarray(stored[name]) for name in _ARRAYS})
            header.update({name: Features(**header[name]) for name in ("features", "judge")})
            model = cls(**header | {"targets": tuple(Target(**target) for target in header["targets"])})
            model._check()
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DsirError(f"{path} is not a dsir model, or is damaged. `dsir fit` writes one.") from error
        return model

    def _check(self) -> None:
        shapes = (len(self.targets), self.features.buckets), (len(self.targets), self.judge.buckets)
        usable = self.method in METHODS and self.tables.dtype == np.float64 and np.isfinite(self.tables).all()
        if not (usable and self.targets and (self.tables.shape, self.heldout_counts.shape) == shapes):
            raise ValueError("the header and the arrays disagree")


def log_ratio(target_counts: Integers, pool_counts: Integers) -> Floats:
    """The table of the DSIR paper: log p - log q, each with 1e-8 added so that no bucket is impossible."""
    p, q = (counts / counts.sum(axis=-1, keepdims=True) for counts in (target_counts, pool_counts))
    table: Floats = np.log(p + 1e-8) - np.log(q + 1e-8)
    return table
