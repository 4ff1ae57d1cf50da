"""An index of examples, as hashes, and the search for the rows that contain one. `passages.py` builds it.

The index holds *passages*: whole examples, and parts that give an example away, such as its question. A few
runs of each passage are its *seeds*. Every run of a row is looked up among the seeds, and a hit is then
checked by the passage's rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.features.words import WORD_WIDTH, Words, hash_runs
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import count_bits, get, put

# The rules by which a row holds a passage. Models store these numbers.
ALIGNED = 0  # it has words of the passage, in order and close together, whose weights reach the needed sum
SAMPLED = 1  # it has the needed number of the passage's seeds
SHARED_RUN = 2  # it has any SHARED_RUN_WORDS consecutive words of the passage

SHARED_RUN_WORDS = 13
SEED_WORDS = 5
SHORT_SEED_WORDS = 3  # for a passage that may have no SEED_WORDS in a row, between a question and its answer
MAX_ALIGNED_WORDS = 64
MAX_SAMPLED_SEEDS = 32
GAP_COST = 3  # the weight that an alignment loses wherever words are inserted, left out or replaced
NO_MATCH = -1
_MAX_INSERTED = 100  # words, such as the other choices, that an alignment may pass on each side of a seed
_REGION_WORDS = 1024
_MAX_WINDOW = 2 * MAX_ALIGNED_WORDS * WORD_WIDTH + _MAX_INSERTED  # words on each side of a seed
_POSITION_MASK = (1 << 32) - 1
_CODE_MASK = (1 << 16) - 1


class Passages(NamedTuple):
    """The passages of an index. Passage k has the positions from `bounds[k]` up to `bounds[k + 1]`.

    A position is one of its words, or under the rule SAMPLED one of its seeds.
    """

    bounds: NDArray[np.int32]
    rules: Bytes
    needed: NDArray[np.int16]
    examples: NDArray[np.int32]  # the number of each one's example
    codes: NDArray[np.uint16]  # the low 16 bits of each word's hash
    weights: Bytes  # of each word, under the rule ALIGNED; empty under SHARED_RUN
    seeds: Integers  # sorted: the high 32 bits of a run's hash, and then the position at which it begins


class Matches(NamedTuple):
    """For each text, the example that it contains or NO_MATCH, and about which of its words match."""

    examples: Integers
    firsts: Integers
    stops: Integers


class _Scratch(NamedTuple):
    runs: Integers  # of one text
    hits: Integers  # the indices of those that may be seeds
    seen_codes: UInt32s  # for each code, the last region that had it; and then the last region of all
    alignment: Integers  # two rows, for each word of a passage
    voting_text: UInt32s  # for each passage, 1 + the last text that had one of its seeds
    votes: UInt32s  # a bit for each seed that the text had


@dataclass(frozen=True)
class ExampleIndex:
    """The examples of some inputs. They are numbered from 0 across the files."""

    reason: str  # the drop reason of a row that matches
    by_shared_run: bool  # whether the passages have the rule SHARED_RUN, and no other
    inputs_digest: str
    paths: list[str]
    firsts: Integers  # the number of each file's first example
    seed_lengths: list[int]  # those that occur, in words
    passages: Passages
    wholes: Integers  # two rows: the sorted hashes of all of each example's words, and the examples' numbers

    def find(self, words: Words) -> Matches:
        """Search some texts. A text that has just the words of an example matches, however short it is."""
        counts = words.counts
        matches = Matches(np.full(len(counts), NO_MATCH), np.zeros(len(counts), np.int64), counts)
        hashes, examples = self.wholes
        if len(hashes):
            nearest = np.searchsorted(hashes, words.whole_hashes) % len(hashes)
            is_equal = hashes[nearest] == words.whole_hashes
            matches.examples[is_equal] = examples[nearest[is_equal]]
        scratch = _Scratch(
            runs=np.empty(counts.max(initial=0), np.int64),
            hits=np.empty(counts.max(initial=0), np.int64),
            seen_codes=np.zeros(_CODE_MASK + 2, np.uint32),
            alignment=np.empty((2, MAX_ALIGNED_WORDS * WORD_WIDTH), np.int64),
            voting_text=np.zeros(len(self.passages.rules), np.uint32),
            votes=np.empty(len(self.passages.rules), np.uint32),
        )
        _search(words, np.array(self.seed_lengths, np.int64), self.passages, self._bloom, scratch, matches)
        return matches

    def origin(self, example: int) -> JsonObject:
        """Return an example's file and row, as excluded.log stores them."""
        file = int(np.searchsorted(self.firsts, example, "right")) - 1
        return {"source": self.paths[file], "row": example - int(self.firsts[file])}

    def stored(self) -> tuple[JsonObject, dict[str, NDArray[Any]]]:
        """Return the header and the arrays that a model file keeps."""
        header = {
            "reason": self.reason,
            "by_shared_run": self.by_shared_run,
            "inputs_digest": self.inputs_digest,
            "paths": self.paths,
            "seed_lengths": self.seed_lengths,
        }
        arrays: dict[str, Any] = dict(zip(PASSAGE_ARRAYS, self.passages, strict=True))
        return header, arrays | {"firsts": self.firsts, "wholes": self.wholes}

    @classmethod
    def from_stored(cls, header: JsonObject, arrays: Mapping[str, NDArray[Any]]) -> "ExampleIndex":
        """Rebuild an index from the result of `stored`. Raises ValueError if the arrays disagree."""
        passages = Passages(*(arrays[name].astype(kind, copy=False) for name, kind in PASSAGE_ARRAYS.items()))
        if not _is_consistent(passages) or not {SEED_WORDS, SHORT_SEED_WORDS} >= set(header["seed_lengths"]):
            raise ValueError("the arrays of the examples disagree")
        return cls(
            reason=header["reason"],
            by_shared_run=header["by_shared_run"],
            inputs_digest=header["inputs_digest"],
            paths=header["paths"],
            firsts=arrays["firsts"],
            seed_lengths=header["seed_lengths"],
            passages=passages,
            wholes=arrays["wholes"],
        )

    @cached_property
    def _bloom(self) -> Integers:
        """A Bloom filter of the seeds, with two bits in one word for each. It rules out nearly all runs."""
        bloom = np.zeros(1 << min(max(len(self.passages.seeds).bit_length() - 1, 8), 21), np.int64)
        _fill_bloom(self.passages.seeds, bloom)
        return bloom


# The stored names of the fields of `Passages`, in their order, with their types.
PASSAGE_ARRAYS = {
    "bounds": np.int32,
    "rules": np.uint8,
    "needed": np.int16,
    "examples": np.int32,
    "codes": np.uint16,
    "weights": np.uint8,
    "seeds": np.int64,
}


def _is_consistent(passages: Passages) -> bool:
    """Return whether the kernel, which checks no bounds, would stay inside the arrays."""
    bounds, rules, needed, examples, codes, weights, seeds = passages
    sizes = np.diff(bounds)
    if not len(sizes) == len(rules) == len(needed) == len(examples):
        return False
    if len(weights) != len(codes) and (rules == ALIGNED).any():
        return False
    if bounds[0] != 0 or bounds[-1] != len(codes) or (sizes < 0).any():
        return False
    longest_aligned = sizes[rules == ALIGNED].max(initial=0)
    last_position = (seeds & _POSITION_MASK).max(initial=-1)
    return bool(longest_aligned <= MAX_ALIGNED_WORDS * WORD_WIDTH and last_position < len(codes))


@helper
def _bloom_bits(run: int) -> int:
    return 1 << (run >> 58 & 63) | 1 << (run >> 52 & 63)


@kernel
def _fill_bloom(seeds: Integers, bloom: Integers) -> None:
    for seed in seeds:
        bloom[seed >> 32 & len(bloom) - 1] |= _bloom_bits(seed)


@kernel
def _search(
    words: Words, seed_lengths: Integers, passages: Passages, bloom: Integers, scratch: _Scratch, out: Matches
) -> None:
    for text in range(len(out.examples)):
        for length in seed_lengths:
            if out.examples[text] != NO_MATCH:
                break
            count = hash_runs(words, text, length, scratch.runs, 0)
            for k in range(_possible_seeds(scratch.runs, count, bloom, scratch.hits)):
                at = get(scratch.hits, k)
                _check_hits(words, text, at, get(scratch.runs, at), passages, scratch, out)
                if out.examples[text] != NO_MATCH:
                    break


@helper
def _possible_seeds(runs: Integers, count: int, bloom: Integers, hits: Integers) -> int:
    """Put the indices of the runs that pass the Bloom filter in `hits`, and return their number."""
    mask = len(bloom) - 1
    passed = 0
    for at in range(count):
        run = get(runs, at)
        bits = _bloom_bits(run)
        if get(bloom, run >> 32 & mask) & bits == bits:
            put(hits, passed, at)
            passed += 1
    return passed


@helper
def _check_hits(
    words: Words,
    text: int,
    at: int,
    run: int,
    passages: Passages,
    scratch: _Scratch,
    out: Matches,
) -> None:
    """Check each passage that has the seed `run`, which a text has at its word `at`."""
    seeds = passages.seeds
    for k in range(_count_below(seeds, run & ~_POSITION_MASK), len(seeds)):
        if seeds[k] >> 32 != run >> 32:
            break
        position = seeds[k] & _POSITION_MASK
        passage = _count_below(passages.bounds, position + 1) - 1
        if passages.rules[passage] == ALIGNED:
            first, stop = _aligned(words, text, at, passages, passage, position, scratch)
        elif passages.rules[passage] == SAMPLED:
            first, stop = _sampled(words, text, at, passages, passage, position, scratch)
        else:
            first, stop = _shared_run(words, text, at, passages, passage, position)
        if first < stop:
            out.examples[text] = passages.examples[passage]
            out.firsts[text] = first
            out.stops[text] = stop
            break


@helper
def _count_below(values: NDArray[Any], limit: int) -> int:
    """Return how many of the sorted `values` are below `limit`."""
    low = 0
    high = len(values)
    while low < high:
        middle = (low + high) >> 1
        if get(values, middle) < limit:
            low = middle + 1
        else:
            high = middle
    return low


# Each rule returns the range of the text's words that match, which is empty if the text does not.


@helper
def _aligned(
    words: Words, text: int, at: int, passages: Passages, passage: int, position: int, scratch: _Scratch
) -> tuple[int, int]:
    """Align the words around a seed with the passage, by Smith and Waterman's method with one cost a gap."""
    begin = passages.bounds[passage]
    size = passages.bounds[passage + 1] - begin
    base = words.bounds[text]
    start = at - (position - begin)
    low = max(start - size - _MAX_INSERTED, 0)
    high = min(start + 2 * size + _MAX_INSERTED, words.bounds[text + 1] - base)

    # Mostly the words are not near the seed in any order, which is quicker to see.
    region = _note_codes(words, text, at, scratch.seen_codes)
    present = 0
    for k in range(begin, begin + size):
        present += get(passages.weights, k) * (get(scratch.seen_codes, get(passages.codes, k)) == region)
    if present < passages.needed[passage]:
        return 0, 0

    # For each word of the passage: the best sum that ends with it at the text's last word, and up to there.
    ending = scratch.alignment[0]
    best = scratch.alignment[1]
    for k in range(size):
        ending[k] = best[k] = 0
    highest = stop = 0
    for word in range(low, high):
        code = get(words.codes, base + word) & _CODE_MASK
        ending_before = best_before = running = 0
        for k in range(size):
            total = 0
            if get(passages.codes, begin + k) == code:
                total = get(passages.weights, begin + k) + max(ending_before, best_before - GAP_COST)
            ending_before = get(ending, k)
            best_before = get(best, k)
            running = max(running, total)
            put(ending, k, total)
            put(best, k, max(best_before, running))
        if running > highest:
            highest = running
            stop = word + 1
    if highest < passages.needed[passage]:
        return 0, 0
    return max(min(start, stop - size), 0), stop


@helper
def _note_codes(words: Words, text: int, at: int, seen_codes: UInt32s) -> int:
    """Note the codes in the region of a text's word `at`, once for all seeds. Returns the region's number."""
    base = get(words.bounds, text)
    first = base + at - at % _REGION_WORDS
    if get(seen_codes, _CODE_MASK + 1) != first + 1:
        put(seen_codes, _CODE_MASK + 1, first + 1)
        stop = min(first + _REGION_WORDS + _MAX_WINDOW, get(words.bounds, text + 1))
        for k in range(max(first - _MAX_WINDOW, base), stop):
            put(seen_codes, get(words.codes, k) & _CODE_MASK, first + 1)
    return first + 1


@helper
def _sampled(
    words: Words, text: int, at: int, passages: Passages, passage: int, position: int, scratch: _Scratch
) -> tuple[int, int]:
    """Count one more seed of the passage. The words that match are given as those from the last seed on."""
    if scratch.voting_text[passage] != text + 1:
        scratch.voting_text[passage] = text + 1
        scratch.votes[passage] = 0
    scratch.votes[passage] |= 1 << position - passages.bounds[passage]
    if count_bits(get(scratch.votes, passage)) < passages.needed[passage]:
        return 0, 0
    return at, min(at + SHARED_RUN_WORDS, words.bounds[text + 1] - words.bounds[text])


@helper
def _shared_run(
    words: Words, text: int, at: int, passages: Passages, passage: int, position: int
) -> tuple[int, int]:
    """Extend a seed to the left and then to the right, while the words are the passage's."""
    base = words.bounds[text]
    shift = position - at
    low = max(0, passages.bounds[passage] - shift)
    high = min(words.bounds[text + 1] - base, passages.bounds[passage + 1] - shift)
    missing = SHARED_RUN_WORDS * WORD_WIDTH
    first = stop = at
    while missing > 0 and first > low:
        if get(words.codes, base + first - 1) & _CODE_MASK != get(passages.codes, first - 1 + shift):
            break
        first -= 1
        missing -= get(words.widths, base + first)
    while missing > 0 and stop < high:
        if get(words.codes, base + stop) & _CODE_MASK != get(passages.codes, stop + shift):
            break
        missing -= get(words.widths, base + stop)
        stop += 1
    return (first, stop) if missing <= 0 else (0, 0)
