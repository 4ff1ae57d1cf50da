"""From the files, folders, patterns and datasets that a user names to a list of files.

The data files of one file, folder, pattern or dataset that a user names.
"""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal, NamedTuple

from dsir.errors import DsirError, some_of
from dsir.io import hub, lakes, sidecars, splits
from dsir.io.files import FORMATS, HELD, File, format_suffix, is_stream, stem
from dsir.io.folders import Tree, tree_of
from dsir.io.formats.detection import needs_a_look, settled
from dsir.stores.client import PARALLEL_REQUESTS, is_http, is_url

log = logging.getLogger(__name__)

# "training" is for pools, and "all" for --exclude. With "usual", a folder gives all its files, and a dataset
# its training split.
WhichSplits = Literal["training", "usual", "all"]


@dataclass
class Search:
    """For the files of one name."""

    tree: Tree
    tables: lakes.Tables
    glance: sidecars.GlanceLike | None
    which_splits: WhichSplits
    folders: set[str] = field(default_factory=set)
    passed_over: list[str] = field(default_factory=list)
    held_out: dict[str, str] = field(default_factory=dict)  # paths, and their splits
    spelled: dict[str, lakes.Spelled] = field(default_factory=dict)  # partition values, by real path
    _live: dict[str, lakes.LiveFile] = field(default_factory=dict)  # the paths that are in Delta tables
    _entries: dict[str, set[str]] = field(default_factory=dict)  # each folder's names that may be data

    def files(self, name: str) -> list[File]:
        if self.tree.is_folder(name):
            return self._searched(name, name, [])
        if self.tree.exists(name):
            return [self._named(name)]
        if is_stream(name):
            raise DsirError(
                "Standard input can be a target, but not this, which is read twice. Save it first."
            )
        if name.startswith(hub.PREFIX) and not is_url(name):
            return self._dataset(hub.Dataset.parse(name))
        root, parts = self.tree.split(name)
        if not (parts and (matches := self.tree.glob(name))):
            raise _nothing_at(name, bool(parts))
        if matches == [unescaped := re.sub(r"\[([*?[])\]", r"\1", name)]:  # a name, as `patterns` writes it
            return self.files(unescaped)
        return self._searched(name, root, parts, matches)

    def data(
        self, name: str, root: str, parts: Sequence[str], matches: Sequence[str] | None = None
    ) -> list[str]:
        """The paths of the data in the folder `root`, or among what a pattern's `parts` match there."""
        if matches is None:
            matches = self.tree.glob(name) if parts else [root]
        reached = {match for match in sorted(matches) if self._is_reached(match, root, parts)}
        found = {path for match in sorted(reached) for path in self._walk(match)}
        ordered = sorted(
            (path for path in found if self._is_live(path, root)), key=lambda path: path.split("/")
        )
        data = sidecars.data_among(self.tree, ordered, self.glance)
        matched_only_files = found == reached
        if not data and matched_only_files:  # a pattern for nothing else, such as **/README.md
            data = ordered
        self.passed_over[:0] = sorted(set(ordered).difference(data))
        if self.which_splits == "training":
            self.held_out = splits.held_out(data, root, name)
        return [path for path in data if path not in self.held_out]

    def _searched(
        self, name: str, root: str, parts: Sequence[str], matches: Sequence[str] | None = None
    ) -> list[File]:
        data = self.data(name, root, parts, matches)
        if others := [
            path for path in dict.fromkeys(self.passed_over) if not sidecars.goes_unsaid(self.tree, path)
        ]:
            log.warning(
                "Passed over, as not the data itself: %s. Name a file to have it read.", some_of(others)
            )
        if not data:
            raise DsirError(f"{name} holds no data files. Check the path.")
        files = [self._file(path, root) for path in data]
        formats = {FORMATS[suffix] for path in data if (suffix := format_suffix(path)) in FORMATS}
        if len(formats := {format.replace("jsonl", "json") for format in formats}) > 1:
            log.warning(
                "%s has data in several formats, and all are read: %s.", name, ", ".join(sorted(formats))
            )
        return files

    def _named(self, path: str) -> File:
        """A file that is named is read in any case. Its Delta table may still delete rows of it."""
        folder = os.path.dirname(path)
        table = self.tables.holding(folder, folder) if format_suffix(path) == ".parquet" else None
        if table and self.tables.format_at(table) == lakes.DELTA and not self._is_live(path, folder):
            log.warning("%s is no longer in its Delta table. Name the folder to read only live rows.", path)
        return self._file(path, folder)

    def _file(self, path: str, root: str) -> File:
        file = self.tree.file(path)
        if live := self._live.get(path):
            file = lakes.as_live(file, live)
        values = lakes.values_in(path, root)
        if values := {name: value for name, value in values.items() if name not in dict(file.partition)}:
            self.spelled[file.real] = values
        return file

    def _dataset(self, dataset: hub.Dataset) -> list[File]:
        every_split = self.which_splits == "all" and not dataset.split
        if os.path.isdir(dataset.name):
            saved = sidecars.saved_splits(self.tree, dataset.name)
            if self.tables.format_at(dataset.name) or (saved and every_split):
                return self.files(dataset.name)
            if saved:
                return self.files(os.path.join(dataset.name, dataset.split_among(saved)))
            if sidecars.saved_files(self.tree, dataset.name) is not None:
                dataset.split_among([hub.USUAL_SPLIT])
                return self.files(dataset.name)
            self.folders.add(os.path.realpath(dataset.name))
        return dataset.files(every_split)

    def _is_reached(self, match: str, root: str, parts: Sequence[str]) -> bool:
        """Whether a search of `root` would come to a pattern's match, or the pattern spells out the way."""
        folder = root
        for name in filter(None, match.removeprefix(root).split("/")):
            path = os.path.join(folder, name)
            # Only a pattern that asks for hidden names matches them.
            if not (name in parts or name.startswith(".") or name in self._may_be_data(folder)):
                self.passed_over.append(path)
                return False
            folder = path
        return True

    def _may_be_data(self, folder: str) -> set[str]:
        if folder not in self._entries:
            self._entries[folder] = set(sidecars.entries_in(self.tree, folder)[0])
        return self._entries[folder]

    def _is_live(self, path: str, root: str) -> bool:
        """False for a file that its table's log has removed, or never added. Notes a live one in `_live`."""
        if path in self._live or format_suffix(path) != ".parquet":
            return True
        folder, name = os.path.split(path)
        if (table := self.tables.holding(folder, root)) is None:
            return True
        if live := self.tables.live_files(table).get(os.path.join(self.tree.real(folder), name)):
            self._live[path] = live
        return live is not None

    def _walk(self, path: str) -> Iterator[str]:
        """The files below `path`. Links are followed, to each folder once."""
        if not self.tree.is_folder(path):
            yield path
            return
        real = self.tree.real(path)
        if real in self.folders:
            return
        self.folders.add(real)
        self.tree.prefetch(path)
        if self.tables.format_at(path):
            for file, live in self.tables.live_files(path).items():
                name = (
                    os.path.join(path, file.removeprefix(f"{real}/")) if file.startswith(f"{real}/") else file
                )
                self._live[name] = live
                yield name
            return
        wanted, others = sidecars.entries_in(self.tree, path, train_only=self.which_splits != "all")
        if sidecars.saved_files(self.tree, path) is None:
            self.passed_over.extend(
                os.path.join(path, name) for name in others if name != "dataset_dict.json"
            )
        for entry in wanted:
            yield from self._walk(os.path.join(path, entry))


def _nothing_at(name: str, is_pattern: bool) -> DsirError:
    if len(name.split()) > 3:
        return DsirError(
            f"{name[:200]}: no such file or folder. Check the path.\n"
            "From Python, strings are paths; to give the texts themselves, pass dsir.Texts(strings)."
        )
    if is_pattern:
        return DsirError(f"{name}: this pattern matches nothing. Check it; ** stands for any folders.")
    return DsirError(f"{name}: no such file or folder. Check the path.")


class Found(NamedTuple):
    files: list[File]  # in the order given, each once
    folders: set[str]  # the real folders that were searched
    other_splits: dict[str, int]  # how many files were left out, by the name of their split


def find(
    names: Sequence[str | File],
    glance: sidecars.GlanceLike | None = None,
    streams: bool = False,
    which_splits: WhichSplits = "usual",
) -> Found:
    """The files that `names` stand for.

    `glance` looks into files to tell data from what lies beside it. With `streams`, standard input may be
    named. `which_splits` says which splits of a folder, a pattern or a dataset are wanted.
    """
    files: dict[str, File] = {}
    folders: set[str] = set()
    spelled: dict[str, lakes.Spelled] = {}
    held_out: dict[str, str] = {}
    tables: dict[bool, lakes.Tables] = {}  # on the disk and in stores
    repeated = []
    for name in names:
        if isinstance(name, File):
            found = [name]
        elif streams and is_stream(name):
            found = [File.of_stream(name)]
        else:
            known = tables.setdefault(is_url(name), lakes.Tables(tree_of(name)))
            search = Search(known.tree, known, glance, which_splits)
            found = search.files(name)
            folders |= search.folders
            held_out |= search.held_out
            spelled |= search.spelled
        for file in found:
            if files.setdefault(file.real, file) is not file:
                repeated.append(file.name)
    if repeated:
        log.warning("Named more than once, and read once: %s.", some_of(repeated))
    for real, partition in zip(spelled, lakes.typed(list(spelled.values())), strict=True):
        files[real] = replace(files[real], partition=files[real].partition + partition)
    read = {file.name for file in files.values()}
    left_out = {path: split for path, split in held_out.items() if path not in read}
    if left_out:
        log.info(
            "Reading the training split. Left out: %s. Name a file to have it read.", some_of([*left_out])
        )
    return Found(_looked_at(list(files.values())), folders, dict(sorted(Counter(left_out.values()).items())))


def _looked_at(files: list[File]) -> list[File]:
    """The files, with what only their contents can tell."""

    def lacks_version(file: File) -> bool:
        return file.remote and file.kind != HELD and not file.version

    def look(file: File) -> File:
        # By its size alone, a changed file would pass for the one that was scored before.
        return settled(file.with_digest() if lacks_version(file) else file)

    if not any(lacks_version(file) or (file.remote and needs_a_look(file)) for file in files):
        return list(map(look, files))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(look, files))


def matches_anything(name: str) -> bool:
    if is_stream(name) or os.path.lexists(name):
        return True
    if name.startswith(hub.PREFIX) and not is_url(name):  # the Hub allows no = in a name
        return "=" not in name or os.path.isdir(hub.Dataset.parse(name).name)
    tree = tree_of(name)
    return tree.exists(name) or bool(tree.glob(name))


def fixed_part(name: str) -> str:
    """The folder in which a pattern begins to match. Of any other name, the name."""
    tree = tree_of(name)
    return name if glob.escape(name) == name or tree.exists(name) else tree.split(name)[0]


def folder_of(paths: Sequence[str]) -> str:
    """The deepest that holds them all. They may be URLs."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def patterns(files: Sequence[File]) -> list[str]:
    """Patterns that match these files and no others: one, if their folder and suffix can say it."""
    datasets = list(dict.fromkeys(file.dataset for file in files if file.dataset))
    if not (each := [file.path for file in files if not file.dataset and file.kind != HELD]):
        return datasets
    first = os.path.basename(each[0])
    folder = folder_of(each)
    one = f"{glob.escape(folder)}/**/*{first.removeprefix(stem(first))}"
    serves = len(each) > 1 and folder.rpartition(":/")[2] != ""  # not all of a machine, or of a store
    if serves and set(tree_of(one).glob(one)) == set(each) and _finds_all(one, len(each)):
        return [*datasets, one]
    return datasets + [path if is_http(path) else glob.escape(path) for path in each]


def _finds_all(pattern: str, count: int) -> bool:
    """Whether dsir, given a pattern as a pool, would pass over none of the `count` files that it matches."""
    tree = tree_of(pattern)
    search = Search(tree, lakes.Tables(tree), None, which_splits="training")
    with suppress(DsirError):
        return len(search.data(pattern, *tree.split(pattern))) == count
    return False
