"""From the files, folders and patterns that a user names to a list of files."""

import glob
import logging
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from dsir.errors import DsirError

log = logging.getLogger(__name__)

_COMPRESSIONS = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".parquet", ".arrow", ".csv", ".tsv")
# Not data, although they are JSON. With dsir's own among them, one selection can be the next one's pool.
_METADATA = [
    f"{name}.json" for name in ("manifest", "report", "run", "weights", "dataset_info", "dataset_infos")
]


@dataclass(frozen=True)
class File:
    name: str  # as the user spelled it, for messages
    path: str  # absolute, for the record
    real: str  # what that leads to, if it is a link
    size: int
    modified_ns: int

    @classmethod
    def at(cls, name: str) -> "File":
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            raise DsirError(f"{name} is not a regular file, and dsir reads its inputs twice. Save it first.")
        folder, base = os.path.split(name)
        path = os.path.join(os.path.realpath(folder), base)
        real = os.path.realpath(path) if os.path.islink(path) else path
        return cls(name, path, real, status.st_size, status.st_mtime_ns)

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())

    @property
    def identity(self) -> dict[str, str | int]:
        link = {} if self.real == self.path else {"links_to": self.real}
        return {"path": self.path, **link, "size": self.size, "modified_ns": self.modified_ns}


def find(names: Sequence[str]) -> tuple[list[File], set[str]]:
    """The files that `names` stand for, in the order given, each once; and the real folders searched."""
    files: dict[str, File] = {}
    folders: set[str] = set()
    repeated = []
    for name in names:
        found, searched = _expand(name)
        folders |= searched
        for file in map(File.at, found):
            if (suffix := _format_suffix(file.name)) in _OTHER_FORMATS:
                raise DsirError(f"{file.name}: dsir reads JSON Lines, not {suffix} files. Convert it first.")
            if file.compression and not file.size:  # an archive of nothing still has a header
                raise DsirError(f"{file.name} is damaged or cut short: it has no bytes. Copy it again.")
            if files.setdefault(file.real, file) is not file:
                repeated.append(file.name)
    if repeated:
        log.warning("Named more than once, and read once: %s.", some_of(repeated))
    return list(files.values()), folders


def matches_anything(name: str) -> bool:
    return os.path.lexists(name) or next(glob.iglob(name, recursive=True), None) is not None


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def patterns(files: Sequence[File]) -> list[str]:
    """Patterns that match these files and no others: one, if their folder and suffix can say it."""
    each = [file.path for file in files]
    first = os.path.basename(each[0])
    one = os.path.join(glob.escape(os.path.commonpath(each)), "**", "*" + first.removeprefix(stem(first)))
    return [one] if set(glob.iglob(one, recursive=True)) == set(each) else list(map(glob.escape, each))


def stem(name: str) -> str:
    """A file's name without the suffixes of its format and its compression."""
    for suffixes in (_COMPRESSIONS, _JSON_LINES):
        rest, suffix = os.path.splitext(name)
        name = rest if suffix.lower() in suffixes else name
    return name


def _expand(name: str) -> tuple[list[str], set[str]]:
    if os.path.exists(name):
        if not os.path.isdir(name):
            return [name], set()
        matches = [name]
    elif glob.escape(name) == name:
        raise DsirError(f"{name}: no such file or folder. Check the path.")
    elif not (matches := glob.glob(name, recursive=True)):
        raise DsirError(f"{name}: this pattern matches nothing. Check it; ** stands for any folders.")
    seen: set[str] = set()
    found = {path for match in sorted(matches) for path in _walk(match, seen)}
    ordered = sorted(found, key=lambda path: PurePath(path).parts)
    # Where no name looks like a shard's, they are all tried: `part-00000` may well be JSON Lines.
    candidates = [path for path in ordered if os.path.basename(path) not in _METADATA]
    shards = [path for path in candidates if _looks_like_shard(path)] or candidates
    if not shards:
        raise DsirError(f"{name} holds no data files. Check the path.")
    if len(shards) < len(ordered):
        others = sorted(found.difference(shards))
        log.warning("Passed over, as not named like JSON Lines: %s.", some_of(others))
    return shards, seen


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    """The files below `path` that are not hidden. Links are followed, to each folder once."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        for entry in sorted(os.listdir(path)):
            if not entry.startswith("."):
                yield from _walk(os.path.join(path, entry), seen)


def _format_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix


def _looks_like_shard(name: str) -> bool:
    suffix, compressed = _format_suffix(name), os.path.splitext(name)[1].lower() in _COMPRESSIONS
    # 00.zst and part.07.gz name no format, unlike old.tar.gz.
    return suffix in _JSON_LINES or (compressed and not suffix[1:].isalpha())
