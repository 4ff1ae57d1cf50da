"""Finding each target's cut-off.

Leaks and copies are looked for above lower cut-offs, which leave room for the budget once those are dropped.
Only those checks read text. The other passes read scores.

Of a text and its copy, the better one stays. With several groups or targets, that one may miss its own
cut-off while the other would have made its own, and the text would be lost. So the candidates then rank in
*tiers*. The first tier is what the budget would take if nothing were dropped, all of which is selected unless
it is a leak or a copy. If many copies are found beyond it, the check is repeated with the resulting selection
as a second tier.

A tokenizer's tokens are counted in the checks too. So a budget of those is filled exactly, although the
candidates are chosen by an estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dsir.pipeline.budget import SUBWORDS
from dsir.pipeline.candidates import Draw
from dsir.pipeline.checks import CheckedPool, CheckJob, check_candidates
from dsir.pipeline.cutoff_search import Counts, CutoffSearch
from dsir.pipeline.cutoffs import Cutoff, find_cutoffs
from dsir.pipeline.exact_copies import number_copies
from dsir.pipeline.ordering import Ordering
from dsir.pipeline.reach import first_reach, growth
from dsir.pipeline.scored import ScoredPool, ScoredShard
from dsir.pipeline.spool import Spool
from dsir.pipeline.subword_sizes import SubwordSizes
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Ledger
from dsir.simd.jit import Floats, Integers

_FEW_COPIES = 0.002  # of the selected documents; so few beyond the first tier are not worth another check
_SURELY_TAKEN = 0.9  # of a budget of a tokenizer's tokens, by the estimate


@dataclass(frozen=True)
class Selection:
    """Which documents are selected: those whose keys are above `cutoffs`, less the leaks and the copies."""

    checked: CheckedPool
    draw: Draw
    cutoffs: list[Cutoff]
    counts: Counts

    @property
    def pool(self) -> ScoredPool:
        """The pool, with the findings of the checks."""
        return self.checked.pool

    def total(self, unit: str) -> int:
        return int(self.counts.sizes(unit).sum())

    def amounts_in(self, shard: ScoredShard) -> Integers:
        """Return how many documents are selected from a shard, and about how many bytes they take."""
        return np.asarray(
            np.sum(
                [self.counts.by_segment.get(segment.ledger_key, (0, 0)) for segment in shard.segments], axis=0
            )
        )


class SelectionFinder:
    """Finds selections from one scored pool.

    The result of each pass goes in the ledger, so a resumed run repeats no pass that had ended.
    """

    def __init__(
        self, pool: ScoredPool, job: CheckJob, ledger: Ledger, spool: Spool, executor: Executor
    ) -> None:
        if not (job.draw.dedupe or job.draw.top_k):
            pool = number_copies(pool, ledger, executor)
        self._pool = pool
        self._job = job
        self._ledger = ledger
        self._spool = spool
        self._executor = executor
        self._unchecked = self._search(CheckedPool(pool, cache_key(pool.segment_keys)))

    def above(self, min_scores: Sequence[float]) -> Selection:
        """Return the selection of all documents whose key reaches a target's entry in `min_scores`."""
        draw = self._job.draw
        fixed = [Cutoff.at_key(score) for score in min_scores]
        sizes = self._unchecked.count(fixed).sizes(draw.unit)
        cutoffs = [replace(cutoff, sizes=sizes[k]) for k, cutoff in enumerate(fixed)]
        if draw.top_k or not draw.dedupe or not sizes.any():
            return self._checked(cutoffs)
        # A text with near-copies draws again, so they are looked for as far down as under any other budget.
        totals = self._pool.matching_totals
        share = sizes.sum() / totals[draw.unit]
        lower = self._lower_cutoffs(sizes * first_reach(share, totals["documents"], True) / share)
        checked = self._check(lower, [cutoffs] if len(cutoffs) > 1 else [])
        return Selection(checked, draw, cutoffs, self._search(checked).count(cutoffs))

    def filling(
        self, budget: int, shares: Sequence[float], subwords: SubwordSizes | None = None
    ) -> Selection:
        """Return the selection that fills `budget`, with the targets' `shares` of it.

        The budget is in the draw's unit, or with `subwords` in the tokens of the job's tokenizer.
        """
        draw = self._job.draw
        groups = self._pool.group_sizes()
        sizes = subwords.of_groups if subwords else groups.in_unit(draw.unit)
        if not (self._job.drops_rows or subwords):  # the checks only count, for the report
            return self._checked(find_cutoffs(self._unchecked.cutoff, budget, shares, sizes))

        unit = SUBWORDS if subwords else draw.unit
        share = budget / sizes.sum()
        draws_copies = draw.dedupe and not draw.top_k
        of_groups = [first_reach(share, documents, draws_copies) for documents in groups.in_unit("documents")]
        whole = np.outer(np.array(shares) / sum(shares), sizes)  # targets × groups, as the next arrays are
        in_draws_unit = whole / subwords.ratios if subwords else whole
        reaches = in_draws_unit * of_groups
        tiers = []
        if draw.dedupe and whole.size > 1 and subwords:
            tiers.append(self._lower_cutoffs(_SURELY_TAKEN * share * in_draws_unit))
        elif draw.dedupe and whole.size > 1:
            tiers.append(find_cutoffs(self._unchecked.cutoff, budget, shares, sizes))
        while True:
            lower = self._lower_cutoffs(reaches)
            checked = self._check(lower, tiers)
            search = self._search(checked, unit)
            cutoffs = find_cutoffs(search.cutoff, budget, shares, sizes)
            is_checked = np.array([cutoff.is_within(low) for cutoff, low in zip(cutoffs, lower, strict=True)])
            is_checked |= np.any([low.exhausted for low in lower], axis=0)
            if not is_checked.all():
                left = search.count(lower).sizes(unit)
                reaches = reaches * np.where(is_checked, 1, growth(share * whole, left))
                continue
            selection = Selection(checked, draw, cutoffs, search.count(cutoffs))
            if len(tiers) != 1:
                return selection
            copies_beyond = (
                selection.counts.dropped["duplicate"] - search.count(tiers[0]).dropped["duplicate"]
            )
            if copies_beyond <= _FEW_COPIES * selection.total("documents"):
                return selection
            tiers.append(cutoffs)

    def also_filling(self, other: Selection, budget: int, shares: Sequence[float]) -> Selection:
        """Return the selection that fills `budget`, given the leaks and copies found for an `other`.

        Nothing more is checked, so a larger budget than the other's may take some.
        """
        search = self._search(other.checked)
        sizes = self._pool.group_sizes().in_unit(other.draw.unit)
        cutoffs = find_cutoffs(search.cutoff, budget, shares, sizes)
        return replace(other, cutoffs=cutoffs, counts=search.count(cutoffs))

    def _lower_cutoffs(self, reaches: Floats) -> list[Cutoff]:
        """Return the cut-offs of the candidates, given how much is to be checked, as targets × groups."""
        lower: list[Cutoff] = []
        for quotas in reaches:
            lower.append(self._unchecked.cutoff(tuple(lower), quotas.astype(np.int64) + 1))
        return lower

    def _checked(self, cutoffs: list[Cutoff]) -> Selection:
        """Return what `cutoffs` select, once just those documents are checked."""
        checked = self._check(cutoffs, [])
        return Selection(checked, self._job.draw, cutoffs, self._search(checked).count(cutoffs))

    def _check(self, cutoffs: Sequence[Cutoff], tiers: Sequence[Sequence[Cutoff]]) -> CheckedPool:
        ordering = Ordering(len(cutoffs), tuple(tiers))
        if self._job.draw.top_k:
            counts = self._unchecked.count(list(cutoffs))
            if counts.selected.any():
                ordering = replace(ordering, key_range=(counts.highest_key, float(counts.lowest_keys.min())))
        return check_candidates(
            self._job, self._pool, cutoffs, ordering, self._ledger, self._spool, self._executor
        )

    def _search(self, checked: CheckedPool, unit: str | None = None) -> CutoffSearch:
        draw = replace(self._job.draw, unit=unit or self._job.draw.unit)
        return CutoffSearch(checked.pool, draw, cache_key(checked.key, draw), self._ledger, self._executor)
