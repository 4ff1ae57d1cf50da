"""How common words and phrases are in a pool, which tells an example's own words from stock phrases."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsir.batch import Batch
from dsir.features.words import WORD_WIDTH, Words
from dsir.filters.copies import NO_OWNER, Sketches, find_copies
from dsir.filters.examples import SEED_WORDS
from dsir.sampling import lowest_keys
from dsir.simd.jit import Bytes, Floats, Integers

SAMPLE_BYTES = 8 << 20
_MAX_TEXT_BYTES = 128 << 10  # of one text, so that a few books do not fill the sample
# A run is boilerplate if this many rows of the sample have it, and this share of them. A leak seldom does.
_MIN_ROWS = 8
_MIN_ROW_SHARE = 0.03
_TEXT_BITS = 22
_COMMON_BITS = 6  # a word with this much surprisal or less weighs 1
_MAX_WEIGHT = 12
_MIN_POOL_WORDS = 20_000  # a smaller sample is taken to have this many, or every word would seem common
_TRUSTED_POOL_WORDS = 100_000  # each doubling beyond this lets a short word weigh 1 more
# Words that tell little in any example, however rare they are in the pool: those of English grammar, and
# those that set a question, in the languages that have the most benchmarks.
_STOCK_WORDS = """
    a an the this that these those there it its i me my you your he his she her we our they their them
    is are was were be been do does did dont have has had can could will would should
    of in on at to for from with by about as and or but not no if than very much all none both
    what which who when where why how one following above below given
    question questions answer answers statement statements option options choice choices choose select
    true false correct incorrect best most please thank thanks
    passage text paragraph author main idea inferred according
    welche welcher welches der die das folgenden aussage aussagen antwort
    ist sind richtig korrekt falsch trifft zu
    quelle quel laquelle lequel parmi des les suivantes suivants affirmations propositions
    est correcte vraie fausse
    cual cuales de las los siguientes afirmaciones opciones es correcta correcto verdadera falsa
    qual quais das dos seguintes alternativas correta quale delle seguenti affermazioni corretta vera
    какое какой какие из следующих утверждений является верно верным правильным
    أي مما من يلي التالية العبارات صحيح صحيحة هو هي
    निम्नलिखित में से कौन सा सी कथन सही है
    다음 중 옳은 올바른 맞는 것은 무엇입니까 무엇인가
    下列以哪项个一说法正确错误的是 次のうち正しいものはどれですか
"""
_STOCK_WEIGHT = 2


@dataclass(frozen=True)
class PoolCounts:
    """Counts from a sample of a pool. Each array has two rows: hashes, and their counts."""

    rows: int
    total_words: int
    words: Integers  # those that occur more than once
    common_runs: Integers  # those in _MIN_ROWS rows or more, with their numbers of rows

    @classmethod
    def of(cls, texts: Batch, keys: Floats) -> "PoolCounts":
        """Count SAMPLE_BYTES of some texts: those with the lowest random `keys`, less the copies."""
        sizes = np.minimum(texts.sizes, _MAX_TEXT_BYTES)
        rows = lowest_keys(keys, sizes, SAMPLE_BYTES)
        starts = texts.offsets[rows]
        ends = starts + sizes[rows]
        for _ in range(3):  # back to the start of a UTF-8 character
            ends -= (ends < texts.offsets[rows + 1]) & (texts.data[ends] >> 6 == 0b10)
        heads = Batch.gather(texts.data, starts, ends - starts)
        is_distinct = find_copies(Sketches.of(heads, Words.of(heads)), np.arange(len(rows))) == NO_OWNER
        rows = np.flatnonzero(is_distinct)
        words = Words.of(heads.take(rows))
        codes, counts = np.unique(words.codes, return_counts=True)
        return cls(
            rows=len(rows),
            total_words=len(words.codes),
            words=np.stack([codes, counts])[:, counts > 1].astype(np.int64),
            common_runs=shared_runs(words.runs(SEED_WORDS), np.repeat(rows, words.counts), _MIN_ROWS),
        )

    @classmethod
    def unknown(cls) -> "PoolCounts":
        """Return the counts of no text. Words then weigh by their lengths alone."""
        return cls.of(Batch.of([]), np.empty(0))

    @property
    def boilerplate_rows(self) -> float:
        """How many rows must have a run, for it to be boilerplate."""
        return max(_MIN_ROWS, _MIN_ROW_SHARE * self.rows)

    def weights(self, words: Words, own_counts: Integers) -> Bytes:
        """Return each word's weight: its surprisal in the pool without `own_counts`, less _COMMON_BITS.

        A small sample lacks even common words, so a short word weighs little there: common words are short.
        """
        counts = np.maximum(counts_of(words.codes.astype(np.int64), self.words) - own_counts, 0.5)
        bits = np.log2(max(self.total_words, _MIN_POOL_WORDS) / counts) - _COMMON_BITS
        trust = np.log2(max(self.total_words / _TRUSTED_POOL_WORDS, 1))
        limits = np.where(words.widths == WORD_WIDTH, 1.5 * words.sizes - 1 + trust, 2 * words.widths)
        stock_codes = pa.array(Words.of(Batch.of([_STOCK_WORDS])).codes)
        is_stock = pc.is_in(pa.array(words.codes), stock_codes).to_numpy(zero_copy_only=False)
        limits[is_stock] = _STOCK_WEIGHT * words.widths[is_stock] / WORD_WIDTH
        weights: Bytes = np.clip(np.minimum(bits, limits).round(), 1, _MAX_WEIGHT).astype(np.uint8)
        return weights


def shared_runs(runs: Integers, texts: Integers, least: int) -> Integers:
    """Return the runs that `least` or more texts have, as two rows: their `run_keys`, and how many have each.

    `runs` is as `Words.runs` gives it, and `texts` has the index of each run's text.
    """
    pairs = np.sort((run_keys(runs) << _TEXT_BITS | texts & (1 << _TEXT_BITS) - 1)[runs != 0])
    keys = pairs[np.diff(pairs, prepend=0) != 0] >> _TEXT_BITS
    starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
    counts = np.diff(starts, append=len(keys))
    return np.stack([keys[starts], counts])[:, counts >= least]


def run_keys(runs: Integers) -> Integers:
    """Return the part of the runs' hashes by which they are counted."""
    return runs >> _TEXT_BITS


def counts_of(hashes: Integers, known: Integers) -> Integers:
    """Return each hash's count in `known`, whose two rows are hashes and counts, or 0 if it is not there."""
    indices = pc.index_in(pa.array(hashes), value_set=pa.array(known[0])).fill_null(known.shape[1])
    counts: Integers = np.append(known[1], 0)[indices.to_numpy()]
    return counts
