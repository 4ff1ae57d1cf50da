"""Reading the targets and the held-out text: the counts to fit on, and those to measure a selection by."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.features.documents import Documents
from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.io.reading import JoinedRows, group_small, read_blocks
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import Shard, plan_shards
from dsir.io.sources import Source
from dsir.logs import Log
from dsir.reporting import kl, validation
from dsir.reporting.top_ngrams import thin_texts
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import sparse
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.model import HeldoutCounts, SelectionModel, TargetSummary
from dsir.simd.jit import Integers

log = Log(__name__)

SAMPLE_BYTES = 16 << 20  # of each target; more would not narrow the report's interval
# A tenth of a target's rows is held out, if the target has this many and the tenth is at most this share of
# its text.
_MIN_DOCUMENTS = 20
_MAX_HELD_OUT = 0.25
# A target with fewer tokens gets a warning. The second limit applies under _MIN_DOCUMENTS.
_MIN_TOKENS = 5_000
_MIN_TOKENS_OF_FEW = 50_000


@dataclass(frozen=True)
class TargetCounts:
    """What was read of the targets. Each list has an entry for each target, or one for all without shares."""

    summaries: tuple[TargetSummary, ...]
    counts: Integers
    texts: list[Batch]  # some rows, in which to find the n-grams that buckets stand for
    fit_texts: list[Batch]  # some documents that are not held out
    novelty: list[float]
    heldout: tuple[HeldoutCounts, ...]  # one for each --target, and then one for each --heldout
    digests: Integers  # of all their rows


@dataclass
class _InputCounts:
    """The counts of one input. In each pair, the second is of the tenth that may be held out."""

    counts: Integers
    paper_counts: Integers
    tokens: Integers = field(default_factory=lambda: np.zeros(2, np.int64))
    samples: list[Reservoir] = field(
        default_factory=lambda: [Reservoir(SAMPLE_BYTES), Reservoir(SAMPLE_BYTES)]
    )
    digests: list[Integers] = field(default_factory=list)
    ngrams: int = 0
    novel_ngrams: int = 0
    documents: int = 0
    skipped: SkippedRecords = field(default_factory=SkippedRecords)

    @classmethod
    def empty(cls, features: Features) -> "_InputCounts":
        return cls(np.zeros((2, features.buckets), np.int64), kl.paper_features(features).zeros())

    def add(self, other: "_InputCounts") -> None:
        """Add another shard's counts. Skipped records are left, since they must be added in order."""
        for name in vars(self).keys() - {"samples", "skipped"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for sample, other_sample in zip(self.samples, other.samples, strict=True):
            sample.add(other_sample.rows())

    @property
    def can_hold_out(self) -> bool:
        """Whether the tenth is enough to measure by, and is little of the text. One row may be a book."""
        return self.documents >= _MIN_DOCUMENTS and 0 < self.tokens[1] <= _MAX_HELD_OUT * self.tokens.sum()

    def whole_sample(self) -> RowSample:
        both = Reservoir(SAMPLE_BYTES)
        for sample in self.samples:
            both.add(sample.rows())
        return both.rows()

    def heldout_counts(self, name: str, target: int | None, only_tenth: bool) -> HeldoutCounts:
        sample = self.samples[1].rows() if only_tenth else self.whole_sample()
        grouped = sparse(kl.grouped_counts(sample.texts, kl.KL_FEATURES).ravel())
        return HeldoutCounts(name, target, int(self.tokens.sum()), grouped, self.paper_counts)


@dataclass(frozen=True)
class TargetReader:
    """Reads targets and held-out text, on this machine. With `fresh`, only fresh n-grams count."""

    features: Features
    fresh: bool
    chunk: int | None
    executor: Executor

    def read_targets(self, targets: Sequence[Source], heldout: Sequence[Source]) -> TargetCounts:
        """Read the targets and the held-out text. Without such text, a tenth of each target is held out."""
        groups = [targets] if targets[0].share is None else [[target] for target in targets]
        summaries, counts, texts, fit_texts, novelty, measures, row_digests = [], [], [], [], [], [], []
        for k, group in enumerate(groups):
            parts = [self._read(source, "target") for source in group]
            # The paper's package fits on the whole target, and `reference` exists to agree with it.
            may_hold_out = not heldout and self.features.kind != "reference"
            hold_out = may_hold_out and all(part.can_hold_out for part in parts)
            skipped = SkippedRecords.of(replace(part.skipped, lines={}) for part in parts)
            summary = TargetSummary(
                name=" + ".join(source.name for source in group),
                share=group[0].share or 1.0,
                documents=sum(part.documents for part in parts),
                tokens=sum(int(part.tokens.sum()) for part in parts),
                skipped=skipped.count,
                in_sample=not hold_out,
                skipped_lines=skipped.listed,
            )
            summaries.append(summary)
            counts.append(sum(part.counts[0] if hold_out else part.counts.sum(0) for part in parts))
            whole = [part.whole_sample() for part in parts]
            texts.append(thin_texts(RowSample.join(whole).texts))
            to_fit = [part.samples[0].rows() for part in parts] if hold_out else whole
            fit_texts.append(Documents.of(thin_texts(RowSample.join(to_fit).texts), self.chunk).texts)
            novelty.append(sum(part.novel_ngrams for part in parts) / sum(part.ngrams for part in parts))
            for source, part in zip(group, parts, strict=True):
                measures.append(part.heldout_counts(source.name, k, hold_out))
                row_digests += part.digests
        other_measures, other_digests = self.read_heldout(heldout)
        distinct = np.unique(np.concatenate([*row_digests, *other_digests]))
        return TargetCounts(
            tuple(summaries),
            np.array(counts),
            texts,
            fit_texts,
            novelty,
            (*measures, *other_measures),
            distinct,
        )

    def read_heldout(self, sources: Sequence[Source]) -> tuple[list[HeldoutCounts], list[Integers]]:
        """Return the counts of each input of --heldout, and the digests of their rows."""
        measures, row_digests = [], []
        for source in sources:
            counts = self._read(source, "held-out text")
            measures.append(counts.heldout_counts(source.name, None, only_tenth=False))
            row_digests += counts.digests
        return measures, row_digests

    def _read(self, source: Source, role: str) -> _InputCounts:
        total = _InputCounts.empty(self.features)
        task = partial(self._read_shard, source.reader)
        skipped = []
        for index, part in self.executor.local.map(
            task, plan_shards(source.files), f"Reading the {role}", brief=True
        ):
            total.add(part)
            skipped.append((index, part.skipped))
        total.skipped = SkippedRecords.of(in_order(skipped))
        if not (total.tokens.any() and total.counts.any()):
            raise source.empty_error(role, total.skipped)
        total.skipped.warn(f"the {role} {source.name}")
        return total

    def _read_shard(self, reader: Reader, shard: Shard, progress: Progress) -> _InputCounts:
        total = _InputCounts.empty(self.features)
        blocks = (
            (span.file, block) for span, blocks in read_blocks(shard, reader, progress) for block in blocks
        )
        for group in group_small(blocks, lambda pair: int(pair[1].sizes.sum())):
            for file, block in group:
                total.skipped.note(file, block)
            texts = JoinedRows.of([block for _, block in group]).batch
            in_tenth = is_in_tenth(texts)
            self._count(total, 0, texts.take(~in_tenth))
            self._count(total, 1, texts.take(in_tenth))
        return total

    def _count(self, total: _InputCounts, side: int, rows: Batch) -> None:
        """Add some rows to one side of `total`."""
        texts = Documents.of(rows, self.chunk).texts
        ngrams = self.features.extract(texts, fresh=self.fresh, counts=total.counts[side])
        if self.chunk:
            total.digests.append(digests(texts)[ngrams.tokens > 0, 0])
            ngrams = self.features.extract(rows, fresh=self.fresh)
        total.novel_ngrams += int(ngrams.novel.sum())
        total.ngrams += int(self.features.ngram_count(ngrams.tokens).sum())
        kl.paper_features(self.features).count(rows, total.paper_counts)
        tokens = kl.KL_FEATURES.extract(rows).tokens
        row_digests = digests(rows)
        total.tokens[side] += tokens.sum()
        total.documents += int(np.count_nonzero(tokens))
        total.digests.append(row_digests[tokens > 0, 0])
        total.samples[side].add(
            RowSample(text=rows, key=digest_to_uniform(row_digests[:, 1])).take(tokens > 0)
        )


def is_in_tenth(rows: Batch) -> NDArray[np.bool_]:
    """Return which of a target's rows may be held out.

    Splitting by the text keeps copies on one side, however the target is cut into files.
    """
    data = rows.data.data
    checksums = [zlib.crc32(data[start:stop]) for start, stop in pairwise(rows.offsets.tolist())]
    return np.asarray(np.array(checksums, np.int64) % 10 == 0)


def warn_of_weak_signal(model: SelectionModel) -> None:
    """Log a warning for each target that is too small to trust, or for labels that were not learned."""
    if model.validation and (warning := validation.figures(model.validation, None)["warning"]):
        log.warning(warning)
    for target in () if model.is_quality else model.targets:
        if target.tokens < (_MIN_TOKENS if target.documents >= _MIN_DOCUMENTS else _MIN_TOKENS_OF_FEW):
            log.warning(
                f"The target {target.name} is too small to trust (documents: {target.documents:,}, tokens: "
                f"{target.tokens:,}): a selection follows its chance wording. Add text if you can."
            )
