"""A step for datatrove's pipelines. It needs the `datatrove` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from datatrove.pipeline.filters.base_filter import BaseFilter

from dsir.batch import Batch
from dsir.errors import UsageError
from dsir.features.hashing import digests
from dsir.io import in_memory
from dsir.io.sources import PathLike
from dsir.io.writer import weight_columns
from dsir.model import Model, Weigher
from dsir.options import whole_number
from dsir.pipeline.candidates import PASSED, REASONS, verdicts
from dsir.sampling import gumbel

__all__ = ["DsirFilter"]


class DsirFilter(BaseFilter):  # type: ignore[misc]
    """Keeps the documents whose log-weight reaches a cut-off, and puts it in every one's metadata."""

    name = "dsir"

    def __init__(
        self,
        model: PathLike,
        cutoff: float | Sequence[float],
        *,
        seed: int | None = None,
        batch_size: int = 256,
        exclusion_writer: Any = None,
    ) -> None:
        """Targets with shares may each have a `cutoff`. With a `seed`, Gumbel noise is added first."""
        super().__init__(exclusion_writer, whole_number("batch_size", batch_size, 1))
        loaded = model if isinstance(model, Model) else Model(model)
        self._weigher, self._min_tokens = Weigher.of(loaded), loaded.settings["min_tokens"]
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
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Any]) -> list[bool | tuple[bool, str]]:
        texts = list(in_memory.column(doc.text for doc in batch))
        keys, tokens = self._weigher(texts)
        for name, values in weight_columns(keys).items():
            for doc, value in zip(batch, values.tolist(), strict=True):
                doc.metadata[name] = value
        if self._seed is not None and batch:
            # No row numbers are known here. Ids may repeat between files, and texts within one.
            ids = Batch.of_bytes([in_memory.encoded(str(doc.id)) for doc in batch])
            numbers = digests(Batch.join(texts))[:, 0] ^ digests(ids)[:, 1]
            keys = keys + [gumbel(numbers, self._seed, target) for target in range(len(keys))]
        reached = (np.count_nonzero(keys >= self._cutoffs, axis=0) > 0).tolist()
        return [
            (False, REASONS[verdict - 1]) if verdict != PASSED else high or (False, "cutoff")
            for verdict, high in zip(verdicts(tokens, self._min_tokens, None).tolist(), reached, strict=True)
        ]
