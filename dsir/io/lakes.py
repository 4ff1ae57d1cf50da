"""The folder layouts of data lakes: Hive partitions, and table formats with a transaction log.

A Hive partition is a folder named like `lang=en`, which stands for a column of the files below it.

A table's folder keeps deleted and replaced rows, and its log says which files are live. Delta tables are read
through `deltalake`. Other table formats are refused, because reading all their files would give wrong rows.
"""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from dsir.errors import DsirError, needs_extra
from dsir.io.files import Partition, in_utf8
from dsir.io.folders import FolderTree
from dsir.stores.client import is_url, resolve_url, without_query
from dsir.stores.url import strip_file_scheme

DELTA = "Delta"
# The names in a table's folder that show its format. Iceberg's are too common to go by alone.
_TABLE_ENTRIES = {
    DELTA: {"_delta_log"},
    "Hudi": {".hoodie"},
    "Paimon": {"snapshot", "manifest", "schema"},
    "Lance": {"_versions", "data"},
}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?")
_PARTITION_FOLDER = re.compile(r"([^\W\d][\w%. -]*)=([^=]*)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

RawPartition = dict[str, str | None]  # a file's partition columns, with the values still as text


def raw_partition(path: str, root: str) -> RawPartition:
    """Return the columns that the folders of the file `path` give it.

    They come from the partition folders below `root`, where the search began, and from those that lead
    directly to the file. One further up, as in /scratch/user=ann/pool/0.jsonl, is no part of the data.
    """
    if "=" not in path:
        return {}
    folders = list(map(_PARTITION_FOLDER.fullmatch, in_utf8(without_query(path)).split("/")[:-1]))
    below_root = path.removeprefix(root).lstrip("/").count("/")
    next_to_file = len(list(takewhile(bool, reversed(folders))))
    matches = filter(None, folders[len(folders) - max(below_root, next_to_file) :])
    return {unquote(match[1]): None if match[2] == _HIVE_NULL else unquote(match[2]) for match in matches}


def typed_partitions(by_file: Mapping[str, RawPartition]) -> dict[str, Partition]:
    """Give each file's columns their types: integers if every file's value is one, and otherwise strings."""
    columns = (column for partition in by_file.values() for column in partition.items())
    strings = {name for name, value in columns if value is not None and not _INTEGER.fullmatch(value)}

    def typed(name: str, value: str | None) -> tuple[str, str | int | None]:
        return name, value if value is None or name in strings else int(value)

    return {
        path: tuple(typed(*column) for column in partition.items()) for path, partition in by_file.items()
    }


class LiveFile(NamedTuple):
    """What a Delta table's log says about one of its files."""

    partition: Partition
    deleted: bytes  # a bit for each row, set if the row is deleted


class LakeTables:
    """Finds the tables in a folder tree, and reads each table's log once."""

    def __init__(self, tree: FolderTree) -> None:
        self.tree = tree
        self._formats: dict[str, str | None] = {}
        self._live_files: dict[str, dict[str, LiveFile]] = {}

    def format_at(self, folder: str) -> str | None:
        """Return the format of the table whose top folder is `folder`, or None if it is no table's."""
        if folder not in self._formats:
            names = self._names_in(folder)
            formats = [format for format, entries in _TABLE_ENTRIES.items() if entries <= names]
            metadata = os.path.join(folder, "metadata")
            has_metadata = "metadata" in names and self.tree.is_folder(metadata)
            if has_metadata and any(map(_ICEBERG_METADATA.fullmatch, self._names_in(metadata))):
                formats.append("Iceberg")
            self._formats[folder] = formats[0] if formats else None
        return self._formats[folder]

    def table_around(self, folder: str, root: str) -> str | None:
        """Return the real path of the table that `folder` is a part of, or None if there is none.

        The search goes up to `root`, and further only through the kinds of folder that tables make.
        """
        folder = self.tree.real_path(folder)
        inside_root = os.path.join(self.tree.real_path(root), "")
        while not self.format_at(folder):
            parent, name = os.path.split(folder)
            if not (folder.startswith(inside_root) or _PARTITION_FOLDER.fullmatch(name) or name == "data"):
                return None
            if parent == folder or is_url(parent) != is_url(folder):
                return None
            folder = parent
        return folder

    def live_files(self, folder: str) -> dict[str, LiveFile]:
        """Return the live files of the table in `folder`, by real path. Raises unless it is a Delta table."""
        format = self.format_at(folder)
        if format != DELTA:
            raise DsirError(
                f"{folder} is a table of {format}, which dsir does not read: its folder keeps deleted and "
                "replaced rows.\n"
                "Export its live rows as Parquet with the engine that wrote it, or name its live files."
            )
        real = self.tree.real_path(folder)
        if real not in self._live_files:
            self._live_files[real] = _read_delta_log(real)
        return self._live_files[real]

    def _names_in(self, folder: str) -> set[str]:
        """Empty for a folder that may not be listed: the right to read a file gives none to its parents."""
        try:
            return set(self.tree.names_in(folder))
        except (PermissionError, DsirError) as error:
            if isinstance(error, DsirError) and not isinstance(error.__cause__, PermissionError):
                raise
            return set()


def _read_delta_log(folder: str) -> dict[str, LiveFile]:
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
    columns = [name for name in ("path", "partition") if name in actions.column_names]
    for action in actions.select(columns).to_pylist():
        path = strip_file_scheme(unquote(action["path"]))
        path = path if is_url(path) else os.path.join(folder, path)  # a clone's files lie in another table
        partition = tuple((action.get("partition") or {}).items())
        live[path] = LiveFile(partition, deleted.get(os.path.basename(path), b""))
    return live


def _deleted_rows(table: Any) -> dict[str, bytes]:
    """The bitmap of each file's deleted rows, by the file's base name, which is unique in a table."""
    import pyarrow as pa

    deleted = {}
    if "deletionVectors" in (table.protocol().reader_features or ()):
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                bitmap = np.packbits(~kept.values.to_numpy(zero_copy_only=False))
                deleted[unquote(os.path.basename(uri))] = bitmap.tobytes()
    return deleted


def _storage_options(folder: str) -> dict[str, str]:
    """`deltalake` has an S3 client of its own, which must connect as fsspec's does."""
    options = {}
    if folder.startswith("s3"):
        if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["AWS_ALLOW_HTTP"] = "true"
        if resolve_url(folder)[0].anon:
            options["AWS_SKIP_SIGNATURE"] = "true"
    return options
