"""The tokenizer's kernel, which lower-cases a document and finds its tokens, 64 bytes at a time.

A token is a run of one kind of character, so its bounds are where the kind changes. ASCII is
classified by vector compares. Any other character's kind is looked up for its first byte, and
then spread over its other bytes, and over any combining marks after it, by arithmetic on the masks.

There are two look-up tables. A code point's *entry* is `(lower case - code point) << 3 | kind`, so a letter
that is already lower case has zero. The *prefix table* gives the kind from a character's first three bytes,
without decoding them, or says that the entry is needed.
"""

import re
import sys
import unicodedata
from functools import cache
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from dsir.simd import utf8
from dsir.simd.jit import Bytes, UInt32s, helper
from dsir.simd.vectors import (
    AHEAD,
    WIDTH,
    append_positions,
    copy64_lower,
    drop_lowest_bit,
    first_bits,
    get,
    load8,
    lowest_bit,
    matcher,
    prefetch,
    put,
    runs_from,
    swap_bytes,
)

CharacterTable = tuple[NDArray[np.int32], NDArray[np.uint8]]  # the entries, and the prefix table

# The kinds of character. A SINGLE is a token by itself; a combining MARK continues the token before it.
WORD, PUNCTUATION, SINGLE, SPACE, MARK = range(5)
KIND_BITS = 3
# What Python asks of a capital sigma's neighbours, to choose between its two lower cases.
UNCASED, CASED, CASE_IGNORABLE = range(3)

_KIND_MASK = (1 << KIND_BITS) - 1
_NEEDS_ENTRY = 1 << KIND_BITS  # for a character that has a lower case, or that three bytes leave open
_CODE_POINTS = sys.maxunicode + 1
_LAST_THREE_BYTES = -1 << WIDTH - 3  # a character that begins here may not fit in the vector

_letters = matcher(b"09", b"AZ", b"_", b"az", b"\x80\xff")
_spaces = matcher(b"\t\r", b"\x1c ")
_continuations = matcher(b"\x80\xbf")


@helper
def tokenize(
    data: Bytes, at: int, stop: int, table: CharacterTable, text: Bytes, starts: UInt32s, ends: UInt32s
) -> int:
    """Put `data[at:stop]` in `text`, lower-cased, with its tokens' bounds. Returns the number of tokens.

    Lower-casing can lengthen a character, so each output must hold twice the input, plus padding.
    """
    entries, prefixes = table
    to = started = ended = 0
    before = SPACE  # the kind of the byte before this vector
    while at < stop:
        read = written = min(stop - at, WIDTH)
        prefetch(data, at + AHEAD)
        copy64_lower(data, at, text, to)
        low = ~_letters(data, at)  # the mask of bit 0 of each byte's kind
        high = _spaces(data, at)  # and of bit 1
        singles = 0
        leads = utf8.leads(data, at) & first_bits(read)  # the first bytes of characters outside ASCII
        if leads:
            read = written = min(read, lowest_bit(leads & _LAST_THREE_BYTES))
            leads &= first_bits(read)
            tails = _continuations(data, at)
            lower, upper = _look_up_prefixes(data, at, leads, prefixes)
            undecided = upper >> 1 & leads
            while undecided:
                k = lowest_bit(undecided)
                undecided = drop_lowest_bit(undecided)
                point, width = utf8.decode(data, at + k)
                entry = entries[point]
                lower |= (entry & 3) << k
                upper |= (entry >> 2 & 1) << k
                if entry >> KIND_BITS:
                    new_width = utf8.encode(point + (entry >> KIND_BITS), text, to + k)
                    if new_width != width:  # all that follows has moved, so the vector ends here
                        read = k + width
                        written = k + new_width
                        undecided = 0
                        kept = first_bits(k + 1)
                        leads &= kept
                        low &= kept
                        high &= kept
                        tails |= ~kept
            low |= lower & leads
            high |= lower >> 1 & leads
            singles = high & ~low
            punctuation = low & ~high
            spaces = low & high
            spaces |= runs_from(spaces << 1, tails)
            tails |= upper & leads  # the combining marks
            low = spaces | punctuation | runs_from(punctuation << 1 | (before == PUNCTUATION), tails)
            high = spaces | singles | runs_from(singles << 1 | (before == SINGLE), tails)
        low_before = low << 1 | before & 1
        high_before = high << 1 | before >> 1
        changes = (low ^ low_before | high ^ high_before | singles) & first_bits(written)
        started = append_positions(changes & ~(low & high), to, starts, started)
        ended = append_positions(changes & ~(low_before & high_before), to, ends, ended)
        before = low >> written - 1 & 1 | (high >> written - 1 & 1) << 1
        at += read
        to += written
    put(ends, ended, to)
    return started


@helper
def _look_up_prefixes(data: Bytes, at: int, leads: int, prefixes: Bytes) -> tuple[int, int]:
    """Return two masks. For a character at k, their bits k and k + 1 hold its prefix's bits 0-1, and 2-3."""
    lower = upper = 0
    while leads:
        k = lowest_bit(leads)
        leads = drop_lowest_bit(leads)
        kind = get(prefixes, swap_bytes(load8(data, at + k)) >> 40 & 0x3F3F3F)
        lower |= (kind & 3) << k
        upper |= kind >> 2 << k
    return lower, upper


@helper
def kind_of(data: Bytes, at: int, table: CharacterTable) -> tuple[int, int]:
    """Return the kind of the character at `at`, and its width in bytes."""
    point, width = utf8.decode(data, at)
    return table[0][point] & _KIND_MASK, width


@cache
def frozen_table() -> CharacterTable:
    """Return the table of the `fast` features. It ships with dsir, so it is the same under any Python."""
    kinds = {"word": WORD, "single": SINGLE, "space": SPACE, "mark": MARK}
    table = np.full(_CODE_POINTS, PUNCTUATION, np.int32)
    for line in resources.files(__package__).joinpath("unicode.txt").read_text("ascii").splitlines():
        name, *pairs = line.split()
        if name == "#":
            continue
        for pair in pairs:
            first, second = (int(number, 16) for number in pair.split(":"))
            if name == "lower":
                table[first] |= (second - first) << KIND_BITS
            else:
                table[first : second + 1] = kinds[name]
    return _with_prefixes(table)


@cache
def python_tables() -> tuple[CharacterTable, NDArray[np.uint8]]:
    """Return the table of the `reference` features, and each code point's part in the final-sigma rule.

    The paper's package asks the running Python's `re` and `str.lower`, and so does this.
    """
    everything = "".join(map(chr, range(_CODE_POINTS)))
    table = np.full(_CODE_POINTS, PUNCTUATION, np.int32)
    for pattern, kind in ((r"\w+", WORD), (r"\s+", SPACE)):
        for run in re.finditer(pattern, everything):
            table[run.start() : run.end()] = kind
    casing = np.full(_CODE_POINTS, UNCASED, np.uint8)
    for char in everything:
        if unicodedata.category(char) in ("Cn", "Co"):
            continue
        if char.lower() != char:
            lower = ord(char.lower()[0])
            table[ord(char)] |= (lower - ord(char)) << KIND_BITS
        if f"A{char}Σ".lower()[-1] == "ς":
            casing[ord(char)] = CASED if f"{char}Σ".lower()[-1] == "ς" else CASE_IGNORABLE
    return _with_prefixes(table), casing


def _with_prefixes(entries: NDArray[np.int32]) -> CharacterTable:
    """Add the prefix table. Its index is the three bytes as one number, less the top two bits of each."""
    kinds = np.where(entries >> KIND_BITS, _NEEDS_ENTRY, entries).astype(np.uint8)
    rows = kinds.reshape(-1, 64)
    of_four_bytes = np.where(rows.min(axis=1) == rows.max(axis=1), rows[:, 0], _NEEDS_ENTRY).astype(np.uint8)
    packed = np.concatenate([kinds[:0x800].repeat(64), kinds[:0x10000], of_four_bytes])
    prefixes = np.zeros((64, 256, 256), np.uint8)
    prefixes[:, :64, :64] = np.pad(packed, (0, 64**3 - len(packed))).reshape(64, 64, 64)
    return entries, prefixes.ravel()
