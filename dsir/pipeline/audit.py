"""Counting the leaks and the copies in a selection that is already in files, for `dsir report`.

The selector's ranking is unknown. The shorter of two documents counts as the better, so that the order of the
files does not matter, and a page is no copy merely because a part of it was selected too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsir.features.words import Words
from dsir.filters.contamination import Contamination, matching_words
from dsir.filters.copies import Ranking, Sketches
from dsir.io.reading import read_blocks
from dsir.io.records import Reader, without_surrogates
from dsir.io.shards import ShardTask, plan_shards
from dsir.io.sources import Source
from dsir.pipeline.dedupe import find_duplicates
from dsir.pipeline.drop_logs import ROWS_SHOWN, Tally, copy_details, leak_details
from dsir.pipeline.row_origins import RowOrigins
from dsir.pipeline.sketch_blocks import BlockCopies, SketchBlock, SketchWriter, remove_entries
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.sampling import RowSample

_ROW_BITS = 32  # of a row's number, which count the rows of its span; the others count the spans


@dataclass(frozen=True)
class _ShardToAudit(ShardTask):
    first_span: int  # the number of its first span among those of all shards


class _ShardAudit(NamedTuple):
    span_rows: list[int]
    blocks: list[SketchBlock]
    leak_count: int
    first_leaks: list[tuple[int, JsonObject]]  # each with its row's number


def audit(
    selected: Source, contamination: Contamination, ledger: Ledger, executor: Executor
) -> tuple[Tally, Tally]:
    """Read all of a selection, and return the tallies of its leaks and of its copies."""
    shards = plan_shards(selected.files)
    spans = [span for shard in shards for span in shard.spans]
    first_spans = np.cumsum([0, *(len(shard.spans) for shard in shards)]).tolist()
    key = cache_key("audit", selected, contamination)
    task = _AuditTask(selected.reader, contamination, Ranking(len(spans) << _ROW_BITS), ledger, key)
    results = in_order(executor.map(task.run, list(map(_ShardToAudit, shards, first_spans)), "Checking"))

    origins = RowOrigins(selected.files, shards)
    for index, result in enumerate(results):
        origins.add(index, RowSample(), np.array(result.span_rows))
    first_rows = origins.first_rows().tolist()

    def origin(span: int, row: int) -> JsonObject:
        return {"source": without_surrogates(spans[span].file.path), "row": first_rows[span] + row}

    leaks = Tally()
    leaks.remaining = sum(result.leak_count for result in results)
    first_leaks = [leak for result in results for leak in result.first_leaks][:ROWS_SHOWN]
    leaks.remaining_rows = [
        origin(*divmod(number, 1 << _ROW_BITS)) | details for number, details in first_leaks
    ]

    copies = Tally()
    blocks = [block for result in results for block in result.blocks]
    for result_key in find_duplicates(blocks, task.ranking, ledger, key, executor).values():
        found = BlockCopies.load(ledger, result_key)
        copies.remaining += len(found.numbers)
        for k in range(min(len(found.numbers), ROWS_SHOWN - len(copies.remaining_rows))):
            original = origin(int(found.original_files[k]), int(found.original_rows[k]))
            row = origin(*divmod(int(found.numbers[k]), 1 << _ROW_BITS))
            copies.remaining_rows.append(row | copy_details(**original))
    remove_entries([block.key for block in blocks], ledger, executor)
    return leaks, copies


@dataclass(frozen=True)
class _AuditTask:
    """What a worker does with one shard."""

    reader: Reader
    contamination: Contamination
    ranking: Ranking
    ledger: Ledger
    key: str

    def run(self, item: _ShardToAudit, progress: Progress) -> _ShardAudit:
        writer = SketchWriter(self.ledger, digest(self.key, item.first_span), self.ranking)
        span_rows = []
        leak_count = 0
        first_leaks: list[tuple[int, JsonObject]] = []
        for span, (_, blocks) in enumerate(read_blocks(item.shard, self.reader, progress), item.first_span):
            span_rows.append(0)
            for block in blocks:
                rows = span_rows[-1] + np.flatnonzero(block.batch.sizes)
                span_rows[-1] += len(block.batch)
                texts = block.batch.take(block.batch.sizes > 0)
                words = Words.of(texts)
                numbers = span << _ROW_BITS | rows
                # A rank keeps only the high bits of an order, and those of a float tell any sizes apart.
                orders = texts.sizes.astype(np.float32).view(np.uint32).astype(np.uint64) << np.uint64(33)
                documents = RowSample(number=numbers, order=orders, file=np.full(len(rows), span), row=rows)
                writer.add(Sketches.of(texts, words), documents)

                leaks = self.contamination.check(texts, words)
                leak_count += len(leaks)
                leaks = leaks.take(slice(ROWS_SHOWN - len(first_leaks)))
                leaks.columns["words"] = matching_words(texts, leaks)
                for k, number in enumerate(numbers[leaks["text_index"]].tolist()):
                    first_leaks.append((number, leak_details(self.contamination, leaks, k)))
        return _ShardAudit(span_rows, writer.finish(), leak_count, first_leaks)
