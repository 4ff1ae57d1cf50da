"""A selector's datasets, read by the user's callbacks or by dsir, and split into virtual shards.

A virtual shard is every n-th example of one dataset. The shards number the cached and the selected files,
order the noise and divide a fit's n-grams, so they must be exactly those that data-selection makes.
"""

import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.io.decompress import Damaged, OpenFile
from dsir.io.files import File
from dsir.io.formats.detection import format_of
from dsir.io.in_memory import batches_of
from dsir.io.reading import read_blocks
from dsir.io.records import BadRecord, Reader, record_of, text_in
from dsir.io.shards import Shard, Span
from dsir.io.stream import Gap, Stream
from dsir.progress import ProgressBar
from dsir.runtime.executor import Progress
from dsir.stores.url import strip_file_scheme

T = TypeVar("T")
LoadFn = Callable[[Any], Iterable[Any]]  # from a dataset to its examples
ParseFn = Callable[[Any], Any]  # from an example to its text

_WHITESPACE = b" \t\r\n"
_BLANK_LINE_STARTS = list(_WHITESPACE + BOM_UTF8[:1])


def default_load_dataset_fn(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield the records of the JSON Lines file at `path`, which may be compressed."""
    file = _jsonl_file(path, "load_dataset_fn")
    for number, line in numbered_lines(file):
        with _errors_at(f"{file.name}, line {number}"):
            record = record_of(line)
        yield record


def default_parse_example_fn(ex: Any) -> Any:
    """Return the "text" field of the example `ex`."""
    return ex["text"]


@dataclass(frozen=True)
class InputDataset:
    """One item of `raw_datasets` or `target_datasets`, with the callbacks that read it."""

    source: Any  # as the user gave it
    role: str  # "raw" or "target"
    load: LoadFn
    parse: ParseFn | None
    file: File | None  # if `source` names one

    @classmethod
    def list_of(
        cls, sources: Sequence[Any], role: str, load: LoadFn, parse: ParseFn | None
    ) -> list["InputDataset"]:
        """Check the user's list of datasets, and find the files that it names."""
        if is_path(sources) or not len(sources):
            raise UsageError(f"{role}_datasets must be a list of one dataset or more, not {sources!r}.")

        def file_of(source: Any) -> File | None:
            if load is default_load_dataset_fn:
                return _jsonl_file(source, f"{role}_load_dataset_fn")
            return File.at(os.fspath(source)) if is_path(source) and os.path.isfile(source) else None

        return [cls(source, role, load, parse, file_of(source)) for source in sources]

    @property
    def name(self) -> str:
        if is_path(self.source):
            return str(self.source)
        return f"the {type(self.source).__name__} in {self.role}_datasets"

    @property
    def identity(self) -> object:
        return self.file.identity if self.file else self.name

    @property
    def file_dsir_loads(self) -> File | None:
        """The file, if the load callback is the default."""
        return self.file if self.load is default_load_dataset_fn else None

    @property
    def file_dsir_parses(self) -> File | None:
        """The file, if both callbacks are the defaults."""
        return self.file_dsir_loads if self.parse is default_parse_example_fn else None

    @property
    def reader(self) -> Reader:
        return Reader(flag=f"{self.role}_parse_example_fn to get", may_skip=False)


@dataclass(frozen=True)
class VirtualShard:
    """The examples `first`, `first + step` and so on of a dataset."""

    dataset: InputDataset
    first: int
    step: int
    number: int  # among the shards of all the datasets

    @property
    def name(self) -> str:
        return self.dataset.name

    @property
    def size(self) -> int:
        return self.dataset.file.size if self.dataset.file else 0

    def map(self, function: Callable[[Any, Any], Any]) -> Iterator[Any]:
        """Yield `function(example, text)` for each of the shard's examples."""
        file = self.dataset.file_dsir_loads
        numbered = numbered_lines(file) if file else enumerate(self.dataset.load(self.dataset.source), 1)
        location = f"{self.name}, {'line' if file else 'example'}"
        items = islice(numbered, self.first, None, self.step)
        bar = ProgressBar(items, desc=self.name, leave=False, delay=10, mininterval=10, unit=" examples")
        for number, item in bar:
            with _errors_at(f"{location} {number}"):
                example = record_of(item) if file else item
                result = function(example, self._text(example))
            yield result

    def batches(self, progress: Progress) -> Iterator[Batch]:
        """Yield the shard's texts in batches."""
        file = self.dataset.file_dsir_parses
        if not file:
            yield from batches_of(self.map(lambda _, text: self._require_string(text)))
            return
        rows_before = 0
        for _, blocks in read_blocks(Shard((Span(file),)), self.dataset.reader, progress):
            for block in blocks:
                rows = slice((self.first - rows_before) % self.step, None, self.step)
                yield block.batch.take(rows) if self.step > 1 else block.batch
                rows_before += len(block.batch)

    def _text(self, example: Any) -> Any:
        parse = self.dataset.parse
        if parse is default_parse_example_fn and isinstance(example, dict) and example.get("text") is None:
            # A null text is empty, and a missing one is an error that lists the record's fields.
            return text_in(example, "text", self.dataset.reader.flag)
        return example if parse is None else parse(example)

    def _require_string(self, text: Any) -> str:
        if isinstance(text, str):
            return text
        raise BadRecord(
            f"its text is of type {type(text).__name__}, not a string.",
            f"Have {self.dataset.role}_parse_example_fn return one",
        )


def virtual_shards(datasets: Sequence[InputDataset], num_proc: int) -> list[VirtualShard]:
    """Return a shard for each of `num_proc` processes, or for each dataset if those are more."""
    return [VirtualShard(*shard, number) for number, shard in enumerate(split(datasets, num_proc))]


def split(datasets: Sequence[T], num_proc: int) -> Iterator[tuple[T, int, int]]:
    """Yield each virtual shard's dataset, first example and step. The datasets get processes in turn."""
    for index, dataset in enumerate(datasets):
        step = len(range(index, max(num_proc, len(datasets)), len(datasets)))
        for first in range(step):
            yield dataset, first, step


def by_dataset(shards: Sequence[VirtualShard]) -> list[Sequence[VirtualShard]]:
    """Group the result of `virtual_shards` by dataset."""
    return [shards[shard.number : shard.number + shard.step] for shard in shards if shard.first == 0]


def numbered_lines(file: File, progress: Progress = lambda _: None) -> Iterator[tuple[int, bytes]]:
    """Yield the number, from 1, and the bytes of each line of `file` that is not blank."""
    lines_before = 0
    with OpenFile(Span(file), progress) as opened:
        for block in Stream(opened).blocks(0, None):
            if isinstance(block, Gap):
                raise DsirError(
                    f"{file.name}, line {lines_before + 1}: {block.why.problem}\n{block.why.fix}."
                )
            data = block.data[: block.size].tobytes()
            ends = np.flatnonzero(block.data[: block.size] == ord("\n")) + 1
            starts = np.append(0, ends[:-1])
            may_be_blank = np.isin(block.data[starts], _BLANK_LINE_STARTS).tolist()
            for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                if not may_be_blank[index] or data[start:end].removeprefix(BOM_UTF8).strip(_WHITESPACE):
                    yield lines_before + index + 1, data[start:end]
            lines_before += len(ends)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def _errors_at(location: str) -> Iterator[None]:
    """Say where an error happened. A callback's own error keeps its type, since a script may catch it."""
    try:
        yield
    except BadRecord as bad:
        raise DsirError(f"{location}: {bad.problem}\n{bad.fix}.") from None
    except Exception as error:
        error.add_note(f"This happened at {location}.")
        raise


def _jsonl_file(source: Any, callback_name: str) -> File:
    fix = f"Give a {callback_name} that reads it, or use dsir.select, which reads more."
    if not is_path(source):
        raise UsageError(f"A dataset of type {type(source).__name__} is not a path. {fix}")
    path = strip_file_scheme(os.fspath(source))
    file = None if os.path.isdir(path) else File.at(path)
    if file is None or _is_another_format(file):
        raise DsirError(f"{path} is not a JSON Lines file. {fix}")
    return replace(file, kind="jsonl")


def _is_another_format(file: File) -> bool:
    """data-selection reads lines from a file of any name, so only a .json file is looked into."""
    if file.format != "json":
        return file.format not in ("jsonl", "text")
    with OpenFile(Span(file)) as opened:
        try:
            return format_of(opened) != "jsonl"
        except Damaged:
            return True
