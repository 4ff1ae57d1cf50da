"""A sentence, and the check that its heads form a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

from dsir.errors import DataError

MAX_WORDS = 1000
BLANK = "_"
TAG_COLUMNS = "upos", "xpos", "feats"


class SentenceError(DataError):
    """A fault in a sentence. `word` is the number of the word at fault, so a reader can name its line."""

    def __init__(self, problem: str, word: int = 1) -> None:
        super().__init__(problem)
        self.word = word


@dataclass(frozen=True)
class Sentence:
    """A sentence's CoNLL-U columns, each with an entry for every word. "_" stands for no value.

    Args:
        words: The word forms. This is the only column that parsing needs.
        upos: The universal part-of-speech tags.
        heads: Each word's head. Words count from 1, and a head of 0 is the root.
        labels: The dependency labels (DEPREL).
        xpos: The treebank's own part-of-speech tags.
        feats: The morphological features, as one string for each word.
    """

    words: Sequence[str]
    upos: Sequence[str] | None = None
    heads: Sequence[int] | None = None
    labels: Sequence[str] | None = None
    xpos: Sequence[str] | None = None
    feats: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.words, str) or not len(self):
            raise SentenceError("a sentence needs a list of one word or more.")
        if len(self) > MAX_WORDS:
            raise SentenceError(
                f"the sentence has {len(self):,} words, and the limit is {MAX_WORDS:,}. Split it, or see "
                "that a blank line follows each sentence."
            )
        for name, column in vars(self).items():
            if column is not None and len(column) != len(self.words):
                raise SentenceError(
                    f"a sentence of {len(self)} words has {len(column)} {name}. Give one for each."
                )
            if name != "heads" and column is not None and not all(map(isinstance, column, repeat(str))):
                raise SentenceError(f'the {name} of a sentence must be strings. Write "_" for no value.')
        if self.heads is not None:
            check_tree(self.heads, single_root=False)

    def __len__(self) -> int:
        return len(self.words)

    def column(self, name: str) -> Sequence[str]:
        """Return the text column called `name`, such as "upos". A missing column gives "_" for each word."""
        values: Sequence[str] | None = getattr(self, name)
        return [BLANK] * len(self) if values is None else values


def has_values(sentences: Sequence[Sentence], name: str) -> bool:
    """Return whether any word of `sentences` has a value in the column called `name`."""
    return any(value != BLANK for sentence in sentences for value in sentence.column(name))


def check_tree(heads: Sequence[int], single_root: bool) -> None:
    """Raise a SentenceError unless the heads of words 1 to n form a tree."""
    nodes = range(len(heads) + 1)
    for word, head in enumerate(heads, 1):
        if head not in nodes:
            raise SentenceError(
                f"word {word} has the head {head}, out of range. Give a word from 1 to {len(heads)}, or 0 "
                "for the root.",
                word,
            )
    reaches_root = {0}
    for word in nodes:
        path: dict[int, int] = {}  # each word on the way up, and its position on that path
        while word not in reaches_root:
            if word in path:
                cycle = " → ".join(map(str, [*list(path)[path[word] :], word]))
                raise SentenceError(
                    f"the heads form a cycle, {cycle}. Give one of these words another head.", word
                )
            path[word] = len(path)
            word = int(heads[word - 1])
        reaches_root.update(path)
    roots = [word for word, head in enumerate(heads, 1) if head == 0]
    if single_root and len(roots) > 1:
        raise SentenceError(
            f"words {roots[0]} and {roots[1]} both have the head 0. Attach one to the other, or allow that "
            "with --multi-root (in Python, single_root=False).",
            roots[1],
        )
