"""Cutting files into units of work. The cuts depend on the files alone, never on the workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from dsir.corpus.files import File

# A plain file is cut in PIECES, to spread over cores, within these bounds on their size.
PIECES = 16
LEAST_SHARD_BYTES = 16 << 20
SHARD_BYTES = 256 << 20
# Files under SMALL_BYTES share a shard, so that they do not each pay for a ledger entry and an output part.
SMALL_BYTES = 256 << 10
BUNDLE_BYTES = 16 << 20
BUNDLE_FILES = 2_000


@dataclass(frozen=True, slots=True)
class Span:
    """The lines or row groups of a file that begin in `[start, stop)` of its bytes. None is its end."""

    file: File
    start: int = 0
    stop: int | None = None

    @property
    def size(self) -> int:
        """Bytes as stored."""
        return (self.file.size if self.stop is None else self.stop) - self.start


@dataclass(frozen=True, slots=True)
class Shard:
    """A file, a range of plain JSON Lines or of Parquet, or a bundle of small files."""

    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def name(self) -> str:
        first, *others = self.spans
        if others:
            return f"{first.file.name} and the {len(others):,} small files after it"
        cut = f", bytes {first.start:,} to {first.start + first.size:,}"
        return first.file.name + cut * (first.size < first.file.size)

    @property
    def identity(self) -> list[object]:
        return [[span.file.identity, span.start, span.stop] for span in self.spans]


@dataclass(frozen=True)
class OnShard:
    """A base for items that are a shard, and something for its task alone."""

    shard: Shard

    @property
    def size(self) -> int:
        return self.shard.size

    @property
    def name(self) -> str:
        return self.shard.name


def plan(files: Sequence[File], *, split: bool = True) -> list[Shard]:
    """Shards that cover the files in order. Without `split`, no file is cut."""
    groups: list[list[Span]] = []
    room = 0  # left in the last group, if that is a bundle
    for file in files:
        if file.size < SMALL_BYTES:
            if room <= file.size or len(groups[-1]) == BUNDLE_FILES:
                groups.append([])
                room = BUNDLE_BYTES
            groups[-1].append(Span(file))
            room -= file.size
        else:
            pieces = max(min(file.size // LEAST_SHARD_BYTES, PIECES), -(-file.size // SHARD_BYTES))
            pieces = pieces if split and file.divisible else 1
            cuts = [file.size * piece // pieces for piece in range(pieces)]
            groups += ([Span(file, start, stop)] for start, stop in zip(cuts, [*cuts[1:], None], strict=True))
            room = 0
    return [Shard(tuple(group)) for group in groups]


def portion(files: Sequence[File], number: int, count: int) -> list[File]:
    """The files of one of `count` stretches of about equal bytes, from 0.

    No file is cut, so that rows keep their numbers in it, and no bundle, so that the shards are the pool's.
    """
    total, before, taken = sum(file.size for file in files) + 1, 0, list[File]()
    for shard in plan(files, split=False):
        if (2 * before + shard.size) * count // (2 * total) == number:
            taken += (span.file for span in shard.spans)
        before += shard.size
    return taken
