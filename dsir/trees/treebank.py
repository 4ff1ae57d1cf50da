"""CoNLL-U files. The `conllu` package reads a line at a time, since whole it would drop some comments."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from xopen import xopen

from dsir.errors import DsirError, needs_extra, plain_os_errors
from dsir.options import one_of
from dsir.trees.sentence import Flaw, Sentence, check_tree

try:
    from conllu.exceptions import ParseException
    from conllu.parser import parse_id_value, parse_line
except ImportError:
    parse_line = None  # type: ignore[assignment]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc", "more")
_AS_TEXT = {"more": lambda *_: None}  # in place of the package's parsers, which would respell some columns
_COLUMNS = "# global.columns"
_MOST_WARNINGS = 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Block:
    """A sentence's lines. Comments, multiword tokens and empty nodes are text, and a word is its columns."""

    lines: list[str | dict[str, str]]
    sentence: Sentence | None  # None for comments alone

    def __len__(self) -> int:
        return len(self.lines)

    def text(self, parsed: Sentence | None) -> str:
        """With the heads and labels of the parse."""
        arcs = zip(parsed.heads or (), parsed.column("labels"), strict=True) if parsed else iter(())
        lines = []
        for line in self.lines:
            if not isinstance(line, str):
                head, label = next(arcs)
                line = "\t".join((line | {"head": str(head), "deprel": label}).values())
            lines.append(line)
        return "\n".join(lines) + ("\n\n" if parsed else "\n")


class _BadLine(Exception):
    def __init__(self, number: int, problem: object) -> None:
        super().__init__(f"line {number}: {problem}")


class Treebank:
    """`heads` is "ignored", "optional" or "needed". With `single_root`, a second root is an error."""

    def __init__(
        self, path: str | os.PathLike[str], on_error: str, heads: str, single_root: bool = False
    ) -> None:
        if parse_line is None:
            raise DsirError(needs_extra("Reading CoNLL-U", "trees"))
        self._path, self._heads, self._single_root = os.fspath(path), heads, single_root
        self._skip = one_of("on_error", on_error, ("fail", "skip")) == "skip"
        self.name = "standard input" if self._path == "-" else self._path
        self.skipped = 0

    def __iter__(self) -> Iterator[Block]:
        found = False
        for blank, lines in groupby(self._lines(), lambda numbered: not numbered[1]):
            try:
                if not blank:
                    yield (block := self._block(lines))
                    found |= block.sentence is not None
            except _BadLine as bad:
                if not self._skip:
                    raise DsirError(
                        f"{self.name}, {bad}\nOr use --on-error skip to leave such sentences out."
                    ) from None
                self.skipped += 1
                if self.skipped <= _MOST_WARNINGS:
                    log.warning(f"Skipped a sentence of {self.name}, {bad}")
        if self.skipped > _MOST_WARNINGS:
            log.warning(f"Skipped {self.skipped:,} sentences of {self.name} in all.")
        # An empty file may be parsed, as a part of a larger job.
        if not found and (self.skipped or self._heads != "ignored"):
            raise DsirError(f"{self.name} has no sentence that can be used. Give a CoNLL-U file that has.")

    def sentences(self) -> Iterator[Sentence]:
        return (block.sentence for block in self if block.sentence)

    def _lines(self) -> Iterator[tuple[int, str]]:
        number = 0
        with plain_os_errors():
            try:
                with xopen(
                    self._path, "rt", threads=0, encoding="utf-8-sig", errors="surrogateescape"
                ) as file:
                    for number, line in enumerate(file, 1):
                        yield number, line.lstrip("\ufeff").strip(" \t\n")  # joined files have marks inside
            except Exception as error:  # the decoders' errors have no narrower class in common
                if isinstance(error, OSError) and error.errno:
                    raise
                raise DsirError(
                    f"{self.name} is damaged or cut short after line {number} ({error}). "
                    "Copy or download it again."
                ) from error

    def _block(self, numbered: Iterator[tuple[int, str]]) -> Block:
        lines: list[str | dict[str, str]] = []
        words: list[dict[str, str]] = []
        numbers: list[int] = []
        for number, line in numbered:
            token = _token(number, line, len(words) + 1)
            lines.append(token)
            if not isinstance(token, str):
                words.append(token)
                numbers.append(number)
        if not words:
            if not all(str(line).startswith("#") for line in lines):
                raise _BadLine(number, "this sentence has no word. Remove any blank line within it.")
            return Block(lines, None)
        try:
            heads = self._heads_of(words)
            form, upos, labels, xpos, feats = map(
                list, zip(*map(itemgetter("form", "upos", "deprel", "xpos", "feats"), words), strict=True)
            )
            sentence = Sentence(form, upos, heads, labels, xpos, feats)
            if heads and self._single_root:
                check_tree(heads, single_root=True)
        except Flaw as flaw:
            raise _BadLine(numbers[flaw.word - 1], flaw) from None
        return Block(lines, sentence)

    def _heads_of(self, words: list[dict[str, str]]) -> list[int] | None:
        given = [word["head"] for word in words]
        if self._heads == "ignored" or (self._heads == "optional" and set(given) == {"_"}):
            return None
        for word, head in enumerate(given, 1):
            if not re.fullmatch("-?[0-9]{1,9}", head):
                raise Flaw(
                    f"word {word} has the head {head[:20]!r}. Give the number of a word, or 0 for the root.",
                    word,
                )
        return list(map(int, given))


def _token(number: int, line: str, next_word: int) -> str | dict[str, str]:
    if _NOT_TEXT.search(line):
        raise _BadLine(
            number, "this is not UTF-8 text. Convert the file, as with `iconv -f ITS-ENCODING -t UTF-8`."
        )
    if line.startswith("#"):
        if line.startswith(_COLUMNS) and tuple(line.partition("=")[2].lower().split()) != _FIELDS[:-1]:
            raise _BadLine(number, "these are not CoNLL-U's ten columns. Convert the file to those.")
        return line
    try:
        token: dict[str, Any] = parse_line(line, _FIELDS, _AS_TEXT)
    except ParseException:
        token = {"id": line}
    if len(token) != 10:
        found = "more than 10 columns" if "more" in token else f"{len(token)} of CoNLL-U's 10 columns"
        raise _BadLine(number, f"this line has {found}. Separate them by tabs, and write _ in an empty one.")
    if "" in token.values():
        raise _BadLine(number, "this line has an empty column. Write _ there.")
    if token["id"] == str(next_word):
        return token
    try:
        if isinstance(parse_id_value(token["id"]), tuple):
            return "\t".join(token.values())
    except (ParseException, ValueError):
        pass
    raise _BadLine(
        number,
        f"the ID is {token['id'][:20]!r} where word {next_word} should be. Number each sentence's words "
        "from 1, and put a blank line between sentences.",
    )


def read_conllu(path: str | os.PathLike[str], *, on_error: str = "fail") -> list[Sentence]:
    """The sentences of a CoNLL-U file, plain or compressed. One whose heads are all _ has None for them."""
    return list(Treebank(path, on_error, "optional").sentences())
