"""Reads CoNLL-U files. The `conllu` package gets single lines, since on a whole file it drops comments."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from xopen import xopen

from dsir.errors import DsirError, needs_extra, plain_os_errors
from dsir.options import one_of
from dsir.trees.sentence import Sentence, SentenceError, check_tree

try:
    from conllu.exceptions import ParseException
    from conllu.parser import parse_id_value, parse_line
except ImportError:
    parse_line = None  # type: ignore[assignment]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# CoNLL-U's ten columns, and "more", which catches an eleventh.
_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc", "more")
_FIELD_PARSERS = {"more": lambda *_: None}  # replaces the package's parsers, which would respell some columns
_COLUMNS_COMMENT = "# global.columns"
_MAX_WARNINGS = 10
log = logging.getLogger(__name__)


def read_conllu(path: str | os.PathLike[str], *, on_error: str = "fail") -> list[Sentence]:
    """Read the sentences of a CoNLL-U file.

    Args:
        path: The file, plain or compressed, or "-" for standard input.
        on_error: "fail" stops at a bad sentence, and "skip" leaves it out with a warning.

    Returns:
        The sentences. A sentence whose heads are all "_" has None for `heads`.
    """
    return list(Treebank(path, on_error, "optional").sentences())


@dataclass(frozen=True)
class ConlluBlock:
    """The lines between two blank lines, which usually make one sentence."""

    # A word is a dictionary of its columns. Comments, multiword tokens and empty nodes stay as text.
    lines: list[str | dict[str, str]]
    sentence: Sentence | None  # None if the block has only comments

    def __len__(self) -> int:
        return len(self.lines)

    def text(self, parsed: Sentence | None) -> str:
        """Return the block as CoNLL-U, with the heads and labels of `parsed`."""
        arcs = zip(parsed.heads or (), parsed.column("labels"), strict=True) if parsed else iter(())
        lines = []
        for line in self.lines:
            if not isinstance(line, str):
                head, label = next(arcs)
                line = "\t".join((line | {"head": str(head), "deprel": label}).values())
            lines.append(line)
        return "\n".join(lines) + ("\n\n" if parsed else "\n")


class _ConlluLineError(Exception):
    def __init__(self, number: int, problem: object) -> None:
        super().__init__(f"line {number}: {problem}")


class Treebank:
    """An iterable over the blocks of a CoNLL-U file. With `single_root`, a second root is an error."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        on_error: str,
        heads: Literal["ignored", "optional", "needed"],
        single_root: bool = False,
    ) -> None:
        if parse_line is None:
            raise DsirError(needs_extra("Reading CoNLL-U", "trees"))
        self._path = os.fspath(path)
        self._heads = heads
        self._single_root = single_root
        self._skip = one_of("on_error", on_error, ("fail", "skip")) == "skip"
        self.name = "standard input" if self._path == "-" else self._path
        self.skipped = 0

    def __iter__(self) -> Iterator[ConlluBlock]:
        has_sentence = False
        for blank, lines in groupby(self._numbered_lines(), lambda numbered: not numbered[1]):
            if blank:
                continue
            try:
                block = self._read_block(lines)
            except _ConlluLineError as error:
                if not self._skip:
                    raise DsirError(
                        f"{self.name}, {error}\nOr use --on-error skip to leave such sentences out."
                    ) from None
                self.skipped += 1
                if self.skipped <= _MAX_WARNINGS:
                    log.warning(f"Skipped a sentence of {self.name}, {error}")
            else:
                has_sentence |= block.sentence is not None
                yield block
        if self.skipped > _MAX_WARNINGS:
            log.warning(f"Skipped {self.skipped:,} sentences of {self.name} in all.")
        # An empty file may be parsed, since it may be one part of a larger job.
        if not has_sentence and (self.skipped or self._heads != "ignored"):
            raise DsirError(f"{self.name} has no sentence that can be used. Give a CoNLL-U file that has.")

    def sentences(self) -> Iterator[Sentence]:
        """Yield the file's sentences."""
        return (block.sentence for block in self if block.sentence)

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        number = 0
        with plain_os_errors():
            try:
                with xopen(
                    self._path, "rt", threads=0, encoding="utf-8-sig", errors="surrogateescape"
                ) as file:
                    for number, line in enumerate(file, 1):
                        # Files that were concatenated have byte-order marks in the middle.
                        yield number, line.lstrip("\ufeff").strip(" \t\n")
            except Exception as error:  # the decoders' errors share no narrower class
                if isinstance(error, OSError) and error.errno:
                    raise
                raise DsirError(
                    f"{self.name} is damaged or cut short after line {number} ({error}). "
                    "Copy or download it again."
                ) from error

    def _read_block(self, numbered_lines: Iterator[tuple[int, str]]) -> ConlluBlock:
        lines: list[str | dict[str, str]] = []
        words: list[dict[str, str]] = []
        line_numbers: list[int] = []  # of the words
        for number, line in numbered_lines:
            token = _read_line(number, line, len(words) + 1)
            lines.append(token)
            if not isinstance(token, str):
                words.append(token)
                line_numbers.append(number)
        if not words:
            if not all(str(line).startswith("#") for line in lines):
                raise _ConlluLineError(number, "this sentence has no word. Remove any blank line within it.")
            return ConlluBlock(lines, None)
        try:
            heads = self._read_heads(words)
            sentence = Sentence(
                words=[word["form"] for word in words],
                upos=[word["upos"] for word in words],
                heads=heads,
                labels=[word["deprel"] for word in words],
                xpos=[word["xpos"] for word in words],
                feats=[word["feats"] for word in words],
            )
            if heads and self._single_root:
                check_tree(heads, single_root=True)
        except SentenceError as error:
            raise _ConlluLineError(line_numbers[error.word - 1], error) from None
        return ConlluBlock(lines, sentence)

    def _read_heads(self, words: list[dict[str, str]]) -> list[int] | None:
        heads = [word["head"] for word in words]
        if self._heads == "ignored" or (self._heads == "optional" and set(heads) == {"_"}):
            return None
        for word, head in enumerate(heads, 1):
            if not re.fullmatch("-?[0-9]{1,9}", head):
                raise SentenceError(
                    f"word {word} has the head {head[:20]!r}. Give the number of a word, or 0 for the root.",
                    word,
                )
        return list(map(int, heads))


def _read_line(number: int, line: str, next_word: int) -> str | dict[str, str]:
    """Return a word's columns, or the text of any other valid line. `next_word` is the ID that is due."""
    if _NOT_TEXT.search(line):
        raise _ConlluLineError(
            number, "this is not UTF-8 text. Convert the file, as with `iconv -f ITS-ENCODING -t UTF-8`."
        )
    if line.startswith("#"):
        if (
            line.startswith(_COLUMNS_COMMENT)
            and tuple(line.partition("=")[2].lower().split()) != _FIELDS[:-1]
        ):
            raise _ConlluLineError(number, "these are not CoNLL-U's ten columns. Convert the file to those.")
        return line
    try:
        token: dict[str, Any] = parse_line(line, _FIELDS, _FIELD_PARSERS)
    except ParseException:
        token = {"id": line}
    if len(token) != 10:
        columns = "more than 10 columns" if "more" in token else f"{len(token)} of CoNLL-U's 10 columns"
        raise _ConlluLineError(
            number, f"this line has {columns}. Separate them by tabs, and write _ in an empty one."
        )
    if "" in token.values():
        raise _ConlluLineError(number, "this line has an empty column. Write _ there.")
    if token["id"] == str(next_word):
        return token
    try:
        if isinstance(parse_id_value(token["id"]), tuple):  # a multiword token or an empty node
            return "\t".join(token.values())
    except (ParseException, ValueError):
        pass
    raise _ConlluLineError(
        number,
        f"the ID is {token['id'][:20]!r} where word {next_word} should be. Number each sentence's words "
        "from 1, and put a blank line between sentences.",
    )
