"""Expand the files, folders, patterns and datasets that a user names into a list of data files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Literal, NamedTuple

from dsir.errors import DsirError, some_of
from dsir.io import hub, lakes, sidecars, splits
from dsir.io.files import IN_MEMORY, File, format_named, format_suffix, is_stream, stem
from dsir.io.folders import tree_for
from dsir.io.formats.detection import needs_detection, with_detected_format
from dsir.io.sidecars import FileInspector
from dsir.logs import Log
from dsir.stores.client import PARALLEL_REQUESTS, is_http, is_url
from dsir.thread_pool import ThreadPool

log = Log(__name__)

# "training" is for pools, and "all" for --exclude. With "usual", a folder gives all its files, and a dataset
# gives its training split.
WhichSplits = Literal["training", "usual", "all"]


class FoundFiles(NamedTuple):
    files: list[File]  # in the order given, each once
    folders: set[str]  # the real paths of the folders that were searched
    other_splits: dict[str, int]  # how many files were left out, by the name of their split


def find(
    names: Sequence[str | File],
    inspector: FileInspector | None = None,
    streams: bool = False,
    which_splits: WhichSplits = "usual",
) -> FoundFiles:
    """Return the data files that `names` stand for.

    An `inspector` reads the heads of files, to tell data from sidecar files. With `streams`, standard input
    may be named. `which_splits` says which splits of a folder, a pattern or a dataset are wanted.
    """
    files: dict[str, File] = {}  # by real path
    folders: set[str] = set()
    partitions: dict[str, lakes.RawPartition] = {}
    held_out: dict[str, str] = {}
    tables: dict[bool, lakes.LakeTables] = {}  # one cache for the disk, and one for stores
    repeated = []
    for name in names:
        if isinstance(name, File):
            named_files = [name]
        elif streams and is_stream(name):
            named_files = [File.of_stream(name)]
        else:
            tables.setdefault(is_url(name), lakes.LakeTables(tree_for(name)))
            search = _FileSearch(tables[is_url(name)], inspector, which_splits)
            named_files = search.files(name)
            folders |= search.folders
            held_out |= search.held_out
            partitions |= search.partitions
        for file in named_files:
            if files.setdefault(file.real, file) is not file:
                repeated.append(file.name)
    if repeated:
        log.warning("Named more than once, and read once: %s.", some_of(repeated))
    for real, partition in lakes.typed_partitions(partitions).items():
        files[real] = replace(files[real], partition=files[real].partition + partition)
    for file in files.values():
        held_out.pop(file.name, None)
    if held_out:
        log.info(
            "Reading the training split. Left out: %s. Name a file to have it read.", some_of([*held_out])
        )
    other_splits = dict(sorted(Counter(held_out.values()).items()))
    return FoundFiles(_examine_contents(list(files.values())), folders, other_splits)


class _FileSearch:
    """The search for the data files of one name."""

    def __init__(
        self, tables: lakes.LakeTables, inspector: FileInspector | None, splits: WhichSplits
    ) -> None:
        self.tables = tables
        self.tree = tables.tree
        self.inspector = inspector
        self.which_splits = splits
        self.folders: set[str] = set()  # the real paths of the folders that have been walked
        self.held_out: dict[str, str] = {}  # the split of each path that is not for training
        self.partitions: dict[str, lakes.RawPartition] = {}  # by real path
        self._passed_over: list[str] = []
        self._live: dict[str, lakes.LiveFile] = {}  # the paths that are in Delta tables
        self._data_entries: dict[str, set[str]] = {}  # each folder's names that may be data

    def files(self, name: str) -> list[File]:
        """Return the data files of a folder, a file, an hf: dataset or a pattern."""
        if self.tree.is_folder(name):
            return self._files_among([name], name, name, [])
        if self.tree.exists(name):
            return [self._named_file(name)]
        if is_stream(name):
            raise DsirError(
                "Standard input can be a target, but not this, which is read twice. Save it first."
            )
        if hub.is_dataset(name):
            return self._dataset_files(hub.Dataset.parse(name))
        root, parts = self.tree.split_pattern(name)
        matches = self.tree.glob(name) if parts else []
        if not matches:
            raise _not_found(name, is_pattern=bool(parts))
        unescaped = re.sub(r"\[([*?[])\]", r"\1", name)
        if matches == [unescaped]:  # one file's name, escaped as `patterns` writes it
            return self.files(unescaped)
        return self._files_among(matches, name, root, parts)

    def data_paths(self, matches: Sequence[str], name: str, root: str, parts: Sequence[str]) -> list[str]:
        """Return the data in or below `matches` of the pattern `name`, which is `root` and then `parts`."""
        reached = [match for match in sorted(set(matches)) if self._is_reachable(match, root, parts)]
        walked = {path for match in reached for path in self._walk(match)}
        live = [path for path in walked if self._is_live(path, root)]
        live.sort(key=lambda path: path.split("/"))
        data = sidecars.data_among(self.tree, live, self.inspector)
        if not data and walked == set(reached):  # a pattern for sidecar files alone, such as **/README.md
            data = live
        self._passed_over[:0] = sorted(set(live).difference(data))
        if self.which_splits == "training":
            self.held_out = splits.held_out_files(data, root, name)
        return [path for path in data if path not in self.held_out]

    def _files_among(self, matches: Sequence[str], name: str, root: str, parts: Sequence[str]) -> list[File]:
        """Return the files at `data_paths`, and warn of those that were passed over and of mixed formats."""
        data = self.data_paths(matches, name, root, parts)
        passed_over = dict.fromkeys(self._passed_over)
        others = [path for path in passed_over if not sidecars.is_run_file(self.tree, path)]
        if others:
            log.warning(
                "Passed over, as not the data itself: %s. Name a file to have it read.", some_of(others)
            )
        if not data:
            raise DsirError(f"{name} holds no data files. Check the path.")
        files = [self._file(path, root) for path in data]
        formats = sorted({format.replace("jsonl", "json") for format in map(format_named, data) if format})
        if len(formats) > 1:
            log.warning("%s has data in several formats, and all are read: %s.", name, ", ".join(formats))
        return files

    def _named_file(self, path: str) -> File:
        """A file that is named outright is always read, though its Delta table may delete rows of it."""
        folder = os.path.dirname(path)
        table = self.tables.table_around(folder, folder) if format_suffix(path) == ".parquet" else None
        if table and self.tables.format_at(table) == lakes.DELTA and not self._is_live(path, folder):
            log.warning("%s is no longer in its Delta table. Name the folder to read only live rows.", path)
        return self._file(path, folder)

    def _file(self, path: str, root: str) -> File:
        file = self.tree.file(path)
        if live := self._live.get(path):
            file = replace(file, kind="parquet", partition=live.partition, deleted=live.deleted)
        from_folders = lakes.raw_partition(path, root)
        values = {name: value for name, value in from_folders.items() if name not in dict(file.partition)}
        if values:
            self.partitions[file.real] = values
        return file

    def _dataset_files(self, dataset: hub.Dataset) -> list[File]:
        every_split = self.which_splits == "all" and not dataset.split
        if os.path.isdir(dataset.name):
            saved_splits = sidecars.saved_splits(self.tree, dataset.name)
            if self.tables.format_at(dataset.name) or (saved_splits and every_split):
                return self.files(dataset.name)
            if saved_splits:
                return self.files(os.path.join(dataset.name, dataset.choose_split(saved_splits)))
            if sidecars.saved_files(self.tree, dataset.name) is not None:
                dataset.choose_split([splits.TRAIN])  # raises if another split was named
                return self.files(dataset.name)
            self.folders.add(os.path.realpath(dataset.name))
        return dataset.files(every_split)

    def _is_reachable(self, match: str, root: str, parts: Sequence[str]) -> bool:
        """Whether a walk from `root` would come to a pattern's match, or the pattern spells out the way."""
        folder = root
        for name in filter(None, match.removeprefix(root).split("/")):
            path = os.path.join(folder, name)
            # A hidden name was asked for, because a pattern matches it only by spelling out the dot.
            if name not in parts and not name.startswith("."):
                if folder not in self._data_entries:
                    self._data_entries[folder] = set(sidecars.data_entries(self.tree, folder))
                if name not in self._data_entries[folder]:
                    self._passed_over.append(path)
                    return False
            folder = path
        return True

    def _is_live(self, path: str, root: str) -> bool:
        """False for a file that its table's log has removed, or never added. Notes a live one in `_live`."""
        if path in self._live or format_suffix(path) != ".parquet":
            return True
        folder, name = os.path.split(path)
        table = self.tables.table_around(folder, root)
        if table is None:
            return True
        if live := self.tables.live_files(table).get(os.path.join(self.tree.real_path(folder), name)):
            self._live[path] = live
        return live is not None

    def _walk(self, path: str) -> Iterator[str]:
        """Yield the files at or below `path`. Links are followed, to each folder once."""
        if not self.tree.is_folder(path):
            yield path
            return
        real = self.tree.real_path(path)
        if real in self.folders:
            return
        self.folders.add(real)
        self.tree.prefetch(path)
        if self.tables.format_at(path):
            for name, live in self.tables.live_files(path).items():
                if name.startswith(f"{real}/"):
                    name = os.path.join(path, name.removeprefix(f"{real}/"))
                self._live[name] = live
                yield name
            return
        entries = sidecars.data_entries(self.tree, path, train_only=self.which_splits != "all")
        if sidecars.saved_files(self.tree, path) is None:
            others = set(self.tree.names_in(path)).difference(entries, ["dataset_dict.json"])
            self._passed_over += (os.path.join(path, name) for name in sorted(others))
        for entry in entries:
            yield from self._walk(os.path.join(path, entry))


def _not_found(name: str, is_pattern: bool) -> DsirError:
    if len(name.split()) > 3:  # more likely a text than a path
        return DsirError(
            f"{name[:200]}: no such file or folder. Check the path.\n"
            "From Python, strings are paths; to give the texts themselves, pass dsir.Texts(strings)."
        )
    if is_pattern:
        return DsirError(f"{name}: this pattern matches nothing. Check it; ** stands for any folders.")
    return DsirError(f"{name}: no such file or folder. Check the path.")


def _examine_contents(files: list[File]) -> list[File]:
    """Add what only contents can tell: a file's true format, and a digest of an object with no version."""

    def lacks_version(file: File) -> bool:
        return file.remote and file.kind != IN_MEMORY and not file.version

    def examine(file: File) -> File:
        # By its size alone, a changed file would pass for the one that was scored before.
        return with_detected_format(file.with_digest() if lacks_version(file) else file)

    if not any(lacks_version(file) or (file.remote and needs_detection(file)) for file in files):
        return list(map(examine, files))
    with ThreadPool(PARALLEL_REQUESTS) as threads:
        return threads.call_each(examine, files)


def matches_anything(name: str) -> bool:
    """Return whether `name` is a stream, a path that exists, a pattern with a match, or may be a dataset."""
    if is_stream(name) or os.path.lexists(name):
        return True
    if hub.is_dataset(name):  # the Hub allows no = in a name
        return "=" not in name or os.path.isdir(hub.Dataset.parse(name).name)
    tree = tree_for(name)
    return tree.exists(name) or bool(tree.glob(name))


def pattern_root(name: str) -> str:
    """Return the folder in which the pattern `name` begins to match, or `name` if it is no pattern."""
    tree = tree_for(name)
    return name if glob.escape(name) == name or tree.exists(name) else tree.split_pattern(name)[0]


def common_folder(paths: Sequence[str]) -> str:
    """Return the deepest folder that holds all of `paths`, which may be URLs."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def patterns(files: Sequence[File]) -> list[str]:
    """Return patterns that match `files` and no others: just one, if a folder and a suffix are enough."""
    datasets = list(dict.fromkeys(file.dataset for file in files if file.dataset))
    paths = [file.path for file in files if not file.dataset and file.kind != IN_MEMORY]
    folder = common_folder(paths)
    if len(paths) > 1 and folder.rpartition(":/")[2]:  # never the root of a machine or of a store
        first = os.path.basename(paths[0])
        pattern = f"{glob.escape(folder)}/**/*{first.removeprefix(stem(first))}"
        if _finds_exactly(pattern, paths):
            return [*datasets, pattern]
    return datasets + [path if is_http(path) else glob.escape(path) for path in paths]


def _finds_exactly(pattern: str, paths: Sequence[str]) -> bool:
    """Whether `pattern` matches just `paths`, and dsir would pass over none of them in a pool."""
    tree = tree_for(pattern)
    matches = tree.glob(pattern)
    if set(matches) == set(paths):
        search = _FileSearch(lakes.LakeTables(tree), None, "training")
        with suppress(DsirError):
            return len(search.data_paths(matches, pattern, *tree.split_pattern(pattern))) == len(paths)
    return False
