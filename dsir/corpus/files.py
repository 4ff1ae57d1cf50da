"""An input file: what its name says of its format, and how to open it."""

import errno
import hashlib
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
from dsir.stores.remote import Remote
from dsir.stores.systems import Object, is_url
from dsir.stores.url import Url

COMPRESSIONS = {".gz": "gz", ".gzip": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    ".json": "json",  # JSON Lines or one array
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys([".txt", ".text", ".md", ".markdown"], "text"),
}
HELD = "held"  # the format of a `datasets.Dataset` that a program passed
TABLES = ("parquet", "arrow", "dataset", HELD)
STDIN = "-"
MARK = b"\xef\xbb\xbf"
_STREAM = re.compile(r"-|/dev/stdin|/dev/fd/\d+")
_SPREAD_OUT = re.compile(rb"\s*(\[|\{[ \t]*[\r\n])")


@dataclass(frozen=True)
class File:
    name: str  # as the user spelled it, for messages
    path: str  # absolute, for the record
    real: str  # what that leads to, if it is a link
    size: int
    modified_ns: int
    kind: str | None = None  # the format, where more is known of it than the name
    dataset: str | None = None  # the hf: name that it is a file of
    digest: str | None = None  # of a stream, which has no time to know it by
    version: str = ""  # of an object in a store: its ETag, or the like
    # Keeps a stream's bytes on disk, or is the Dataset.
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
        copy.seek(0)
        digest = hashlib.file_digest(cast(BufferedReader, copy), "sha256").hexdigest()
        return replace(cls.at(copy.name), name=shown, path=STDIN, kind="json", digest=digest, copy=copy)

    @cached_property
    def format(self) -> str:
        return self.kind or FORMATS.get(format_suffix(self.name), "jsonl")

    @cached_property
    def compression(self) -> str | None:
        """A table is compressed inside, which is all that a name such as x.parquet.gzip means."""
        return None if self.format in TABLES else compression_named(self.name)

    @property
    def divisible(self) -> bool:
        """Whether reading can begin in its middle."""
        return self.format in ("jsonl", "parquet", HELD) and not self.compression

    @property
    def unit(self) -> str:
        """What a place in it is counted in, for a person."""
        return "row" if self.format in TABLES else "line"

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.real)

    @property
    def identity(self) -> dict[str, str | int]:
        if self.digest:
            return {"path": self.path, "size": self.size, "sha256": self.digest}
        if self.version:
            return {"path": self.path, "size": self.size, "etag": self.version}
        more = {} if self.real == self.path else {"links_to": self.real}
        more |= {"dataset": self.dataset} if self.dataset else {}
        return {"path": self.path, **more, "size": self.size, "modified_ns": self.modified_ns}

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

    def settled(self) -> "File":
        """Knowing whether a plain .json file is JSON Lines, which several workers can share."""
        if self.format != "json" or self.compression or (self.remote and self.dataset):
            return self
        with self.open() as file:
            head = file.read(4096)
        is_lines = head.removeprefix(MARK).lstrip()[:1] in (b"{", b'"') and not is_spread_out(head)
        return replace(self, kind="jsonl") if is_lines else self


def in_utf8(name: str) -> str:
    """A file's name as text that can be stored, which it need not be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def is_stream(name: str) -> bool:
    return _STREAM.fullmatch(name) is not None


def is_spread_out(head: bytes) -> bool:
    """Whether JSON that begins so is an array or a pretty-printed object, and so not JSON Lines."""
    return _SPREAD_OUT.match(head.removeprefix(MARK)) is not None


def compression_named(name: str) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(name)[1].lower())


def format_suffix(name: str) -> str:
    rest, suffix = os.path.splitext(name.lower())
    return os.path.splitext(rest)[1] if suffix in COMPRESSIONS else suffix


def stem(name: str) -> str:
    """A file's name without the suffixes of its format and its compression."""
    for suffixes in (COMPRESSIONS, FORMATS):
        rest, suffix = os.path.splitext(name)
        name = rest if suffix.lower() in suffixes else name
    return name
