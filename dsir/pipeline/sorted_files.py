"""Telling whether a pool's files are sorted, by domain or by date, so that their heads are no fair sample.

A few shards, the *probes*, are scored first. If the documents at their heads have the scores and the lengths
of the others, the sample was fair. The probes had to be scored anyway, so that has cost nothing.
If it was not, their scores are of no use, so a long probe is given up as soon as that is plain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsir.io.files import File
from dsir.io.sample_plan import has_heads
from dsir.io.shards import Shard, plan_shards
from dsir.pipeline.scored import ScoredPool, ScoredShard, Segment
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.simd.jit import Floats

PROBES = 8
HEAD_BYTES = 1 << 20  # of a probe, at least; the shorter head that a sample reads would tell too little
# A compared head is this many times the sampled one. Rows that a model was fitted on score a little lower.
_HEAD_FACTOR = 2
_MAX_COMPARED = 4096  # documents of each head
_WHOLE_FACTOR = 4  # this many times as many are drawn from the whole probe
_MAX_SEGMENTS = 64  # that are read of each probe
_QUANTILES = np.linspace(0, 1, 101)
# Heads are not typical if a share of their documents differs from the whole's share p by this many times
# sqrt(p (1 - p)), and by more than chance. That is 10 points at a half, and 4 points at a twenty-fifth.
_MAX_EFFECT = 0.2
_STANDARD_ERRORS = 4
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class Probes:
    """The shards to score first, of those that are sampled from their heads."""

    shards: list[Shard]
    shard_count: int  # of all that are sampled so
    sampled_share: float  # of each

    @classmethod
    def of(cls, files: Sequence[File], sampled_share: float) -> "Probes":
        """Choose up to PROBES shards, spread evenly over the pool."""
        shards = [shard for shard in plan_shards(files) if has_heads(shard.spans[0])]
        if len(shards) <= PROBES:
            return cls(shards, len(shards), sampled_share)
        ends = np.cumsum([shard.size for shard in shards])
        points = (np.arange(PROBES) + np.random.default_rng(0).random(PROBES)) / PROBES * ends[-1]
        return cls([shards[k] for k in np.unique(np.searchsorted(ends, points))], len(shards), sampled_share)

    def settles_it(self, so_far: ScoredShard) -> bool:
        """Return whether the start of one probe is enough to show that the heads are not typical.

        That is tried only after 1, 2, 4, ... segments, and only if the probes are all of the shards.
        """
        if len(so_far.segments).bit_count() > 1 or self.shard_count > PROBES:
            return False
        head, whole = _head_and_whole(self.sampled_share, so_far)
        weight = so_far.shard.size / sum(shard.size for shard in self.shards)
        return weight * _effect([head], [whole], np.ones(1), 0) > 1

    def heads_are_typical(self, scored: ScoredPool, executor: Executor) -> bool:
        """Return whether the heads stand for the whole shards. `scored` has the probes, and may have more."""
        probes = [shard for shard in scored.shards if shard.shard in self.shards]
        results = in_order(executor.map(self._compare, probes, "Comparing", brief=True))
        pairs = [pair for pair in results if pair]
        if not pairs or len(pairs) < len(results):
            return not results
        heads, wholes = zip(*pairs, strict=True)
        if self.shard_count <= PROBES:
            sizes = np.array([probe.size for probe in probes])
            return _effect(heads, wholes, sizes / sizes.sum(), 0) <= 1
        # These probes were chosen by size already.
        weights = np.full(len(probes), 1 / len(probes))
        return _effect(heads, wholes, weights, 1 / len(probes) - 1 / self.shard_count) <= 1

    def _compare(self, probe: ScoredShard, _: Progress) -> tuple[Floats, Floats] | None:
        """Return `_head_and_whole`, or None if scoring was given up, or would have been."""
        counts = (1 << k for k in range(len(probe.segments).bit_length()))
        if any(self.settles_it(replace(probe, segments=probe.segments[:count])) for count in counts):
            return None
        return _head_and_whole(self.sampled_share, probe)


def _effect(heads: Sequence[Floats], wholes: Sequence[Floats], weights: Floats, unseen: float) -> float:
    """Return the largest difference between the heads and the wholes, as a multiple of what is allowed.

    What differs from head to head evens out among the shards that are no probes. `unseen` times the variance
    between the heads is put down to that.
    """
    limits = np.quantile(np.concatenate([*heads, *wholes], axis=1), _QUANTILES, axis=1).T
    # Probes × measures × quantiles: how much more of a head than of the whole is below each quantile.
    in_wholes = np.array([_shares_below(whole, limits) for whole in wholes])
    excess = np.array([_shares_below(head, limits) for head in heads]) - in_wholes
    differences = np.abs(np.average(excess, axis=0, weights=weights))
    if len(heads) > 1:
        differences -= np.sqrt(unseen * excess.var(axis=0, ddof=1))
    shares = np.clip(np.average(in_wholes, axis=0, weights=weights), _LEAST_SHARE, 1 - _LEAST_SHARE)
    variance = (1 + 1 / _WHOLE_FACTOR) * (weights**2 / [head.shape[1] for head in heads]).sum()
    allowed = max(_MAX_EFFECT, _STANDARD_ERRORS * np.sqrt(variance))
    return float((differences / np.sqrt(shares * (1 - shares))).max() / allowed)


def _head_and_whole(sampled_share: float, shard: ScoredShard) -> tuple[Floats, Floats]:
    """Return the measures of some documents at a shard's head, and of some from all over it."""
    rng = np.random.default_rng(shard.shard.size)
    documents = sum(segment.documents for segment in shard.segments)
    first = shard.segments[0]
    least = int(np.searchsorted(np.cumsum(first.output_sizes()), HEAD_BYTES)) + 1
    head = _measures(first)[:, : max(least, int(_HEAD_FACTOR * sampled_share * documents))]
    count = min(head.shape[1], _MAX_COMPARED)
    segments = shard.segments[:: len(shard.segments) // _MAX_SEGMENTS + 1]
    sizes = np.array([segment.documents for segment in segments])
    counts = rng.multinomial(_WHOLE_FACTOR * count, sizes / sizes.sum())
    whole = [
        _measures(segment)[:, rng.integers(0, segment.documents, drawn)]
        for segment, drawn in zip(segments, counts, strict=True)
    ]
    return head[:, rng.permutation(head.shape[1])[:count]], np.concatenate(whole, axis=1)


def _measures(segment: Segment) -> Floats:
    """Return measures × documents: the score for each target, the length, and the bytes for each token."""
    scores = segment.scores()
    return np.vstack([scores.scores, scores.tokens, scores.bytes / np.maximum(scores.tokens, 1)])


def _shares_below(measures: Floats, limits: Floats) -> Floats:
    """Return the share of the documents that are at or below each limit, for each measure."""
    below = [
        np.searchsorted(row, of_row, "right") for row, of_row in zip(np.sort(measures), limits, strict=True)
    ]
    return np.array(below, np.float64) / int(measures.shape[1])
