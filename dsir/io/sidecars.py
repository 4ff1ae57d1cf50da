"""A look at the head of a file, to tell data from what lies beside it.

Telling data from what lies beside it in a folder. A file that is named outright is always data.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from dsir.errors import DsirError
from dsir.io.decompress import OpenFile
from dsir.io.files import FORMATS, TABLES, File, compression_named, format_suffix, stem
from dsir.io.folders import Tree
from dsir.io.formats import open_span
from dsir.io.formats.detection import FOREIGN_SUFFIXES, settled
from dsir.io.hub import USUAL_SPLIT
from dsir.io.records import Reader, has_field
from dsir.io.rows import RowBlock
from dsir.io.shards import Span
from dsir.stores.url import to_path

# With dsir's own among these, one selection can be the next one's pool.
_METADATA = re.compile(
    r"(manifest|report|run|weights|dataset_infos?|dataset_dict)\.json"
    r"|_success|_(common_)?metadata|_(started|committed)_.*|.*_\$folder\$"  # Spark's marks
    r"|~\$.*"  # Excel's locks
    r"|.*\.(signals\.json\.gz|(minhash|duplicates)\.parquet)"  # RedPajama's
)
_PAPERWORK = re.compile(
    r"(readme([._-][a-z-]+)?|licen[cs]e(-mit|-apache)?|copying|notice|changelog|citation"
    r"|(md5|sha\d+|check)sums?)(\.[a-z]+)?"
)
_MANUALS = re.compile("docs?|notes|logs")
_PREFERRED = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "wet")
_DATATROVE_LOGS = (
    "executor.json",
    "ranks_to_run.json",
    "stats.json",
    "stats",
    "logs",
    "slurm_logs",
    "completions",
)
# A file or a folder, and the name beside it which shows that it is not the data itself.
_ATTACHED = {
    "attributes": "documents",  # Dolma's
    **dict.fromkeys(["index", "scores"], "run.json"),  # dsir's
    **dict.fromkeys(_DATATROVE_LOGS, "executor.json"),
    "blobs": "snapshots",  # the Hub's cache, with every revision's files
    "removed": "output",  # the rows that datatrove's filters dropped, as FineWeb's pipeline keeps them
}
_OURS = re.compile(
    r"(manifest|run|report|weights)\.json|report\.html|(model|clusters)\.npz|excluded\.log"
    r"|index|\.work|\.dsir\.lock(\.lease)?"
)
# Folders of unfinished work and of logs. Spark passes over every name that begins with _, but a domain's may.
_NEVER_DATA = re.compile(
    r"__MACOSX|__pycache__|_temporary|_tmp([._].*)?|_impala_insert_staging|_logs"
    r"|_spark_metadata|_delta_log|_change_data"
)
_INDEX = re.compile(r".*(index|meta|stats|info).*\.json")

Kinds = dict[str, str | None]


class GlanceLike(Protocol):
    def lacks_text(self, file: File) -> bool: ...

    def first_text(self, file: File) -> str | None: ...

    def is_table(self, file: File) -> bool: ...


def entries_in(tree: Tree, folder: str, train_only: bool = False) -> tuple[list[str], list[str]]:
    """The names in a folder that may be data or hold it, in order; and the others.

    With `train_only`, a saved DatasetDict gives only its training split, if it has one.
    """
    names = sorted(tree.names(folder))
    wanted = saved_files(tree, folder)
    if wanted is None and train_only and USUAL_SPLIT in (saved_splits(tree, folder) or ()):
        wanted = [USUAL_SPLIT]
    if wanted is None:
        aside = {name for name, sign in _ATTACHED.items() if sign in names} | _uncommitted(
            tree, folder, names
        )
        wanted = [
            name
            for name in names
            if not (name.startswith(".") or name in aside or _NEVER_DATA.fullmatch(name))
        ]
    return wanted, sorted(set(names).difference(wanted))


def _uncommitted(tree: Tree, folder: str, names: Sequence[str]) -> set[str]:
    """The files that Databricks' marks show to be overwritten, or of a write that never finished."""
    found: set[str] = set()
    for mark in names:
        if mark.startswith("_committed_"):
            found.update(
                _listed(tree, os.path.join(folder, mark), lambda commit: commit["removed"], "Databricks")
                or ()
            )
        elif mark.startswith("_started_") and mark.replace("_started_", "_committed_") not in names:
            found.update(name for name in names if f"-tid-{mark.removeprefix('_started_')}-" in name)
    return found


def goes_unsaid(tree: Tree, path: str) -> bool:
    """What dsir writes beside the data of a finished run is no cause for a warning."""
    beside = (os.path.join(os.path.dirname(path), name) for name in ("run.json", "manifest.json"))
    return _is(_OURS, path) and all(map(tree.exists, beside))


def saved_splits(tree: Tree, folder: str) -> list[str] | None:
    """Of a DatasetDict from `save_to_disk`."""
    return _listed(tree, os.path.join(folder, "dataset_dict.json"), lambda state: list(state["splits"]))


def saved_files(tree: Tree, folder: str) -> list[str] | None:
    """Of a Dataset from `save_to_disk`, beside which `map` and `filter` leave Arrow files of their own."""
    if not tree.exists(os.path.join(folder, "dataset_info.json")):
        return None
    return _listed(
        tree,
        os.path.join(folder, "state.json"),
        lambda state: [its["filename"] for its in state["_data_files"]],
    )


def data_among(tree: Tree, paths: Sequence[str], glance: GlanceLike | None) -> list[str]:
    """The paths that are data. A file is looked into only if formats are mixed, or it has no suffix."""
    paths = [path for path in paths if not _is(_METADATA, path) and not _is_paperwork(path)]
    kinds = {path: _kind(path) for path in paths}
    if glance and any(kinds.values()):
        kinds |= dict.fromkeys(_unnamed_tables(tree, paths, glance), "table")
        # Archives or MDS shards beside nothing but their index: reading them says what they are.
        foreign = [path for path in paths if format_suffix(path) in FOREIGN_SUFFIXES]
        known = (path for path in paths if kinds[path])
        if foreign and all(_is(_INDEX, path) and glance.lacks_text(tree.file(path)) for path in known):
            return foreign
    if glance and len(set(kinds.values()) - {None}) > 1:
        kinds |= dict.fromkeys(_textless(tree, kinds, glance))
        kinds |= dict.fromkeys(_copies(tree, kinds, glance))
    shards = [path for path in paths if kinds[path] not in (None, "text")]
    # `part-00000` may well be JSON Lines.
    shards = shards or [path for path in paths if _numbered(path) and not _names_format(path)]
    beside = set().union(*map(_above, set(map(os.path.dirname, shards))))
    texts = [
        path
        for path in paths
        if kinds[path] == "text"
        and (folder := os.path.dirname(path)) not in beside
        and not (shards and any(_is(_MANUALS, its) for its in set(_above(folder)) - beside))
    ]
    found = {*shards, *texts}
    return [path for path in paths if path in found] or paths


def _unnamed_tables(tree: Tree, paths: Sequence[str], glance: GlanceLike) -> list[str]:
    """Hive and Trino number their Parquet files, and give them no suffix."""
    found = []
    for path in paths:
        if "." not in os.path.basename(path) and _numbered(path):
            with suppress(DsirError, FileNotFoundError):  # a pipe, or a link to nothing
                found += [path] if glance.is_table(tree.file(path)) else []
    return found


def _textless(tree: Tree, kinds: Kinds, glance: GlanceLike) -> list[str]:
    """Listings and tables of figures. In a series of shards, one without text is an error instead."""

    def lacks_text(path: str) -> bool:
        return glance.lacks_text(tree.file(path))

    def size(paths: Sequence[str]) -> int:
        return sum(tree.file(path).size for path in paths)

    found: list[str] = []
    for kind in set(kinds.values()) - {None, "text"}:
        its = [path for path in kinds if kinds[path] == kind]
        single = [p for p in its if not _numbered(p) and (kind != "jsonl" or _stem(p) == "metadata")]
        found += filter(lacks_text, single)
        series = list(filter(_numbered, its))
        found += series if kind not in ("json", "jsonl") and all(map(lacks_text, series)) else []
    rest = [path for path in kinds.keys() - found if kinds[path]]
    # If they outweigh a few notes, they are the data and the field's name is wrong.
    is_data = all(kinds[path] == "text" for path in rest) and size(rest) < size(found)
    return [] if is_data else found


def _copies(tree: Tree, kinds: Kinds, glance: GlanceLike) -> list[str]:
    """Shards that were converted to another format, and kept their stem and their first row."""
    namesakes: dict[str, list[str]] = {}
    for kind in _PREFERRED:
        for path in (path for path in kinds if kinds[path] == kind):
            namesakes.setdefault(_stem(path), []).append(path)
    found = []
    for paths in (its for its in namesakes.values() if kinds[its[0]] != kinds[its[-1]]):
        firsts: dict[int, str | None] = {}
        for path in paths:
            text = glance.first_text(tree.file(path))
            if text and firsts.setdefault(hash(text), kinds[path]) != kinds[path]:
                found.append(path)
    return found


def _is_paperwork(path: str) -> bool:
    return _is(_PAPERWORK, path) and _kind(path) in (None, "text")


def _stem(path: str) -> str:
    return stem(os.path.basename(path))


def _is(pattern: re.Pattern[str], path: str) -> bool:
    return pattern.fullmatch(os.path.basename(path).lower()) is not None


def _kind(path: str) -> str | None:
    # 00.zst and part.07.gz name no format, unlike old.tar.gz.
    if compression_named(path) and not _names_format(path):
        return "jsonl"
    kind = FORMATS.get(format_suffix(path))
    return "jsonl" if kind == "json" and not path.lower().endswith(".json") else kind


def _names_format(path: str) -> bool:
    return any(map(str.isalpha, format_suffix(path)[:2]))


def _numbered(path: str) -> bool:
    return any(map(str.isdigit, os.path.basename(path)))


def _above(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    return [folder, *(_above(parent) if parent != folder else ())]


def _listed(
    tree: Tree, path: str, read: Callable[[Any], list[str]], writer: str = "`save_to_disk`"
) -> list[str] | None:
    if not tree.exists(path):
        return None
    try:
        return read(json.loads(to_path(path).read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise DsirError(f"{path} is not as {writer} writes it. Save or copy the dataset again.") from None


_LONGEST_NOTE = 16 << 20


@dataclass(frozen=True)
class Glance:
    reader: Reader

    def first_text(self, file: File) -> str | None:
        rows = self._head(file)
        return rows.batch[0] if rows and len(rows.batch) else None

    def lacks_text(self, file: File) -> bool:
        """Whether a file is sound, but without the reader's fields. A broken one must not go unsaid."""
        if file.format == "json":
            with OpenFile(Span(file)) as stored, suppress(ValueError, RecursionError):
                value = json.loads(stored.data.read(_LONGEST_NOTE))
                objects = [
                    its for its in (value if isinstance(value, list) else [value]) if type(its) is dict
                ]
                return not any(has_field(its, field) for its in objects for field in self.reader.fields)
        if (rows := self._head(file)) is None or len(rows.batch):
            return False
        return any(loss.problem.startswith(("no field", "no column")) for loss in rows.losses[:1])

    def is_table(self, file: File) -> bool:
        """Whether a file whose name tells no format is Parquet or Arrow."""
        return settled(file).format in TABLES

    def _head(self, file: File) -> RowBlock | None:
        with open_span(Span(file), replace(self.reader, on_error="skip"), verify=False) as cursor:
            return next(cursor.rows(), None)
