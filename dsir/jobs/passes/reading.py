"""The rows of a unit of work, whether it is a whole shard or a sample of one."""

from collections.abc import Iterable, Iterator

from dsir.corpus.reader import Reader, Rows
from dsir.corpus.sample import Sample
from dsir.corpus.shards import Shard, Span
from dsir.corpus.stream import Stream
from dsir.runtime.executor import Tick


def blocks_of(item: Shard | Sample, reader: Reader, tick: Tick) -> Iterator[tuple[Span, Iterator[Rows]]]:
    """Each of the item's spans in turn, with its rows."""

    def rows(stream: Stream, stretches: Iterable[tuple[int, int | None]]) -> Iterator[Rows]:
        for start, stop in stretches:
            yield from reader.read(stream, start, stop)
            if stream.exhausted:
                return

    spans = item.stretches() if isinstance(item, Sample) else ((s, [(s.start, s.stop)]) for s in item.spans)
    for span, stretches in spans:
        with Stream(span, tick) as stream:
            yield span, rows(stream, stretches)
