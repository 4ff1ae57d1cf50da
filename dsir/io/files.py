"""An input file: what its name says of its format, and how to open it."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BufferedReader, BytesIO
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, cast

from dsir.errors import DsirError, UsageError
from dsir.stores.client import Object, Remote, is_url, without_query
from dsir.stores.url import Url

COMPRESSIONS = {".gz": "gz", ".gzip": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    ".json": "json",  # JSON Lines or one array
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".wet": "wet",
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], "text"),
}
HELD = "held"  # the format of a table or a `datasets.Dataset` that a program passed
TABLES = ("parquet", "arrow", "dataset", HELD)
STDIN = "-"
MARK = b"\xef\xbb\xbf"
_COMMIT = re.compile("@[0-9a-f]{40}(?=/)")
_STREAM = re.compile(r"-|/dev/stdin|/dev/fd/\d+")

Partition = tuple[tuple[str, Any], ...]  # columns that have one value for a whole file: names and values


@dataclass(frozen=True)
class File:
    name: str  # as the user spelled it, for messages
    path: str  # absolute, for the record
    real: str  # what that leads to, if it is a link
    size: int
    modified_ns: int
    kind: str | None = None  # the format, if not by its name: as `detection.format_of` gives it, or "foreign"
    dataset: str | None = None  # the hf: name that it is a file of
    loader: str | None = None  # a digest of the options with which that dataset's own loader reads it
    digest: str | None = None  # of the contents of a stream or an object that has no time or version
    version: str = ""  # of an object in a store: its ETag, or the like
    found_compression: str | None = None  # of a file whose name does not say that it is compressed
    partition: Partition = ()
    deleted: bytes = field(default=b"", repr=False)  # a bit for each row that its Delta table has deleted
    # Keeps a stream's bytes on disk, or is the table that a program passed.
    copy: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, name: str, real_folder: str | None = None) -> "File":
        if is_url(name):
            if found := Url(name).found():
                return cls.of_object(name, found)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        status = os.lstat(name)
        status = os.stat(name) if (linked := stat.S_ISLNK(status.st_mode)) else status
        if not stat.S_ISREG(status.st_mode):
            raise DsirError(f"{name} is not a regular file, and dsir reads its inputs twice. Save it first.")
        folder, base = os.path.split(name)
        path = os.path.join(real_folder or os.path.realpath(folder), base)
        real = os.path.realpath(path) if linked else path
        return cls(name, path, real, status.st_size, status.st_mtime_ns)

    @classmethod
    def of_object(cls, url: str, found: Object) -> "File":
        return cls(url, url, url, found.size, 0, version=found.version)

    @classmethod
    def of_stream(cls, name: str) -> "File":
        """Standard input or a shell's `<(...)`, saved so that it can be read again."""
        copy = NamedTemporaryFile(prefix="dsir-")  # noqa: SIM115
        with ExitStack() as stack:
            source = sys.stdin.buffer if name == STDIN else stack.enter_context(open(name, "rb"))
            if source.isatty():
                raise UsageError(
                    f"{name} is standard input, but nothing is piped in. Pipe JSON, or name a file."
                )
            shutil.copyfileobj(source, copy)
        shown = "standard input" if name == STDIN else name
        if not copy.tell():
            raise DsirError(f"Nothing came from {shown}. Check the pipe; to name it twice, save it first.")
        copy.flush()
        return replace(cls.at(copy.name), name=shown, path=STDIN, kind="json", copy=copy).with_digest()

    @cached_property
    def format(self) -> str:
        return self.kind or FORMATS.get(format_suffix(self.name), "jsonl")

    @cached_property
    def compression(self) -> str | None:
        """A table is compressed inside, which is all that a name such as x.parquet.gzip means."""
        return None if self.format in TABLES else self.found_compression or compression_named(self.name)

    @property
    def divisible(self) -> bool:
        """Whether reading can begin in its middle."""
        return self.format in ("jsonl", "parquet", HELD) and not self.compression

    @property
    def unit(self) -> str:
        """What a place in it is counted in, for a person."""
        if self.format == "wet":
            return "record"
        return "row" if self.format in TABLES else "line"

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.real)

    @property
    def identity(self) -> dict[str, str | int]:
        """All that the file's rows depend on. It is recorded in manifests, and is part of ledger keys."""
        known: dict[str, str | int] = {"path": self.path}
        if self.digest:
            known |= {"size": self.size, "sha256": self.digest}
        elif self.version:
            # A commit to a Hub repository leaves most of its files as they were.
            known["path"] = _COMMIT.sub("", self.path, 1) if self.path.startswith("hf:") else self.path
            known |= {"size": self.size, "etag": self.version}
        else:
            known |= {} if self.real == self.path else {"links_to": self.real}
            known |= {"dataset": self.dataset} if self.dataset else {}
            known |= {"size": self.size, "modified_ns": self.modified_ns}
        if self.loader:
            known["loader"] = self.loader
        if self.partition:
            known["partition"] = json.dumps(dict(self.partition), default=str)
        if self.deleted:
            known["deleted_rows"] = hashlib.sha256(self.deleted).hexdigest()
        return known

    def open(self, stop: int | None = None) -> BinaryIO:
        """Little is wanted after `stop`."""
        if self.kind == HELD:
            return BytesIO()
        if self.remote:
            return BufferedReader(Remote(self.real, self.name, Object(self.size, self.version), stop))
        return open(self.real if self.copy else self.path, "rb")

    def not_as_scored(self) -> DsirError:
        return DsirError(
            f"{self.name} changed after it was scored, but kept its size and time.\n"
            "Give it a new time with `touch`, and run again with --overwrite."
        )

    def with_digest(self) -> "File":
        """This file, known by its contents. It is read through for that."""
        with self.open() as file:
            digest = hashlib.file_digest(cast(BufferedReader, file), "sha256")
        return replace(self, digest=digest.hexdigest())


def in_utf8(name: str) -> str:
    """A file's name as text that can be stored, which it need not be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_stream(name: str) -> bool:
    return _STREAM.fullmatch(name) is not None


def compression_named(name: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(without_query(name))[1].lower())


def format_suffix(name: str) -> str:
    rest, suffix = os.path.splitext(without_query(name).lower())
    return os.path.splitext(rest)[1] if suffix in COMPRESSIONS else suffix


def stem(name: str) -> str:
    """A file's name without the suffixes of its format and its compression."""
    for suffixes in (COMPRESSIONS, FORMATS, [".warc"]):
        rest, suffix = os.path.splitext(name)
        name = rest if suffix.lower() in suffixes else name
    return name
