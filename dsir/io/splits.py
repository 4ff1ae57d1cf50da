"""Telling a pool's training split from its validation and test splits, by the names of files and folders.

The words are those by which `datasets` knows splits. Unlike there, a file that names no split is kept.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dsir.errors import DsirError
from dsir.io.files import FORMATS, format_suffix, stem

TRAIN = "train"
_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["heldout", "holdout"], "heldout"),
}
_ALSO_TOPICS = ("dev", "testing", "eval", "evaluation")  # as in python-dev and unit-testing
_WORD = re.compile(rf"(?<![^-._ =\d])({'|'.join(_SPLITS)})(?:set|data)?(?![^-._ \d])")
_ANY_WORD = re.compile("|".join(_SPLITS))
_NUMBERING = re.compile(r"-of-|[-._ \d]")
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")

Names = tuple[str, ...]  # from the pool's folder down to a file or a folder, in lower case


class _Label(NamedTuple):
    """The word of a split in a name, and the letters around it."""

    word: str
    before: str
    after: str

    @property
    def split(self) -> str:
        return _SPLITS[self.word]

    @property
    def is_alone(self) -> bool:
        return self.before in ("", "split=") and not self.after


def held_out(paths: Sequence[str], root: str, name: str) -> dict[str, str]:
    """Of the data files below `root`, those that are not for training, each with the name of its split.

    A folder with only one split is read whole, whichever that is. `name` is for the error if it has several,
    and none for training.
    """
    names = [tuple(path.removeprefix(root).lstrip("/").lower().split("/")) for path in paths]
    if not any(_ANY_WORD.search(name) for its in names for name in its):  # saves time on many files
        return {}
    layout = _Layout(names)
    found = {path: split for path, its in zip(paths, names, strict=True) if (split := layout.held_out(its))}
    if len(found) < len(paths):
        return found
    if len(splits := sorted(set(found.values()))) > 1:
        raise DsirError(
            f"{name} has no training split. It has: {', '.join(splits)}.\n"
            "Name the files or the folder of one, to select from that."
        )
    return {}


class _Layout:
    """What each folder of a pool holds for training, by which the names beside it are judged."""

    def __init__(self, files: Sequence[Names]) -> None:
        self._training: dict[Names, set[_Label]] = {}
        self._training_texts: dict[Names, set[_Label]] = {}
        self._unlabelled: dict[Names, set[str]] = {}  # the letters of the files that name no split
        self._with_hub_shards: set[Names] = set()
        for names in files:
            for depth, label in _labels(names):
                if label.split == TRAIN:
                    known = self._training_texts if _is_text(names[depth]) else self._training
                    known.setdefault(names[:depth], set()).add(label)
            if _label(names[-1]) is None:
                self._unlabelled.setdefault(names[:-1], set()).add(_letters(stem(names[-1])))
            if (shard := _HUB_SHARD.fullmatch(names[-1])) and shard[1] == TRAIN:
                self._with_hub_shards.add(names[:-1])

    def held_out(self, names: Names) -> str | None:
        """A file's split, unless it is for training."""
        labels = _labels(names)
        for depth, label in labels:
            if label.split != TRAIN and self._has_training_beside(names, depth, label):
                return label.split
        if labels:
            # The innermost name decides, so test/train-0.jsonl is a domain's training data.
            depth, label = labels[-1]
            if label.split == TRAIN:
                return None
            if self._is_clear_alone(names, depth, label):
                return label.split
        shard = _HUB_SHARD.fullmatch(names[-1])
        return shard[1] if shard and names[:-1] in self._with_hub_shards else None

    def _has_training_beside(self, names: Names, depth: int, label: _Label) -> bool:
        """Whether the name at `depth` has a counterpart for training, as c4-validation has c4-train."""
        if _is_text(names[depth]):  # a document, whose title may have any word
            beside = self._training_texts.get(names[:depth], ())
            return any((other.before, other.after) == (label.before, label.after) for other in beside)
        return any(other.before == label.before for other in self._training.get(names[:depth], ()))

    def _is_clear_alone(self, names: Names, depth: int, label: _Label) -> bool:
        """Whether a name means a split even without a counterpart."""
        is_file = depth == len(names) - 1
        if _is_text(names[-1]):
            return False
        if label.word in _ALSO_TOPICS:
            return label.is_alone and bool(self._training) and (is_file or names[:depth] in self._training)
        if label.is_alone:  # as the Pile's val.jsonl.zst beside 00.jsonl.zst
            return True
        # As wiki_val.jsonl beside wiki.jsonl, or mmlu_test.jsonl in a pool that names its training data.
        is_part = not label.after and label.before in self._unlabelled.get(names[:depth], ())
        return is_file and (is_part or bool(self._training))


def _labels(names: Names) -> list[tuple[int, _Label]]:
    return [(depth, label) for depth, name in enumerate(names) if (label := _label(name))]


@lru_cache(1 << 12)
def _label(name: str) -> _Label | None:
    """None unless the name has the words of exactly one split: train_test_split is none."""
    name = stem(name)
    words = list(_WORD.finditer(name))
    if len({_SPLITS[word[1]] for word in words}) != 1:
        return None
    return _Label(words[0][1], _letters(name[: words[0].start()]), _letters(name[words[0].end() :]))


def _letters(name: str) -> str:
    return _NUMBERING.sub("", name)


def _is_text(name: str) -> bool:
    return FORMATS.get(format_suffix(name)) == "text"
