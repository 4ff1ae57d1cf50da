"""Table formats whose folders keep deleted and replaced rows, and a log that says which files are live.

Delta tables are read through `deltalake`. The others are refused, since all of their files would be wrong.
"""

import os
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from dsir.corpus.files import File, Partition
from dsir.corpus.folders import Tree
from dsir.corpus.partitions import is_partition
from dsir.errors import DsirError, needs_extra
from dsir.stores.systems import is_url, system_of
from dsir.stores.url import plain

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
