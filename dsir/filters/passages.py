"""From the texts of examples to the passages of an index, with their words' weights and their seeds.

A word's weight says how much it tells. A run is *boilerplate* if many of the examples have it, or many rows
of the pool. The words outside such runs are a passage's *own*. A passage is *short* under SHARED_RUN_WORDS
words.

    A passage that is   is looked for, if it is short, when         and otherwise when
    a whole example     it has own words, and _MIN_WHOLE_WEIGHT     it is not all the examples' boilerplate
    a question          it has _MIN_QUESTION_WEIGHT (*)             always
    a part              its own words have _MIN_PART_WEIGHT         the same

    (*) or _AMPLE_WEIGHT, if it is all the examples' boilerplate

So what is common in the pool alone is mostly still looked for, since it may be a leak with many copies.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError
from dsir.features.words import WORD_WIDTH, Words
from dsir.filters.examples import (
    ALIGNED,
    GAP_COST,
    MAX_ALIGNED_WORDS,
    MAX_SAMPLED_SEEDS,
    PASSAGE_ARRAYS,
    SAMPLED,
    SEED_WORDS,
    SHARED_RUN,
    SHARED_RUN_WORDS,
    SHORT_SEED_WORDS,
    Passages,
)
from dsir.filters.parts import PART, QUESTION, WHOLE, other_passages
from dsir.filters.rarity import PoolCounts, counts_of, run_keys, shared_runs
from dsir.simd.jit import Integers

_MIN_QUESTION_WEIGHT = 20
_MIN_WHOLE_WEIGHT = 24
_MIN_PART_WEIGHT = 30
_AMPLE_WEIGHT = 40  # words that weigh this much identify a passage, even with some missing
_ALIGNED_SHARE = 0.75  # of the weight of a passage's own words, that a row must have
_SAMPLED_SHARE = 0.6  # of its own seeds; a replaced word spoils five runs
_MIN_OWN_SEEDS = 24  # with fewer, a long passage's boilerplate must match too
_ALIGNED_SEEDS = 6
_SHORT_SEEDS = 3  # at most two of them lie across a question and its answer
_SHARED_RUN_STEP = SHARED_RUN_WORDS - SEED_WORDS - 1  # so that any shared run has a whole seed


class PassageTexts(NamedTuple):
    """Some passages as words, each once."""

    words: Words
    kinds: Integers
    examples: Integers

    @classmethod
    def of(cls, texts: Batch, kinds: Integers, examples: Integers) -> "PassageTexts":
        """Of equal passages the first question stays, since it has the lowest bar, or else the first."""
        words = Words.of(texts)
        order = np.argsort(kinds != QUESTION, kind="stable")
        distinct = np.sort(order[np.unique(words.whole_hashes[order], return_index=True)[1]])
        distinct = distinct[words.counts[distinct] > 0]
        return cls(Words.of(texts.take(distinct)), kinds[distinct], examples[distinct])


def contained_passages(
    examples: Batch, words: Words, numbers: Integers, pool: PoolCounts
) -> tuple[Passages, set[int]]:
    """Return the passages that show whether a row contains one of the examples, and their seeds' lengths.

    `words` are those of the examples.
    """
    parts = [(*part, k) for k in range(len(examples)) for part in other_passages(examples[k])]
    texts = Batch.join([examples, Batch.of(text for text, _, _ in parts)])
    kinds = np.array([WHOLE] * len(examples) + [kind for _, kind, _ in parts], np.int64)
    owners = np.array([*range(len(examples)), *(k for _, _, k in parts)], np.int64)
    del parts
    in_examples = _runs_in_several(words)
    return _Weighing(PassageTexts.of(texts, kinds, numbers[owners]), in_examples, pool).passages()


def shared_run_passages(words: Words, numbers: Integers) -> Passages:
    """Return each example as one passage of the rule SHARED_RUN."""
    steps = np.cumsum(words.widths, dtype=np.int64)
    steps -= words.widths
    steps //= _SHARED_RUN_STEP * WORD_WIDTH
    runs = words.runs(SEED_WORDS)
    positions = np.flatnonzero((np.diff(steps, prepend=-1) > 0) & (runs != 0))
    return Passages(
        bounds=words.bounds.astype(np.int32),
        rules=np.full(len(numbers), SHARED_RUN, np.uint8),
        needed=np.zeros(len(numbers), np.int16),
        examples=numbers.astype(np.int32),
        codes=words.codes.astype(np.uint16),
        weights=np.empty(0, np.uint8),
        seeds=_seeds(runs[positions], positions),
    )


class PassageJoiner:
    """Joins groups of passages. The arrays grow in place, so that they are in memory only once."""

    def __init__(self) -> None:
        self._buffers = [bytearray() for _ in PASSAGE_ARRAYS]
        self._positions = 0

    def add(self, group: Passages) -> None:
        if self._positions + len(group.codes) >= 1 << 31:
            raise DsirError(
                "The examples have over two billion words, which is the limit.\n"
                "Give fewer, or for a large target add --no-decontaminate."
            )
        moved = group._replace(
            bounds=group.bounds[:-1] + self._positions, seeds=group.seeds + self._positions
        )
        for buffer, array in zip(self._buffers, moved, strict=True):
            buffer += np.asarray(array).data
        self._positions += len(group.codes)

    def finish(self) -> Passages:
        """Return all the passages, with the seeds sorted."""
        self._buffers[0] += np.int32(self._positions).tobytes()
        arrays: list[Any] = list(map(np.frombuffer, self._buffers, PASSAGE_ARRAYS.values()))
        passages = Passages(*arrays)
        passages.seeds.sort()
        return passages


def _seeds(runs: Integers, positions: Integers) -> Integers:
    return runs >> 32 << 32 | positions


def _runs_in_several(words: Words) -> Integers:
    """Return the runs that make boilerplate, as `shared_runs` does. Equal examples count as one."""
    distinct = np.unique(words.whole_hashes, return_inverse=True)[1]
    count = int(distinct.max(initial=0)) + 1
    # A question may have a row for each of its choices or solutions, so boilerplate must be in more rows.
    least = max(3, min(count, 5), min(count // 10, 12), count // 200)
    return shared_runs(words.runs(SEED_WORDS), np.repeat(distinct, words.counts), least)


class _Weighing:
    """Works out the weights, the rule and the seeds of some passages."""

    def __init__(self, texts: PassageTexts, in_examples: Integers, pool: PoolCounts) -> None:
        self._texts = texts
        self._words = words = texts.words
        self._owners = np.repeat(np.arange(len(texts.kinds), dtype=np.int32), words.counts)  # of each word
        widths = self._sums(words.widths)
        self._is_short = widths < SHARED_RUN_WORDS * WORD_WIDTH
        self._is_long = widths > MAX_ALIGNED_WORDS * WORD_WIDTH

        self._runs = words.runs(SEED_WORDS)
        keys = run_keys(self._runs)
        pool_rows = counts_of(keys, pool.common_runs)
        in_several = counts_of(keys, in_examples) > 0
        self._is_own_run = (self._runs != 0) & (pool_rows < pool.boilerplate_rows) & ~in_several
        self._is_own_word = ~self._covered_by((self._runs != 0) & ~self._is_own_run)
        self._is_all_in_examples = self._sums(~self._covered_by(in_several)) == 0

        # Rows that hold a passage must not make its words seem common.
        pool_rows[self._runs == 0] = np.iinfo(np.int32).max
        copies = np.minimum.reduceat(pool_rows, words.bounds[:-1]) if len(pool_rows) else pool_rows
        copies[copies == np.iinfo(np.int32).max] = 0
        self._weights = pool.weights(words, copies[self._owners])
        self._total_weights = self._sums(self._weights)  # of each passage
        self._own_weights = self._sums(self._weights * self._is_own_word)

    def passages(self) -> tuple[Passages, set[int]]:
        words = self._words
        weights, needed = self._aligned_weights()
        is_useful = self._is_useful()
        runs, positions = self._choose_seeds(is_useful)
        seed_owners = self._owners[positions]
        seed_counts = np.bincount(seed_owners, minlength=len(needed))
        own_seeds = np.bincount(seed_owners[self._is_own_run[positions]], minlength=len(needed))
        may_lack = ((1 - _SAMPLED_SHARE) * np.where(own_seeds > 0, own_seeds, seed_counts)).astype(np.int64)
        needed = np.where(self._is_long, seed_counts - may_lack, needed)

        # A long passage keeps a position for each seed, and no word.
        is_kept = (seed_counts > 0)[self._owners] & ~self._is_long[self._owners]
        is_aligned = is_kept.copy()
        is_kept[positions] = True
        indexed = seed_counts > 0
        passages = Passages(
            bounds=np.append(0, np.cumsum(self._sums(is_kept)[indexed])).astype(np.int32),
            rules=np.where(self._is_long, SAMPLED, ALIGNED).astype(np.uint8)[indexed],
            needed=needed[indexed].astype(np.int16),
            examples=self._texts.examples[indexed].astype(np.int32),
            codes=np.where(is_aligned, words.codes, 0)[is_kept].astype(np.uint16),
            weights=np.where(is_aligned, weights, 0)[is_kept].astype(np.uint8),
            seeds=_seeds(runs, np.cumsum(is_kept)[positions] - 1),
        )
        lengths = np.where(self._is_short, SHORT_SEED_WORDS, SEED_WORDS)[indexed]
        return passages, set(np.unique(lengths).tolist())

    def _aligned_weights(self) -> tuple[NDArray[np.uint8], Integers]:
        """Return each word's weight, and the sum that each passage needs under the rule ALIGNED.

        If its own words weigh enough, only they count. If not, the boilerplate around them must match too.
        """
        own = self._own_weights
        own_decides = (own >= _AMPLE_WEIGHT) & ~self._is_short
        weights = np.where(own_decides[self._owners] & ~self._is_own_word, np.uint8(0), self._weights)
        total = np.where(own_decides, own, self._total_weights)
        may_lack = np.maximum((1 - _ALIGNED_SHARE) * np.where(own > 0, own, total), GAP_COST)
        needed = np.maximum(total - may_lack.astype(np.int64), _AMPLE_WEIGHT - GAP_COST)
        # A light passage must match whole, with one gap at most. So each of its words must outweigh a gap.
        is_light = total < _AMPLE_WEIGHT
        weights[is_light[self._owners]] += GAP_COST
        return weights, np.where(is_light, self._sums(weights) - GAP_COST, needed)

    def _is_useful(self) -> NDArray[np.bool_]:
        """Return which passages are looked for, by the table at the top of this file."""
        kinds = self._texts.kinds
        total = self._total_weights
        own = self._own_weights
        has_own = (own > 0) | (self._sums(self._is_own_run) > 0)
        least_question = np.where(self._is_all_in_examples, _AMPLE_WEIGHT, _MIN_QUESTION_WEIGHT)
        is_useful: NDArray[np.bool_] = np.select(
            [kinds == PART, (kinds == QUESTION) & self._is_short, kinds == QUESTION, self._is_short],
            [own >= _MIN_PART_WEIGHT, total >= least_question, True, has_own & (total >= _MIN_WHOLE_WEIGHT)],
            default=has_own | ~self._is_all_in_examples,
        )
        # A row that has most of an example has most of a question that is nearly all of it.
        examples = np.unique(self._texts.examples, return_inverse=True)[1]
        asks = is_useful & (kinds == QUESTION) & ~self._is_short
        question_totals = np.zeros(len(kinds), np.int64)
        np.maximum.at(question_totals, examples[asks], total[asks])
        is_needed: NDArray[np.bool_] = (kinds != WHOLE) | (question_totals[examples] < _ALIGNED_SHARE * total)
        return is_useful & is_needed

    def _choose_seeds(self, is_useful: NDArray[np.bool_]) -> tuple[Integers, Integers]:
        """Return the seeds' hashes and positions. A passage with enough own runs takes no others."""
        runs = self._runs
        if self._is_short.any():
            runs = np.where(self._is_short[self._owners], self._words.runs(SHORT_SEED_WORDS), runs)
        has_enough = self._sums(self._is_own_run) >= np.where(self._is_long, _MIN_OWN_SEEDS, 1)
        takes_any = self._is_short | ~has_enough
        is_allowed = (self._is_own_run | takes_any[self._owners]) & is_useful[self._owners]
        positions = np.flatnonzero(is_allowed & (runs != 0))
        owners = self._owners[positions].astype(np.int64)
        positions = positions[np.argsort(owners << 32 | self._priorities(positions, runs), kind="stable")]

        # A run that a passage repeats is one seed. Equal runs are neighbours by now.
        is_new = (np.diff(runs[positions], prepend=0) != 0) | (np.diff(owners, prepend=-1) != 0)
        positions = positions[is_new]
        owners = owners[is_new]
        ranks = np.arange(len(owners)) - np.searchsorted(owners, np.arange(len(is_useful)))[owners]
        limits = np.select([self._is_long, self._is_short], [MAX_SAMPLED_SEEDS, _SHORT_SEEDS], _ALIGNED_SEEDS)
        positions = np.sort(positions[ranks < limits[owners]])
        return runs[positions], positions

    def _priorities(self, positions: Integers, runs: Integers) -> Integers:
        """Return a number under 2**32 for each run at `positions`, which is lowest for the best seeds.

        The seeds of a long passage are a random sample. Those of the others only lead to the passage, so they
        are the runs that begin with the heaviest words, which the fewest rows have by chance.
        """
        weights = np.append(self._weights, np.zeros(SHORT_SEED_WORDS, np.uint8))
        first_words = sum(weights[positions + k] for k in range(SHORT_SEED_WORDS))
        lightness = np.where(self._is_long[self._owners[positions]], 0, 127 - first_words).astype(np.int64)
        priorities: Integers = np.where(self._is_own_run[positions], 0, 1 << 31) | lightness << 24
        return priorities | runs[positions] >> 32 & (1 << 24) - 1

    def _covered_by(self, is_start: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which words lie in one of the runs that begin where `is_start` is set."""
        starts = np.flatnonzero(is_start)
        widths = np.cumsum(self._words.widths, dtype=np.int64)
        ends = np.searchsorted(widths, widths[starts] - self._words.widths[starts] + SEED_WORDS * WORD_WIDTH)
        last_covered = np.full(len(is_start), -1)
        last_covered[starts] = ends
        covered: NDArray[np.bool_] = np.maximum.accumulate(last_covered) >= np.arange(len(is_start))
        return covered

    def _sums(self, values: NDArray[np.uint8] | NDArray[np.bool_]) -> Integers:
        """Return the sum over each passage's words."""
        if not len(values):
            return np.zeros(0, np.int64)
        sums: Integers = np.add.reduceat(values, self._words.bounds[:-1], dtype=np.int64)
        return sums
