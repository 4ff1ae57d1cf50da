"""Users' text, made safe to show."""

import re

_EXCERPT = 400
# Controls but for tab and newline, line separators, what overrides the direction of text, and surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out control characters, so that text cannot command a terminal or turn a page's lines around."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(text: str, most: int = _EXCERPT) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
