"""A stored model in a program's hands, to score texts that are in no file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.errors import plain_os_errors
from dsir.io import in_memory
from dsir.io.records import Fields, Reader
from dsir.io.sources import PathLike
from dsir.io.writer import weight_columns
from dsir.pipeline.fit import Stored
from dsir.scorers.model import Scorer
from dsir.simd.jit import Floats, Integers

TOKENS = "dsir_tokens"  # many datasets have a column named tokens


@dataclass(frozen=True)
class Weigher:
    """No more of a model than scoring needs, since `datasets` and datatrove pickle it."""

    scorer: Scorer
    tables: Floats
    temperature: float

    @staticmethod
    def of(model: "Model") -> "Weigher":
        return model._weigher

    def __call__(self, batches: Iterable[Batch]) -> tuple[Floats, Integers]:
        """Log-weights as targets × texts, and each text's tokens."""
        nothing = np.empty((len(self.tables), 0)), np.empty(0, np.int64)
        sums, tokens = zip(nothing, *(self.scorer.score(its, self.tables) for its in batches), strict=True)
        return np.concatenate(sums, axis=1) / self.temperature, np.concatenate(tokens)


class Model:
    """What `fit` or `select` wrote. It can be pickled, shared by threads, and given where its path can."""

    @plain_os_errors()
    def __init__(self, path: PathLike) -> None:
        stored = Stored.load(path, label="The model")
        loaded = stored.loaded
        self._path = stored.file.files[0].path
        self._weigher = Weigher(loaded.scorer, loaded.tables, loaded.temperature)
        self.settings: dict[str, Any] = stored.settings
        self.targets: list[str] = [target.name for target in loaded.targets]

    def __fspath__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"dsir.Model({self._path!r})"

    def score(self, texts: Iterable[Any]) -> Floats:
        """The log-weight of each string of a list, an Arrow column or the like; a null is an empty text.

        If the targets were given shares, the result has a column for each.
        """
        log_weights = self._weigher(in_memory.column(texts))[0]
        return log_weights.T if len(log_weights) > 1 else log_weights[0]

    def mapper(self, text_field: Fields = "text", column: str = "log_weight") -> Callable[[Any], Any]:
        """A function for `Dataset.map(..., batched=True)`, which adds `column` and `dsir_tokens`."""
        reader = Reader(Reader.of(text_field, "fail").fields, flag="text_field", may_skip=False)
        return partial(_with_scores, self._weigher, reader, column)


def _with_scores(weigher: Weigher, reader: Reader, column: str, batch: Any) -> Any:
    """`datasets` adds a dictionary's columns to the batch, and takes a table in its place."""
    log_weights, tokens = weigher(in_memory.fields(batch, reader))
    added = weight_columns(log_weights, column) | {TOKENS: tokens}
    if isinstance(batch, Mapping):
        # A stream passes the values on as they are, so they must be Python's own.
        return {name: values.tolist() for name, values in added.items()}
    if not isinstance(batch, pa.Table):
        return batch.assign(**added)
    batch = batch.select([name for name in batch.column_names if name not in added])
    for name, values in added.items():
        batch = batch.append_column(name, pa.array(values))
    return batch
