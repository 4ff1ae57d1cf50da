"""Tell a pool's training split from its validation and test splits, by the names of files and folders.

The words are those by which `datasets` knows splits. Unlike there, a file that names no split is kept.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dsir.errors import DsirError
from dsir.io.files import format_named, stem

TRAIN = "train"
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["heldout", "holdout"], "heldout"),
}
_ALSO_TOPICS = ("dev", "testing", "eval", "evaluation")  # as in python-dev and unit-testing
_WHOLE_WORD = re.compile(rf"(?<![^-._ =\d])({'|'.join(_SPLIT_OF_WORD)})(?:set|data)?(?![^-._ \d])")
_ANY_WORD = re.compile("|".join(_SPLIT_OF_WORD))
_NUMBERING = re.compile(r"-of-|[-._ \d]")
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")

_PathNames = tuple[str, ...]  # from the pool's folder down to a file or a folder, in lower case


class _SplitLabel(NamedTuple):
    """The word for a split in a file's or folder's name, and the letters before and after the word."""

    word: str
    before: str
    after: str

    @property
    def split(self) -> str:
        return _SPLIT_OF_WORD[self.word]

    @property
    def is_whole_name(self) -> bool:
        return self.before in ("", "split=") and not self.after


def held_out_files(paths: Sequence[str], root: str, pool_name: str) -> dict[str, str]:
    """Return those `paths` below the folder `root` that are not for training, each with its split.

    A pool with only one split is read whole, whichever that is. One with several must have a training split.
    """
    files = {path: tuple(path.removeprefix(root).lstrip("/").lower().split("/")) for path in paths}
    if not any(_ANY_WORD.search(name) for names in files.values() for name in names):  # fast on many files
        return {}
    layout = _SplitLayout(list(files.values()))
    held_out = {path: split for path, names in files.items() if (split := layout.held_out_split(names))}
    if len(held_out) < len(paths):
        return held_out
    splits = sorted(set(held_out.values()))
    if len(splits) > 1:
        raise DsirError(
            f"{pool_name} has no training split. It has: {', '.join(splits)}.\n"
            "Name the files or the folder of one, to select from that."
        )
    return {}


class _SplitLayout:
    """The training data in each folder of a pool, against which the other names in the folder are judged."""

    def __init__(self, files: Sequence[_PathNames]) -> None:
        self._training: dict[_PathNames, set[_SplitLabel]] = {}
        self._training_texts: dict[_PathNames, set[_SplitLabel]] = {}  # the same for plain text files
        self._unlabelled: dict[_PathNames, set[str]] = {}  # the letters of the files that name no split
        self._hub_folders: set[_PathNames] = set()  # those with files like train-00000-of-00004.parquet
        for names in files:
            for depth, label in _labels(names):
                if label.split == TRAIN:
                    by_folder = self._training_texts if _is_text(names[depth]) else self._training
                    by_folder.setdefault(names[:depth], set()).add(label)
            if _label(names[-1]) is None:
                self._unlabelled.setdefault(names[:-1], set()).add(_letters(stem(names[-1])))
            shard = _HUB_SHARD.fullmatch(names[-1])
            if shard and shard[1] == TRAIN:
                self._hub_folders.add(names[:-1])

    def held_out_split(self, names: _PathNames) -> str | None:
        """Return a file's split, or None if the file is for training."""
        labels = _labels(names)
        for depth, label in labels:
            if label.split != TRAIN and self._has_training_beside(names, depth, label):
                return label.split
        if labels:
            # The innermost name decides, so test/train-0.jsonl is a domain's training data.
            depth, label = labels[-1]
            if label.split == TRAIN:
                return None
            if self._is_unambiguous(names, depth, label):
                return label.split
        shard = _HUB_SHARD.fullmatch(names[-1])
        return shard[1] if shard and names[:-1] in self._hub_folders else None

    def _has_training_beside(self, names: _PathNames, depth: int, label: _SplitLabel) -> bool:
        """Whether the name at `depth` has a counterpart for training, as c4-validation has c4-train."""
        if _is_text(names[depth]):  # a document, whose title may have any word
            beside = self._training_texts.get(names[:depth], ())
            return any((other.before, other.after) == (label.before, label.after) for other in beside)
        return any(other.before == label.before for other in self._training.get(names[:depth], ()))

    def _is_unambiguous(self, names: _PathNames, depth: int, label: _SplitLabel) -> bool:
        """Whether the name at `depth` means a split even without a counterpart for training."""
        is_file = depth == len(names) - 1
        if _is_text(names[-1]):
            return False
        if label.word in _ALSO_TOPICS:
            has_training = bool(self._training) if is_file else names[:depth] in self._training
            return label.is_whole_name and has_training
        if label.is_whole_name:  # as The Pile's val.jsonl.zst beside 00.jsonl.zst
            return True
        # As wiki_val.jsonl beside wiki.jsonl, or mmlu_test.jsonl in a pool that names its training data.
        has_namesake = not label.after and label.before in self._unlabelled.get(names[:depth], ())
        return is_file and (has_namesake or bool(self._training))


def _labels(names: _PathNames) -> list[tuple[int, _SplitLabel]]:
    return [(depth, label) for depth, label in enumerate(map(_label, names)) if label]


@lru_cache(1 << 12)
def _label(name: str) -> _SplitLabel | None:
    """None unless the name has the words of exactly one split, so train_test_split has no label."""
    name = stem(name)
    words = list(_WHOLE_WORD.finditer(name))
    if len({_SPLIT_OF_WORD[word[1]] for word in words}) != 1:
        return None
    return _SplitLabel(words[0][1], _letters(name[: words[0].start()]), _letters(name[words[0].end() :]))


def _letters(name: str) -> str:
    return _NUMBERING.sub("", name)


def _is_text(name: str) -> bool:
    return format_named(name) == "text"
