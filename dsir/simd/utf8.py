"""UTF-8 for kernels. Every function may look up to 64 bytes past the text that it is given."""

from dsir.simd.jit import Bytes, helper
from dsir.simd.vectors import WIDTH, first_bits, get, matcher, put

_LAST_CODE_POINT = 0x10FFFF

leads = matcher(b"\xc0\xff")  # the first bytes of characters outside ASCII
_non_ascii = matcher(b"\x80\xff")
_leads_of_3 = matcher(b"\xe0\xff")
_leads_of_4 = matcher(b"\xf0\xff")
_never_valid = matcher(b"\xc0\xc1", b"\xf5\xff")
_e0, _ed, _f0, _f4 = (matcher(bytes([lead])) for lead in (0xE0, 0xED, 0xF0, 0xF4))
_from_90 = matcher(b"\x90\xff")
_from_a0 = matcher(b"\xa0\xff")


@helper
def is_valid(data: Bytes, start: int, stop: int) -> bool:
    """Whether Python's strict decoder takes `data[start:stop]`, which must end in an ASCII byte."""
    owed = 0  # continuation bytes that the previous vector's last character still needs
    for at in range(start, stop, WIDTH):
        non_ascii = _non_ascii(data, at)
        if non_ascii | owed == 0:
            continue
        two = leads(data, at)  # where a character of two bytes or more begins
        three = _leads_of_3(data, at)
        four = _leads_of_4(data, at)
        wrong = (two << 1 | three << 2 | four << 3 | owed) ^ (non_ascii & ~two) | _never_valid(data, at)
        owed = two >> 63 & 1 | three >> 62 & 3 | four >> 61 & 7
        # Overlong forms, surrogates and values past U+10FFFF show in the second byte.
        upper = _from_90(data, at + 1)
        top = _from_a0(data, at + 1)
        wrong |= _e0(data, at) & ~top | _ed(data, at) & top | _f0(data, at) & ~upper | _f4(data, at) & upper
        if wrong & first_bits(min(stop - at, WIDTH)):
            return False
    return True


@helper
def decode(data: Bytes, at: int) -> tuple[int, int]:
    """Return the code point at `at` and its width. Garbage still gives a code point, safe to look up."""
    lead = get(data, at)
    if lead < 0x80:
        return lead, 1
    tail = get(data, at + 1) & 0x3F
    if lead < 0xE0:
        return (lead & 0x1F) << 6 | tail, 2
    tail = tail << 6 | get(data, at + 2) & 0x3F
    if lead < 0xF0:
        return (lead & 0x0F) << 12 | tail, 3
    return min((lead & 0x07) << 18 | tail << 6 | get(data, at + 3) & 0x3F, _LAST_CODE_POINT), 4


@helper
def encode(point: int, out: Bytes, to: int) -> int:
    """Write a code point at `out[to]`, and return its width."""
    if point < 0x80:
        put(out, to, point)
        return 1
    if point < 0x800:
        put(out, to, 0xC0 | point >> 6)
        put(out, to + 1, 0x80 | point & 0x3F)
        return 2
    width = 3 if point < 0x10000 else 4
    put(out, to, 0xE0 | point >> 12 if width == 3 else 0xF0 | point >> 18)
    put(out, to + 1, 0x80 | point >> 12 & 0x3F)
    put(out, to + width - 2, 0x80 | point >> 6 & 0x3F)
    put(out, to + width - 1, 0x80 | point & 0x3F)
    return width
