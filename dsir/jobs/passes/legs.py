"""Going through a shard in legs, each with a ledger entry, so that a crash in a huge file costs one leg.

An entry is filed under the mark at which its leg starts, and names the mark of the next.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from dsir.corpus.shards import Shard
from dsir.runtime.ledger import Facts

LEG_BYTES = 256 << 20
LEG_ROWS = 1 << 19  # bounds what a later pass holds of the scores

Mark = list[int]  # a span of the shard, and a place in it
B = TypeVar("B")
E = TypeVar("E")


class Step(NamedTuple, Generic[B]):
    block: B
    stop: Mark
    bytes: int
    rows: int = 0


class Leg(Generic[B]):
    """Its blocks. Once they have been gone through, `next` is the mark of the next leg, if there is one."""

    def __init__(self, start: Mark, steps: Iterator[Step[B]]) -> None:
        self.start, self._steps = start, steps
        self.next: Mark | None = None

    def __iter__(self) -> Iterator[B]:
        size = rows = 0
        for step in self._steps:
            yield step.block
            size, rows = size + step.bytes, rows + step.rows
            if size >= LEG_BYTES or rows >= LEG_ROWS:
                self.next = step.stop
                return


def head_of(shard: Shard) -> Mark:
    return [0, shard.spans[0].start]


def finished(
    shard: Shard, entry_at: Callable[[Mark], tuple[Facts, E] | None]
) -> tuple[list[tuple[Facts, E]], Mark | None]:
    """The entries of the legs that are done, and where the first that is not begins."""
    entries: list[tuple[Facts, E]] = []
    mark: Mark | None = head_of(shard)
    while mark is not None and (entry := entry_at(mark)):
        entries.append(entry)
        mark = entry[0].get("next")
    return entries, mark


def legs(start: Mark | None, read_from: Callable[[Mark], Iterable[Step[B]]]) -> Iterator[Leg[B]]:
    steps = iter(() if start is None else read_from(start))
    while start is not None:
        yield (leg := Leg(start, steps))
        start = leg.next
