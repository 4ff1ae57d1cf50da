"""From the files, folders, patterns and datasets that a user names to a list of files."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from dsir.corpus import hub, lakes, partitions, sidecars
from dsir.corpus.detection import needs_a_look, settled
from dsir.corpus.files import HELD, File, is_stream, stem
from dsir.corpus.folders import tree_of
from dsir.corpus.search import Search, WhichSplits
from dsir.errors import DsirError, some_of
from dsir.stores.systems import PARALLEL_REQUESTS, is_http, is_url

log = logging.getLogger(__name__)


class Found(NamedTuple):
    files: list[File]  # in the order given, each once
    folders: set[str]  # the real folders that were searched
    other_splits: dict[str, int]  # how many files were left out, by the name of their split


def find(
    names: Sequence[str | File],
    glance: sidecars.Glance | None = None,
    streams: bool = False,
    which_splits: WhichSplits = "usual",
) -> Found:
    """The files that `names` stand for.

    `glance` looks into files to tell data from what lies beside it. With `streams`, standard input may be
    named. `which_splits` says which splits of a folder, a pattern or a dataset are wanted.
    """
    files: dict[str, File] = {}
    folders: set[str] = set()
    spelled: dict[str, partitions.Spelled] = {}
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
    for real, partition in zip(spelled, partitions.typed(list(spelled.values())), strict=True):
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
