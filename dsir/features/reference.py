"""The kernel of the `reference` features: those of Xie et al. (2023), bit for bit."""

from dsir.compiled import utf8
from dsir.compiled.jit import Bytes, Integers, Words, helper, kernel
from dsir.compiled.simd import WIDTH, copy64, get, put
from dsir.features.characters import CASE_IGNORABLE, CASED, Table
from dsir.features.sha256 import LANES, digests_modulo
from dsir.features.tally import Results, tally
from dsir.features.tokenizer import tokenize

_SIGMA, _FINAL_SIGMA, _DOTTED_I, _SMALL_I, _DOT_ABOVE, _SPACE = map(ord, "Σςİi\u0307 ")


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
        byte = get(data, at)
        pair = (byte & 0x1F) << 6 | get(data, at + 1) & 0x3F if byte >> 5 == 0b110 and at + 1 < stop else 0
        if pair == _DOTTED_I:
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


@kernel
def walk(
    data: Bytes,
    offsets: Integers,
    characters: tuple[Table, Bytes],
    ngrams: int,
    size: int,
    place_values: Integers,
    scratch: tuple[Bytes, Bytes, Words, Words, Words, Words],
    results: Results,
    lengths: Integers,
) -> None:
    """Tally each document of a batch, and put its number of tokens in `lengths`."""
    table, casing = characters
    text, other, starts, ends, buckets, work = scratch
    clock = 1
    for document in range(len(lengths)):
        stop = _lower_exceptions(data, offsets[document], offsets[document + 1], casing, other)
        tokens = tokenize(other, 0, stop, table, text, starts, ends)
        _join(text, starts, ends, tokens, other)
        grams = 0
        for extra in range(min(ngrams, tokens)):
            for t in range(0, tokens - extra, LANES):
                out = buckets[grams : grams + min(LANES, tokens - extra - t)]
                digests_modulo(other, starts[t:], ends[t + extra :], size, place_values, work, out)
                grams += len(out)
        tally(buckets, grams, clock, document, results)
        clock += grams
        lengths[document] = tokens
