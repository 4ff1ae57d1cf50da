"""The rows of a unit of work, whether it is a whole shard or a sample of one."""

from collections.abc import Iterator, Sequence

from dsir.corpus import sample
from dsir.corpus.files import File
from dsir.corpus.formats import opened
from dsir.corpus.reader import Reader
from dsir.corpus.rows import Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard, Span
from dsir.runtime.executor import Tick

_PROBES, _PROBE_BYTES = 8, 8 << 20


def blocks_of(
    item: Shard | Sample, reader: Reader, tick: Tick, keep: Sequence[str] | None = ()
) -> Iterator[tuple[Span, Iterator[Rows]]]:
    """Each of the item's spans in turn, with its rows. `keep` is as for `opened`."""
    if isinstance(item, Sample):
        for span, windows in item.stretches():
            with opened(span, reader, tick, keep) as cursor:
                yield span, cursor.sample(windows, item.small)
        return
    for span in item.spans:
        with opened(span, reader, tick, keep) as cursor:
            yield span, cursor.rows()


def correction(files: Sequence[File], reader: Reader) -> float:
    """How many times larger than guessed the files that are read from their heads are, by a few of them."""
    serial = [Span(file) for file in files if sample.is_serial(file) and file.size]
    guessed = unpacked = 0.0
    for span in serial[:: -(-len(serial) // _PROBES)]:
        stored: list[int] = []
        with opened(span, reader, stored.append) as cursor:
            unpacked += max((rows.stop for rows in cursor.sample([(0, _PROBE_BYTES)], 0)), default=0)
        guessed += sum(stored) * sample.likely_bytes(span) / span.size
    return unpacked / guessed if guessed and unpacked else 1.0
