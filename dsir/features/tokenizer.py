"""Lower-case a document and find its tokens, 64 bytes at a time.

A token is a run of one kind of character, so its bounds are where the kind changes. ASCII is
classified by vector compares. Any other character's kind is looked up for its first byte, and
then spread over its other bytes, and over any marks after it, by arithmetic on the masks.

Tables that give each code point its kind and its lower case.

An entry is `(lower - code point) << 3 | kind`, so a letter that is already lower case has zero.
A glance tells the same from the first three bytes of a character outside ASCII, as far as they can.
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

Table = tuple[NDArray[np.int32], NDArray[np.uint8]]  # entries and glances

# The tokenizer keeps bits 0 and 1 of each byte's kind in two masks. A SINGLE is a token by itself;
# a MARK continues the token before it.
WORD, PUNCTUATION, SINGLE, SPACE, MARK = range(5)
KIND_BITS = 3
LOOK_AGAIN = 1 << KIND_BITS  # the glance at a character that has a lower case, or that three bytes leave open
# What Python asks of a capital sigma's neighbours, to choose between its two lower cases.
UNCASED, CASED, CASE_IGNORABLE = range(3)

_POINTS = sys.maxunicode + 1


@cache
def frozen() -> Table:
    """The table of the `fast` features, which ships with dsir so that it is the same under any Python."""
    kinds = {"word": WORD, "single": SINGLE, "space": SPACE, "mark": MARK}
    table = np.full(_POINTS, PUNCTUATION, np.int32)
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
    return _with_glances(table)


@cache
def pythons() -> tuple[Table, NDArray[np.uint8]]:
    """The table of the `reference` features, and each code point's part in the final-sigma rule.

    The paper's package asks the running Python's `re` and `str.lower`, and so does this.
    """
    everything = "".join(map(chr, range(_POINTS)))
    table = np.full(_POINTS, PUNCTUATION, np.int32)
    for pattern, kind in ((r"\w+", WORD), (r"\s+", SPACE)):
        for run in re.finditer(pattern, everything):
            table[run.start() : run.end()] = kind
    casing = np.full(_POINTS, UNCASED, np.uint8)
    for char in everything:
        if unicodedata.category(char) in ("Cn", "Co"):
            continue
        if char.lower() != char:
            lower = ord(char.lower()[0])
            table[ord(char)] |= (lower - ord(char)) << KIND_BITS
        if f"A{char}Σ".lower()[-1] == "ς":
            casing[ord(char)] = CASED if f"{char}Σ".lower()[-1] == "ς" else CASE_IGNORABLE
    return _with_glances(table), casing


def _with_glances(entries: NDArray[np.int32]) -> Table:
    """Glances are indexed by the three bytes as one number, less the top two bits of each."""
    kinds = np.where(entries >> KIND_BITS, LOOK_AGAIN, entries).astype(np.uint8)
    rows = kinds.reshape(-1, 64)
    of_four_bytes = np.where(rows.min(axis=1) == rows.max(axis=1), rows[:, 0], LOOK_AGAIN).astype(np.uint8)
    packed = np.concatenate([kinds[:0x800].repeat(64), kinds[:0x10000], of_four_bytes])
    glances = np.zeros((64, 256, 256), np.uint8)
    glances[:, :64, :64] = np.pad(packed, (0, 64**3 - len(packed))).reshape(64, 64, 64)
    return entries, glances.ravel()


_letters = matcher(b"09", b"AZ", b"_", b"az", b"\x80\xff")
_spaces = matcher(b"\t\r", b"\x1c ")
_continuations = matcher(b"\x80\xbf")
_KIND = (1 << KIND_BITS) - 1
_TOO_LATE = -1 << WIDTH - 3  # a character that begins here may not fit in the vector


@helper
def kind_of(data: Bytes, at: int, table: Table) -> tuple[int, int]:
    """The kind of the character at `at`, and its width."""
    point, width = utf8.decode(data, at)
    return table[0][point] & _KIND, width


@helper
def _glance_at(data: Bytes, at: int, leads: int, glances: Bytes) -> tuple[int, int]:
    """Two masks. For a character at k, bits k and k + 1 are its glance's lower two bits, and its upper."""
    lower = upper = 0
    while leads:
        k, leads = lowest_bit(leads), drop_lowest_bit(leads)
        glance = get(glances, swap_bytes(load8(data, at + k)) >> 40 & 0x3F3F3F)
        lower, upper = lower | (glance & 3) << k, upper | glance >> 2 << k
    return lower, upper


@helper
def tokenize(
    data: Bytes, at: int, stop: int, table: Table, text: Bytes, starts: UInt32s, ends: UInt32s
) -> int:
    """Put `data[at:stop]` in `text`, lowered, with its tokens' bounds. Returns how many there are.

    Lowering can lengthen a character, so each output needs room for twice the input, plus padding.
    """
    entries, glances = table
    to = started = ended = 0
    before = SPACE  # the kind of the byte before this vector
    while at < stop:
        read = written = min(stop - at, WIDTH)
        prefetch(data, at + AHEAD)
        copy64_lower(data, at, text, to)
        low, high = ~_letters(data, at), _spaces(data, at)
        singles, leads = 0, utf8.leads(data, at) & first_bits(read)
        if leads:
            read = written = min(read, lowest_bit(leads & _TOO_LATE))
            leads, tails = leads & first_bits(read), _continuations(data, at)
            lower, upper = _glance_at(data, at, leads, glances)
            again = upper >> 1 & leads
            while again:
                k, again = lowest_bit(again), drop_lowest_bit(again)
                point, width = utf8.decode(data, at + k)
                entry = entries[point]
                lower, upper = lower | (entry & 3) << k, upper | (entry >> 2 & 1) << k
                if entry >> KIND_BITS:
                    lowered = utf8.encode(point + (entry >> KIND_BITS), text, to + k)
                    if lowered != width:  # all that follows has moved, so the vector ends here
                        read, written, again = k + width, k + lowered, 0
                        kept = first_bits(k + 1)
                        leads, low, high, tails = leads & kept, low & kept, high & kept, tails | ~kept
            low, high = low | lower & leads, high | lower >> 1 & leads
            singles, punctuation, spaces = high & ~low, low & ~high, low & high
            spaces |= runs_from(spaces << 1, tails)
            tails |= upper & leads  # the marks
            low = spaces | punctuation | runs_from(punctuation << 1 | (before == PUNCTUATION), tails)
            high = spaces | singles | runs_from(singles << 1 | (before == SINGLE), tails)
        low_before, high_before = low << 1 | before & 1, high << 1 | before >> 1
        changes = (low ^ low_before | high ^ high_before | singles) & first_bits(written)
        started = append_positions(changes & ~(low & high), to, starts, started)
        ended = append_positions(changes & ~(low_before & high_before), to, ends, ended)
        before = low >> written - 1 & 1 | (high >> written - 1 & 1) << 1
        at, to = at + read, to + written
    put(ends, ended, to)
    return started
