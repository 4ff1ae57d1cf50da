"""Blocks of JSON Lines to batches of text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dsir.batch import PAD, Batch, padded
from dsir.compiled.jit import Bytes, Integers
from dsir.corpus.records import BadRecord, label_of, text_of
from dsir.corpus.scanner import scan
from dsir.corpus.stream import Stream
from dsir.errors import UsageError

_MARK = b"\xef\xbb\xbf"
_SHORTEST_ROW = len('{"":""}\n')


@dataclass(frozen=True)
class Rows:
    """A block's rows: their text, and where their lines lie in the unpacked file."""

    batch: Batch
    starts: Integers
    sizes: Integers  # with the newline, without a byte-order mark
    stop: int  # where the next block begins
    lines: int  # blank and skipped ones too
    skipped: list[tuple[int, str]]  # how many of the block's lines come before it, and what is wrong
    block: Bytes
    offset: int

    def lines_at(self, rows: Integers) -> Batch:
        return Batch.gather(self.block, self.starts[rows] - self.offset, self.sizes[rows])


@dataclass(frozen=True)
class Reader:
    """Which field holds the text, what to do about a bad record, and the flag to name in that case."""

    field: str = "text"
    on_error: str = "fail"
    flag: str = "--text-field"
    joined: tuple[str, ...] = ()  # further fields, whose values follow on lines of their own
    labels: bool = False  # the field may be missing, or hold any JSON value

    def __post_init__(self) -> None:
        if self.on_error not in ("fail", "skip"):
            raise UsageError(f"--on-error must be fail or skip, not {self.on_error!r}.")
        for field in (self.field, *self.joined):
            if not isinstance(field, str) or not field or not field.isprintable():
                raise UsageError(f"{self.flag} must name a field, such as text or meta.body, not {field!r}.")

    @classmethod
    def of_domains(cls, field: str | None) -> "Reader | None":
        return None if field is None else cls(field, flag="--domain-field", labels=True)

    def on(self, fields: str | Sequence[str] | None, flag: str) -> "Reader":
        """A reader of the fields that `flag` gives; by default, of this one's."""
        if not isinstance(fields, str) and not fields:
            return replace(self, flag=flag)
        first, *others = [fields] if isinstance(fields, str) else fields
        return replace(self, field=first, joined=tuple(others), flag=flag)

    @property
    def fields(self) -> str | list[str]:
        return [self.field, *self.joined] if self.joined else self.field

    @property
    def identity(self) -> list[str]:
        return [self.field, self.on_error, *self.joined]

    @cached_property
    def _keys(self) -> Batch:
        if self.joined:  # no key is this byte, so the scanner hands every row to `_text`
            return Batch.from_sizes([np.array([0xFF], np.uint8)], np.array([1]))
        return Batch.of(self.field.split("."))

    def _text(self, line: bytes) -> bytes:
        if self.labels:
            return label_of(line, self.field).encode()
        return text_of(line, self.field, self.flag, *self.joined).encode()

    def read(self, stream: Stream, start: int, stop: int | None) -> Iterator[Rows]:
        """The rows whose lines begin in `[start, stop)`."""

        def on_bad(offset: int, bad: BadRecord) -> None:
            if self.on_error == "fail":
                advice = f"{bad.fix}, or add --on-error skip to leave such records out."
                raise stream.error_at(offset, f"{bad.problem}\n{advice}")

        for offset, block, size in stream.blocks(start, stop):
            yield self.parse(block, size, offset, on_bad)

    def texts(self, stream: Stream, lines: Batch) -> Batch:
        """The text of lines from `stream` that have been read as rows before."""

        def on_bad(_: int, bad: BadRecord) -> None:
            raise stream.not_as_scored() from bad

        return self.parse(lines.data, int(lines.offsets[-1]), 0, on_bad).batch

    def labels_of(self, lines: Batch) -> Batch:
        """For lines that have been read as rows, so that none is bad."""
        return self.parse(lines.data, int(lines.offsets[-1]), 0, lambda *_: None).batch

    def parse(self, block: Bytes, size: int, offset: int, on_bad: Callable[[int, BadRecord], None]) -> Rows:
        """The rows of `block[:size]`, which lies at `offset` in its file. `on_bad` may raise."""
        if len(block) < size + PAD or (size and block[size - 1] != ord("\n")):
            raise ValueError("the scanner needs a final newline, and padding after it")
        text, room = padded(size * (1 + len(self.joined))), size // _SHORTEST_ROW + 1
        offsets, starts, ends = (
            np.empty(room + 1, np.int64),
            np.empty(room, np.int64),
            np.empty(room, np.int64),
        )
        at = rows = lines = offsets[0] = 0
        skipped, raw = [], b""
        while True:
            keys = self._keys
            at, rows, passed = scan(
                block, at, size, keys.data, keys.offsets, rows, text, offsets, starts, ends
            )
            lines += passed
            if at == size:
                break
            raw = raw or block[:size].tobytes()
            line = raw[at : raw.index(b"\n", at) + 1]
            try:
                found = self._text(line)
            except BadRecord as bad:
                on_bad(offset + at, bad)
                skipped.append((lines, bad.problem))
            else:
                offsets[rows + 1] = offsets[rows] + len(found)
                text.data[offsets[rows] : offsets[rows + 1]] = found
                starts[rows], ends[rows] = at + len(_MARK) * line.startswith(_MARK), at + len(line)
                rows += 1
            at, lines = at + len(line), lines + 1
        batch = Batch(text, offsets[: rows + 1])
        sizes = ends[:rows] - starts[:rows]
        return Rows(batch, starts[:rows] + offset, sizes, offset + size, lines, skipped, block, offset)
