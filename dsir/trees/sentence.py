"""A sentence, and what makes its heads a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

from dsir.errors import DataError

MOST_WORDS = 1000
BLANK = "_"
TAGS = "upos", "xpos", "feats"


class Flaw(DataError):
    """What is wrong with a sentence, and at which word, so that a reader can name the line."""

    def __init__(self, problem: str, word: int = 1) -> None:
        super().__init__(problem)
        self.word = word


@dataclass(frozen=True)
class Sentence:
    """CoNLL-U's columns, with an entry for each word. Words count from 1, and a head of 0 is the root.

    Only `words` is needed for parsing. In a column of text, "_" stands for no value.
    """

    words: Sequence[str]
    upos: Sequence[str] | None = None
    heads: Sequence[int] | None = None
    labels: Sequence[str] | None = None
    xpos: Sequence[str] | None = None
    feats: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.words, str) or not len(self):
            raise Flaw("a sentence needs a list of one word or more.")
        if len(self) > MOST_WORDS:
            raise Flaw(
                f"the sentence has {len(self):,} words, and the limit is {MOST_WORDS:,}. Split it, or see "
                "that a blank line follows each sentence."
            )
        for name, column in vars(self).items():
            if column is not None and len(column) != len(self.words):
                raise Flaw(f"a sentence of {len(self)} words has {len(column)} {name}. Give one for each.")
            if name != "heads" and column is not None and not all(map(isinstance, column, repeat(str))):
                raise Flaw(f'the {name} of a sentence must be strings. Write "_" for no value.')
        if self.heads is not None:
            check_tree(self.heads, single_root=False)

    def __len__(self) -> int:
        return len(self.words)

    def column(self, name: str) -> Sequence[str]:
        values: Sequence[str] | None = getattr(self, name)
        return [BLANK] * len(self) if values is None else values


def filled(sentences: Sequence[Sentence], name: str) -> bool:
    """Whether any word has a value in this column."""
    return any(value != BLANK for sentence in sentences for value in sentence.column(name))


def check_tree(heads: Sequence[int], single_root: bool) -> None:
    nodes = range(len(heads) + 1)
    for word, head in enumerate(heads, 1):
        if head not in nodes:
            raise Flaw(
                f"word {word} has the head {head}, out of range. Give a word from 1 to {len(heads)}, or 0 "
                "for the root.",
                word,
            )
    rooted = {0}
    for word in nodes:
        path: dict[int, int] = {}
        while word not in rooted:
            if word in path:
                cycle = " → ".join(map(str, [*list(path)[path[word] :], word]))
                raise Flaw(f"the heads form a cycle, {cycle}. Give one of these words another head.", word)
            path[word] = len(path)
            word = int(heads[word - 1])
        rooted.update(path)
    roots = [word for word, head in enumerate(heads, 1) if head == 0]
    if single_root and len(roots) > 1:
        raise Flaw(
            f"words {roots[0]} and {roots[1]} both have the head 0. Attach one to the other, or allow that "
            "with --multi-root (in Python, single_root=False).",
            roots[1],
        )
