"""The kernel of the `reference` features: those of Xie et al. (2023), bit for bit."""

import numpy as np

from dsir.compiled import utf8
from dsir.compiled.jit import Bytes, Integers, Words, helper, kernel
from dsir.compiled.simd import WIDTH, copy64, drop_lowest_bit, get, lowest_bit, matcher, put
from dsir.features.characters import CASE_IGNORABLE, CASED, Table
from dsir.features.memo import KEY_WORDS, memo_for, put_key, recall, remember
from dsir.features.sha256 import LANES, WORK_SIZE, digests_modulo
from dsir.features.tally import Results, tally
from dsir.features.tokenizer import tokenize

_SIGMA, _FINAL_SIGMA, _DOTTED_I, _SMALL_I, _DOT_ABOVE, _SPACE = map(ord, "Σςİi\u0307 ")
_exception_leads = matcher("Σ".encode()[:1], "İ".encode()[:1])
_RUN = 64  # n-grams that are looked up together: a mask's worth
# The list has LANES items for each of: the start of an n-gram to hash, its end, its number, and its bucket.
_ENDS, _NUMBERS, _FOUND = LANES, 2 * LANES, 3 * LANES

Rule = tuple[int, int, Integers]  # the longest n-gram, the number of buckets, and its place values
Space = tuple[Integers, Integers, Words, Words]  # the memo, a run's keys, the list, and SHA-256's work space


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
def _join(text: Bytes, starts: Words, ends: Words, tokens: int, out: Bytes) -> None:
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
def _hash_waiting(text: Bytes, waiting: int, rule: Rule, space: Space, buckets: Words) -> None:
    (_, size, place_values), (memo, keys, listed, work) = rule, space
    found = listed[_FOUND : _FOUND + waiting]
    digests_modulo(text, listed, listed[_ENDS:], size, place_values, work, found)
    for lane in range(waiting):
        put(buckets, get(listed, _NUMBERS + lane), get(found, lane))
        put_key(memo, text, get(listed, lane), get(listed, _ENDS + lane) - get(listed, lane), keys, 0)
        remember(memo, keys, 0, get(found, lane))


@helper
def _bucket_ngrams(
    text: Bytes, starts: Words, ends: Words, tokens: int, rule: Rule, space: Space, buckets: Words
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
def walk(
    data: Bytes,
    offsets: Integers,
    characters: tuple[Table, Bytes],
    rule: Rule,
    scratch: tuple[Bytes, Bytes, Words, Words, Words],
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
