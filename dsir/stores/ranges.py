"""Which ranges of a remote object to fetch, and which to keep. Nothing here makes a request.

A stretch is a part of the object that has been read with only short gaps. The longer it is, the likelier that
reading goes on, so ranges grow with it. What is fetched ahead stays under a quarter of the stretch, which
bounds the waste when a reader stops. Several stretches may grow in turn, as a Parquet file's columns do.
"""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

MAX_RANGE = 8 << 20
MAX_KEPT_BYTES = 32 << 20
_MAX_KEPT_RANGES = 256
_MIN_RANGE = 80 << 10  # a sample's window, and the end of its last line
_MIN_BACKGROUND_RANGE = 1 << 20
_SHORT_GAP = 512 << 10  # reading through this many bytes takes less time than a request
_RANGE_SHARE = 1 / 6  # of a stretch's length
_AHEAD_SHARE = 1 / 4
_RECENT_READS = 32


@dataclass(eq=False)
class ByteRange:
    start: int
    stop: int
    origin: int  # where its stretch begins
    last_use: int
    data: bytes | None = None  # until it has arrived
    bytes_read: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start


class RangePlanner:
    """Plans and keeps the ranges of an object of `size` bytes. Its caller fetches their data.

    Little is planned past the offset `stop`. A reader that begins at or before `whole_from` is taken to go
    through every byte from there to `stop`, so those ranges have the full size from the first on.
    """

    def __init__(self, size: int, stop: int, whole_from: int | None = None) -> None:
        self._size = size
        self._stop = min(stop, size)
        self._whole = range(0) if whole_from is None else range(whole_from, self._stop)
        self._ranges: list[ByteRange] = []  # in order, and without overlaps
        self._origins: deque[int] = deque(maxlen=_MAX_KEPT_RANGES)  # of stretches, even those no longer kept
        self._recent_origins: deque[int] = deque(maxlen=_RECENT_READS)
        self._reads = 0

    def range_for(self, position: int, wanted: int) -> ByteRange:
        """Return the range that serves a read of `wanted` bytes at `position`, or the first of them."""
        if not self._reads and position > self._whole.start:
            self._whole = range(0)
        self._reads += 1
        index = self._index_after(position)
        before = self._ranges[index - 1] if index else None
        if before and position < before.stop:
            found = before
        else:
            if before and position - before.stop <= _SHORT_GAP:
                origin = before.origin
            else:
                origin = position
                self._origins.append(origin)
            size = max(wanted, self._range_size(position, origin), _MIN_RANGE)
            size = min(size, max(wanted, self._stop - position + _MIN_RANGE, _MIN_RANGE), MAX_RANGE)
            found = self._add(position, size, origin)
        found.last_use = self._reads
        found.bytes_read += min(wanted, found.stop - position)
        self._recent_origins.append(found.origin)
        return found

    def range_ahead(self, current: ByteRange, position: int) -> ByteRange | None:
        """Return a new range for the background, if any, now that `current` is read up to `position`."""
        start = current.stop
        size = self._range_size(position, current.origin)
        if size < _MIN_BACKGROUND_RANGE or start >= self._stop:
            return None
        ahead = start + size - position
        if position not in self._whole and ahead > _AHEAD_SHARE * (position - current.origin):
            return None
        is_planned = self._ranges[self._index_after(start) - 1] is not current
        if is_planned or start in self._origins:
            return None
        return self._add(start, min(size, self._stop - start), current.origin)

    def clear(self) -> None:
        self._ranges.clear()

    def _index_after(self, position: int) -> int:
        return bisect_right(self._ranges, position, key=lambda kept: kept.start)

    def _range_size(self, position: int, origin: int) -> int:
        """Stretches that are read in turn share the memory, or each would push out the others' ranges."""
        if position in self._whole:
            return MAX_RANGE
        stretches = len({origin, *self._recent_origins})
        return min(int(_RANGE_SHARE * (position - origin)), MAX_RANGE // stretches)

    def _add(self, start: int, size: int, origin: int) -> ByteRange:
        """Plan a range. It ends where another range or stretch begins, so that no byte is fetched twice."""
        index = self._index_after(start)
        stops = [start + size, self._size]
        stops += [kept.start for kept in self._ranges[index : index + 1]]
        stops += [other for other in self._origins if other > start]
        added = ByteRange(start, min(stops), origin, self._reads)
        self._ranges.insert(index, added)
        for before, after in pairwise(self._ranges[index:]):
            if after.start - before.stop > _SHORT_GAP:
                break
            after.origin = min(after.origin, before.origin)
        self._make_room(added)
        return added

    def _make_room(self, added: ByteRange) -> None:
        """Drop ranges that have been read whole, and failing that the least recently used."""
        while (
            len(self._ranges) > _MAX_KEPT_RANGES or sum(kept.size for kept in self._ranges) > MAX_KEPT_BYTES
        ):
            others = (kept for kept in self._ranges if kept is not added)
            self._ranges.remove(min(others, key=lambda kept: (kept.bytes_read < kept.size, kept.last_use)))
