"""Blocks of JSON Lines to batches of text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dsir.batch import PAD, Batch, padded
from dsir.compiled.jit import Bytes, Integers
from dsir.corpus.records import BadRecord, text_of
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


@dataclass(frozen=True)
class Reader:
    """Which field holds the text, what to do about a bad record, and the flag to name in that case."""

    field: str = "text"
    on_error: str = "fail"
    flag: str = "--text-field"

    def __post_init__(self) -> None:
        if self.on_error not in ("fail", "skip"):
            raise UsageError(f"--on-error must be fail or skip, not {self.on_error!r}.")
        if not isinstance(self.field, str) or not self.field or not self.field.isprintable():
            raise UsageError(
                f"{self.flag} must name one field, such as text or meta.body, not {self.field!r}."
            )

    @property
    def identity(self) -> list[str]:
        return [self.field, self.on_error]

    @cached_property
    def _keys(self) -> Batch:
        return Batch.of(self.field.split("."))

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

    def parse(self, block: Bytes, size: int, offset: int, on_bad: Callable[[int, BadRecord], None]) -> Rows:
        """The rows of `block[:size]`, which lies at `offset` in its file. `on_bad` may raise."""
        if len(block) < size + PAD or (size and block[size - 1] != ord("\n")):
            raise ValueError("the scanner needs a final newline, and padding after it")
        text, room = padded(size), size // _SHORTEST_ROW + 1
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
                found = text_of(line, self.field, self.flag).encode()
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
        return Rows(batch, starts[:rows] + offset, ends[:rows] - starts[:rows], offset + size, lines, skipped)
