"""Fitting a scorer to labelled rows, or to good and bad examples.

The rows are read once, and their vectors go to temporary files. Copies of a text become one row, and the rows
are put in the order of their digests. So the fit does not depend on the order of the rows or of the files.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock, Semaphore
from typing import NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.features.words import Words
from dsir.io.reading import read_blocks
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.shards import Shard, plan_shards
from dsir.io.sources import Source
from dsir.io.values import shown
from dsir.logs import Log
from dsir.pipeline.label_values import LabelField, LabelTally, listed_values
from dsir.pipeline.row_store import RowStore
from dsir.reporting.top_ngrams import thin_texts
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject
from dsir.sampling import Reservoir, RowSample
from dsir.scorers.base import CountedText
from dsir.scorers.cross_validation import FOLDS, LabelledTexts, fit_scorer
from dsir.scorers.damped import DampedSizes, damped_rows
from dsir.scorers.labels import LabelsScorer
from dsir.scorers.model import STORED_NGRAMS
from dsir.scorers.regression import SparseMatrix, SparseRows
from dsir.scorers.validation import Validation
from dsir.simd.jit import Floats, Integers

log = Log(__name__)

DEFAULT_BUCKETS = 1 << 16
MIN_TEXTS = 20
_MAX_LABEL = 1e30
_LISTED_SHARE = 0.03  # of the texts on its side, that must have an n-gram for `dsir explain` to list it
_SAMPLE_BYTES = 4 << 20  # of each of two samples, in which the top n-grams are looked up
_MAX_BLOCKS_AT_ONCE = 4  # making a block's vectors takes about ten times its size in memory
_RUN_WORDS = 5  # texts are grouped by their least run of this many words


class LabelFit(NamedTuple):
    """A fitted scorer, and what it was fitted on."""

    scorer: LabelsScorer
    validation: Validation
    documents: int  # rows that were used, copies included
    tokens: int
    skipped: SkippedRecords
    top_ngrams: JsonObject


def fit_to_labels(
    source: Source, field: str, label: str | None, features: Features, executor: Executor
) -> LabelFit:
    """Fit a scorer to the numbers in a field, or to whether that field holds the class `label`.

    Labels that are all 0 or 1, or false or true, are two classes, of which 1 is wanted.
    """
    label_field = LabelField(source, field, label)
    with RowStore(features.buckets) as store:
        rows = _LabelledRows(features, store, executor)
        tally = rows.read(source, label_field, "labelled input")
        labels = rows.joined()["label"]
        if labels.min() == labels.max():
            raise _one_label_error(label_field, tally, float(labels[0]))
        if np.abs(labels).max() > _MAX_LABEL:
            raise DsirError(
                f'The field "{field}" of {source.name} has a label of size {np.abs(labels).max():.3g}.\n'
                "That is too large to fit. If it stands for a missing label, write null instead."
            )
        is_classes = bool(np.isin(labels, (0, 1)).all())
        wanted = shown(label) if label is not None else "true or 1"
        return rows.fit(is_classes, source.name, (f"the classes other than {wanted}", f"the class {wanted}"))


def fit_to_examples(
    good: Sequence[Source], bad: Sequence[Source], features: Features, executor: Executor
) -> LabelFit:
    """Fit a scorer to the probability that a text is from `good` and not from `bad`."""
    with RowStore(features.buckets) as store:
        rows = _LabelledRows(features, store, executor)
        for source in good:
            rows.read(source, 1.0, "target")
        for source in bad:
            rows.read(source, 0.0, "text to avoid")
        return rows.fit(True, "--target and --avoid", ("--avoid", "--target"))


def _one_label_error(field: LabelField, tally: LabelTally, label: float) -> DsirError:
    where = f'the field "{field.name}" of {field.source.name}'
    if field.wanted is not None and label == 0:
        return DsirError(
            f"No row has {shown(field.wanted)} in {where}, which holds: {listed_values(tally)}.\n"
            "Give --label one of these."
        )
    return DsirError(
        f"Every row has the same label in {where}: {listed_values(tally)}.\n"
        "Add rows with other labels, or check --label-field. For good examples alone, use --target."
    )


@dataclass
class _LabelledRows:
    """Gathers labelled rows. Their vectors go to the store, and a few numbers for each stay in memory."""

    features: Features
    store: RowStore
    executor: Executor
    _parts: list[RowSample] = field(default_factory=list)
    _skipped: SkippedRecords = field(default_factory=SkippedRecords)
    # Some texts whose label is at most 0, and some of the others, since either class may be rare.
    _samples: list[Reservoir] = field(
        default_factory=lambda: [Reservoir(_SAMPLE_BYTES, distinct=True) for _ in range(2)]
    )
    _lock: Lock = field(default_factory=Lock)
    _turns: Semaphore = field(default_factory=lambda: Semaphore(_MAX_BLOCKS_AT_ONCE))

    def read(self, source: Source, labels: LabelField | float, role: str) -> LabelTally:
        """Add the rows of a source, with the labels in a field or with one label for all."""
        task = partial(self._read_shard, source, labels)
        shards = plan_shards(source.files)
        results = in_order(self.executor.local.map(task, shards, f"Reading the {role}", brief=True))
        skipped = SkippedRecords.of(part for part, _ in results)
        tally = LabelTally()
        for _, part in results:
            tally.add(part)
        if isinstance(labels, LabelField):
            labels.check(tally)
        if not tally.usable:
            raise source.empty_error(role, skipped)
        skipped.warn(f"the {role} {source.name}")
        self._skipped.add(replace(skipped, count=skipped.count + tally.unusable, lines={}))
        return tally

    def joined(self) -> RowSample:
        """Return the numbers of all the rows so far, in no fixed order."""
        self._parts = [RowSample.join(self._parts)]
        return self._parts[0]

    def fit(self, is_classes: bool, name: str, class_names: tuple[str, str]) -> LabelFit:
        """Fit to all the rows. For messages, `name` is the input's and `class_names` those of 0 and 1."""
        rows = self.joined()
        texts, labels = _merge_copies(rows, is_classes)
        _check_enough(labels, is_classes, name, class_names)
        first_rows = self.store.arrange(texts["start"], texts["entries"])
        unscaled = np.ones(self.features.buckets)
        call_each = self.executor.local.call_each
        matrix = SparseMatrix(self.store.block, first_rows, texts["scale"], unscaled, call_each)
        sizes = DampedSizes(texts["tokens"], texts["scale"], texts["novelty"], texts["reuse"])
        labelled = LabelledTexts(matrix, labels, texts["group"], sizes)
        scorer, validation = fit_scorer(self.features, labelled, is_classes)

        sample = RowSample.join(sample.rows() for sample in self._samples)
        is_high = labels[np.searchsorted(texts["digest"], sample["digest"])] > labels.mean()
        high, low = (self._counted(sample.texts.take(mask)) for mask in (is_high, ~is_high))
        top_ngrams = scorer.top_ngrams(0, high, low, STORED_NGRAMS)
        return LabelFit(scorer, validation, len(rows), int(rows["tokens"].sum()), self._skipped, top_ngrams)

    def _counted(self, texts: Batch) -> CountedText:
        """Count the texts that have each bucket. A word that few texts use says little."""
        rows, _ = damped_rows(self.features, texts)
        owners = np.repeat(np.arange(len(texts)), np.diff(rows.bounds))
        pairs = np.unique(owners * self.features.buckets + rows.columns)
        counts = np.bincount(pairs % self.features.buckets, minlength=self.features.buckets)
        return counts * (counts >= _LISTED_SHARE * len(texts)), thin_texts(texts)

    def _read_shard(
        self, source: Source, labels: LabelField | float, shard: Shard, progress: Progress
    ) -> tuple[SkippedRecords, LabelTally]:
        skipped = SkippedRecords()
        tally = LabelTally()
        keep = [labels.name] if isinstance(labels, LabelField) else []
        for span, blocks in read_blocks(shard, source.reader, progress, keep=keep):
            for block in blocks:
                skipped.note(span.file, block)
                if len(block.batch):
                    with self._turns:
                        self._add_block(block, labels, tally)
        return skipped, tally

    def _add_block(self, block: RowBlock, given: LabelField | float, tally: LabelTally) -> None:
        vectors, sizes = damped_rows(self.features, block.batch)
        if isinstance(given, LabelField):
            labels = given.read(block, sizes.tokens > 0, tally)
        else:  # an empty example is left out without a word, as in any target
            labels = np.where(sizes.tokens > 0, given, np.nan)
            tally.usable += int(np.count_nonzero(sizes.tokens))
        is_usable = ~np.isnan(labels)
        if not is_usable.any():
            return
        bounds = self.store.add(vectors)
        vector_digests = _digests_of(vectors)
        rows = RowSample(
            digest=vector_digests,
            group=_least_runs(block.batch, vector_digests),
            label=labels,
            start=bounds[:-1],
            entries=np.diff(bounds),
            tokens=sizes.tokens,
            scale=sizes.scales,
            novelty=sizes.novelty,
            reuse=sizes.reuse,
        )
        keys = digest_to_uniform(digests(block.batch)[:, 0])
        texts = RowSample(text=block.batch, key=keys, digest=vector_digests)
        with self._lock:
            self._parts.append(rows.take(is_usable))
            for sample, belongs in zip(self._samples, (labels <= 0, labels > 0), strict=True):
                sample.add(texts.take(belongs & (keys <= sample.limit)))


def _digests_of(rows: SparseRows) -> Integers:
    """Return a digest of each row. Texts that differ only in case or in white space have the same."""
    entries = rows.columns.astype(np.uint32) << np.uint32(8) | rows.values
    row_bytes = Batch.from_sizes([entries.view(np.uint8)], entries.itemsize * np.diff(rows.bounds))
    return digests(row_bytes)[:, 0]


def _least_runs(texts: Batch, fallbacks: Integers) -> Integers:
    """Return each text's MinHash: the chance that two have the same is the share of their runs in common."""
    words = Words.of(texts)
    runs = np.append(words.runs(_RUN_WORDS), 0)
    least = np.minimum.reduceat(runs, words.bounds[:-1])
    return np.where((least < 0) & (words.counts > 0), least, fallbacks)


def _merge_copies(rows: RowSample, is_classes: bool) -> tuple[RowSample, Floats]:
    """Return one row of each text, in order of digest, and the texts' labels.

    Copies get the mean of their labels, or the class that most of them have. A tie goes to the smaller class,
    since the larger may be a crawl that holds the smaller.
    """
    rows = rows.take(np.lexsort([rows[name] for name in ("label", "group", "tokens", "digest")]))
    _, firsts, copies = np.unique(rows["digest"], return_index=True, return_counts=True)
    lowest = np.minimum.reduceat(rows["label"], firsts)
    disagree = lowest < np.maximum.reduceat(rows["label"], firsts)
    labels = np.where(disagree, np.add.reduceat(rows["label"], firsts) / copies, lowest)
    if is_classes and disagree.any():
        smaller_class = np.count_nonzero(labels == 1) < np.count_nonzero(labels == 0)
        labels = np.where(labels == 0.5, float(smaller_class), labels.round())
        log.warning(
            f"Texts that are given both as wanted and as not: {disagree.sum():,}. Each counts for the side "
            "that has more copies of it, or else for the smaller side."
        )
    return rows.take(firsts), labels


def _check_enough(labels: Floats, is_classes: bool, name: str, class_names: tuple[str, str]) -> None:
    """Raise if there are too few different texts to cross-validate."""
    if len(labels) < MIN_TEXTS:
        raise DsirError(
            f"Too few different texts in {name} to fit on: {len(labels)}.\n"
            f"Give at least {MIN_TEXTS}, and a few thousand if you can."
        )
    for label, class_name in enumerate(class_names if is_classes else ()):
        count = np.count_nonzero(labels == label)
        if count < FOLDS:
            raise DsirError(
                f"Too few texts count for {class_name}: {count}.\n"
                f"Give at least {FOLDS}, and a few hundred if you can."
            )
    if labels.min() == labels.max():
        raise DsirError(f"Every text in {name} has the same mean label.\nAdd texts with other labels.")
