"""A job's targets and held-out text: what is fitted, and what is left to judge by."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Integers
from dsir.corpus.losses import Losses
from dsir.corpus.reader import Fields, Reader
from dsir.errors import DsirError
from dsir.features.ngrams import Features
from dsir.jobs import inputs
from dsir.jobs.inputs import Data, Source, find_each, find_targets, in_use
from dsir.jobs.passes.targets import read_target
from dsir.pile import Pile
from dsir.reporting import kl
from dsir.reporting.drivers import thinned
from dsir.runtime.executor import Executor
from dsir.selection.model import Target, Yardstick

log = logging.getLogger(__name__)

_FEWEST_TOKENS = 5_000
_FEWEST_DOCUMENTS, _FEWEST_TOKENS_IN_FEW = 20, 50_000


@dataclass(frozen=True)
class TargetSet:
    """One entry for each target that gets a table: all of them together, unless they have shares."""

    targets: tuple[Target, ...]
    counts: Integers
    texts: list[Batch]
    judged: Integers
    yardsticks: tuple[Yardstick, ...]
    digests: Integers
    novelty: list[float]  # each one's share of novel n-grams

    @property
    def parts(self) -> list[float]:
        return parts_of(self.targets)


@dataclass(frozen=True)
class Targets:
    sources: list[Source]
    heldout: list[Source]

    @classmethod
    def find(
        cls, target: inputs.Targets, heldout: Data | None, reader: Reader, field: Fields | None
    ) -> "Targets":
        reader = reader.on(field, "--target-field")
        found = cls(find_targets(target, reader), find_each(heldout, reader))
        fitted = {file.real for source in found.sources for file in source.files}
        for file in (file for source in found.heldout for file in source.files if file.real in fitted):
            raise DsirError(
                f"{file.name} is in both --target and --heldout. Hold out text that is not fitted."
            )
        return found

    @property
    def settings(self) -> dict[str, Any]:
        return {"target_field": self.sources[0].reader.setting}

    @property
    def inputs(self) -> dict[str, Any]:
        targets = [{"files": source.identity, "share": source.share} for source in self.sources]
        return {"target": targets, **heldout_inputs(self.heldout)}

    def read(self, features: Features, fresh: bool, chunk: int | None, executor: Executor) -> TargetSet:
        groups = [self.sources] if self.sources[0].share is None else [[source] for source in self.sources]
        targets, counts, texts, yardsticks, digests, novelties = [], [], [], [], [], []
        judged = np.zeros((len(groups), kl.JUDGE.buckets), np.int64)
        for k, group in enumerate(groups):
            parts = [read_target(source, "target", features, fresh, chunk, executor) for source in group]
            # The paper's package fits on the whole target, and `reference` is there to agree with it.
            tenth = (
                not self.heldout and features.kind != "reference" and all(part.can_spare for part in parts)
            )
            documents, tokens = np.sum(
                [[part.documents, part.tokens.sum()] for part in parts], axis=0
            ).tolist()
            lost = Losses.of(replace(part.losses, lines={}) for part in parts)
            name = " + ".join(source.name for source in group)
            targets.append(
                Target(name, group[0].share or 1.0, documents, tokens, lost.count, not tenth, lost.listed)
            )
            counts.append(sum(part.fitted(tenth) for part in parts))
            texts.append(thinned(Pile.join(part.sample(False) for part in parts).texts))
            novelties.append(sum(part.novel for part in parts) / sum(part.grams for part in parts))
            for source, part in zip(group, parts, strict=True):
                yardsticks.append(part.yardstick(source.name, k, tenth))
                np.add.at(judged[k], yardsticks[-1].groups[0] % kl.JUDGE.buckets, yardsticks[-1].groups[1])
                digests += part.digests
        others, their_digests = read_heldout(self.heldout, features, chunk, executor)
        everything = np.unique(np.concatenate([*digests, their_digests]))
        return TargetSet(
            tuple(targets),
            np.array(counts),
            texts,
            judged,
            (*yardsticks, *others),
            everything,
            novelties,
        )


def parts_of(targets: Sequence[Target]) -> list[float]:
    return [target.share / sum(other.share for other in targets) for target in targets]


def heldout_inputs(sources: Sequence[Source]) -> dict[str, Any]:
    return in_use(heldout=[{"files": source.identity, "field": source.reader.setting} for source in sources])


def read_heldout(
    sources: Sequence[Source], features: Features, chunk: int | None, executor: Executor
) -> tuple[list[Yardstick], Integers]:
    yardsticks, digests = [], [np.empty(0, np.int64)]
    for source in sources:
        text = read_target(source, "held-out text", features, False, chunk, executor)
        yardsticks.append(text.yardstick(source.name, None, False))
        digests += text.digests
    return yardsticks, np.concatenate(digests)


def warn_of_small(targets: Sequence[Target]) -> list[str]:
    warnings = [
        f"The target {target.name} is too small to trust (documents: {target.documents:,}, tokens: "
        f"{target.tokens:,}): a selection follows its chance wording. Add text if you can."
        for target in targets
        if target.tokens
        < (_FEWEST_TOKENS if target.documents >= _FEWEST_DOCUMENTS else _FEWEST_TOKENS_IN_FEW)
    ]
    for warning in warnings:
        log.warning(warning)
    return warnings
