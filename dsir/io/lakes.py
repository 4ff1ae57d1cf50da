"""Table formats whose folders keep deleted and replaced rows, and a log that says which files are live.

Delta tables are read through `deltalake`. The others are refused, since all of their files would be wrong.

Hive partitions: folders named like `lang=en`, which stand for a column of the files below them.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np

from dsir.errors import DsirError, needs_extra
from dsir.io.files import File, Partition, in_utf8
from dsir.io.folders import Tree
from dsir.stores.client import is_url, system_of, without_query
from dsir.stores.url import plain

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


DELTA = "Delta"
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?")
# The names in a table's folder that mark its format. Iceberg's are too common to go by alone.
_MARKS = {
    DELTA: {"_delta_log"},
    "Hudi": {".hoodie"},
    "Paimon": {"snapshot", "manifest", "schema"},
    "Lance": {"_versions", "data"},
}
_EXPORT = "Export its live rows as Parquet with the engine that wrote it, or name its live files."


@dataclass(frozen=True)
class LiveFile:
    """What a Delta table's log adds to one of its files."""

    partition: Partition
    deleted: bytes


class Tables:
    """The tables that one search meets. Each log is read once."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._formats: dict[str, str | None] = {}
        self._live: dict[str, dict[str, LiveFile]] = {}

    def format_at(self, folder: str) -> str | None:
        """The format of the table whose own folder this is, if any."""
        if folder not in self._formats:
            names = self._names(folder)
            found = [format for format, marks in _MARKS.items() if marks <= names]
            metadata = os.path.join(folder, "metadata")
            if "metadata" in names and self.tree.is_folder(metadata):
                found += ["Iceberg"] * any(map(_ICEBERG_METADATA.fullmatch, self._names(metadata)))
            self._formats[folder] = found[0] if found else None
        return self._formats[folder]

    def _names(self, folder: str) -> set[str]:
        """Empty for a folder that may not be listed: the right to read a file gives none to its parents."""
        try:
            return set(self.tree.names(folder))
        except (PermissionError, DsirError) as error:
            if isinstance(error, DsirError) and not isinstance(error.__cause__, PermissionError):
                raise
            return set()

    def holding(self, folder: str, top: str) -> str | None:
        """The real folder of the table that `folder` is a part of, if any.

        It is looked for up to `top`, and further only through the kinds of folder that tables make.
        """
        folder = self.tree.real(folder)
        inside = os.path.join(self.tree.real(top), "")
        while not self.format_at(folder):
            parent, name = os.path.split(folder)
            if not (folder.startswith(inside) or is_partition(name) or name == "data"):
                return None
            if parent == folder or is_url(parent) != is_url(folder):
                return None
            folder = parent
        return folder

    def live_files(self, folder: str) -> dict[str, LiveFile]:
        """The live files of the table in `folder`, by real path. Raises unless it is a Delta table."""
        format = self.format_at(folder)
        if format != DELTA:
            raise DsirError(
                f"{folder} is a table of {format}, which dsir does not read: its folder keeps deleted and "
                f"replaced rows.\n{_EXPORT}"
            )
        real = self.tree.real(folder)
        if real not in self._live:
            self._live[real] = _read_log(real)
        return self._live[real]


def as_live(file: File, live: LiveFile) -> File:
    return replace(file, kind="parquet", partition=live.partition, deleted=live.deleted)


def _read_log(folder: str) -> dict[str, LiveFile]:
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise DsirError(needs_extra(f"{folder} is a Delta table, and reading it", "delta")) from None
    import pyarrow as pa

    try:
        table = DeltaTable(folder, storage_options=_storage_options(folder))
        column_mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        actions = pa.table(table.get_add_actions(flatten=False))
        deleted = _deleted_rows(table)
    except Exception as error:  # the library's errors have no narrower class in common
        raise DsirError(
            f"{folder} is a Delta table whose log could not be read: {error}\n"
            "Check that all of _delta_log was copied, and the credentials if it is in a store."
        ) from error
    if column_mapping != "none":
        raise DsirError(
            f"{folder} is a Delta table with column mapping, which dsir does not read: its files have other "
            "names for the columns, and keep dropped ones.\n"
            "Export its live rows as Parquet with the engine that wrote it."
        )
    live = {}
    for action in actions.select([n for n in ("path", "partition") if n in actions.column_names]).to_pylist():
        path = plain(unquote(action["path"]))
        path = path if is_url(path) else os.path.join(folder, path)  # a clone's files lie in another table
        partition = tuple((action.get("partition") or {}).items())
        live[path] = LiveFile(partition, deleted.get(os.path.basename(path), b""))
    return live


def _deleted_rows(table: Any) -> dict[str, bytes]:
    """A bit for each deleted row, by the file's base name, which is unique in a table."""
    import pyarrow as pa

    deleted: dict[str, bytes] = {}
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return deleted
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            marks = np.packbits(~kept.values.to_numpy(zero_copy_only=False))
            deleted[unquote(os.path.basename(uri))] = marks.tobytes()
    return deleted


def _storage_options(folder: str) -> dict[str, str]:
    """`deltalake` has a client of its own, which must reach S3 as the one that reads the files does."""
    options = {}
    if folder.startswith("s3"):
        if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["AWS_ALLOW_HTTP"] = "true"
        if system_of(folder)[0].anon:
            options["AWS_SKIP_SIGNATURE"] = "true"
    return options
