"""Checking what a job was given, before any work starts."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsir.errors import DsirError, UsageError, some_of
from dsir.io import paths
from dsir.io.files import STDIN, File
from dsir.io.in_memory import InMemory, as_file, is_in_memory, refuse_splits
from dsir.io.paths import WhichSplits
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sidecars import Glance
from dsir.options import positive_number
from dsir.stores.client import without_query
from dsir.stores.url import plain

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Data = PathLike | InMemory | Sequence[PathLike | InMemory]
Named = Mapping[str, Paths] | Sequence[str]
NamedData = Mapping[str, Data] | Sequence[str]
TargetData = Data | Mapping[Any, float]


@dataclass(frozen=True)
class Source:
    """Files that are read alike: a pool, a target, or a model."""

    names: list[str]  # as the user gave them
    files: list[File]
    folders: set[str]  # searched to find them
    reader: Reader
    share: float | None = None
    other_splits: dict[str, int] = field(default_factory=dict)  # how many files of each were left out

    @classmethod
    def of_file(cls, name: PathLike, reader: Reader) -> "Source":
        """An input that has no rows, so that it is not written over."""
        return cls(names := path_names(name), [File.at(names[0])], set(), reader)

    @classmethod
    def find(
        cls,
        given: Data | File,
        reader: Reader,
        share: float | None = None,
        streams: bool = False,
        which_splits: WhichSplits = "usual",
    ) -> "Source":
        """The files that `given` stands for. `streams` and `which_splits` are as for `paths.find`."""
        if not (each := each_input(given)):
            raise UsageError("Name at least one file, folder or pattern to read.")
        names = [its.name if isinstance(its, File) else its for its in each]
        found = paths.find(each, Glance(reader), streams, which_splits)
        return cls(names, found.files, found.folders, reader, share, found.other_splits)

    @classmethod
    def find_pool(cls, given: Data, reader: Reader) -> "Source":
        """A pool, whose folders and patterns give only their training split."""
        return cls.find(given, reader, which_splits="training")

    @property
    def name(self) -> str:
        return some_of(["standard input" if name == STDIN else name for name in self.names])

    @property
    def identity(self) -> list[dict[str, str | int]]:
        return [file.identity for file in self.files]

    @property
    def facts(self) -> dict[str, Any]:
        """What a manifest says of the files that were not read."""
        return in_use(other_splits=self.other_splits)

    def no_text(self, role: str, losses: SkippedRecords) -> DsirError:
        why = f"; {losses.count:,} bad records were skipped" if losses.count else ""
        first = f" The first: {losses.listed[0]['problem']}" if losses.listed else ""
        return DsirError(
            f'The {role} {self.name} is empty: it has no text in the field "{self.reader.fields[0]}"{why}.'
            f"{first}\n"
            f"Check the path and {self.reader.flag}."
        )


def find_targets(given: TargetData, reader: Reader) -> list[Source]:
    refuse_splits(given)
    if isinstance(given, Mapping):
        pairs: list[tuple[str | File, object]] = [(_one(name), share) for name, share in given.items()]
    else:
        pairs = [(its, None) if isinstance(its, File) else _split_share(its) for its in each_input(given)]
    if not pairs:
        raise UsageError("Give at least one --target.")
    sources = [
        Source.find(name, reader, None if share is None else _share(name, share), streams=True)
        for name, share in pairs
    ]
    if len({source.share is None for source in sources}) > 1:
        raise UsageError("Give every --target a share, as in PATH=0.5, or none of them, which pools them.")
    return sources


def find_each(given: Data | None, reader: Reader, which_splits: WhichSplits = "usual") -> list[Source]:
    return [Source.find(name, reader, streams=True, which_splits=which_splits) for name in each_input(given)]


def named_paths(flag: str, given: Named | None, known: Collection[str] = ()) -> dict[str, list[str]]:
    """From NAME=PATH, where a name may come again. A path, or a `known` name, may have = in it."""
    if isinstance(given, Mapping):
        return {name: path_names(places) for name, places in given.items()}
    found: dict[str, list[str]] = {}
    for pair in path_names(given or ()):
        name = max(
            (its for its in known if pair.startswith(f"{its}=")), key=len, default=pair.partition("=")[0]
        )
        if not (name and (path := pair[len(name) + 1 :])):
            raise UsageError(f"{flag} must be NAME=PATH, not {pair!r}.")
        found.setdefault(name, []).append(path)
    return found


def in_use(**settings: object) -> dict[str, Any]:
    """Only the options in use, so that a new option does not make an earlier run look like another."""
    return {name: value for name, value in settings.items() if value}


def path_names(given: Paths) -> list[str]:
    return [plain(os.fspath(name)) for name in ([given] if isinstance(given, str | os.PathLike) else given)]


def each_input(given: Data | File | None) -> list[str | File]:
    """Paths as strings, and each Dataset, table or Texts as a file."""
    if given is None:
        return []
    if (
        isinstance(given, str | os.PathLike | Mapping)
        or is_in_memory(given)
        or not isinstance(given, Iterable)
    ):
        return [_one(given)]
    return [_one(its) for its in given]


def is_given(given: object) -> bool:
    """Whether an optional input is there. A DataFrame has no truth value of its own."""
    return is_in_memory(given) or bool(given)


def _one(given: object) -> str | File:
    if isinstance(given, str | os.PathLike):
        return path_names(given)[0]
    return given if isinstance(given, File) else as_file(given)


def _split_share(name: str) -> tuple[str, str | None]:
    """PATH=SHARE, unless the whole is a path, as with partition folders such as year=2024."""
    path, equals, share = name.rpartition("=")
    if without_query(path) != path:
        # A server answers to any query, so go by the form: ?v=2 has no share, and ?download=true=0.5 has.
        return (path, share) if re.search(r"=[^&]*=[\d.]+$", name) else (name, None)
    if not equals or paths.matches_anything(name) or not paths.matches_anything(path):
        return name, None
    return path, share


def _share(name: str | File, given: object) -> float:
    return positive_number(f"The share of --target {name.name if isinstance(name, File) else name}", given)
