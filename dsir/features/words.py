"""Normalised words, and hashes of runs of them: which the searches for leaks and for copies compare.

A text is decomposed (NFKD) and case-folded. Apostrophes are removed, and so are accents and other combining
marks, but for the vowel signs of Indic scripts. A word is then a run of letters and digits, or one character
of a script that is written without spaces.

Lengths are measured in *widths*, so that every script needs about as much text for a match. A word has the
width 4, a Han character 2, and any other character of a script without spaces 1. A run of n words is the
shortest sequence whose width is 4n or more.

Stored models depend on these hashes.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsir.batch import PAD, Batch
from dsir.features import tokenizer
from dsir.features.hashing import STIR, hash_tokens
from dsir.simd import utf8
from dsir.simd.jit import Bytes, Integers, UInt32s, helper, kernel
from dsir.simd.vectors import (
    WIDTH,
    add,
    append_positions,
    copy64,
    copy64_lower,
    first_bits,
    get,
    lowest_bit,
    matcher,
    multiply,
    put,
)

WORD_WIDTH = 4
MAX_RUN_WORDS = 16
APOSTROPHES = "'`\u00b4\u02bc\u2018\u2019\u2032\uff07\uff40"

# A code point's entry is 0 if the character stays, and minus its width if it is a word by itself. Any other
# entry is `offset << 8 | size`, which says where the character's replacement is.
_Table = tuple[NDArray[np.int32], Bytes]
_Scratch = tuple[Bytes, UInt32s, UInt32s]  # a normalised text, and its words' starts and ends
# A character stays if its replacement would have more than this many times its bytes, or more words than
# bytes.
_MAX_GROWTH = 4
_PLANES_WITH_LETTERS = 0x30000
_INDIC = range(0x900, 0xE00)  # from Devanagari to Sinhala
_SPACE = ord(" ")
_APOSTROPHE, _BACKTICK = b"'`"
_POWERS = np.array([pow(STIR, k, 2**64) for k in range(MAX_RUN_WORDS * WORD_WIDTH + 1)], np.uint64).view(
    np.int64
)

_not_plain = matcher(b"'", b"`", b"\x80\xff")
_in_words = matcher(b"09", b"az", b"\x80\xff")


class Words(NamedTuple):
    """The words of a batch of texts. Text k has those from `bounds[k]` up to `bounds[k + 1]`."""

    bounds: Integers
    codes: UInt32s  # each word's hash
    widths: Bytes
    sizes: Bytes  # in bytes, up to 255
    has_unspaced: NDArray[np.bool_]  # for each text, whether any width is not WORD_WIDTH
    # For each text, the hashes of its first 0, 1, ... and all words. Any run's hash follows from two of them.
    prefixes: Integers

    @classmethod
    def of(cls, texts: Batch) -> "Words":
        """Split each text into its words."""
        capacity = len(texts.joined) + PAD
        words = cls(
            bounds=np.zeros(len(texts) + 1, np.int64),
            codes=np.empty(capacity, np.uint32),
            widths=np.empty(capacity, np.uint8),
            sizes=np.empty(capacity, np.uint8),
            has_unspaced=np.empty(len(texts), bool),
            prefixes=np.empty(capacity + len(texts), np.int64),
        )
        _split(texts.data, texts.offsets, _table(), _scratch_for(texts), words)
        count = words.bounds[-1]
        return words._replace(
            codes=words.codes[:count], widths=words.widths[:count], sizes=words.sizes[:count]
        )

    @property
    def counts(self) -> Integers:
        """Each text's number of words."""
        return np.diff(self.bounds)

    @property
    def whole_hashes(self) -> Integers:
        """The hash of all of each text's words. It is 0 for a text that has none."""
        hashes: Integers = self.prefixes[self.bounds[1:] + np.arange(len(self.bounds) - 1)]
        return hashes

    def runs(self, length: int) -> Integers:
        """Return the hash of the run of `length` words that begins at each word, or 0 where none fits."""
        hashes = np.zeros(len(self.codes), np.int64)
        _list_runs(self, length, hashes)
        return hashes


def quote(texts: Batch, firsts: Integers, stops: Integers) -> Batch:
    """Return each text from its word `firsts[k]` up to its word `stops[k]`, as it was written."""
    starts = np.empty(len(texts), np.int64)
    ends = np.empty(len(texts), np.int64)
    _locate(texts.data, texts.offsets, _table(), _scratch_for(texts), (firsts, stops), (starts, ends))
    return Batch.gather(texts.data, starts, ends - starts)


def _scratch_for(texts: Batch) -> _Scratch:
    size = _MAX_GROWTH * int(texts.sizes.max(initial=0)) + PAD
    return (
        np.empty(size, np.uint8),
        np.empty(size // 2 + PAD, np.uint32),
        np.empty(size // 2 + PAD, np.uint32),
    )


@cache
def _table() -> _Table:
    """Return each code point's entry, and the replacements end to end.

    Unicode never changes how a character decomposes or folds, so any Python that knows it gives the same.
    """
    kinds = tokenizer.frozen_table()[0] & (1 << tokenizer.KIND_BITS) - 1
    kinds[list(map(ord, APOSTROPHES))] = tokenizer.MARK
    kinds[[point for point in _INDIC if _is_vowel_sign(chr(point))]] = tokenizer.WORD
    kinds[ord("_")] = tokenizer.PUNCTUATION
    # The replacements begin with a space, of which a mark takes no bytes and punctuation takes one.
    entries = np.full(len(kinds), 1 << 8 | 1, np.int32)
    entries[kinds == tokenizer.MARK] = 1 << 8
    entries[kinds == tokenizer.WORD] = 0
    entries[kinds == tokenizer.SINGLE] = -1
    for han in (entries[0x3400:0xA4D0], entries[0x20000:0x40000]):
        han[han < 0] = -2

    @cache
    def spelled(character: str) -> str:
        entry = int(entries[ord(character)])
        if entry > 0:
            return " " * (entry & 0xFF)
        return f" {character} " if entry else character

    points = np.arange(0x80, _PLANES_WITH_LETTERS, dtype="<u4")
    points = points[(kinds[points] != tokenizer.MARK) & (points >> 11 != 0xD800 >> 11)]
    replacements = bytearray(b"  ")
    changed = {}
    for point, folded in _folded(points):
        replacement = "".join(map(spelled, folded)).encode()
        size = len(chr(point).encode())
        if len(replacement) <= _MAX_GROWTH * size and len(replacement.split()) <= size:
            changed[point] = len(replacements) << 8 | len(replacement)
            replacements += replacement
    entries[list(changed)] = list(changed.values())
    return entries, np.frombuffer(replacements + bytes(PAD), np.uint8)


def _is_vowel_sign(character: str) -> bool:
    return unicodedata.category(character) in ("Mn", "Mc") and not unicodedata.combining(character)


def _folded(points: UInt32s) -> list[tuple[int, str]]:
    """Return each code point that decomposing and case-folding change, with what it becomes."""
    separated = np.stack([points, np.zeros_like(points)], axis=1).tobytes().decode("utf-32-le")
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", separated).casefold())
    results = np.frombuffer(folded.encode("utf-32-le"), "<u4")
    ends = np.flatnonzero(results == 0)
    starts = np.append(0, ends[:-1] + 1)
    changed = (ends - starts != 1) | (results[starts] != points)
    bounds = zip(points[changed].tolist(), starts[changed].tolist(), ends[changed].tolist(), strict=True)
    return [(point, folded[start:end]) for point, start, end in bounds]


@helper
def hash_runs(words: Words, text: int, length: int, hashes: Integers, to: int) -> int:
    """Put the hashes of a text's runs of `length` words in `hashes`, from `to` on. Returns their number."""
    first = words.bounds[text]
    count = get(words.bounds, text + 1) - get(words.bounds, text)
    prefixes = words.prefixes
    base = first + text
    if not words.has_unspaced[text]:
        factor = -get(_POWERS, length)
        for k in range(count - length + 1):
            put(
                hashes,
                to + k,
                add(get(prefixes, base + k + length), multiply(get(prefixes, base + k), factor)),
            )
        return max(count - length + 1, 0)
    end = width = 0
    for k in range(count):
        while end < count and width < length * WORD_WIDTH:
            width += get(words.widths, first + end)
            end += 1
        if width < length * WORD_WIDTH:
            return k
        factor = -get(_POWERS, end - k)
        put(hashes, to + k, add(get(prefixes, base + end), multiply(get(prefixes, base + k), factor)))
        width -= get(words.widths, first + k)
    return count


@kernel
def _list_runs(words: Words, length: int, hashes: Integers) -> None:
    for text in range(len(words.bounds) - 1):
        hash_runs(words, text, length, hashes, words.bounds[text])


@kernel
def _split(data: Bytes, offsets: Integers, table: _Table, scratch: _Scratch, words: Words) -> None:
    text, starts, ends = scratch
    for item in range(len(offsets) - 1):
        _, size, has_unspaced = _normalize(data, offsets[item], offsets[item + 1], table, text, len(text))
        count = _find_words(text, size, starts, ends)
        first = words.bounds[item]
        words.bounds[item + 1] = first + count
        words.has_unspaced[item] = has_unspaced
        hash_tokens(text, starts, ends, count, 0, words.codes[first:])
        for k in range(count):
            put(words.widths, first + k, WORD_WIDTH)
            put(words.sizes, first + k, min(get(ends, k) - get(starts, k), 255))
        for k in range(count if has_unspaced else 0):
            entry = table[0][utf8.decode(text, get(starts, k))[0]]
            if entry < 0:
                put(words.widths, first + k, -entry)
        prefix = 0
        put(words.prefixes, first + item, prefix)
        for k in range(count):
            prefix = multiply(add(prefix, get(words.codes, first + k)), STIR)
            put(words.prefixes, first + item + k + 1, prefix)


@kernel
def _locate(
    data: Bytes,
    offsets: Integers,
    table: _Table,
    scratch: _Scratch,
    word_ranges: tuple[Integers, Integers],
    byte_ranges: tuple[Integers, Integers],
) -> None:
    text, starts, ends = scratch
    for item in range(len(offsets) - 1):
        at = offsets[item]
        stop = offsets[item + 1]
        count = _find_words(text, _normalize(data, at, stop, table, text, len(text))[1], starts, ends)
        # From the separator before the first word, since one character may have given both.
        before = get(starts, word_ranges[0][item]) - 1 if count else 0
        after = get(ends, word_ranges[1][item] - 1) if count else 0
        byte_ranges[0][item] = _normalize(data, at, stop, table, text, before)[0]
        byte_ranges[1][item] = _normalize(data, at, stop, table, text, after)[0]


@helper
def _normalize(
    data: Bytes, at: int, stop: int, table: _Table, text: Bytes, limit: int
) -> tuple[int, int, bool]:
    """Put `data[at:stop]` in `text`, normalised, until that has `limit` bytes. ASCII punctuation stays.

    Returns where reading ended, the size of `text`, and whether it may have a script without spaces.
    """
    entries, replacements = table
    to = 0
    has_unspaced = False
    while at < stop and to < limit:
        copy64_lower(data, at, text, to)
        plain = min(lowest_bit(_not_plain(data, at)), stop - at, limit - to)
        at += plain
        to += plain
        while at < stop and to < limit:
            point, size = utf8.decode(data, at)
            if point < 0x80 and point != _APOSTROPHE and point != _BACKTICK:
                break
            entry = entries[point]
            if entry == 0:
                copy64(data, at, text, to)
                to += size
            elif entry < 0:
                put(text, to, _SPACE)
                copy64(data, at, text, to + 1)
                put(text, to + size + 1, _SPACE)
                to += size + 2
                has_unspaced = True
            else:
                copy64(replacements, entry >> 8, text, to)
                to += entry & 0xFF
                has_unspaced |= entry & 0xFF >= 5  # the least that holds such a character and its spaces
            at += size
    return at, to, has_unspaced


@helper
def _find_words(text: Bytes, size: int, starts: UInt32s, ends: UInt32s) -> int:
    """Put the bounds of a normalised text's words in `starts` and `ends`, and return their number."""
    started = ended = carry = 0
    for at in range(0, size, WIDTH):
        inside = _in_words(text, at) & first_bits(min(size - at, WIDTH))
        before = inside << 1 | carry
        started = append_positions(inside & ~before, at, starts, started)
        ended = append_positions(before & ~inside, at, ends, ended)
        carry = inside >> WIDTH - 1 & 1
    put(ends, ended, size)
    return started
