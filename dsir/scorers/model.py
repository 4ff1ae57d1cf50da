"""A fitted model: for each target, a table with a number for each bucket."""

import hashlib
import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any, BinaryIO

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, check_format_version
from dsir.features.ngrams import Features, NgramResult
from dsir.runtime.ledger import sparse
from dsir.scorers import match
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

FORMAT_VERSION = 2
COMPAT = "compat"  # the array in which `dsir.compat` stores an object, with or without a model
METHODS = ("match", "dsir")
_ARRAYS = ("tables", "target_counts", "pool_counts", "heldout_counts", "target_digests")
_YARDSTICK_ARRAYS = ("groups", "paper_counts")


@dataclass(frozen=True)
class Target:
    name: str
    share: float  # of the budget, relative to the other targets'
    documents: int
    tokens: int
    skipped: int
    in_sample: bool  # nothing was held out, so the report judges by the text that was fitted
    skipped_lines: list[dict[str, Any]] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        """What a manifest says of it."""
        return {
            "name": self.name,
            "share": self.share,
            "skipped": self.skipped,
            "skipped_lines": self.skipped_lines,
        }


@dataclass(frozen=True)
class HeldoutCounts:
    """The text of one --target or --heldout, as the report measures by it."""

    name: str
    target: int | None  # whose text it is; None for --heldout
    tokens: int
    groups: Integers  # the judge's counts by group of rows, as two rows: group * buckets + bucket, and count
    paper_counts: Integers  # of the whole text, for the paper's figure


@dataclass(frozen=True)
class Scorer:
    """How a table becomes a log-weight. Under `match`, each target has a `usual` novelty, for full merit."""

    features: Features
    usual: Sequence[float] | None = None

    def score(
        self, batch: Batch, tables: Floats, counts: Integers | None = None, novelty: Floats | float = 1.0
    ) -> tuple[Floats, Integers]:
        """Each table's log-weights at a temperature of 1, and each text's tokens. Can add to `counts`.

        The tables go through the targets, any number of times. `novelty` is that of the chunks' whole rows.
        """
        walked = self.features.extract(batch, fresh=self.usual is not None, tables=tables, counts=counts)
        if self.usual is None:
            return walked.sums, walked.tokens
        merits = self.merits(walked, novelty)[np.arange(len(tables)) % len(self.usual)]
        return match.scores(walked.sums, np.diff(walked.bounds), merits), walked.tokens

    def merits(self, walked: NgramResult, novelty: Floats | float = 1.0) -> Floats:
        """Targets × texts."""
        return match.merit(np.minimum(self.novelty(walked), novelty), np.array(self.usual)[:, None])

    def novelty(self, walked: NgramResult) -> Floats:
        return walked.novel / np.maximum(self.features.ngram_count(walked.tokens), 1)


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
    judge: Features  # of `heldout_counts` and the yardsticks, by which a selection is measured
    heldout_counts: Integers
    fitted_on: str  # a digest of the inputs and settings
    yardsticks: tuple[HeldoutCounts, ...]
    target_digests: Integers  # a word of each target row's digest, sorted
    temperature: float = 1.0
    chunk: int | None = None
    usual_novelty: list[float] | None = None
    budget_share: float | None = None  # of the pool, that a `match` table was fitted for
    filters: list[str] = field(default_factory=list)  # the flags that a `match` table was fitted with
    ngrams: list[dict[str, Any]] = field(default_factory=list)  # each table's weightiest, spelled out

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.features, self.usual_novelty)

    @property
    def identity(self) -> list[object]:
        """All that a document's scores depend on."""
        usual = [] if self.usual_novelty is None else [self.usual_novelty]
        return [
            self.method,
            self.features.identity,
            hashlib.sha256(self.tables.tobytes()).hexdigest(),
            *usual,
        ]

    def save(self, file: BinaryIO, **others: Any) -> None:
        header = {part.name: getattr(self, part.name) for part in fields(self)}
        arrays = {name: header.pop(name) for name in _ARRAYS}
        header["yardsticks"] = [dict(vars(yardstick)) for yardstick in self.yardsticks]
        for k, yardstick in enumerate(header["yardsticks"]):
            arrays |= {f"{name}_{k}": yardstick.pop(name) for name in _YARDSTICK_ARRAYS}
        text = json.dumps(header, default=asdict)
        np.savez_compressed(file, format_version=FORMAT_VERSION, header=text, **arrays, **others)

    @classmethod
    def load(cls, path: AnyPath) -> "Model":
        with opened_model(path) as file:
            return cls.read(file, str(path))

    @classmethod
    def read(cls, file: BinaryIO, name: str) -> "Model":
        with np.load(file, allow_pickle=False) as stored:
            check_format_version(name, version := int(stored["format_version"]), FORMAT_VERSION)
            if "header" not in stored and COMPAT in stored:
                raise DsirError(
                    f"{name} has no table that dsir can score by: it was saved before a fit, or with a "
                    "tokenizer or methods of a script's own. That script's class can load it."
                )
            header = json.loads(str(stored["header"]))
            arrays = {name: np.ascontiguousarray(array) for name, array in stored.items()}
        if version == 1:
            _upgrade(header, arrays)
        header |= {name: arrays[name] for name in _ARRAYS}
        header |= {name: Features(**header[name]) for name in ("features", "judge")}
        header["targets"] = tuple(Target(**target) for target in header["targets"])
        header["yardsticks"] = tuple(
            HeldoutCounts(**facts | {name: arrays[f"{name}_{k}"] for name in _YARDSTICK_ARRAYS})
            for k, facts in enumerate(header["yardsticks"])
        )
        model = cls(**header)
        model._check()
        return model

    def _check(self) -> None:
        shapes = (len(self.targets), self.features.buckets), (len(self.targets), self.judge.buckets)
        usable = self.method in METHODS and self.tables.dtype == np.float64 and np.isfinite(self.tables).all()
        each = self.usual_novelty is None or len(self.usual_novelty) == len(self.targets)
        if not (
            usable and each and self.targets and (self.tables.shape, self.heldout_counts.shape) == shapes
        ):
            raise ValueError("the header and the arrays disagree")


@contextmanager
def opened_model(path: AnyPath) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.read(1) == pickle.PROTO:
                raise DsirError(
                    f"{path} is a pickle, as data-selection saves them. dsir opens none, because opening one "
                    "runs any code that is in it.\nFit again, and save or `dsir fit` will write a dsir model."
                )
            file.seek(0)
            yield file
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DsirError(f"{path} is not a dsir model, or is damaged. `dsir fit` writes one.") from error


def _upgrade(header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Version 1 knew the target by its counts alone, so each yardstick is one group."""
    header["yardsticks"], arrays["target_digests"] = [], np.empty(0, np.int64)
    each = zip(header["targets"], arrays["heldout_counts"], arrays["target_counts"], strict=True)
    for k, (target, judged, fitted) in enumerate(each):
        header["yardsticks"].append({"name": target["name"], "target": k, "tokens": target["tokens"]})
        arrays[f"groups_{k}"] = sparse(judged)
        arrays[f"paper_counts_{k}"] = fitted


def log_ratio(target_counts: Integers | Floats, pool_counts: Integers) -> Floats:
    """The table of the DSIR paper: log p - log q, each with 1e-8 added so that no bucket is impossible."""
    table: Floats = np.log(shares_of(target_counts) + 1e-8) - np.log(shares_of(pool_counts) + 1e-8)
    return table


def shares_of(counts: Integers | Floats) -> Floats:
    shares: Floats = counts / counts.sum(axis=-1, keepdims=True)
    return shares
