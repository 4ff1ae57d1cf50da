"""Lower-case a document and find its tokens, 64 bytes at a time.

A token is a run of one kind of character, so its bounds are where the kind changes. ASCII is
classified by vector compares. All other bytes start out as lower-case letters, and each character
that the table knows better is then corrected in the masks.
"""

from dsir.compiled import utf8
from dsir.compiled.jit import Bytes, Words, helper
from dsir.compiled.simd import (
    WIDTH,
    append_positions,
    copy64_lower,
    drop_lowest_bit,
    first_bits,
    lowest_bit,
    matcher,
    put,
)
from dsir.features.characters import KIND_BITS, MARK, SINGLE, SPACE, WORD, Table

_letters = matcher(b"09", b"AZ", b"_", b"az", b"\x80\xff")
_spaces = matcher(b"\t\r", b"\x1c ")


@helper
def _kind_at(low: int, high: int, at: int) -> int:
    return low >> at & 1 | (high >> at & 1) << 1


@helper
def kind_of(data: Bytes, at: int, table: Table) -> tuple[int, int]:
    """The kind of the character at `at`, and its width."""
    point, width = utf8.decode(data, at)
    return table[point] & (1 << KIND_BITS) - 1, width


@helper
def tokenize(data: Bytes, at: int, stop: int, table: Table, text: Bytes, starts: Words, ends: Words) -> int:
    """Put `data[at:stop]` in `text`, lowered, with its tokens' bounds. Returns how many there are.

    Lowering can lengthen a character, so each output needs room for twice the input, plus padding.
    """
    to = started = ended = 0
    before = SPACE  # the kind of the byte before this vector
    while at < stop:
        read = written = min(stop - at, WIDTH)
        copy64_lower(data, at, text, to)
        low, high = ~_letters(data, at), _spaces(data, at)
        singles = 0
        leads = utf8.leads(data, at) & first_bits(read)
        while leads:
            k = lowest_bit(leads)
            leads = drop_lowest_bit(leads)
            if k > WIDTH - 4:  # it may not fit, so the next vector starts with it
                read = written = k
                break
            point, width = utf8.decode(data, at + k)
            entry = table[point]
            if entry == WORD:
                continue
            if entry >> KIND_BITS:
                lowered = utf8.encode(point + (entry >> KIND_BITS), text, to + k)
                if lowered != width:  # all that follows has moved, so the vector ends here
                    read, written, width, leads = k + width, k + lowered, lowered, 0
            kind = entry & (1 << KIND_BITS) - 1
            singles |= (kind == SINGLE) << k
            if kind == MARK:
                kind = _kind_at(low, high, k - 1) if k else before
                kind = WORD if kind == SPACE else kind
            bits = first_bits(width) << k
            low = low & ~bits | bits & -(kind & 1)
            high = high & ~bits | bits & -(kind >> 1)
        low_before, high_before = low << 1 | before & 1, high << 1 | before >> 1
        changes = (low ^ low_before | high ^ high_before | singles) & first_bits(written)
        started = append_positions(changes & ~(low & high), to, starts, started)
        ended = append_positions(changes & ~(low_before & high_before), to, ends, ended)
        before = _kind_at(low, high, written - 1)
        at, to = at + read, to + written
    put(ends, ended, to)
    return started
