"""The kernel of the `reference` features: those of Xie et al. (2023), bit for bit.

An n-gram's bucket is its SHA-256 digest modulo the number of buckets. Two things make that fast:

- A memo holds the buckets of recent n-grams, so that most need no SHA-256. A slot is three words: an n-gram's
  bytes, padded with 0xFF, and in the last three bytes its bucket. UTF-8 never has 0xFF, so a slot that
  matches is that very n-gram. The latest n-gram takes the slot.
- The other n-grams are queued, and SHA-256 (FIPS 180-4) hashes many at once, one in each vector lane. Its
  `work` array has a row for each 32-bit word and a column for each lane. Of the standard's eight working
  variables only `a` and `e` are computed: the others are those two in earlier rounds.
"""

import threading
from functools import lru_cache
from itertools import islice
from math import isqrt
from typing import NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.features.hashing import START, STIR
from dsir.features.tally import TallyBuffers, tally
from dsir.features.tokenizer import CASE_IGNORABLE, CASED, CharacterTable, python_tables, tokenize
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

_SIGMA, _FINAL_SIGMA, _DOTTED_I, _SMALL_I, _DOT_ABOVE, _SPACE = map(ord, "Σςİi\u0307 ")
_exception_leads = matcher("Σ".encode()[:1], "İ".encode()[:1])

_SLOTS = 1 << 18
_RUN = 64  # n-grams that are looked up together: one for each bit of a mask
_KEY_WORDS = 4  # the index of the slot, and the three words
_KEY_BITS = 40  # of the last word
_MAX_KEY_BYTES = 20  # a key matches only if its 21st byte is padding, which that of an unused slot is not
_PADDING = np.frombuffer(b"".join(bytes(n).ljust(24, b"\xff") for n in range(_MAX_KEY_BYTES + 2)), np.int64)
_THREAD = threading.local()

_LANES = 32
# The queue has four sections of _LANES items: the n-grams' starts, ends, indices in the document and buckets.
_ENDS, _INDICES, _BUCKETS, _QUEUE_SIZE = range(_LANES, 5 * _LANES, _LANES)
_A = 64  # the row of `work` where the history of `a` begins, after the message schedule
_E = 132  # the same for `e`
_WORK_ROWS = 200
# The row of each word of the state, before the first round.
_STATE = np.array([_A + 3, _A + 2, _A + 1, _A, _E + 3, _E + 2, _E + 1, _E], np.int64)
_PRIMES = list(islice((n for n in range(2, 400) if all(n % d for d in range(2, n))), 64))
_INITIAL_STATE = np.array([isqrt(prime << 64) & 0xFFFFFFFF for prime in _PRIMES[:8]], np.uint32)
_ROUND_CONSTANTS = np.array([int(prime ** (1 / 3) * 2**32) & 0xFFFFFFFF for prime in _PRIMES], np.uint32)


class _Hasher(NamedTuple):
    """The settings and buffers with which n-grams become buckets."""

    ngrams: int
    n_buckets: int
    word_values: Integers  # what each word of a digest is worth, modulo `n_buckets` (at most 2**24)
    memo: Integers
    keys: Integers  # of the run of n-grams that is being looked up
    queue: UInt32s
    work: UInt32s


def extract(
    batch: Batch,
    ngrams: int,
    n_buckets: int,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    buckets: UInt32s,
    buffers: TallyBuffers,
    lengths: Integers,
) -> None:
    """Tally each document of a batch into `buffers`, and put its number of tokens in `lengths`."""
    if not hasattr(_THREAD, "memo_for"):  # a thread keeps two, since the report counts with other buckets
        _THREAD.memo_for = lru_cache(2)(lambda _: np.zeros(3 * _SLOTS, np.int64))
    hasher = _Hasher(
        ngrams,
        n_buckets,
        word_values=np.array([pow(2, 32 * (7 - word), n_buckets) for word in range(8)], np.int64),
        memo=_THREAD.memo_for(n_buckets),
        keys=np.zeros(_KEY_WORDS * _RUN, np.int64),
        queue=np.zeros(_QUEUE_SIZE, np.uint32),
        work=np.zeros(_WORK_ROWS * _LANES, np.uint32),
    )
    copy = np.empty(2 * len(scratch[0]), np.uint8)
    _extract(batch.data, batch.offsets, python_tables(), hasher, scratch, copy, buckets, buffers, lengths)


@kernel
def _extract(
    data: Bytes,
    offsets: Integers,
    tables: tuple[CharacterTable, Bytes],
    hasher: _Hasher,
    scratch: tuple[Bytes, UInt32s, UInt32s, UInt32s],
    copy: Bytes,
    buckets: UInt32s,
    buffers: TallyBuffers,
    lengths: Integers,
) -> None:
    table, casing = tables
    text, starts, ends, _ = scratch
    clock = 1
    for document in range(len(lengths)):
        stop = _lower_exceptions(data, offsets[document], offsets[document + 1], casing, copy)
        tokens = tokenize(copy, 0, stop, table, text, starts, ends)
        _join_tokens(text, starts, ends, tokens, copy)
        count = _bucket_ngrams(copy, starts, ends, tokens, hasher, buckets)
        clock = tally(buckets, count, clock, document, buffers)
        lengths[document] = tokens


@helper
def _lower_exceptions(data: Bytes, start: int, stop: int, casing: Bytes, out: Bytes) -> int:
    """Copy a document, lowering Σ and İ, for which `str.lower` is more than a look-up. Returns its size."""
    at = start
    to = 0
    while at < stop:
        byte = get(data, at)
        plain = min(lowest_bit(_exception_leads(data, at)), stop - at)
        point = (byte & 0x1F) << 6 | get(data, at + 1) & 0x3F if byte >> 5 == 0b110 and at + 1 < stop else 0
        if plain:
            copy64(data, at, out, to)
            at += plain
            to += plain
        elif point == _DOTTED_I:
            put(out, to, _SMALL_I)
            at += 2
            to = to + 1 + utf8.encode(_DOT_ABOVE, out, to + 1)
        elif (
            point == _SIGMA
            and _next_to_cased(data, at - 1, start - 1, -1, casing)
            and not _next_to_cased(data, at + 2, stop, 1, casing)
        ):
            at += 2
            to += utf8.encode(_FINAL_SIGMA, out, to)
        else:
            put(out, to, byte)
            at += 1
            to += 1
    return to


@helper
def _next_to_cased(data: Bytes, at: int, limit: int, step: int, casing: Bytes) -> bool:
    """Whether the first character from `at` towards `limit` that is not case-ignorable is cased."""
    while (limit - at) * step > 0:
        if get(data, at) & 0xC0 != 0x80:
            case = get(casing, utf8.decode(data, at)[0])
            if case != CASE_IGNORABLE:
                return case == CASED
        at += step
    return False


@helper
def _join_tokens(text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, out: Bytes) -> None:
    """Copy the tokens to `out`, one space apart, and update their bounds. An n-gram is then a byte range."""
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
def _bucket_ngrams(
    text: Bytes, starts: UInt32s, ends: UInt32s, tokens: int, hasher: _Hasher, buckets: UInt32s
) -> int:
    """Bucket the unigrams, then the bigrams, and so on, and return how many n-grams there are."""
    count = queued = 0
    max_extra = min(hasher.ngrams, tokens) - 1
    for extra in range(max_extra + 1):
        for first in range(0, tokens - extra, _RUN):
            misses = 0  # a mask of the n-grams that are not in the memo
            run = min(_RUN, tokens - extra - first)
            for k in range(run):
                start = get(starts, first + k)
                _put_key(hasher.memo, text, start, get(ends, first + k + extra) - start, hasher.keys, k)
            for k in range(run):
                known, bucket = _recall(hasher.memo, hasher.keys, k)
                put(buckets, count + k, bucket)
                misses |= (1 - known) << k
            is_last_run = extra == max_extra and first + run == tokens - extra
            while misses or (is_last_run and queued):
                if misses:
                    k = lowest_bit(misses)
                    misses = drop_lowest_bit(misses)
                    put(hasher.queue, queued, get(starts, first + k))
                    put(hasher.queue, _ENDS + queued, get(ends, first + k + extra))
                    put(hasher.queue, _INDICES + queued, count + k)
                    queued += 1
                if queued == _LANES or (is_last_run and not misses):
                    _hash_queued(text, queued, hasher, buckets)
                    queued = 0
            count += run
    return count


@helper
def _hash_queued(text: Bytes, queued: int, hasher: _Hasher, buckets: UInt32s) -> None:
    """Hash the queued n-grams, and put their buckets in `buckets` and in the memo."""
    _, n_buckets, word_values, memo, keys, queue, work = hasher
    hashed = queue[_BUCKETS : _BUCKETS + queued]
    _sha256_modulo(text, queue, queue[_ENDS:], n_buckets, word_values, work, hashed)
    for lane in range(queued):
        put(buckets, get(queue, _INDICES + lane), get(hashed, lane))
        _put_key(memo, text, get(queue, lane), get(queue, _ENDS + lane) - get(queue, lane), keys, 0)
        _remember(memo, keys, 0, get(hashed, lane))


@helper
def _put_key(memo: Integers, text: Bytes, at: int, size: int, keys: Integers, index: int) -> None:
    """Write the key of the n-gram of `size` bytes at `at`, and start fetching its slot."""
    row = 3 * min(size, _MAX_KEY_BYTES + 1)
    first = load8(text, at) | get(_PADDING, row)
    second = load8(text, at + 8) | get(_PADDING, row + 1)
    third = (load8(text, at + 16) | get(_PADDING, row + 2)) & (1 << _KEY_BITS) - 1
    mixed = fold_multiply(first ^ STIR, second ^ third ^ START) >> 32 & 0xFFFFFFFF
    slot = 3 * (mixed * (len(memo) // 3) >> 32)
    prefetch(memo, slot)
    prefetch(memo, slot + 2)
    for k, word in enumerate((slot, first, second, third)):
        put(keys, _KEY_WORDS * index + k, word)


@helper
def _get_key(keys: Integers, index: int) -> tuple[int, int, int, int]:
    at = index * _KEY_WORDS
    return get(keys, at), get(keys, at + 1), get(keys, at + 2), get(keys, at + 3)


@helper
def _recall(memo: Integers, keys: Integers, index: int) -> tuple[bool, int]:
    """Return whether a key is in the memo, and if so its bucket. A branch here could not be predicted."""
    slot, first, second, third = _get_key(keys, index)
    last = get(memo, slot + 2)
    differs = get(memo, slot) ^ first | get(memo, slot + 1) ^ second | (last ^ third) & (1 << _KEY_BITS) - 1
    return (differs == 0) & (third >> 32 == 0xFF), last >> _KEY_BITS & 0xFFFFFF


@helper
def _remember(memo: Integers, keys: Integers, index: int, bucket: int) -> None:
    slot, first, second, third = _get_key(keys, index)
    put(memo, slot, first)
    put(memo, slot + 1, second)
    put(memo, slot + 2, third | bucket << _KEY_BITS)


@helper
def _sha256_modulo(
    text: Bytes, starts: UInt32s, ends: UInt32s, modulus: int, values: Integers, work: UInt32s, out: UInt32s
) -> None:
    """Hash up to _LANES byte ranges of `text`. `out` gets the digests, big-endian and modulo `modulus`."""
    for word in range(8):
        for lane in range(_LANES):
            put(work, _STATE[word] * _LANES + lane, get(_INITIAL_STATE, word))
    block = last = 0
    while block <= last:
        for at in range(16 * _LANES):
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
                    total += get(work, _STATE[word] * _LANES + lane) * values[word]
                put(out, lane, total % modulus)
        block += 1


@helper
def _last_block(size: int) -> int:
    return size + 8 >> 6


@helper
def _load_block(text: Bytes, start: int, size: int, block: int, work: UInt32s, lane: int) -> None:
    """Put one block of a padded message in a lane whose schedule is zero."""
    left = size - 64 * block
    for pair in range(min((left >> 3) + 1, 8)):
        chunk = load8(text, start + 64 * block + 8 * pair)
        used = left - 8 * pair
        if used < 8:
            chunk = chunk & ~(-1 << 8 * used) | 0x80 << 8 * used
        chunk = swap_bytes(chunk)
        put(work, 2 * pair * _LANES + lane, chunk >> 32)
        put(work, (2 * pair + 1) * _LANES + lane, chunk)
    if block == _last_block(size):
        put(work, 14 * _LANES + lane, size >> 29)
        put(work, 15 * _LANES + lane, size << 3)


@helper
def _compress(work: UInt32s) -> None:
    """Apply SHA-256's compression function to every lane. The one-letter names are the standard's."""
    for t in range(16, 64):
        for at in range(t * _LANES, (t + 1) * _LANES):
            x = get(work, at - 15 * _LANES)
            y = get(work, at - 2 * _LANES)
            small0 = _rotate(x, 7) ^ _rotate(x, 18) ^ x >> 3
            small1 = _rotate(y, 17) ^ _rotate(y, 19) ^ y >> 10
            put(work, at, get(work, at - 16 * _LANES) + small0 + get(work, at - 7 * _LANES) + small1)
    for t in range(64):
        constant = get(_ROUND_CONSTANTS, t)
        for at in range(t * _LANES, (t + 1) * _LANES):
            at_d = at + _A * _LANES
            at_h = at + _E * _LANES
            a, b, c = _next_three_rows(work, at_d)
            e, f, g = _next_three_rows(work, at_h)
            big0 = _rotate(a, 2) ^ _rotate(a, 13) ^ _rotate(a, 22)
            big1 = _rotate(e, 6) ^ _rotate(e, 11) ^ _rotate(e, 25)
            common = _narrow(get(work, at_h) + big1 + (e & f ^ ~e & g) + constant + get(work, at))
            put(work, at_d + 4 * _LANES, common + big0 + (a & b ^ a & c ^ b & c))
            put(work, at_h + 4 * _LANES, common + get(work, at_d))
    for word in range(8):
        for at in range(_STATE[word] * _LANES, (_STATE[word] + 1) * _LANES):
            put(work, at, get(work, at) + get(work, at + 64 * _LANES))


@helper
def _next_three_rows(work: UInt32s, at: int) -> tuple[int, int, int]:
    return get(work, at + 3 * _LANES), get(work, at + 2 * _LANES), get(work, at + _LANES)


@helper
def _rotate(word: int, by: int) -> int:
    return _narrow(word >> by | word << 32 - by)


@helper
def _narrow(value: int) -> int:
    """Numba widens all arithmetic to 64 bits; this shows LLVM that twice as many lanes fit a vector."""
    return np.uint32(value)  # type: ignore[return-value]
