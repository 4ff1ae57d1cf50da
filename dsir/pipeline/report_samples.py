"""Taking the report's samples from the documents that are fetched to be written."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsir.batch import Batch
from dsir.io.rows import Records
from dsir.pipeline.candidates import NOT_SELECTED
from dsir.reporting import samples
from dsir.reporting.samples import ReportSamples
from dsir.reporting.urls import urls_of
from dsir.sampling import ROW_BYTES, RowSample
from dsir.simd.jit import Integers

_MIN_SAMPLED = 32  # documents
# Only chunks have the last two.
_SAMPLED_COLUMNS = ("target", "drop_reason", "tokens", "file", "row", "start", "end")


def sample_rate(documents: int, text_bytes: int) -> float:
    """Return the chance for each of some documents that just fills a sample."""
    to_fill = samples.SAMPLE_BYTES / max(text_bytes + ROW_BYTES * documents, 1)
    return min(max(to_fill, _MIN_SAMPLED / max(documents, 1)), 1.0)


class SampleRates(NamedTuple):
    """The chance of a document to be in each of the report's samples."""

    selected: float
    pool: float

    @classmethod
    def of(cls, pool: dict[str, int], selected: dict[str, int]) -> "SampleRates":
        """Return rates for these totals that just fill the samples, so that no other row need be parsed."""
        return cls(
            selected=sample_rate(selected["documents"], selected["bytes"]),
            pool=sample_rate(pool["documents"], pool["bytes"]),
        )


class FetchedDocuments(NamedTuple):
    """Consecutive wanted documents of one segment."""

    columns: RowSample
    texts: Batch
    records: Records
    row_texts: Batch  # of `records`
    rows: Integers  # for each document, its row's index in `records`


@dataclass(frozen=True)
class ReportSampling:
    """What the report wants of the fetched documents."""

    rates: SampleRates
    domain_field: str | None
    target_digests: Integers

    def add(self, documents: FetchedDocuments, report_samples: ReportSamples) -> None:
        """Count the selected documents, and add those with low priorities to the samples."""
        columns = documents.columns
        is_selected = columns["target"] != NOT_SELECTED
        selected_texts = documents.texts if is_selected.all() else documents.texts.take(is_selected)
        report_samples.count(selected_texts, self.target_digests)
        in_selected_sample = is_selected & (columns["selected_priority"] < self.rates.selected)
        for reservoir, keys, in_sample in (
            (report_samples.selected, columns["selected_priority"], in_selected_sample),
            (report_samples.pool, columns["pool_priority"], columns["in_pool_sample"]),
        ):
            at = np.flatnonzero(in_sample)
            if not len(at):
                continue
            sample = RowSample(
                text=documents.texts.take(at), key=keys[at], log_weights=columns["log_weights"][at]
            )
            sample.columns |= {
                name: columns[name][at] for name in _SAMPLED_COLUMNS if name in columns.columns
            }
            rows, row_of_document = np.unique(documents.rows[at], return_inverse=True)
            records = documents.records.take(rows)
            sample.columns["url"] = urls_of(records).take(row_of_document)
            if self.domain_field:
                sample.columns["domain"] = records.labels(self.domain_field).take(row_of_document)
            reservoir.add(sample)
