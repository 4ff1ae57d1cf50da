"""Write dsir/features/unicode.txt from the Unicode database of the Python that runs this.

    python3.15 scripts/unicode_table.py > dsir/features/unicode.txt

The table is part of the `fast` features' definition: another one gives other buckets, and so would
need a new name for the features, or stored models would be scored wrongly.
"""

import sys
import textwrap
import unicodedata
from collections import defaultdict
from itertools import groupby

# The blocks of scripts that put no spaces between words.
UNSPACED = [
    (0x0E00, 0x0EFF),  # Thai, Lao
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x1950, 0x19DF),  # Tai Le, New Tai Lue
    (0x1A20, 0x1AAF),  # Tai Tham
    (0x1B00, 0x1B7F),  # Balinese
    (0x3000, 0x312F),  # ideographic marks, kana, Bopomofo
    (0x3190, 0x31FF),  # Kanbun, more Bopomofo and kana
    (0x3400, 0xA4CF),  # Han, Yi
    (0xA980, 0xA9FF),  # Javanese, Myanmar
    (0xAA60, 0xAADF),  # Myanmar, Tai Viet
    (0xF900, 0xFAFF),  # Han
    (0xFF66, 0xFF9F),  # half-width kana
    (0x11700, 0x1174F),  # Ahom
    (0x16FE0, 0x18DFF),  # Tangut, Khitan
    (0x1AFF0, 0x1B2FF),  # historic kana, Nushu
]
HAN_PLANES = (2, 3)
ZERO_WIDTH_SPACES = "\u200b\ufeff"


def lower(char):
    # Final sigma is folded so that no context is needed. U+0130 alone lowers to two characters.
    return "σ" if char == "ς" else char.lower()[0]


def kind(char):
    point, category = ord(char), unicodedata.category(char)
    if char.isspace() or char in ZERO_WIDTH_SPACES:
        return "space"
    if category[0] == "M" or category == "Cf":
        return "mark"
    if point >> 16 in HAN_PLANES:
        return "single"
    if not (char.isalnum() or char == "_"):
        return "punctuation"
    unspaced = category != "Nd" and any(first <= point <= last for first, last in UNSPACED)
    return "single" if unspaced else "word"


def main():
    entries = defaultdict(list)
    points = range(sys.maxunicode + 1)
    for name, run in groupby(points, lambda point: kind(lower(chr(point)))):
        members = list(run)
        if name != "punctuation":
            entries[name].append(f"{members[0]:X}:{members[-1]:X}")
    entries["lower"] = [f"{p:X}:{ord(lower(chr(p))):X}" for p in points if lower(chr(p)) != chr(p)]
    print(f"# Written by scripts/unicode_table.py from Unicode {unicodedata.unidata_version} (unicode.org).")
    print("# A kind lists first:last ranges, and the rest is punctuation; `lower` lists from:to pairs.")
    for name, items in entries.items():
        print(textwrap.fill(" ".join(items), 110, initial_indent=name + " ", subsequent_indent=name + " "))


if __name__ == "__main__":
    main()
