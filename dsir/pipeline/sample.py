"""Sampling the pool: reading a part of it, to count its n-grams and keep some of its documents in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.filters.base import KEPT, Filter, apply_filters, with_length_reasons
from dsir.io.reading import JoinedRows, group_small, read_blocks, size_correction
from dsir.io.records import Reader
from dsir.io.rows import RowBlock, SkippedRecords
from dsir.io.sample_plan import ShardSample, plan_sample
from dsir.io.shards import Shard, Span, estimated_total_bytes, plan_shards
from dsir.io.sources import Source
from dsir.pipeline.groups import group_ids
from dsir.pipeline.row_fields import WantedFields
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress
from dsir.runtime.ledger import Ledger, sparse
from dsir.sampling import ROW_BYTES, RowSample, lowest_keys
from dsir.scorers.base import FIELD_PREFIX, PoolSample, Scorer
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats, Integers

# A pool with less text than this is read whole, so that how it is stored cannot change the model.
WHOLE_BYTES = 256 << 20
SAMPLE_BYTES = 64 << 20  # read of a larger pool
KEPT_BYTES = 32 << 20  # of documents in memory
REFERENCE_NGRAMS_PER_BUCKET = 100_000  # where the paper's package stops counting
_SAMPLE_BYTES_PER_BUCKET = 256
_SIZE_ERROR = 1.5  # the factor by which a sample may overstate the pool's size
_FEW_MATCHES = 0.25  # of a sample; if less meets --where, a larger one is read
_MAX_READ_FOR_MATCHES = 0.05  # of the pool, for that
_WORTH_STORING = 64  # a result that is this many times smaller than its shard goes in the ledger
_TOTALS = ("documents", "tokens", "bytes", "memory", "passed_memory", "skipped")


@dataclass(frozen=True)
class SamplingJob:
    """How sampled rows become documents and counts."""

    features: Features
    fresh: bool  # whether only fresh n-grams are counted
    chunk: int | None
    filters: tuple[Filter, ...] = ()
    min_tokens: int = 0
    fields: WantedFields = field(default_factory=WantedFields)

    @classmethod
    def of(cls, model: SelectionModel, per: str | None) -> "SamplingJob":
        """Return the job for a sample that `model` can score, and that has the groups of the field `per`."""
        fields = WantedFields(model.scorer.fields, per)
        return cls(model.features, model.scorer.counts_fresh_ngrams, model.chunk, fields=fields)


@dataclass(frozen=True)
class _KeepRule:
    """Which documents a sample keeps: for each of some keys, those with the lowest, up to `max_bytes`.

    With a scorer, a document's keys are minus its scores. Without one, it has one random key.
    """

    max_bytes: Sequence[float]
    scorer: Scorer | None = None
    max_keys: Sequence[float] = ()  # no document with a higher key is wanted

    def trim(self, samples: Sequence[RowSample]) -> tuple[RowSample, Floats]:
        """Merge samples, drop duplicate texts, and keep the best. Returns them and new `max_keys`."""
        merged = RowSample.join(samples)
        max_keys = np.array(self.max_keys or [np.inf] * len(self.max_bytes))
        if not len(merged):
            return merged, max_keys
        # Equal chunks may come from different rows. The most novel one stands for all, whichever came first.
        of_rows = [name for name in merged.columns if name == "group" or name.startswith(FIELD_PREFIX)]
        order = np.lexsort([-merged[name] for name in (*of_rows, "novelty")])
        text_ids = merged["digest"][:, 0]
        distinct = order[np.unique(text_ids[order], return_index=True)[1]]
        keys = merged["keys"][distinct]
        sizes = merged.texts.sizes[distinct]
        wanted = np.zeros(len(distinct), bool)
        for k, max_bytes in enumerate(self.max_bytes):
            best = lowest_keys(keys[:, k], sizes, max_bytes)
            wanted[best[keys[best, k] <= max_keys[k]]] = True
            if (sizes[best] + ROW_BYTES).sum() >= max_bytes:
                max_keys[k] = min(max_keys[k], keys[best[-1], k])
        rows = distinct[wanted]
        is_trimmed = np.array_equal(rows, np.arange(len(merged)))
        kept = merged if is_trimmed else merged.take(rows)
        owners = np.searchsorted(text_ids[distinct], text_ids)
        for name in ("copies", "extra_bytes"):
            kept.columns[name] = np.bincount(owners, merged[name])[wanted]
        return kept, max_keys


@dataclass(frozen=True)
class PoolSampler:
    """Draws samples of one pool. `label` names the progress bar, and `sample_plan` explains `from_heads`."""

    pool: Source
    job: SamplingJob
    ledger: Ledger
    executor: Executor
    label: str
    from_heads: bool

    def sample_random(self, max_bytes: int) -> PoolSample:
        """Count a fair sample, which is all of a small pool, and keep `max_bytes` of random documents."""
        if estimated_total_bytes(self.pool.files) > WHOLE_BYTES:
            wanted_bytes = max(SAMPLE_BYTES, _SAMPLE_BYTES_PER_BUCKET * self.job.features.buckets)
            sample = self.sample_part(wanted_bytes, max_bytes)
            if sample.pool_totals["bytes"] > _SIZE_ERROR * WHOLE_BYTES:
                return self._with_text(sample)
        return self._with_text(self._read(plan_shards(self.pool.files), _KeepRule([max_bytes])))

    def sample_part(self, wanted_bytes: int, max_bytes: int) -> PoolSample:
        """Count about `wanted_bytes` from all over the pool, and keep `max_bytes` of random documents."""
        shards = plan_shards(self.pool.files)
        keep = _KeepRule([max_bytes])
        sample = self._read(plan_sample(shards, wanted_bytes, self.from_heads), keep)
        found = sample.read_totals["memory"]
        if not self.pool.reader.where or found >= _FEW_MATCHES * wanted_bytes:
            return sample
        # So few rows meet --where that more must be read to find a sample of them.
        more = _FEW_MATCHES * wanted_bytes**2 / max(found, 1)
        more = min(more, _MAX_READ_FOR_MATCHES * estimated_total_bytes(self.pool.files))
        if more < 2 * wanted_bytes:
            return sample
        return self._read(plan_sample(shards, int(more), self.from_heads), keep)

    def sample_heads(self, max_bytes: int) -> PoolSample:
        """Count the start of each file, as the paper's package does, and keep `max_bytes` of it at random."""
        max_ngrams = REFERENCE_NGRAMS_PER_BUCKET * self.job.features.buckets // len(self.pool.files)
        shards = plan_shards(self.pool.files, split=False)
        return self._with_text(self._read(shards, _KeepRule([max_bytes]), max_ngrams))

    def sample_best(
        self, previous: PoolSample, share: float, scorer: Scorer, max_bytes: Sequence[float]
    ) -> PoolSample:
        """Read a `share` of the pool, and keep `max_bytes` of the best documents for each target of `scorer`.

        The `previous` sample tells how high a score must be to have a chance.
        """
        share = share if share < 0.5 else 1.0
        max_keys = []
        for keys, limit in zip(-scorer.score(previous.documents())[0], max_bytes, strict=True):
            # Three times as many documents as should be needed, and enough that chance matters little.
            margin = 3 * limit * previous.represented_bytes / (share * previous.pool_totals["memory"])
            count = max(len(lowest_keys(keys, previous.kept.texts.sizes, margin)), 32)
            max_keys.append(float(np.sort(keys)[count]) if count < len(keys) else np.inf)
        keep = _KeepRule(max_bytes, scorer, max_keys)
        shards = plan_shards(self.pool.files)
        if share == 1:
            return self._read(shards, keep)
        wanted_bytes = max(int(share * estimated_total_bytes(self.pool.files)), 1)
        return self._read(plan_sample(shards, wanted_bytes, self.from_heads), keep)

    def _with_text(self, sample: PoolSample) -> PoolSample:
        if not sample.read_totals["tokens"]:
            raise self.pool.empty_error("pool", SkippedRecords(int(sample.read_totals["skipped"])))
        return sample

    def _read(
        self, items: Sequence[Shard | ShardSample], keep: _KeepRule, max_ngrams: int | None = None
    ) -> PoolSample:
        task = _SampleTask(self.pool.reader, self.job, keep, max_ngrams)
        counts = self.job.features.zeros()
        totals = np.zeros((2, len(_TOTALS)), np.int64)
        samples = []
        results = self.executor.map(partial(task.run, self.ledger, cache_key(task)), items, self.label)
        for _, (item_counts, item_totals, sample) in results:
            counts[item_counts[0]] += item_counts[1]
            totals += item_totals
            samples.append(sample)
            if sum(sample.cost for sample in samples[1:]) > KEPT_BYTES:
                samples = [keep.trim(samples)[0]]
        kept = keep.trim(samples)[0]
        read_totals = pool_totals = dict(zip(_TOTALS, totals.sum(0).tolist(), strict=True))
        is_whole_pool = True
        if items and isinstance(items[0], ShardSample):
            correction = size_correction(self.pool.files, self.pool.reader) if totals[1].any() else 1
            estimates = (totals[0] + correction * totals[1]) / items[0].rate
            pool_totals = dict(zip(_TOTALS, estimates.tolist(), strict=True))
            is_whole_pool = False
        kept_share = 1.0
        if keep.scorer is None and len(kept):
            kept_share = ((kept.texts.sizes + ROW_BYTES) * kept["copies"]).sum() / read_totals[
                "passed_memory"
            ]
        return PoolSample(
            self.job.features, counts, kept, read_totals, pool_totals, is_whole_pool, kept_share
        )


@dataclass(frozen=True)
class _SampleTask:
    """What a worker does with one shard, or with the sampled parts of one."""

    reader: Reader
    job: SamplingJob
    keep: _KeepRule
    max_ngrams: int | None  # a file is counted up to and including the document that brings it past this many

    def run(
        self, ledger: Ledger, task_key: str, item: Shard | ShardSample, progress: Progress
    ) -> tuple[Integers, Integers, RowSample]:
        """Return sparse counts, totals and kept documents. The totals' row 1 is of files of guessed size."""
        key = cache_key("pool sample", task_key, item)
        if entry := ledger.load(key):
            _, arrays = entry
            return arrays["counts"], arrays["totals"], RowSample.from_arrays("kept.", arrays)
        counts = self.job.features.zeros()
        totals = np.zeros((2, len(_TOTALS)), np.int64)
        samples = []
        max_keys = self.keep.trim([])[1]
        added_bytes = 0
        for size_is_guess, blocks in self._file_groups(item, progress):
            ngrams_left = self.max_ngrams
            for group in group_small(blocks, lambda block: int(block.sizes.sum())):
                sample, block_totals, ngrams_left = self._add(group, max_keys, ngrams_left, counts)
                totals[int(size_is_guess)] += block_totals
                samples.append(sample)
                added_bytes += sample.cost
                if added_bytes > max(self.keep.max_bytes):
                    sample, max_keys = self.keep.trim(samples)
                    samples = [sample]
                    added_bytes = 0
                if ngrams_left is not None and ngrams_left < 0:
                    break
        kept = self.keep.trim(samples)[0]
        counts = sparse(counts)
        if kept.cost * _WORTH_STORING < item.size:
            ledger.put(key, {}, counts=counts, totals=totals, **kept.arrays("kept."))
        return counts, totals, kept

    def _file_groups(
        self, item: Shard | ShardSample, progress: Progress
    ) -> Iterator[tuple[bool, Iterator[RowBlock]]]:
        """Yield the blocks of files that can be counted together, and whether their size is a guess."""
        parts = item.parts if isinstance(item, ShardSample) else ()
        guessed = {part.span for part in parts if part.size_is_guess}

        def group_of(pair: tuple[Span, Iterator[RowBlock]]) -> tuple[bool, Span | None]:
            return pair[0] in guessed, None if self.max_ngrams is None else pair[0]

        spans = read_blocks(item, self.reader, progress, self.job.fields.names)
        for (size_is_guess, _), files in groupby(spans, group_of):
            yield size_is_guess, (block for _, blocks in files for block in blocks)

    def _add(
        self, blocks: Sequence[RowBlock], max_keys: Floats, ngrams_left: int | None, counts: Integers
    ) -> tuple[RowSample, list[int], int | None]:
        """Return the rows' documents within `max_keys`, their totals, and the new `ngrams_left`.

        A random sample also adds the n-grams of the documents that pass the filters to `counts`.
        """
        job = self.job
        features = job.features
        rows = JoinedRows.of(blocks)
        documents, per_names = job.fields.documents(blocks, rows, self.reader, job.chunk)
        texts = documents.texts
        if self.keep.scorer is None:
            tokens = features.extract(texts, fresh=job.fresh, counts=counts).tokens
            keys = digest_to_uniform(digests(texts)[:, 1:])
        else:
            scores, tokens = self.keep.scorer.score(documents)
            keys = -scores.T
        passed = with_length_reasons(apply_filters(job.filters, documents), tokens, job.min_tokens) == KEPT
        if ngrams_left is not None:
            ngrams = features.ngram_count(tokens)
            passed &= np.cumsum(ngrams) - ngrams <= ngrams_left
            ngrams_left -= int(ngrams.sum())
        dropped = ~passed & (tokens > 0)
        if self.keep.scorer is None and dropped.any():
            surplus = np.zeros_like(counts)
            features.extract(texts.take(dropped), fresh=job.fresh, counts=surplus)
            counts -= surplus
        at = np.flatnonzero(passed & (keys <= max_keys).any(axis=1))
        kept_texts = texts.take(at)
        sample = RowSample(
            text=kept_texts,
            tokens=tokens[at],
            digest=digests(kept_texts),
            keys=keys[at],
            novelty=documents.row_novelty(features)[at] if job.fresh else np.ones(len(at)),
            row_documents=np.bincount(documents.rows)[documents.rows[at]],
            copies=np.ones(len(at)),
            extra_bytes=(rows.sizes - rows.batch.sizes)[documents.rows[at]].astype(float),
        )
        sample.columns |= {FIELD_PREFIX + name: numbers[at] for name, numbers in documents.fields.items()}
        if per_names is not None:
            sample.columns["group"] = group_ids(per_names.take(at))
        # The rows that fail --where are no part of the pool.
        in_pool = np.ones(len(texts), bool) if documents.matches is None else documents.matches
        memory = (texts.sizes + ROW_BYTES) * in_pool
        totals = [
            in_pool.sum(),
            tokens.sum(),
            texts.sizes.sum(),
            memory.sum(),
            memory[passed].sum(),
            rows.skipped,
        ]
        return sample, totals, ngrams_left
