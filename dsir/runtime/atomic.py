"""Writing a file, on a disk or in an object store, so that a reader sees all of it or none of it."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any, BinaryIO, cast

from dsir.runtime.locks import check_leases
from dsir.stores.url import AnyPath, Url

UNFINISHED = ".dsir-partial"  # the suffix of a file that is still being written
_MAX_INDENTED_CHARS = 1 << 20


@contextmanager
def atomic_write(path: AnyPath, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` once the context ends without an error.

    A local file that is not `durable` is not flushed, so it may be damaged if the machine loses power.
    """
    with _upload_when_written(path) if isinstance(path, Url) else atomic_local_write(path, durable) as file:
        yield file
        check_leases(path)


@contextmanager
def atomic_local_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a hidden file beside `path`. When the context ends, flush it to the disk and rename it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _upload_when_written(url: Url) -> Iterator[BinaryIO]:
    """Write to a local file first, so that a failed upload can begin again."""
    with NamedTemporaryFile(suffix=UNFINISHED) as temporary:
        try:
            yield cast(BinaryIO, temporary.file)
            temporary.flush()
        except OSError as error:
            error.filename = error.filename or temporary.name
            raise
        url.upload(temporary.name)


def release_cache(path: AnyPath) -> None:
    """Let the system reuse the memory in which it caches a finished file, which this run will not read."""
    if isinstance(path, Path) and hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def scratch_file(folder: AnyPath) -> BinaryIO:
    """Open a nameless file, so that a crash leaves nothing behind. It is in `folder` if that is on a disk."""
    if isinstance(folder, Url):
        return cast(BinaryIO, TemporaryFile())
    folder.mkdir(parents=True, exist_ok=True)
    return cast(BinaryIO, TemporaryFile(dir=folder))


def remove_folder(folder: AnyPath) -> None:
    """Remove a folder and everything in it, unless another run has taken it over."""
    if isinstance(folder, Url):
        folder.clear()
    else:
        check_leases(folder)
        shutil.rmtree(folder, ignore_errors=True)


def as_json(value: Any) -> bytes:
    """Encode a value as JSON. Indenting is slow, so JSON that is too long for a person stays on one line."""
    text = json.dumps(value, allow_nan=False)
    return (text if len(text) > _MAX_INDENTED_CHARS else json.dumps(value, indent=2)).encode() + b"\n"


def write_json(path: AnyPath, value: Any) -> None:
    """Write a value to a JSON file, atomically."""
    with atomic_write(path) as file:
        file.write(as_json(value))


def read_json(path: AnyPath) -> dict[str, Any] | None:
    """Read a JSON object that dsir wrote. Returns None if the file is missing or holds something else."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) and "format_version" in value else None
