"""A step for datatrove's pipelines. It needs the `datatrove` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from datatrove.pipeline.filters.base_filter import BaseFilter

from dsir.batch import Batch
from dsir.errors import UsageError
from dsir.features.hashing import digests
from dsir.filters.base import KEPT, reason_names, with_length_reasons
from dsir.io import in_memory
from dsir.io.sources import PathLike
from dsir.io.writer import weight_columns
from dsir.model import LogWeights, Model, contamination_of
from dsir.options import whole_number
from dsir.sampling import gumbel

__all__ = ["DsirFilter"]


class DsirFilter(BaseFilter):  # type: ignore[misc]
    """Keeps the documents whose log-weight reaches a cut-off, and adds the log-weight to all metadata.

    Args:
        model: A `dsir.Model`, or its path.
        cutoff: The lowest log-weight to keep. Targets with shares may each have their own.
        label: The class whose probability is the score, if `model` is the path of a fastText classifier.
        seed: If given, seeds Gumbel noise that is added to the log-weights first, as `dsir select` does.
        decontaminate: Whether to drop the documents that contain one of the model's examples.
        batch_size: How many documents are scored at once.
        exclusion_writer: A datatrove writer for the documents that are dropped.
    """

    name = "dsir"

    def __init__(
        self,
        model: PathLike,
        cutoff: float | Sequence[float],
        *,
        label: str | None = None,
        seed: int | None = None,
        decontaminate: bool = True,
        batch_size: int = 256,
        exclusion_writer: Any = None,
    ) -> None:
        super().__init__(exclusion_writer, whole_number("batch_size", batch_size, 1))
        loaded = model if isinstance(model, Model) else Model(model, label)
        self._log_weights = LogWeights.of(loaded)
        self._contamination = contamination_of(loaded) if decontaminate else None
        self._min_tokens = loaded.settings["min_tokens"]
        self._seed = None if seed is None else whole_number("seed", seed)
        try:
            self._cutoffs = np.array(cutoff, float).reshape(-1, 1)
        except (TypeError, ValueError):
            self._cutoffs = np.empty((0, 1))
        if len(self._cutoffs) not in (1, len(loaded.targets)) or np.isnan(self._cutoffs).any():
            raise UsageError(
                f"cutoff must be a number, or one for each of the model's targets, not {cutoff!r}."
            )

    def filter(self, doc: Any) -> bool | tuple[bool, str]:
        """Return True to keep the document `doc`, or False and the reason to drop it."""
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Any]) -> list[bool | tuple[bool, str]]:
        """Return what `filter` would for each document of `batch`."""
        texts = list(in_memory.column_batches(doc.text for doc in batch))
        # datatrove's readers move a record's other fields to its metadata, and those of its own "metadata"
        # too.
        keys, tokens = self._log_weights(texts, ({"metadata": doc.metadata} | doc.metadata for doc in batch))
        for name, values in weight_columns(keys).items():
            for doc, value in zip(batch, values.tolist(), strict=True):
                doc.metadata[name] = value
        if self._seed is not None and batch:
            # No row numbers are known here. Ids may repeat between files, and texts within one.
            ids = Batch.of_bytes([in_memory.encode_text(str(doc.id)) for doc in batch])
            numbers = digests(Batch.join(texts))[:, 0] ^ digests(ids)[:, 1]
            keys = keys + [gumbel(numbers, self._seed, target) for target in range(len(keys))]
        reaches_cutoff = np.any(keys >= self._cutoffs, axis=0)
        reasons = with_length_reasons(None, tokens, self._min_tokens)
        candidates = np.flatnonzero(reaches_cutoff & (reasons == KEPT))
        if self._contamination and len(candidates):
            reasons[candidates] = self._contamination.drop_reasons(Batch.join(texts).take(candidates))
        results: list[bool | tuple[bool, str]] = []
        for k, reason in enumerate(reasons.tolist()):
            if reason != KEPT:
                results.append((False, reason_names()[reason - 1]))
            else:
                results.append(True if reaches_cutoff[k] else (False, "cutoff"))
        return results
