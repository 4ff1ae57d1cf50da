"""A job's targets and held-out text: what is fitted, and what is left to judge by.

Reading a target: its counts, and the text to judge a selection by.
"""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.filters.base import Screen
from dsir.io import shards
from dsir.io.reading import JoinedRows, group_small, read_blocks
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard
from dsir.io.sources import Data, Source, TargetData, find_each, find_targets, in_use
from dsir.reporting import kl
from dsir.reporting.top_ngrams import thin_texts
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import sparse
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.model import HeldoutCounts, Target
from dsir.simd.jit import Integers

JUDGED_BYTES = 16 << 20  # of each target; more would not narrow the report's interval
_FEWEST_TO_HOLD_OUT = 20  # documents; a smaller target cannot spare any
_MOST_HELD_OUT = 0.25


@dataclass
class TargetText:
    """Index 0 is the text to fit on, and index 1 the tenth that may be held out."""

    counts: Integers
    tokens: Integers
    texts: list[Reservoir]
    paper_counts: Integers
    digests: list[Integers]
    grams: int = 0  # fresh or not
    novel: int = 0
    documents: int = 0
    losses: SkippedRecords = field(default_factory=SkippedRecords)

    @classmethod
    def empty(cls, features: Features) -> "TargetText":
        counts, paper = np.zeros((2, features.buckets), np.int64), kl.paper_features(features).zeros()
        return cls(
            counts, np.zeros(2, np.int64), [Reservoir(JUDGED_BYTES), Reservoir(JUDGED_BYTES)], paper, []
        )

    def add(self, other: "TargetText") -> None:
        for name in vars(self).keys() - {"texts", "losses"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for ours, theirs in zip(self.texts, other.texts, strict=True):
            ours.add(theirs.rows())

    @property
    def can_spare(self) -> bool:
        """Whether the rows set aside are enough to judge by, and little of the text: one may be a book."""
        return (
            self.documents >= _FEWEST_TO_HOLD_OUT and 0 < self.tokens[1] <= _MOST_HELD_OUT * self.tokens.sum()
        )

    def fitted(self, held_out: bool) -> Integers:
        counts: Integers = self.counts[0] if held_out else self.counts.sum(0)
        return counts

    def sample(self, held_out: bool) -> RowSample:
        if held_out:
            return self.texts[1].rows()
        both = Reservoir(JUDGED_BYTES)
        for side in self.texts:
            both.add(side.rows())
        return both.rows()

    def yardstick(self, name: str, target: int | None, held_out: bool) -> HeldoutCounts:
        groups = sparse(kl.grouped_counts(self.sample(held_out).texts, kl.KL_FEATURES).ravel())
        return HeldoutCounts(name, target, int(self.tokens.sum()), groups, self.paper_counts)


def read_target(
    target: Source, role: str, features: Features, fresh: bool, chunk: int | None, executor: Executor
) -> TargetText:
    total = TargetText.empty(features)
    task = partial(_read_shard, target.reader, features, fresh, Screen(chunk))
    losses = []
    for index, part in executor.local.map(
        task, shards.plan_shards(target.files), f"Reading the {role}", brief=True
    ):
        total.add(part)
        losses.append((index, part.losses))
    total.losses = SkippedRecords.of(in_order(losses))
    if not (total.tokens.any() and total.counts.any()):
        raise target.no_text(role, total.losses)
    total.losses.warn(f"the {role} {target.name}")
    return total


def _read_shard(
    reader: Reader, features: Features, fresh: bool, screen: Screen, shard: Shard, progress: Progress
) -> TargetText:
    total = TargetText.empty(features)
    blocks = ((span.file, rows) for span, its in read_blocks(shard, reader, progress) for rows in its)
    for group in group_small(blocks, lambda block: int(block[1].sizes.sum())):
        for block in group:
            total.losses.note(*block)
        rows = JoinedRows.of([rows for _, rows in group])
        # Going by the text keeps copies on one side, however the target is cut into files.
        text, bounds = rows.batch.data.data, pairwise(rows.batch.offsets.tolist())
        held_out = np.array([zlib.crc32(text[start:stop]) for start, stop in bounds], np.int64) % 10 == 0
        for side, batch in enumerate((rows.batch.take(~held_out), rows.batch.take(held_out))):
            documents = screen.apply(batch).batch
            walked = features.extract(documents, fresh=fresh, counts=total.counts[side])
            whole = features.extract(batch, fresh=fresh) if screen.chunk else walked
            total.novel += int(whole.novel.sum())
            total.grams += int(features.ngram_count(whole.tokens).sum())
            kl.paper_features(features).count(batch, total.paper_counts)
            judged, found = kl.KL_FEATURES.extract(batch).tokens, digests(batch)
            total.tokens[side] += judged.sum()
            total.documents += int(np.count_nonzero(judged))
            total.digests.append(found[judged > 0, 0])
            if screen.chunk:
                total.digests.append(digests(documents)[walked.tokens > 0, 0])
            total.texts[side].add(RowSample(text=batch, key=digest_to_uniform(found[:, 1])).take(judged > 0))
    return total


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
    yardsticks: tuple[HeldoutCounts, ...]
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
        cls, target: TargetData, heldout: Data | None, reader: Reader, field: Fields | None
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
        judged = np.zeros((len(groups), kl.KL_FEATURES.buckets), np.int64)
        for k, group in enumerate(groups):
            parts = [read_target(source, "target", features, fresh, chunk, executor) for source in group]
            # The paper's package fits on the whole target, and `reference` is there to agree with it.
            tenth = (
                not self.heldout and features.kind != "reference" and all(part.can_spare for part in parts)
            )
            documents, tokens = np.sum(
                [[part.documents, part.tokens.sum()] for part in parts], axis=0
            ).tolist()
            lost = SkippedRecords.of(replace(part.losses, lines={}) for part in parts)
            name = " + ".join(source.name for source in group)
            targets.append(
                Target(name, group[0].share or 1.0, documents, tokens, lost.count, not tenth, lost.listed)
            )
            counts.append(sum(part.fitted(tenth) for part in parts))
            texts.append(thin_texts(RowSample.join(part.sample(False) for part in parts).texts))
            novelties.append(sum(part.novel for part in parts) / sum(part.grams for part in parts))
            for source, part in zip(group, parts, strict=True):
                yardsticks.append(part.yardstick(source.name, k, tenth))
                np.add.at(
                    judged[k], yardsticks[-1].groups[0] % kl.KL_FEATURES.buckets, yardsticks[-1].groups[1]
                )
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
) -> tuple[list[HeldoutCounts], Integers]:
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
