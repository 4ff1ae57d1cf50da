"""Writing a file, on a disk or in a store, so that its name never stands for less than all of it.

Writing a local file under another name until it is whole.
"""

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

UNFINISHED = ".dsir-partial"


@contextmanager
def atomic_local_write(path: Path) -> Iterator[BinaryIO]:
    """Write aside, under a hidden name; flush to the disk; rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        with open(aside, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(aside, path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names no file
        raise
    finally:
        aside.unlink(missing_ok=True)


_READABLE = 1 << 20


@contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    with _uploaded(path) if isinstance(path, Url) else atomic_local_write(path) as file:
        yield file
        check_leases(path)


@contextmanager
def _uploaded(url: Url) -> Iterator[BinaryIO]:
    """From a file on this machine, so that a failed upload can begin again."""
    with NamedTemporaryFile(suffix=UNFINISHED) as aside:
        try:
            yield cast(BinaryIO, aside.file)
            aside.flush()
        except OSError as error:
            error.filename = error.filename or aside.name
            raise
        url.upload(aside.name)


def scratch_file(folder: AnyPath) -> BinaryIO:
    """A file without a name, so that a crash leaves nothing behind: in the folder, if that is on a disk."""
    if isinstance(folder, Url):
        return cast(BinaryIO, TemporaryFile())
    folder.mkdir(parents=True, exist_ok=True)
    return cast(BinaryIO, TemporaryFile(dir=folder))


def remove_folder(folder: AnyPath) -> None:
    if isinstance(folder, Url):
        folder.clear()
    else:
        check_leases(folder)
        shutil.rmtree(folder, ignore_errors=True)


def as_json(value: Any) -> bytes:
    """Indented, unless it is too long to read: that takes many times as long."""
    text = json.dumps(value, allow_nan=False)
    return (text if len(text) > _READABLE else json.dumps(value, indent=2)).encode() + b"\n"


def write_json(path: AnyPath, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(as_json(value))


def read_json(path: AnyPath) -> dict[str, Any] | None:
    """A JSON object that dsir wrote, or None if the file is missing or is something else."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) and "format_version" in value else None
