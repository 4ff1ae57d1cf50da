"""Turn a command's arguments into `Source`s, so that a wrong input fails before any work starts."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsir.errors import DsirError, UsageError, some_of
from dsir.io import paths
from dsir.io.files import STDIN, File
from dsir.io.in_memory import InMemory, as_file, is_in_memory, refuse_dataset_dict
from dsir.io.paths import WhichSplits
from dsir.io.records import Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sidecars import FileInspector
from dsir.options import positive_number
from dsir.stores.client import without_query
from dsir.stores.url import strip_file_scheme

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Data = PathLike | InMemory | Sequence[PathLike | InMemory]
NamedPaths = Mapping[str, Paths] | Sequence[str]  # the strings are NAME=PATH
NamedData = Mapping[str, Data] | Sequence[str]
TargetData = Data | Mapping[Any, float]  # the mapping gives each target's share


@dataclass(frozen=True)
class Source:
    """One input of a command, such as a pool, a target or a model: its files, and how to read them."""

    names: list[str]  # as the user gave them
    files: list[File]
    folders: set[str]  # the folders that were searched for the files
    reader: Reader
    share: float | None = None  # a target's share of the selection
    other_splits: dict[str, int] = field(default_factory=dict)  # how many files of each were left out

    @classmethod
    def of_file(cls, name: PathLike, reader: Reader) -> "Source":
        """Describe an input file without rows, such as a model, so that no output is written over it."""
        names = path_names(name)
        return cls(names, [File.at(names[0])], set(), reader)

    @classmethod
    def find(
        cls,
        given: Data | File,
        reader: Reader,
        share: float | None = None,
        streams: bool = False,
        which_splits: WhichSplits = "usual",
    ) -> "Source":
        """Find the files that `given` stands for. `streams` and `which_splits` are as for `paths.find`."""
        inputs = _list_inputs(given)
        if not inputs:
            raise UsageError("Name at least one file, folder or pattern to read.")
        files, folders, other_splits = paths.find(inputs, FileInspector(reader), streams, which_splits)
        return cls(list(map(_name_of, inputs)), files, folders, reader, share, other_splits)

    @classmethod
    def find_pool(cls, given: Data, reader: Reader) -> "Source":
        """Find the files of a pool, whose folders and patterns give only their training split."""
        return cls.find(given, reader, which_splits="training")

    @property
    def name(self) -> str:
        return some_of(["standard input" if name == STDIN else name for name in self.names])

    @property
    def identity(self) -> list[dict[str, str | int]]:
        return [file.identity for file in self.files]

    def for_manifest(self) -> dict[str, Any]:
        """The manifest's entries about the files that were not read."""
        return {"other_splits": self.other_splits} if self.other_splits else {}

    def empty_error(self, role: str, skipped: SkippedRecords) -> DsirError:
        """Return the error for a source that turned out empty. `role` is "pool", "target" or the like."""
        count = f"; {skipped.count:,} bad records were skipped" if skipped.count else ""
        first = f" The first: {skipped.listed[0]['problem']}" if skipped.listed else ""
        if self.reader.where:
            conditions = " ".join(f"--where {str(condition)!r}" for condition in self.reader.where)
            return DsirError(
                f"No row of the {role} {self.name} has text and meets {conditions}{count}.{first}\n"
                "Check the values, whose letter case counts."
            )
        where = "any field" if self.reader.all_strings else f'the field "{self.reader.fields[0]}"'
        return DsirError(
            f"The {role} {self.name} is empty: it has no text in {where}{count}."
            f"{first}\nCheck the path and {self.reader.flag}."
        )


def find_targets(given: TargetData, reader: Reader) -> list[Source]:
    """Return a source for each target. Shares are given as PATH=SHARE, or as the values of a mapping."""
    refuse_dataset_dict(given)
    if isinstance(given, Mapping):
        pairs: list[tuple[str | File, object]] = [(_as_input(name), share) for name, share in given.items()]
    else:
        pairs = list(map(_split_share, _list_inputs(given)))
    if not pairs:
        raise UsageError("Give at least one --target.")
    sources = []
    for target, share in pairs:
        if share is not None:
            share = positive_number(f"The share of --target {_name_of(target)}", share)
        sources.append(Source.find(target, reader, share, streams=True))
    if len({source.share is None for source in sources}) > 1:
        raise UsageError("Give every --target a share, as in PATH=0.5, or none of them, which pools them.")
    return sources


def find_each(
    given: Data | None, reader: Reader, which_splits: WhichSplits = "usual", streams: bool = True
) -> list[Source]:
    """Return a source of its own for each input in `given`. With `streams`, one may be standard input."""
    return [Source.find(name, reader, None, streams, which_splits) for name in _list_inputs(given)]


def named_paths(flag: str, given: NamedPaths | None, known: Collection[str] = ()) -> dict[str, list[str]]:
    """Group the NAME=PATH values of `flag` by name. A path, or a `known` name, may have = in it."""
    if isinstance(given, Mapping):
        return {name: path_names(value) for name, value in given.items()}
    by_name: dict[str, list[str]] = {}
    for pair in path_names(given or ()):
        matching = (name for name in known if pair.startswith(f"{name}="))
        name = max(matching, key=len, default=pair.partition("=")[0])
        path = pair[len(name) + 1 :]
        if not (name and path):
            raise UsageError(f"{flag} must be NAME=PATH, not {pair!r}.")
        by_name.setdefault(name, []).append(path)
    return by_name


def path_names(given: Paths) -> list[str]:
    """Return one path or several as a list of strings."""
    return [
        strip_file_scheme(os.fspath(name))
        for name in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


def is_given(given: object) -> bool:
    """Return whether an optional input is there. A DataFrame has no truth value of its own."""
    return is_in_memory(given) or bool(given)


def _list_inputs(given: Data | File | None) -> list[str | File]:
    if given is None:
        return []
    if (
        isinstance(given, str | os.PathLike | Mapping)
        or is_in_memory(given)
        or not isinstance(given, Iterable)
    ):
        return [_as_input(given)]
    return list(map(_as_input, given))


def _as_input(given: object) -> str | File:
    """A path becomes a string, and a Dataset, table or Texts becomes a File."""
    if isinstance(given, str | os.PathLike):
        return path_names(given)[0]
    return given if isinstance(given, File) else as_file(given)


def _name_of(given: str | File) -> str:
    return given.name if isinstance(given, File) else given


def _split_share(target: str | File) -> tuple[str | File, str | None]:
    """Split PATH=SHARE, unless the whole is a path, as with partition folders such as year=2024."""
    if isinstance(target, File):
        return target, None
    path, equals, share = target.rpartition("=")
    if without_query(path) != path:
        # A server answers to any query, so go by the form: ?v=2 has no share, and ?download=true=0.5 has.
        has_share = bool(re.search(r"=[^&]*=[\d.]+$", target))
    else:
        has_share = bool(equals) and not paths.matches_anything(target) and paths.matches_anything(path)
    return (path, share) if has_share else (target, None)
