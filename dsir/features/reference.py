"""The kernel of the `reference` features: those of Xie et al. (2023), bit for bit.

SHA-256 (FIPS 180-4) of many short messages at once, one in each vector lane.

The work space has a row for each 32-bit word and a column for each lane. Of the standard's eight
working variables only `a` and `e` are computed: the others are those two in earlier rounds.

The buckets of n-grams that came up lately, so that most need no SHA-256.

A slot is three words: an n-gram's bytes, filled up with 0xFF, and in the last three bytes its bucket. UTF-8
never has 0xFF, so a slot that matches is that very n-gram. The latest n-gram takes the slot.
"""

import threading
from functools import lru_cache
from itertools import islice
from math import isqrt

import numpy as np

from dsir.features.hashing import START, STIR
from dsir.features.tally import Results, tally
from dsir.features.tokenizer import CASE_IGNORABLE, CASED, Table, tokenize
from dsir.simd import utf8
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    WIDTH,
    copy64,
    drop_lowest_bit,
    fold_multiply,
    get,
    load8,
    lowest_bit,
    matcher,
    prefetch,
    put,
    swap_bytes,
)

SLOTS = 1 << 18
KEY_WORDS = 4  # where the slot begins, and the three words
_LONGEST = 20  # a key matches only if its 21st byte is filling, which that of an unused slot is not
_KEY_BITS = 40  # of the last word
_FILL = np.frombuffer(b"".join(bytes(n).ljust(24, b"\xff") for n in range(_LONGEST + 2)), np.int64)
_THREAD = threading.local()


def memo_for(buckets: int) -> Integers:
    """This thread's. It keeps two, since the report counts with other buckets in between."""
    if not hasattr(_THREAD, "memos"):
        _THREAD.memos = lru_cache(2)(lambda _: np.zeros(3 * SLOTS, np.int64))
    memo: Integers = _THREAD.memos(buckets)
    return memo


@helper
def put_key(memo: Integers, text: Bytes, at: int, size: int, keys: Integers, to: int) -> None:
    """Write an n-gram's key, and start fetching its slot."""
    fill = 3 * min(size, _LONGEST + 1)
    first, second = load8(text, at) | get(_FILL, fill), load8(text, at + 8) | get(_FILL, fill + 1)
    third = (load8(text, at + 16) | get(_FILL, fill + 2)) & (1 << _KEY_BITS) - 1
    mixed = fold_multiply(first ^ STIR, second ^ third ^ START) >> 32 & 0xFFFFFFFF
    slot = 3 * (mixed * (len(memo) // 3) >> 32)
    prefetch(memo, slot)
    prefetch(memo, slot + 2)
    for k, word in enumerate((slot, first, second, third)):
        put(keys, KEY_WORDS * to + k, word)


@helper
def _key(keys: Integers, at: int) -> tuple[int, int, int, int]:
    at *= KEY_WORDS
    return get(keys, at), get(keys, at + 1), get(keys, at + 2), get(keys, at + 3)


@helper
def recall(memo: Integers, keys: Integers, at: int) -> tuple[bool, int]:
    """Whether the n-gram is known, and if so its bucket. It takes no branch, as none could be foreseen."""
    slot, first, second, third = _key(keys, at)
    last = get(memo, slot + 2)
    differs = get(memo, slot) ^ first | get(memo, slot + 1) ^ second | (last ^ third) & (1 << _KEY_BITS) - 1
    return (differs == 0) & (third >> 32 == 0xFF), last >> _KEY_BITS & 0xFFFFFF


@helper
def remember(memo: Integers, keys: Integers, at: int, bucket: int) -> None:
    slot, first, second, third = _key(keys, at)
    put(memo, slot, first)
    put(memo, slot + 1, second)
    put(memo, slot + 2, third | bucket << _KEY_BITS)


LANES = 32
_W, _A, _E, _ROWS = 0, 64, 132, 200  # the first row of the schedule, and of the two histories
WORK_SIZE = _ROWS * LANES
_WORD = 0xFFFFFFFF

_PRIMES = list(islice((n for n in range(2, 400) if all(n % d for d in range(2, n))), 64))
_INITIAL = np.array([isqrt(prime << 64) & _WORD for prime in _PRIMES[:8]], np.uint32)
_ROUND = np.array([int(prime ** (1 / 3) * 2**32) & _WORD for prime in _PRIMES], np.uint32)
# The row of each word of the state, before the first round.
_STATE = np.array([_A + 3, _A + 2, _A + 1, _A, _E + 3, _E + 2, _E + 1, _E], np.int64)


@helper
def _narrow(value: int) -> int:
    """Numba widens all arithmetic to 64 bits; this shows LLVM that twice as many lanes fit a vector."""
    return np.uint32(value)  # type: ignore[return-value]


@helper
def _rotate(word: int, by: int) -> int:
    return _narrow(word >> by | word << 32 - by)


@helper
def _compress(work: UInt32s) -> None:
    for t in range(_W + 16, _W + 64):
        for at in range(t * LANES, (t + 1) * LANES):
            x, y = get(work, at - 15 * LANES), get(work, at - 2 * LANES)
            small0 = _rotate(x, 7) ^ _rotate(x, 18) ^ x >> 3
            small1 = _rotate(y, 17) ^ _rotate(y, 19) ^ y >> 10
            put(work, at, get(work, at - 16 * LANES) + small0 + get(work, at - 7 * LANES) + small1)
    for t in range(64):
        constant = get(_ROUND, t)
        for at in range(t * LANES, (t + 1) * LANES):
            i, j = at + _A * LANES, at + _E * LANES
            a, b, c = get(work, i + 3 * LANES), get(work, i + 2 * LANES), get(work, i + LANES)
            e, f, g = get(work, j + 3 * LANES), get(work, j + 2 * LANES), get(work, j + LANES)
            big0 = _rotate(a, 2) ^ _rotate(a, 13) ^ _rotate(a, 22)
            big1 = _rotate(e, 6) ^ _rotate(e, 11) ^ _rotate(e, 25)
            common = _narrow(get(work, j) + big1 + (e & f ^ ~e & g) + constant + get(work, at))
            put(work, i + 4 * LANES, common + big0 + (a & b ^ a & c ^ b & c))
            put(work, j + 4 * LANES, common + get(work, i))
    for word in range(8):
        for at in range(_STATE[word] * LANES, (_STATE[word] + 1) * LANES):
            put(work, at, get(work, at) + get(work, at + 64 * LANES))


@helper
def _last_block(size: int) -> int:
    return size + 8 >> 6


@helper
def _load_block(text: Bytes, start: int, size: int, block: int, work: UInt32s, lane: int) -> None:
    """Put one block of a padded message in a lane whose schedule is zero."""
    left = size - 64 * block
    for pair in range(min((left >> 3) + 1, 8)):
        chunk, used = load8(text, start + 64 * block + 8 * pair), left - 8 * pair
        if used < 8:
            chunk = chunk & ~(-1 << 8 * used) | 0x80 << 8 * used
        chunk = swap_bytes(chunk)
        put(work, 2 * pair * LANES + lane, chunk >> 32)
        put(work, (2 * pair + 1) * LANES + lane, chunk)
    if block == _last_block(size):
        put(work, 14 * LANES + lane, size >> 29)
        put(work, 15 * LANES + lane, size << 3)


def place_values(modulus: int) -> Integers:
    """What each word of a digest is worth, modulo a number of at most 2**24."""
    return np.array([pow(2, 32 * (7 - word), modulus) for word in range(8)], np.int64)


@helper
def digests_modulo(
    text: Bytes, starts: UInt32s, ends: UInt32s, modulus: int, values: Integers, work: UInt32s, out: UInt32s
) -> None:
    """For up to LANES stretches of `text`, the digest as a big-endian integer, modulo `modulus`."""
    for word in range(8):
        for lane in range(LANES):
            put(work, _STATE[word] * LANES + lane, get(_INITIAL, word))
    block = last = 0
    while block <= last:
        for at in range(16 * LANES):
            put(work, at, 0)
        for lane in range(len(out)):
            size = get(ends, lane) - get(starts, lane)
            last = max(last, _last_block(size))
            _load_block(text, get(starts, lane), size, block, work, lane)
        _compress(work)
        for lane in range(len(out)):
            if block == _last_block(get(ends, lane) - get(starts, lane)):
                total = 0
                for word in range(8):
                    total += get(work, _STATE[word] * LANES + lane) * values[word]
                put(out, lane, total % modulus)
        block += 1


_SIGMA, _FINAL_SIGMA, _DOTTED_I, _SMALL_I, _DOT_ABOVE, _SPACE = map(ord, "Σςİi\u0307 ")
_exception_leads = matcher("Σ".encode()[:1], "İ".encode()[:1])
_RUN = 64  # n-grams that are looked up together: a mask's worth
# The list has LANES items for each of: the start of an n-gram to hash, its end, its number, and its bucket.
_ENDS, _NUMBERS, _FOUND = LANES, 2 * LANES, 3 * LANES

Rule = tuple[int, int, Integers]  # the longest n-gram, the number of buckets, and its place values
Space = tuple[
    Integers, Integers, UInt32s, UInt32s
]  # the memo, a run's keys, the list, and SHA-256's work space


@helper
def _next_to_cased(data: Bytes, at: int, limit: int, step: int, casing: Bytes) -> bool:
    """Whether the first character from `at` towards `limit` that is not case-ignorable is cased."""
    while (limit - at) * step > 0:
        if get(data, at) & 0xC0 != 0x80:
            part = get(casing, utf8.decode(data, at)[0])
            if part != CASE_IGNORABLE:
                return part == CASED
        at += step
    return False


@helper
def _lower_exceptions(data: Bytes, start: int, stop: int, casing: Bytes, out: Bytes) -> int:
    """Copy a document, lowering the two characters for which `str.lower` is more than a look-up."""
    at, to = start, 0
    while at < stop:
        byte, plain = get(data, at), min(lowest_bit(_exception_leads(data, at)), stop - at)
        pair = (byte & 0x1F) << 6 | get(data, at + 1) & 0x3F if byte >> 5 == 0b110 and at + 1 < stop else 0
        if plain:
            copy64(data, at, out, to)
            at, to = at + plain, to + plain
        elif pair == _DOTTED_I:
            put(out, to, _SMALL_I)
            at, to = at + 2, to + 1 + utf8.encode(_DOT_ABOVE, out, to + 1)
        elif (
            pair == _SIGMA
            and _next_to_cased(data, at - 1, start - 1, -1, casing)
            and not _next_to_cased(data, at + 2, stop, 1, casing)
        ):
            at, to = at + 2, to + utf8.encode(_FINAL_SIGMA, out, to)
        else:
            put(out, to, byte)
            at, to = at + 1, to + 1
    return to


@helper
def _join(text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, out: Bytes) -> None:
    """Write the tokens one space apart and move their bounds there, so that an n-gram is a stretch."""
    to = 0
    for t in range(tokens):
        size = get(ends, t) - get(starts, t)
        for done in range(0, size, WIDTH):
            copy64(text, get(starts, t) + done, out, to + done)
        put(starts, t, to)
        put(ends, t, to + size)
        put(out, to + size, _SPACE)
        to += size + 1


@helper
def _hash_waiting(text: Bytes, waiting: int, rule: Rule, space: Space, buckets: UInt32s) -> None:
    (_, size, place_values), (memo, keys, listed, work) = rule, space
    found = listed[_FOUND : _FOUND + waiting]
    digests_modulo(text, listed, listed[_ENDS:], size, place_values, work, found)
    for lane in range(waiting):
        put(buckets, get(listed, _NUMBERS + lane), get(found, lane))
        put_key(memo, text, get(listed, lane), get(listed, _ENDS + lane) - get(listed, lane), keys, 0)
        remember(memo, keys, 0, get(found, lane))


@helper
def _bucket_ngrams(
    text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, rule: Rule, space: Space, buckets: UInt32s
) -> int:
    """Bucket the unigrams, then the bigrams, and so on. Those not in the memo wait for a lane of SHA-256."""
    memo, keys, listed, _ = space
    grams, waiting, longest = 0, 0, min(rule[0], tokens) - 1
    for extra in range(longest + 1):
        for first in range(0, tokens - extra, _RUN):
            unknown, run = 0, min(_RUN, tokens - extra - first)
            for k in range(run):
                start = get(starts, first + k)
                put_key(memo, text, start, get(ends, first + k + extra) - start, keys, k)
            for k in range(run):
                known, bucket = recall(memo, keys, k)
                put(buckets, grams + k, bucket)
                unknown |= (1 - known) << k
            last = extra == longest and first + run == tokens - extra
            while unknown or (last and waiting):
                if unknown:
                    k, unknown = lowest_bit(unknown), drop_lowest_bit(unknown)
                    put(listed, waiting, get(starts, first + k))
                    put(listed, _ENDS + waiting, get(ends, first + k + extra))
                    put(listed, _NUMBERS + waiting, grams + k)
                    waiting += 1
                if waiting == LANES or (last and not unknown):
                    _hash_waiting(text, waiting, rule, space, buckets)
                    waiting = 0
            grams += run
    return grams


def space_for(buckets: int) -> Space:
    listed, work = np.zeros(_FOUND + LANES, np.uint32), np.zeros(WORK_SIZE, np.uint32)
    return memo_for(buckets), np.zeros(KEY_WORDS * _RUN, np.int64), listed, work


@kernel
def extract(
    data: Bytes,
    offsets: Integers,
    characters: tuple[Table, Bytes],
    rule: Rule,
    scratch: tuple[Bytes, Bytes, UInt32s, UInt32s, UInt32s],
    space: Space,
    results: Results,
    lengths: Integers,
) -> None:
    """Tally each document of a batch, and put its number of tokens in `lengths`."""
    table, casing = characters
    text, other, starts, ends, buckets = scratch
    clock = 1
    for document in range(len(lengths)):
        stop = _lower_exceptions(data, offsets[document], offsets[document + 1], casing, other)
        tokens = tokenize(other, 0, stop, table, text, starts, ends)
        _join(text, starts, ends, tokens, other)
        grams = _bucket_ngrams(other, starts, ends, tokens, rule, space, buckets)
        clock = tally(buckets, grams, clock, document, results)
        lengths[document] = tokens
