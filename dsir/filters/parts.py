"""The passages of an example, as text: the parts of it that give it away, and their other spellings."""

import re
from collections.abc import Iterator

from dsir.io.records import BETWEEN_STRINGS

# The kinds of passage. A PART is a field or a line, which may be a question or may be a heading.
WHOLE, QUESTION, PART = range(3)

# A longer field is a document, which does not begin with a question.
_MAX_QUESTION_CHARS = 4000
_MAX_FIRST_LINE_CHARS = 2000
# A first line may be a question if it is this much of the text. A long line need be less of it.
_MIN_FIRST_LINE_SHARE = 1 / 3
_MIN_LONG_LINE_SHARE = 0.15
_LONG_LINE_CHARS = 70
_MAX_CHARS_AFTER_QUESTION = 600  # of its choices and its answer, if it comes after a text to read
_MAX_RESPELLED_CHARS = 1000
_LABEL = re.compile(r"\s*\w+:\s")  # as in "Question: "
# Each pattern below begins with its rarest character, which lets a search skip the others.
# Punctuation between two letters or digits, as in "x-ray" and "1,000".
_INSIDE_WORD = re.compile(r"[!-&(-/:-@\[-^{-~\u00d7\u2010-\u2015\u2212](?<=\w.)[^\w\s]*(?=\w)")
# A question mark of any script, but not that of "a.php?id=1" or "<?xml".
_QUESTION_MARK = re.compile(r"""[?\uff1f\u061f](?:(?<![ -~]\?)|(?![!#-&(*-\\^`-~]))""")


def other_passages(example: str) -> Iterator[tuple[str, int]]:
    """Yield the text and the kind of each passage of an example, but for the example as it is."""
    parts = list(_parts_of(example))
    yield from parts
    if not _INSIDE_WORD.search(example):
        return
    # Punctuation divides words, so a row that has "x-ray" as "xray" needs a passage of its own.
    for text, kind in [(example, WHOLE), *parts]:
        if len(text) <= _MAX_RESPELLED_CHARS and _INSIDE_WORD.search(text):
            yield _INSIDE_WORD.sub("", text), kind


def _parts_of(example: str) -> Iterator[tuple[str, int]]:
    fields = example.split(BETWEEN_STRINGS)
    for field in fields:
        if len(fields) > 1:
            yield _without_label(field), PART
        ends = [mark.end() for mark in _QUESTION_MARK.finditer(field)]
        if ends and len(field) <= _MAX_QUESTION_CHARS:
            for end in sorted({ends[0], ends[-1]}):
                yield _without_label(field[:end]), QUESTION
        if ends and len(field) - ends[-1] <= _MAX_CHARS_AFTER_QUESTION:
            _, newline, question_line = field[: ends[-1]].rpartition("\n")
            if newline:
                yield _without_label(question_line), PART
        first_line, _, rest = field.partition("\n")
        is_prose = rest.startswith("\n") and "\n\n" in rest.strip()  # three paragraphs or more
        if len(field) <= _MAX_FIRST_LINE_CHARS and not is_prose:
            before_colon = first_line.rpartition(": ")[0]
            for part in (first_line, before_colon):
                share = _MIN_LONG_LINE_SHARE if len(part) >= _LONG_LINE_CHARS else _MIN_FIRST_LINE_SHARE
                if share * len(field) <= len(part) < len(field):
                    yield _without_label(part), PART


def _without_label(text: str) -> str:
    label = _LABEL.match(text)
    return text[label.end() :] if label else text
