"""Telling whether a pool's files are sorted, by domain or by date, so that their heads are no fair sample.

A few shards, the *probes*, are scored first. If the documents at their heads have the scores and the lengths
of the others, the sample was fair. The probes had to be scored anyway, so that has cost nothing.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dsir.io.files import File
from dsir.io.sample_plan import has_heads
from dsir.io.shards import Shard, plan_shards
from dsir.pipeline.score import ScoredPool, ScoredShard, Segment
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.simd.jit import Floats

PROBES = 8
HEAD_BYTES = 1 << 20  # of a probe, at least; the shorter head that a sample reads would tell too little
_MAX_COMPARED = 4096  # documents of each head
_WHOLE_FACTOR = 4  # this many times as many are drawn from the whole probe
_MAX_SEGMENTS = 64  # that are read of each probe
_QUANTILES = np.linspace(0, 1, 101)
# Heads are not typical if a share of their documents differs from the whole's share p by this many times
# sqrt(p (1 - p)), and by more than chance. That is 10 points at a half, and 4 points at a twenty-fifth.
_MAX_EFFECT = 0.2
_STANDARD_ERRORS = 4
_LEAST_SHARE = 0.02


def probe_shards(files: Sequence[File]) -> list[Shard]:
    """Return up to PROBES of the shards that are sampled from their heads, spread evenly over the pool."""
    shards = _shards_with_heads(files)
    if len(shards) <= PROBES:
        return shards
    ends = np.cumsum([shard.size for shard in shards])
    points = (np.arange(PROBES) + np.random.default_rng(0).random(PROBES)) / PROBES * ends[-1]
    return [shards[k] for k in np.unique(np.searchsorted(ends, points))]


def heads_are_typical(
    files: Sequence[File], scored: ScoredPool, sampled_share: float, executor: Executor
) -> bool:
    """Return whether the first `sampled_share` of each file stands for all of it.

    `scored` has the probes of these `files`, and may have other shards.
    """
    wanted = probe_shards(files)
    probes = [shard for shard in scored.shards if shard.shard in wanted]
    if not probes:
        return True
    task = partial(_head_and_whole, sampled_share)
    heads, wholes = zip(*in_order(executor.map(task, probes, "Comparing", brief=True)), strict=True)
    shard_count = len(_shards_with_heads(files))
    sizes = np.array([probe.size for probe in probes])
    # A few probes of many were chosen by size already.
    weights = sizes / sizes.sum() if shard_count <= PROBES else np.full(len(probes), 1 / len(probes))
    # Probes × measures × quantiles: how much more of a head than of the whole is below each quantile.
    limits = np.quantile(np.concatenate([*heads, *wholes], axis=1), _QUANTILES, axis=1).T
    in_wholes = np.array([_shares_below(whole, limits) for whole in wholes])
    excess = np.array([_shares_below(head, limits) for head in heads]) - in_wholes
    differences = np.abs(np.average(excess, axis=0, weights=weights))
    if shard_count > len(probes) > 1:  # what differs from head to head evens out among the other shards
        differences -= np.sqrt(excess.var(axis=0, ddof=1) * (1 / len(probes) - 1 / shard_count))
    shares = np.clip(np.average(in_wholes, axis=0, weights=weights), _LEAST_SHARE, 1 - _LEAST_SHARE)
    effect = (differences / np.sqrt(shares * (1 - shares))).max()
    variance = (1 + 1 / _WHOLE_FACTOR) * (weights**2 / [head.shape[1] for head in heads]).sum()
    return bool(effect <= max(_MAX_EFFECT, _STANDARD_ERRORS * np.sqrt(variance)))


def _shards_with_heads(files: Sequence[File]) -> list[Shard]:
    return [shard for shard in plan_shards(files) if has_heads(shard.spans[0])]


def _head_and_whole(sampled_share: float, shard: ScoredShard, _: Progress) -> tuple[Floats, Floats]:
    """Return the measures of some documents at a shard's head, and of some from all over it."""
    rng = np.random.default_rng(shard.shard.size)
    documents = sum(segment.documents for segment in shard.segments)
    first = shard.segments[0]
    least = int(np.searchsorted(np.cumsum(first.output_sizes()), HEAD_BYTES)) + 1
    head = _measures(first)[:, : max(least, int(sampled_share * documents))]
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
