"""Users' text, made safe to show."""

_EXCERPT = 400


def plain(text: str) -> str:
    """Spell out control characters, so that text cannot command a terminal or turn a page's lines around."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def excerpt(text: str, most: int = _EXCERPT) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
