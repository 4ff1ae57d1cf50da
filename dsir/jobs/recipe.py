"""How a job comes by its model: fitted to targets, or loaded from a file."""

import logging
import os
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from dsir.corpus.paths import File
from dsir.corpus.reader import Reader
from dsir.errors import DsirError, UsageError
from dsir.features.ngrams import Features
from dsir.jobs.inputs import PathLike, Source, Targets, find_targets, whole_number
from dsir.jobs.passes.counting import TargetCounts, add, count_pool, count_target
from dsir.reporting.kl import JUDGE
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger, digest
from dsir.selection.model import METHODS, Model, Target, log_ratio

log = logging.getLogger(__name__)

_DEFAULTS = {"method": "dsir", "features": "fast", "ngrams": 2, "buckets": 10_000, "min_tokens": 100}
_FEWEST_TO_HOLD_OUT = 20  # documents; a smaller target cannot spare any
_MOST_HELD_OUT = 0.25


@dataclass(frozen=True)
class Fitting:
    """A model yet to be fitted."""

    method: str
    features: Features
    min_tokens: int
    sources: list[Source]

    @classmethod
    def plan(cls, target: Targets, reader: Reader, target_field: str | None, **options: Any) -> "Fitting":
        chosen: dict[str, Any] = _DEFAULTS | {
            name: value for name, value in options.items() if value is not None
        }
        if chosen["method"] not in METHODS:
            raise UsageError(f"--method must be {' or '.join(METHODS)}, not {chosen['method']!r}.")
        features = Features(chosen["features"], chosen["ngrams"], chosen["buckets"])
        min_tokens = whole_number("--min-tokens", chosen["min_tokens"])
        field = reader.field if target_field is None else target_field
        sources = find_targets(target, replace(reader, field=field, flag="--target-field"))
        return cls(chosen["method"], features, min_tokens, sources)

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self.method, self.features, self.min_tokens) | {
            "target_field": self.sources[0].reader.field
        }

    @property
    def inputs(self) -> dict[str, Any]:
        return {"target": [{"files": source.identity, "share": source.share} for source in self.sources]}

    def identity(self, pool: Source) -> str:
        return digest(self.settings, self.inputs, pool.identity, pool.reader.identity, self.features.identity)

    def model(self, pool: Source, ledger: Ledger, executor: Executor) -> Model:
        shared = self.sources[0].share is not None
        targets, fitted, judged = [], [], []
        for group in [[source] for source in self.sources] if shared else [self.sources]:
            counted = [self._count(source, executor) for source in group]
            part, name, share = reduce(add, counted), " + ".join(s.name for s in group), group[0].share or 1.0
            # The paper's package fits on the whole target, and `reference` is there to agree with it.
            in_sample = self.features.kind == "reference" or not all(map(_can_spare, counted))
            targets.append(Target(name, share, part.documents, part.tokens, part.skipped, in_sample))
            fitted.append(part.counts.sum(0) if in_sample else part.counts[0])
            judged.append(part.judged.sum(0) if in_sample else part.judged[1])
        sample = count_pool(pool, self.features, ledger, executor)
        if not sample.counts.any():
            raise pool.no_text("pool", sample.skipped)
        return Model(
            method=self.method,
            features=self.features,
            min_tokens=self.min_tokens,
            targets=tuple(targets),
            tables=log_ratio(np.array(fitted), sample.counts),
            target_counts=np.array(fitted),
            pool_counts=sample.counts,
            pool_skipped=sample.skipped,
            judge=JUDGE,
            heldout_counts=np.array(judged),
            fitted_on=self.identity(pool),
        )

    def _count(self, source: Source, executor: Executor) -> TargetCounts:
        counts = count_target(source, self.features, JUDGE, executor)
        if not (counts.tokens and counts.judged.any()):
            raise source.no_text("target", counts.skipped)
        if counts.skipped:
            log.warning("Bad records skipped in the target %s: %d.", source.name, counts.skipped)
        return counts


@dataclass(frozen=True)
class Stored:
    """A model from a file, with the same face as one to be fitted."""

    loaded: Model
    sources: list[Source]

    @classmethod
    def load(cls, path: PathLike, min_tokens: int | None = None, **options: Any) -> "Stored":
        name = os.fspath(path)
        if not os.path.isfile(name):
            raise DsirError(f"--model {name}: no such file. Check the path; `dsir fit` writes a model.")
        source, model = Source([name], [File.at(name)], set(), Reader()), Model.load(Path(name))
        if min_tokens is not None:
            model = replace(model, min_tokens=whole_number("--min-tokens", min_tokens))
        stored = cls(model, [source])
        for option, value in options.items():
            if value not in (None, fixed := stored.settings[option]):
                raise UsageError(f"{name} was fitted with --{option} {fixed}. Drop --{option}, or fit again.")
        return stored

    @property
    def min_tokens(self) -> int:
        return self.loaded.min_tokens

    @property
    def settings(self) -> dict[str, Any]:
        return _settings(self.loaded.method, self.loaded.features, self.min_tokens)

    @property
    def inputs(self) -> dict[str, Any]:
        return {
            "model": {
                "path": self.sources[0].files[0].path,
                "digest": digest(self.loaded.identity, self.loaded.fitted_on),
            }
        }

    def model(self, pool: Source, ledger: Ledger, executor: Executor) -> Model:
        return self.loaded


def _can_spare(target: TargetCounts) -> bool:
    """Whether the documents set aside are enough to judge by, and little of the text: one may be a book."""
    kept, aside = target.judged.sum(axis=1)
    return bool(target.documents >= _FEWEST_TO_HOLD_OUT and 0 < aside <= _MOST_HELD_OUT * (kept + aside))


def _settings(method: str, features: Features, min_tokens: int) -> dict[str, Any]:
    shape = {"features": features.kind, "ngrams": features.ngrams, "buckets": features.buckets}
    return {"method": method, **shape, "min_tokens": min_tokens}
