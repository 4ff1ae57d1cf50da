"""Tell the data in a folder from its sidecar files: READMEs, manifests, logs, indexes and converted copies.

These rules apply to folders and patterns. A file that is named outright is always data.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dsir.errors import DsirError
from dsir.io import FORMATS
from dsir.io.decompress import OpenFile
from dsir.io.files import File, compression_named, format_named, format_suffix, stem
from dsir.io.folders import FolderTree
from dsir.io.formats import open_span
from dsir.io.formats.detection import FOREIGN_SUFFIXES, with_detected_format
from dsir.io.records import Reader, has_field
from dsir.io.rows import RowBlock
from dsir.io.shards import Span
from dsir.io.splits import TRAIN
from dsir.stores.url import to_path

# These include dsir's own, so that one selection can be the pool of the next.
_METADATA = re.compile(
    r"(manifest|report|run|weights|dataset_infos?|dataset_dict)\.json"
    r"|_success|_(common_)?metadata|_(started|committed)_.*|.*_\$folder\$"  # Spark's marker files
    r"|~\$.*"  # Excel's locks
    r"|.*\.(signals\.json\.gz|(minhash|duplicates)\.parquet)"  # RedPajama's
)
_DOCUMENTATION = re.compile(
    r"(readme([._-][a-z-]+)?|licen[cs]e(-mit|-apache)?|copying|notice|changelog|citation"
    r"|(md5|sha\d+|check)sums?)(\.[a-z]+)?"
)
_DOCUMENTATION_FOLDERS = re.compile("docs?|notes|logs")
_INDEX = re.compile(r".*(index|meta|stats|info).*\.json")
# Where any field will do, only a name can tell a listing from a benchmark, such as metamath.json.
_LISTING = re.compile(r"(index|meta(data)?|stat(istic)?s|info|config|state)\.json")
_RUN_FILES = re.compile(
    r"(manifest|run|report|weights)\.json|report\.html|(model|clusters|examples)\.npz|(excluded|duplicates)\.log"
    r"|config\.yaml|readme\.md|\.gitignore|index|\.work|\.dsir\.lock(\.lease)?"
)
# Folders of unfinished work and of logs. Spark passes over every name that begins with _, but a domain's may.
_NEVER_DATA = re.compile(
    r"__MACOSX|__pycache__|_temporary|_tmp([._].*)?|_impala_insert_staging|_logs"
    r"|_spark_metadata|_delta_log|_change_data"
)
# If a folder has the name on the left, then the names on the right are not data.
_SIDECARS_BESIDE = {
    "documents": ["attributes"],  # Dolma
    "run.json": ["index", "scores"],  # dsir
    "executor.json": [
        "executor.json",
        "ranks_to_run.json",
        "stats.json",
        "stats",
        "logs",
        "slurm_logs",
        "completions",
    ],  # datatrove
    "output": ["removed"],  # the rows that datatrove's filters dropped, as FineWeb's pipeline keeps them
    "snapshots": ["blobs"],  # the Hub's cache, with every revision's files
}
_PREFERRED_FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "wet")  # among copies of a shard
_MAX_JSON_BYTES = 16 << 20  # of a .json file that may be a sidecar

_FormatsByPath = dict[str, str | None]  # None for a file that is not data


@dataclass(frozen=True)
class FileInspector:
    """Reads the head of a file, to see whether it has the text fields that `reader` wants."""

    reader: Reader

    def first_text(self, file: File) -> str | None:
        """Return the text of the file's first row, if it has one."""
        rows = self._first_block(file)
        return rows.batch[0] if rows and len(rows.batch) else None

    def lacks_text(self, file: File) -> bool:
        """Return whether the file is sound but lacks the fields. A broken file is left to fail when read."""
        if self.reader.all_strings and not _name_matches(_LISTING, file.path):
            return False
        if file.format == "json":
            with OpenFile(Span(file)) as stored, suppress(ValueError, RecursionError):
                value = json.loads(stored.data.read(_MAX_JSON_BYTES))
                items = value if isinstance(value, list) else [value]
                records = [item for item in items if isinstance(item, dict)]
                return not any(has_field(record, field) for record in records for field in self.reader.fields)
        rows = self._first_block(file)
        if rows is None or len(rows.batch):
            return False
        return any(
            skipped.problem.startswith(("no field", "no column")) for skipped in rows.skipped_records[:1]
        )

    def _first_block(self, file: File) -> RowBlock | None:
        with open_span(Span(file), replace(self.reader, on_error="skip", where=()), verify=False) as cursor:
            return next(cursor.rows(), None)


def data_entries(tree: FolderTree, folder: str, train_only: bool = False) -> list[str]:
    """Return the names in `folder` that may be data or hold it, in the order in which to read them.

    With `train_only`, a saved DatasetDict gives only its training split, if it has one.
    """
    names = sorted(tree.names_in(folder))
    saved = saved_files(tree, folder)
    if saved is not None:
        return saved
    if train_only and TRAIN in (saved_splits(tree, folder) or ()):
        return [TRAIN]
    skip = {name for sign, sidecars in _SIDECARS_BESIDE.items() if sign in names for name in sidecars}
    skip |= _uncommitted(tree, folder, names)
    skip |= {name for name in names if name.startswith(".") or _NEVER_DATA.fullmatch(name)}
    return [name for name in names if name not in skip]


def _uncommitted(tree: FolderTree, folder: str, names: Sequence[str]) -> set[str]:
    """The files that Databricks' marker files show to be overwritten, or of a write that never finished."""
    uncommitted: set[str] = set()
    for marker in names:
        if marker.startswith("_committed_"):
            removed = _names_in_json(tree, folder, marker, lambda commit: commit["removed"], "Databricks")
            uncommitted.update(removed or ())
        elif marker.startswith("_started_") and marker.replace("_started_", "_committed_") not in names:
            uncommitted.update(name for name in names if f"-tid-{marker.removeprefix('_started_')}-" in name)
    return uncommitted


def saved_splits(tree: FolderTree, folder: str) -> list[str] | None:
    """Return the splits of the DatasetDict that `save_to_disk` wrote in `folder`, if there is one."""
    return _names_in_json(tree, folder, "dataset_dict.json", lambda state: list(state["splits"]))


def saved_files(tree: FolderTree, folder: str) -> list[str] | None:
    """Return the files of a Dataset saved in `folder`, less the Arrow files left by `map` and `filter`."""
    if not tree.exists(os.path.join(folder, "dataset_info.json")):
        return None
    return _names_in_json(
        tree, folder, "state.json", lambda state: [file["filename"] for file in state["_data_files"]]
    )


def _names_in_json(
    tree: FolderTree, folder: str, name: str, pick: Callable[[Any], list[str]], writer: str = "`save_to_disk`"
) -> list[str] | None:
    path = os.path.join(folder, name)
    if not tree.exists(path):
        return None
    try:
        return pick(json.loads(to_path(path).read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise DsirError(f"{path} is not as {writer} writes it. Save or copy the dataset again.") from None


def is_run_file(tree: FolderTree, path: str) -> bool:
    """Return whether dsir wrote `path` beside the data of a finished run, so that it needs no warning."""
    signs = (os.path.join(os.path.dirname(path), name) for name in ("run.json", "manifest.json"))
    return _name_matches(_RUN_FILES, path) and all(map(tree.exists, signs))


def data_among(tree: FolderTree, paths: Sequence[str], inspector: FileInspector | None) -> list[str]:
    """Return the `paths` that are data. A file is opened only if formats are mixed, or it has no suffix."""
    paths = [path for path in paths if not _name_matches(_METADATA, path) and not _is_documentation(path)]
    formats = {path: _format_by_name(path) for path in paths}
    if inspector and any(formats.values()):
        formats |= {path: "table" for path in paths if _is_table_without_suffix(tree, path)}
        # Archives or MDS shards beside nothing but their index: the error from reading them names the format.
        foreign = [path for path in paths if format_suffix(path) in FOREIGN_SUFFIXES]
        known = (path for path in paths if formats[path])
        is_index = (_name_matches(_INDEX, path) and inspector.lacks_text(tree.file(path)) for path in known)
        if foreign and all(is_index):
            return foreign
    if inspector and len(set(formats.values()) - {None}) > 1:
        formats |= dict.fromkeys(_files_without_text(tree, formats, inspector))
        formats |= dict.fromkeys(_converted_copies(tree, formats, inspector))
    shards = [path for path in paths if formats[path] not in (None, "text")]
    if not shards:  # `part-00000` may well be JSON Lines
        shards = [path for path in paths if _is_numbered(path) and not _has_format_suffix(path)]
    shard_folders = set().union(*map(_folder_and_parents, set(map(os.path.dirname, shards))))

    def may_list_questions(path: str) -> bool:
        any_field = inspector is not None and inspector.reader.all_strings
        return any_field and format_suffix(path) in (".txt", ".text")

    def is_document(path: str) -> bool:
        """If there are shards, a text file beside or above them, or in a folder like docs/, is a note."""
        own_folders = _folder_and_parents(os.path.dirname(path)) - shard_folders
        in_docs = shards and any(_name_matches(_DOCUMENTATION_FOLDERS, folder) for folder in own_folders)
        return (bool(own_folders) or may_list_questions(path)) and not in_docs

    data = {*shards, *(path for path in paths if formats[path] == "text" and is_document(path))}
    return [path for path in paths if path in data] or paths


def _is_table_without_suffix(tree: FolderTree, path: str) -> bool:
    """Hive and Trino number their Parquet files, and give them no suffix."""
    if "." not in os.path.basename(path) and _is_numbered(path):
        with suppress(DsirError, FileNotFoundError):  # a pipe, or a link to nothing
            return with_detected_format(tree.file(path)).is_table
    return False


def _files_without_text(tree: FolderTree, formats: _FormatsByPath, inspector: FileInspector) -> list[str]:
    """Find listings and tables of figures. A numbered shard without text is kept, and fails when read."""

    def lacks_text(path: str) -> bool:
        return inspector.lacks_text(tree.file(path))

    def size(paths: Sequence[str]) -> int:
        return sum(tree.file(path).size for path in paths)

    textless: list[str] = []
    for format in set(formats.values()) - {None, "text"}:
        paths = [path for path in formats if formats[path] == format]
        unnumbered = [path for path in paths if not _is_numbered(path)]
        suspects = [path for path in unnumbered if format != "jsonl" or _base_stem(path) == "metadata"]
        textless += filter(lacks_text, suspects)
        numbered = list(filter(_is_numbered, paths))
        if format not in ("json", "jsonl") and all(map(lacks_text, numbered)):
            textless += numbered
    rest = [path for path in formats.keys() - textless if formats[path]]
    # If all else is a few smaller notes, then the textless files are the data and the field's name is wrong.
    is_data = all(formats[path] == "text" for path in rest) and size(rest) < size(textless)
    return [] if is_data else textless


def _converted_copies(tree: FolderTree, formats: _FormatsByPath, inspector: FileInspector) -> list[str]:
    """Find shards with the same stem and the same first text as a shard in a preferred format."""
    by_stem: dict[str, list[str]] = {}
    for format in dict.fromkeys([*_PREFERRED_FORMATS, *FORMATS]):
        if format == "text":  # a folder of texts has no shards
            continue
        for path in formats:
            if formats[path] == format:
                by_stem.setdefault(_base_stem(path), []).append(path)
    copies = []
    for paths in by_stem.values():
        if formats[paths[0]] == formats[paths[-1]]:
            continue
        best_format: dict[int, str | None] = {}  # by the hash of the first text
        for path in paths:
            text = inspector.first_text(tree.file(path))
            if text and best_format.setdefault(hash(text), formats[path]) != formats[path]:
                copies.append(path)
    return copies


def _format_by_name(path: str) -> str | None:
    if compression_named(path) and not _has_format_suffix(path):  # 00.zst or part.07.gz, but not old.tar.gz
        return "jsonl"
    format = format_named(path)
    return "jsonl" if format == "json" and not path.lower().endswith(".json") else format


def _is_documentation(path: str) -> bool:
    return _name_matches(_DOCUMENTATION, path) and _format_by_name(path) in (None, "text")


def _base_stem(path: str) -> str:
    return stem(os.path.basename(path))


def _name_matches(pattern: re.Pattern[str], path: str) -> bool:
    return pattern.fullmatch(os.path.basename(path).lower()) is not None


def _has_format_suffix(path: str) -> bool:
    return any(map(str.isalpha, format_suffix(path)[:2]))


def _is_numbered(path: str) -> bool:
    return any(map(str.isdigit, os.path.basename(path)))


def _folder_and_parents(folder: str) -> set[str]:
    parent = os.path.dirname(folder)
    return {folder} if parent == folder else {folder, *_folder_and_parents(parent)}
