"""A script's datasets, read by its callbacks or by dsir, and dealt into strands.

A strand is what the package calls a virtual shard: every n-th example of one dataset. Strands number the
cached and the selected files, order the noise and share out a fit's n-grams, so they are cut as it cuts them.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import MARK, File
from dsir.io.formats.detection import format_of
from dsir.io.in_memory import batches_of
from dsir.io.reading import read_blocks
from dsir.io.records import BadRecord, Reader, record_of, text_in
from dsir.io.shards import Shard, Span
from dsir.io.stream import Gap, Stream
from dsir.runtime.executor import Progress
from dsir.stores.url import plain

Load = Callable[[Any], Iterable[Any]]
Parse = Callable[[Any], Any]

_SPACES = b" \t\r\n"
_MAY_BE_BLANK = list(_SPACES + MARK[:1])


def default_load_dataset_fn(path: str | os.PathLike[str]) -> Iterator[Any]:
    """The records of a JSON Lines file, which may be compressed."""
    file = _json_lines(path, "load_dataset_fn")
    for number, line in numbered_lines(file):
        with _located(f"{file.name}, line {number}"):
            record = record_of(line)
        yield record


def default_parse_example_fn(ex: Any) -> Any:
    return ex["text"]


@dataclass(frozen=True)
class Input:
    """One of the raw or the target datasets. Its `file` is known if its name is that of one."""

    given: Any
    role: str
    load: Load
    parse: Parse | None
    file: File | None

    @classmethod
    def each(cls, given: Sequence[Any], role: str, load: Load, parse: Parse | None) -> list["Input"]:
        if isinstance(given, str | os.PathLike) or not len(given):
            raise UsageError(f"{role}_datasets must be a list of one dataset or more, not {given!r}.")

        def file(name: Any) -> File | None:
            if load is default_load_dataset_fn:
                return _json_lines(name, f"{role}_load_dataset_fn")
            return File.at(os.fspath(name)) if is_path(name) and os.path.isfile(name) else None

        return [cls(name, role, load, parse, file(name)) for name in given]

    @property
    def name(self) -> str:
        return (
            str(self.given)
            if is_path(self.given)
            else f"the {type(self.given).__name__} in {self.role}_datasets"
        )

    @property
    def size(self) -> int:
        return self.file.size if self.file else 0

    @property
    def identity(self) -> object:
        return self.file.identity if self.file else self.name

    @property
    def lines_in(self) -> File | None:
        """The file, if dsir reads it."""
        return self.file if self.load is default_load_dataset_fn else None

    @property
    def texts_in(self) -> File | None:
        """The file, if no callback has a say in its text."""
        return self.lines_in if self.parse is default_parse_example_fn else None

    @property
    def reader(self) -> Reader:
        return Reader(flag=f"{self.role}_parse_example_fn to get", may_skip=False)


@dataclass(frozen=True)
class Strand:
    input: Input
    first: int
    step: int
    number: int  # among those of all the datasets

    @property
    def name(self) -> str:
        return self.input.name

    @property
    def size(self) -> int:
        return self.input.size

    def map(self, function: Callable[[Any, Any], Any]) -> Iterator[Any]:
        """What `function` makes of each example and its text."""
        its, name = self.input, self.name
        numbered = numbered_lines(its.lines_in) if its.lines_in else enumerate(its.load(its.given), 1)
        place = f"{name}, {'line' if its.lines_in else 'example'}"
        own = islice(numbered, self.first, None, self.step)
        for number, found in tqdm(own, name, leave=False, delay=10, mininterval=10, unit=" examples"):
            with _located(f"{place} {number}"):
                example = record_of(found) if its.lines_in else found
                result = function(example, self._text(example))
            yield result

    def batches(self, progress: Progress) -> Iterator[Batch]:
        if not (file := self.input.texts_in):
            yield from batches_of(self.map(lambda _, text: self._string(text)))
            return
        seen = 0
        for _, blocks in read_blocks(Shard((Span(file),)), self.input.reader, progress):
            for rows in blocks:
                own = slice((self.first - seen) % self.step, None, self.step)
                yield rows.batch.take(own) if self.step > 1 else rows.batch
                seen += len(rows.batch)

    def _text(self, example: Any) -> Any:
        parse = self.input.parse
        if parse is default_parse_example_fn and isinstance(example, dict) and example.get("text") is None:
            return text_in(
                example, "text", self.input.reader.flag
            )  # empty, or an error that lists the fields
        return example if parse is None else parse(example)

    def _string(self, text: Any) -> str:
        if isinstance(text, str):
            return text
        raise BadRecord(
            f"its text is of type {type(text).__name__}, not a string.",
            f"Have {self.input.role}_parse_example_fn return one",
        )


def strands_of(inputs: Sequence[Input], num_proc: int) -> list[Strand]:
    """One for each process, or for each dataset if those are more."""
    cuts = [
        (its, first, step)
        for its, step in zip(inputs, steps_of(len(inputs), num_proc), strict=True)
        for first in range(step)
    ]
    return [Strand(*cut, number) for number, cut in enumerate(cuts)]


def steps_of(datasets: int, num_proc: int) -> list[int]:
    """Processes are dealt to the datasets in turn."""
    return [len(range(k, max(num_proc, datasets), datasets)) for k in range(datasets)]


def by_input(strands: Sequence[Strand]) -> list[Sequence[Strand]]:
    return [strands[its.number : its.number + its.step] for its in strands if not its.first]


def numbered_lines(file: File, progress: Progress = lambda _: None) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, which are the rows."""
    before = 0
    with OpenFile(Span(file), progress) as stored:
        for block in Stream(stored).blocks(0, None):
            if isinstance(block, Gap):
                raise DsirError(f"{file.name}, line {before + 1}: {block.why.problem}\n{block.why.fix}.")
            ends = np.flatnonzero(block.data[: block.size] == ord("\n")) + 1
            starts, data = np.append(0, ends[:-1]), block.data[: block.size].tobytes()
            doubtful = np.isin(block.data[starts], _MAY_BE_BLANK).tolist()
            for k, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                if not doubtful[k] or data[start:end].removeprefix(MARK).strip(_SPACES):
                    yield before + k + 1, data[start:end]
            before += len(ends)


@contextmanager
def _located(place: str) -> Iterator[None]:
    """A callback's own error stays what it is, since a script may catch it."""
    try:
        yield
    except BadRecord as bad:
        raise DsirError(f"{place}: {bad.problem}\n{bad.fix}.") from None
    except Exception as error:
        error.add_note(f"This happened at {place}.")
        raise


def is_path(name: Any) -> bool:
    return isinstance(name, str | os.PathLike)


def _json_lines(name: Any, callback: str) -> File:
    fix = f"Give a {callback} that reads it, or use dsir.select, which reads more."
    if not is_path(name):
        raise UsageError(f"A dataset of type {type(name).__name__} is not a path. {fix}")
    path = plain(os.fspath(name))
    if os.path.isdir(path) or _is_another_format(file := File.at(path)):
        raise DsirError(f"{path} is not a JSON Lines file. {fix}")
    return replace(file, kind="jsonl")


def _is_another_format(file: File) -> bool:
    """The package reads lines from a file of any name, so only a .json file is looked into."""
    if file.format != "json":
        return file.format not in ("jsonl", "text")
    with OpenFile(Span(file)) as stored:
        try:
            return format_of(stored) != "jsonl"
        except Damaged:
            return True
