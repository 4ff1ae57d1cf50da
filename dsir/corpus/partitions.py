"""Hive partitions: folders named like `lang=en`, which stand for a column of the files below them."""

import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

from dsir.corpus.files import Partition, in_utf8
from dsir.stores.systems import without_query

_FOLDER = re.compile(r"([^\W\d][\w%. -]*)=([^=]*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Spelled = dict[str, str | None]


def is_partition(folder_name: str) -> bool:
    return _FOLDER.fullmatch(folder_name) is not None


def values_in(path: str, root: str) -> Spelled:
    """The columns that a file's folders give it, as they are spelled.

    These are the partition folders below `root`, where the search began, and those that lead directly to the
    file. One further up, as in /scratch/user=ann/pool/0.jsonl, is no part of the data.
    """
    if "=" not in path:
        return {}
    folders = in_utf8(without_query(path)).split("/")[:-1]
    below_root = path.removeprefix(root).lstrip("/").count("/")
    nearest = len(list(takewhile(is_partition, reversed(folders))))
    values: Spelled = {}
    for folder in folders[len(folders) - max(below_root, nearest) :]:
        if match := _FOLDER.fullmatch(folder):
            values[unquote(match[1])] = None if match[2] == _NULL else unquote(match[2])
    return values


def typed(files: Sequence[Spelled]) -> list[Partition]:
    """Each file's columns. One is of integers if all its values are spelled as such, and else of strings."""
    strings = {
        name
        for values in files
        for name, value in values.items()
        if value is not None and not _INTEGER.fullmatch(value)
    }
    return [
        tuple(
            (name, value if value is None or name in strings else int(value))
            for name, value in values.items()
        )
        for values in files
    ]
