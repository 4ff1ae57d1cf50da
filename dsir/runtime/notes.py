"""Notes: the files beside a run's results that people may edit, such as a dataset card.

They are no outputs of the run, so an edit does not make it unfinished. A note's last line has a checksum, by
which dsir knows its own unedited files from those that it must leave alone.
"""

import hashlib
import logging
from typing import NamedTuple

from dsir.runtime.atomic import atomic_write
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SIGNATURE = b"Written by dsir. format_version"


class Note(NamedTuple):
    name: str
    text: str
    keeps_edits: bool = True  # or else a later run replaces it in any case


def write_note(path: AnyPath, note: Note) -> None:
    """Write a note to `path`, unless the file there is someone else's or has edits to keep."""
    if path.is_file():
        stored = path.read_bytes()
        if not (_is_unedited(path.name, stored) if note.keeps_edits else _SIGNATURE in stored):
            log.warning(
                "%s is not as dsir wrote it, so it is kept. To get this run's, move it and run again.", path
            )
            return
    with atomic_write(path) as file:
        file.write(_signed(path.name, note.text.encode()))


def remove_note(path: AnyPath) -> None:
    """Remove an earlier run's note, if it is unedited."""
    if path.is_file() and _is_unedited(path.name, path.read_bytes()):
        path.unlink(missing_ok=True)


def _signed(name: str, text: bytes) -> bytes:
    comment = b"<!-- %s -->\n" if name.endswith(".md") else b"# %s\n"
    checksum = hashlib.sha256(text).hexdigest()[:16].encode()
    return text + comment % (b"%s %d, checksum %s" % (_SIGNATURE, FORMAT_VERSION, checksum))


def _is_unedited(name: str, stored: bytes) -> bool:
    text = b"".join(stored.splitlines(keepends=True)[:-1])
    return stored == _signed(name, text)
