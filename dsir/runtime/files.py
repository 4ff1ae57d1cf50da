"""Writing a file, on a disk or in a store, so that its name never stands for less than all of it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Any, BinaryIO, cast

from dsir.aside import UNFINISHED, renamed
from dsir.runtime.disk_lease import check_leases
from dsir.stores.url import Place, Url

_READABLE = 1 << 20


@contextmanager
def atomic(path: Place) -> Iterator[BinaryIO]:
    with _uploaded(path) if isinstance(path, Url) else renamed(path) as file:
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


def scratch(folder: Place) -> BinaryIO:
    """A file without a name, so that a crash leaves nothing behind: in the folder, if that is on a disk."""
    if isinstance(folder, Url):
        return cast(BinaryIO, TemporaryFile())
    folder.mkdir(parents=True, exist_ok=True)
    return cast(BinaryIO, TemporaryFile(dir=folder))


def remove_folder(folder: Place) -> None:
    if isinstance(folder, Url):
        folder.clear()
    else:
        check_leases(folder)
        shutil.rmtree(folder, ignore_errors=True)


def as_json(value: Any) -> bytes:
    """Indented, unless it is too long to read: that takes many times as long."""
    text = json.dumps(value, allow_nan=False)
    return (text if len(text) > _READABLE else json.dumps(value, indent=2)).encode() + b"\n"


def write_json(path: Place, value: Any) -> None:
    with atomic(path) as file:
        file.write(as_json(value))


def read_json(path: Place) -> dict[str, Any] | None:
    """A JSON object that dsir wrote, or None if the file is missing or is something else."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None
    return value if isinstance(value, dict) and "format_version" in value else None
