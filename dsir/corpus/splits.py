"""Telling a pool's training split from its validation and test splits, by the names of files and folders.

The words are those by which `datasets` knows splits. Unlike there, a file that names no split is kept.
"""

import re
from collections.abc import Sequence

from dsir.corpus.files import FORMATS, format_suffix, stem
from dsir.errors import DsirError

TRAIN = "train"
_WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["heldout", "holdout"], "heldout"),
}
_SEPARATORS = re.compile(r"[-._ =\d]+")
_NUMBERS = r"([-._]?\d+|-of)*"
# A text file is a document, whose title may have any word: only wiki.test.txt and the like name a split.
_TEXT_OF_A_SPLIT = re.compile(rf"(.*\.)?({'|'.join(_WORDS)}){_NUMBERS}")
# These name a split even if nothing is named for training, as the Pile's val.jsonl.zst beside 00.jsonl.zst.
_PLAINLY_HELD_OUT = re.compile(rf"(split=)?(validation|valid|val|test|heldout|holdout){_NUMBERS}")
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")


def held_out(paths: Sequence[str], root: str, name: str) -> dict[str, str]:
    """Of the data files below `root`, those that are not for training, each with the name of its split.

    A folder with only one split is read whole, whichever that is. `name` is for the error if it has several,
    and none for training.
    """
    parts = {path: tuple(path.removeprefix(root).lstrip("/").lower().split("/")) for path in paths}
    # The folders that directly hold something of the training split, and those where that is Hub shards.
    with_training: set[tuple[str, ...]] = set()
    with_shards = set()
    for names in parts.values():
        with_training.update(names[:depth] for depth, split in _splits_in(names) if split == TRAIN)
        if (shard := _HUB_SHARD.fullmatch(names[-1])) and shard[1] == TRAIN:
            with_shards.add(names[:-1])
    found = {}
    for path, names in parts.items():
        split = _split_of(names, with_training)
        if split is None and names[:-1] in with_shards and (shard := _HUB_SHARD.fullmatch(names[-1])):
            split = shard[1]
        if split is not None and split != TRAIN:
            found[path] = split
    if len(found) < len(paths):
        return found
    if len(splits := sorted(set(found.values()))) > 1:
        raise DsirError(
            f"{name} has no training split. It has: {', '.join(splits)}.\n"
            "Name the files or the folder of one, to select from that."
        )
    return {}


def _split_of(names: tuple[str, ...], with_training: set[tuple[str, ...]]) -> str | None:
    """The split of one file, given the names on the way to it."""
    named = _splits_in(names)
    for depth, split in named:
        if split != TRAIN and names[:depth] in with_training:
            return split
    if not named:
        return None
    # So dev/train-0.jsonl is for training, with dev as the name of a domain.
    depth, split = named[-1]
    if with_training:
        return split
    return split if _PLAINLY_HELD_OUT.fullmatch(stem(names[depth])) and not _is_text(names[-1]) else None


def _splits_in(names: tuple[str, ...]) -> list[tuple[int, str]]:
    """The depth and the split of each name that has the word of exactly one split."""
    found = []
    for depth, name in enumerate(names):
        splits = {_WORDS[word] for word in _SEPARATORS.split(name) if word in _WORDS}
        if len(splits) == 1 and (not _is_text(name) or _TEXT_OF_A_SPLIT.fullmatch(stem(name))):
            found.append((depth, splits.pop()))
    return found


def _is_text(name: str) -> bool:
    return FORMATS.get(format_suffix(name)) == "text"
