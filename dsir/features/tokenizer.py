"""Lower-case a document and find its tokens, 64 bytes at a time.

A token is a run of one kind of character, so its bounds are where the kind changes. ASCII is
classified by vector compares. Any other character's kind is looked up for its first byte, and
then spread over its other bytes, and over any marks after it, by arithmetic on the masks.
"""

from dsir.compiled import utf8
from dsir.compiled.jit import Bytes, Words, helper
from dsir.compiled.packing import append_positions
from dsir.compiled.simd import (
    AHEAD,
    WIDTH,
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
from dsir.features.characters import KIND_BITS, PUNCTUATION, SINGLE, SPACE, Table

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
def tokenize(data: Bytes, at: int, stop: int, table: Table, text: Bytes, starts: Words, ends: Words) -> int:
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
