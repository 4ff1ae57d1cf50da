"""From the files, folders and patterns that a user names to a list of files."""

import glob
import logging
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePath

from dsir.errors import DsirError

log = logging.getLogger(__name__)

_COMPRESSIONS = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".parquet", ".arrow", ".csv", ".tsv")
# Not data, although they are JSON. With dsir's own among them, one selection can be the next one's pool.
_METADATA = ("manifest.json", "report.json", "run.json", "dataset_info.json", "dataset_infos.json")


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
        return {"path": self.path, "size": self.size, "modified_ns": self.modified_ns}


def find(names: Sequence[str]) -> list[File]:
    """The files that `names` stand for, in the order given, each once."""
    files: dict[str, File] = {}
    repeated = []
    for name in names:
        for file in map(File.at, _expand(name)):
            if (suffix := _format_suffix(file.name)) in _OTHER_FORMATS:
                raise DsirError(f"{file.name}: dsir reads JSON Lines, not {suffix} files. Convert it first.")
            if files.setdefault(file.real, file) is not file:
                repeated.append(file.name)
    if repeated:
        log.warning("Named more than once, and read once: %s.", some_of(repeated))
    return list(files.values())


def matches_anything(name: str) -> bool:
    return os.path.lexists(name) or next(glob.iglob(name, recursive=True), None) is not None


def refuse_overlap(written: Path, flag: str, names: Sequence[str], files: Sequence[File]) -> None:
    """Refuse a place to write that holds an input, or whose contents the next run would take for input."""
    place = written.resolve()
    inside = os.path.join(place, "")
    clashes = [
        file.name for file in files if any((at + os.sep).startswith(inside) for at in (file.path, file.real))
    ]
    for name in names:
        source = Path(name).resolve()
        if place.is_relative_to(source) if source.exists() else _could_match(source, place):
            clashes.append(name)
    if clashes:
        raise DsirError(
            f"{flag} {written} overlaps the input {clashes[0]}, and inputs are never written to.\n"
            f"Choose another {flag}."
        )


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _could_match(pattern: Path, folder: Path) -> bool:
    typical = folder / "data" / "part-00000.jsonl"
    for depth, (wanted, part) in enumerate(zip(pattern.parts, typical.parts, strict=False)):
        if wanted == "**":
            return True
        if wanted != part and not fnmatch(part, wanted):
            return False
        if depth == len(pattern.parts) - 1:
            return True
    return False


def _expand(name: str) -> list[str]:
    if os.path.exists(name):
        if not os.path.isdir(name):
            return [name]
        matches = [name]
    elif glob.escape(name) == name:
        raise DsirError(f"{name}: no such file or folder. Check the path.")
    elif not (matches := glob.glob(name, recursive=True)):
        raise DsirError(f"{name}: this pattern matches nothing. Check it; ** stands for any folders.")
    seen: set[str] = set()
    found = {path for match in sorted(matches) for path in _walk(match, seen)}
    ordered = sorted(found, key=lambda path: PurePath(path).parts)
    if not ordered:
        raise DsirError(f"{name} holds no files. Check the path.")
    # Where no name looks like a shard's, they are all tried: `part-00000` may well be JSON Lines.
    shards = [path for path in ordered if _looks_like_shard(path)] or ordered
    if len(shards) < len(ordered):
        others = [path for path in ordered if not _looks_like_shard(path)]
        log.warning("Passed over, as not named like JSON Lines: %s.", some_of(others))
    return shards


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
    if os.path.basename(name) in _METADATA:
        return False
    bare_archive = (
        os.path.splitext(name)[1].lower() in _COMPRESSIONS and not _format_suffix(name)[1:].isalpha()
    )
    return bare_archive or _format_suffix(name) in _JSON_LINES
