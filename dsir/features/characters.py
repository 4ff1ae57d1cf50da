"""Tables that give each code point its kind and its lower case.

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
