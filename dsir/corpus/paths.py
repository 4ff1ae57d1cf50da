"""From the files, folders, patterns and datasets that a user names to a list of files."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile

from dsir.corpus import hub, sidecars
from dsir.corpus.files import HELD, File, is_stream, stem
from dsir.corpus.folders import Tree, tree_of
from dsir.errors import DsirError, some_of
from dsir.stores.systems import is_url

log = logging.getLogger(__name__)

_REQUESTS = 32  # at a time, to a store


def find(
    names: Sequence[str | File], glance: sidecars.Glance | None = None, streams: bool = False
) -> tuple[list[File], set[str]]:
    """The files that `names` stand for, in the order given, each once; and the real folders searched."""
    files: dict[str, File] = {}
    folders: set[str] = set()
    repeated = []
    for name in names:
        if isinstance(name, File):
            found = [name]
        else:
            search = _Search(tree_of(name), glance)
            found = [File.of_stream(name)] if streams and is_stream(name) else search.files(name)
            folders |= search.folders
        for file in _settled(found):
            if files.setdefault(file.real, file) is not file:
                repeated.append(file.name)
    if repeated:
        log.warning("Named more than once, and read once: %s.", some_of(repeated))
    return list(files.values()), folders


def _settled(files: list[File]) -> list[File]:
    if not any(file.remote and file.format == "json" and not file.compression for file in files):
        return list(map(File.settled, files))
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(File.settled, files))


def matches_anything(name: str) -> bool:
    if is_url(name):
        tree = tree_of(name)
        return tree.exists(name) or (glob.escape(name) != name and bool(tree.glob(name)))
    if is_stream(name) or os.path.lexists(name):
        return True
    if name.startswith(hub.PREFIX):  # the Hub allows no = in a name
        return "=" not in name or os.path.isdir(hub.Dataset.parse(name).name)
    return next(glob.iglob(name, recursive=True), None) is not None


def folder_of(paths: Sequence[str]) -> str:
    """The deepest that holds them all. They may be URLs."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def patterns(files: Sequence[File]) -> list[str]:
    """Patterns that match these files and no others: one, if their folder and suffix can say it."""
    datasets = list(dict.fromkeys(file.dataset for file in files if file.dataset))
    if not (each := [file.path for file in files if not file.dataset and file.kind != HELD]):
        return datasets
    first, folder = os.path.basename(each[0]), folder_of(each)
    one = f"{glob.escape(folder)}/**/*{first.removeprefix(stem(first))}"
    serves = len(each) > 1 and folder.rpartition(":/")[2] != ""  # not all of a machine, or of a store
    return datasets + (
        [one] if serves and set(tree_of(one).glob(one)) == set(each) else list(map(glob.escape, each))
    )


@dataclass
class _Search:
    """For the files of one name."""

    tree: Tree
    glance: sidecars.Glance | None
    folders: set[str] = field(default_factory=set)
    hidden: list[str] = field(default_factory=list)

    def files(self, name: str) -> list[File]:
        if self.tree.is_folder(name):
            return self._data(name, [name])
        if self.tree.exists(name):
            return [self.tree.file(name)]
        if is_stream(name):
            raise DsirError(
                "Standard input can be a target, but not this, which is read twice. Save it first."
            )
        if name.startswith(hub.PREFIX) and not is_url(name):
            return self._dataset(hub.Dataset.parse(name))
        if glob.escape(name) == name:
            raise DsirError(f"{name}: no such file or folder. Check the path.")
        if not (matches := self.tree.glob(name)):
            raise DsirError(f"{name}: this pattern matches nothing. Check it; ** stands for any folders.")
        return self._data(name, matches)

    def _dataset(self, dataset: hub.Dataset) -> list[File]:
        if os.path.isdir(dataset.name):
            if splits := sidecars.saved_splits(self.tree, dataset.name):
                return self.files(os.path.join(dataset.name, dataset.split_among(splits)))
            if sidecars.saved_files(self.tree, dataset.name) is not None:
                dataset.split_among([hub.USUAL_SPLIT])
                return self.files(dataset.name)
            self.folders.add(os.path.realpath(dataset.name))
        return dataset.files()

    def _data(self, name: str, matches: list[str]) -> list[File]:
        found = {path for match in sorted(matches) for path in self._walk(match)}
        ordered = sorted(found, key=lambda path: path.split("/"))
        data = sidecars.data_among(self.tree, ordered, self.glance)
        if not data and found == set(matches):  # a pattern for nothing else, such as **/README.md
            data = ordered
        if not data:
            raise DsirError(f"{name} holds no data files. Check the path.")
        passed = sorted(found.difference(data)) + self.hidden
        if others := [path for path in passed if not sidecars.goes_unsaid(self.tree, path)]:
            log.warning(
                "Passed over, as not the data itself: %s. Name a file to have it read.", some_of(others)
            )
        files = list(map(self.tree.file, data))
        if len(formats := {file.format.replace("jsonl", "json") for file in files}) > 1:
            log.warning(
                "%s has data in several formats, and all are read: %s.", name, ", ".join(sorted(formats))
            )
        return files

    def _walk(self, path: str) -> Iterator[str]:
        """The files below `path`. Links are followed, to each folder once."""
        if not self.tree.is_folder(path):
            yield path
        elif (real := self.tree.real(path)) not in self.folders:
            self.folders.add(real)
            wanted, others = sidecars.entries_in(self.tree, path)
            if sidecars.saved_files(self.tree, path) is None:
                self.hidden += [os.path.join(path, name) for name in others if name != "dataset_dict.json"]
            for entry in wanted:
                yield from self._walk(os.path.join(path, entry))
