"""How a job comes by its model: fitted to targets, or loaded from a file."""

import io
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsir.errors import DsirError, UsageError
from dsir.filters.base import Screen
from dsir.io.records import Reader
from dsir.io.sources import PathLike, Source
from dsir.pipeline import sample
from dsir.pipeline.goal import Goal
from dsir.pipeline.rounds import fit_in_rounds
from dsir.pipeline.rule import Rule
from dsir.pipeline.sample import Keep, Survey, Surveyor
from dsir.pipeline.targets import Targets, TargetSet, heldout_inputs, read_heldout
from dsir.reporting import kl
from dsir.reporting.top_ngrams import NAMING_BYTES, top_ngrams
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger, digest
from dsir.scorers import match
from dsir.scorers.model import Model, Scorer, log_ratio
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import plain, to_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitting:
    """A model yet to be fitted."""

    rule: Rule
    targets: Targets

    @property
    def sources(self) -> list[Source]:
        return [*self.targets.sources, *self.targets.heldout]

    @property
    def settings(self) -> dict[str, Any]:
        return self.rule.settings | self.targets.settings

    @property
    def inputs(self) -> dict[str, Any]:
        return self.targets.inputs

    def identity(self, pool: Source, goal: Goal) -> str:
        basics = self.settings, self.inputs, pool.identity, pool.reader.identity, self.rule.features.identity
        return digest(*basics, *([goal.settings, goal.inputs] if self.rule.method == "match" else []))

    def model(self, pool: Source, goal: Goal, screen: Screen, ledger: Ledger, executor: Executor) -> Model:
        key = digest("model", self.identity(pool, goal), [source.name for source in self.sources])
        if entry := ledger.get(key, "file"):
            log.info("The model that was fitted before still holds.")
            return Model.read(io.BytesIO(entry[1][0].tobytes()), key)
        model, file = self._fit(pool, goal, screen, ledger, executor), io.BytesIO()
        model.save(file)
        ledger.put(key, {}, file=np.frombuffer(file.getbuffer(), np.uint8))
        return model

    def _fit(self, pool: Source, goal: Goal, screen: Screen, ledger: Ledger, executor: Executor) -> Model:
        rule, matching = self.rule, self.rule.method == "match"
        targets = self.targets.read(rule.features, matching, rule.chunk, executor)
        usual = match.usual_novelty(rule.features.ngrams, targets.novelty) if matching else None
        scorer, share = Scorer(rule.features, usual), None
        if matching:
            surveyor = Surveyor(pool, scorer, screen, rule.min_tokens, ledger, executor)
            first = surveyor.first(Keep([sample.ROOM_BYTES]))
            share, unit = min(goal.share_of(first, rule.features), 1), goal.budget.unit
            tables = fit_in_rounds(
                surveyor, first, targets.counts, targets.parts, unit, share, rule.temperature
            )
        else:  # the paper filters after it fits
            surveyor = Surveyor(pool, scorer, Screen(rule.chunk), 0, ledger, executor)
            count = surveyor.as_the_paper_does if rule.features.kind == "reference" else surveyor.first
            first = count(Keep([NAMING_BYTES]))
            tables = log_ratio(targets.counts, first.counts)
        return Model(
            method=rule.method,
            features=rule.features,
            min_tokens=rule.min_tokens,
            targets=targets.targets,
            tables=tables,
            target_counts=targets.counts,
            pool_counts=first.counts,
            pool_skipped=int(first.read["skipped"]),
            judge=kl.KL_FEATURES,
            heldout_counts=targets.judged,
            fitted_on=self.identity(pool, goal),
            yardsticks=targets.yardsticks,
            target_digests=targets.digests,
            temperature=rule.temperature,
            chunk=rule.chunk,
            usual_novelty=usual,
            budget_share=share,
            filters=goal.filters.flags if matching else [],
            ngrams=_spell(tables, targets, first, rule),
        )


@dataclass(frozen=True)
class Stored:
    """A model from a file, with the same face as one to be fitted."""

    loaded: Model
    rule: Rule
    file: Source
    heldout: Sequence[Source]
    fitted_chunk: int | None

    @classmethod
    def load(
        cls, path: PathLike, heldout: Sequence[Source] = (), label: str = "--model", **options: Any
    ) -> "Stored":
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"{label} must be a path, such as a fit's `out`, not a {type(path).__name__}.")
        name = plain(os.fspath(path))
        if not to_path(name).is_file():
            raise DsirError(f"{label} {name}: no such file. Check the path; `dsir fit` writes a model.")
        source, model = Source.of_file(name, Reader()), Model.load(to_path(name))
        rule = Rule(model.method, model.features, model.min_tokens, model.temperature, model.chunk).adjusted(
            options
        )
        for option in ("method", "features", "ngrams", "buckets"):
            if options.get(option) not in (None, fixed := rule.settings[option]):
                raise UsageError(f"{name} was fitted with --{option} {fixed}. Drop --{option}, or fit again.")
        changes: dict[str, Any] = {
            name: getattr(rule, name) for name in ("min_tokens", "temperature", "chunk")
        }
        return cls(replace(model, **changes), rule, source, heldout, model.chunk)

    @property
    def sources(self) -> list[Source]:
        return [self.file, *self.heldout]

    @property
    def settings(self) -> dict[str, Any]:
        return self.rule.settings

    @property
    def inputs(self) -> dict[str, Any]:
        model = {
            "path": self.file.files[0].path,
            "digest": digest(self.loaded.identity, self.loaded.fitted_on),
        }
        return {"model": model, **heldout_inputs(self.heldout)}

    def model(self, pool: Source, goal: Goal, screen: Screen, ledger: Ledger, executor: Executor) -> Model:
        model = self.loaded
        if missing := [flag for flag in model.filters if flag not in goal.filters.flags]:
            log.warning(f"The model was fitted with {' and '.join(missing)}, which this run does not have.")
        if not self.heldout:
            return model
        yardsticks, digests = read_heldout(self.heldout, model.features, self.rule.chunk, executor)
        kept = [yardstick for yardstick in model.yardsticks if yardstick.target is not None]
        digests = np.union1d(model.target_digests, digests)
        return replace(model, yardsticks=(*kept, *yardsticks), target_digests=digests)


def _spell(tables: Floats, targets: TargetSet, first: Survey, rule: Rule) -> list[dict[str, Any]]:
    pool: Integers = first.counts
    return [
        top_ngrams(table, rule.features, rule.method == "match", (counts, texts), (pool, first.pile.texts))
        for table, counts, texts in zip(tables, targets.counts, targets.texts, strict=True)
    ]
