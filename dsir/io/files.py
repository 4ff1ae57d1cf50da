"""An input file: its identity, what its name says of its format and compression, and how to open it."""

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
from dsir.io import FORMATS
from dsir.stores.client import ObjectInfo, RemoteFile, is_url, without_query
from dsir.stores.url import Url

COMPRESSIONS = {".gz": "gz", ".gzip": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
IN_MEMORY = "in memory"  # the format of a table or a `datasets.Dataset` that a program passed
STDIN = "-"
_HUB_COMMIT = re.compile("@[0-9a-f]{40}(?=/)")
_STREAM_NAME = re.compile(r"-|/dev/stdin|/dev/fd/\d+")

Partition = tuple[tuple[str, Any], ...]  # names and values of the columns that are constant in a whole file


@dataclass(frozen=True)
class File:
    """One input file, on a disk, in a store or in memory, as it was when the run found it."""

    name: str  # as the user spelled it, for messages
    path: str  # absolute, for manifests
    real: str  # the path with links resolved
    size: int
    modified_ns: int
    kind: str | None = None  # a key of FORMATS, if the name does not decide the format
    dataset: str | None = None  # the hf: name of the dataset that the file belongs to
    loader: str | None = None  # a digest of the options with which that dataset's own loader reads the file
    digest: str | None = None  # of the contents of a stream, or of an object that has no time or version
    version: str = ""  # of an object in a store: its ETag, or the like
    found_compression: str | None = None  # as the first bytes show it, whatever the name says
    partition: Partition = ()
    deleted: bytes = field(default=b"", repr=False)  # a bit for each row, set if its Delta table deleted it
    # The temporary file that holds a stream's bytes, or the table that a program passed.
    copy: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def at(cls, name: str, real_folder: str | None = None) -> "File":
        """Look up the file at a path or URL. Passing its `real_folder` saves resolving the folder's links."""
        if is_url(name):
            if remote_object := Url(name).stat():
                return cls.of_object(name, remote_object)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        status = os.lstat(name)
        is_link = stat.S_ISLNK(status.st_mode)
        if is_link:
            status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            raise DsirError(f"{name} is not a regular file, and dsir reads its inputs twice. Save it first.")
        folder, base = os.path.split(name)
        path = os.path.join(real_folder or os.path.realpath(folder), base)
        real = os.path.realpath(path) if is_link else path
        return cls(name, path, real, status.st_size, status.st_mtime_ns)

    @classmethod
    def of_object(cls, url: str, remote_object: ObjectInfo) -> "File":
        """Return the file for an object that a store has listed at `url`."""
        return cls(url, url, url, remote_object.size, 0, version=remote_object.version)

    @classmethod
    def of_stream(cls, name: str) -> "File":
        """Save standard input or a shell's `<(...)` to a temporary file, so that it can be read again."""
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
        """The file's key in FORMATS. A file whose name tells nothing is taken for JSON Lines."""
        return self.kind or format_named(self.name) or "jsonl"

    @property
    def is_table(self) -> bool:
        return FORMATS[self.format].table

    @cached_property
    def compression(self) -> str | None:
        """None for a table: a name such as x.parquet.gzip only says how its columns are compressed."""
        return None if self.is_table else self.found_compression or compression_named(self.name)

    @property
    def can_seek(self) -> bool:
        """Whether reading can begin in the middle of the file."""
        return FORMATS[self.format].seeks and not self.compression

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.real)

    @property
    def identity(self) -> dict[str, str | int]:
        """All that the file's rows depend on. It is stored in manifests, and is part of ledger keys."""
        identity: dict[str, str | int] = {"path": self.path}
        if self.digest:
            identity |= {"size": self.size, "sha256": self.digest}
        elif self.version:
            if self.path.startswith("hf:"):  # a commit to the Hub leaves most files as they were
                identity["path"] = _HUB_COMMIT.sub("", self.path, 1)
            identity |= {"size": self.size, "etag": self.version}
        else:
            if self.real != self.path:
                identity["links_to"] = self.real
            if self.dataset:
                identity["dataset"] = self.dataset
            identity |= {"size": self.size, "modified_ns": self.modified_ns}
        if self.loader:
            identity["loader"] = self.loader
        if self.partition:
            identity["partition"] = json.dumps(dict(self.partition), default=str)
        if self.deleted:
            identity["deleted_rows"] = hashlib.sha256(self.deleted).hexdigest()
        return identity

    def open(self, stop: int | None = None, whole_from: int | None = None) -> BinaryIO:
        """Open the stored bytes. `stop` and `whole_from` tell a store what will be read: see `RemoteFile`."""
        if self.kind == IN_MEMORY:
            return BytesIO()
        if self.remote:
            known = ObjectInfo(self.size, self.version)
            return BufferedReader(RemoteFile(self.real, self.name, known, stop, whole_from))
        return open(self.real if self.copy else self.path, "rb")

    def not_as_scored(self) -> DsirError:
        """Return the error for a file whose rows are not where the scoring pass found them."""
        return DsirError(
            f"{self.name} changed after it was scored, but kept its size and time.\n"
            "Give it a new time with `touch`, and run again with --overwrite."
        )

    def with_digest(self) -> "File":
        """Read the whole file, and return it identified by the SHA-256 of its contents."""
        with self.open() as file:
            digest = hashlib.file_digest(cast(BufferedReader, file), "sha256")
        return replace(self, digest=digest.hexdigest())


def in_utf8(name: str) -> str:
    """Return a file's name as valid Unicode, with any byte that is not UTF-8 escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_stream(name: str) -> bool:
    """Return whether a name stands for standard input or for a shell's `<(...)`."""
    return _STREAM_NAME.fullmatch(name) is not None


def compression_named(name: str) -> str | None:
    """Return the compression that a file's name gives, if any."""
    return COMPRESSIONS.get(os.path.splitext(without_query(name))[1].lower())


def format_named(name: str) -> str | None:
    """Return the key in FORMATS that a file's name gives, if any."""
    return _format_with_suffix(format_suffix(name))


def format_suffix(name: str) -> str:
    """Return a name's last suffix in lower case, not counting that of a compression."""
    rest, suffix = os.path.splitext(without_query(name).lower())
    return os.path.splitext(rest)[1] if suffix in COMPRESSIONS else suffix


def stem(name: str) -> str:
    """Return a file's name without the suffixes of its compression and its format, such as .warc.wet.gz."""
    for is_known in (COMPRESSIONS.get, _format_with_suffix, lambda suffix: suffix == ".warc"):
        rest, suffix = os.path.splitext(name)
        if is_known(suffix.lower()):
            name = rest
    return name


def _format_with_suffix(suffix: str) -> str | None:
    for name, spec in FORMATS.items():
        if suffix in spec.suffixes.split():
            return name
    return None
