"""`dsir.Model`: a stored model for a program to use, on texts that are in no file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.features.documents import Documents
from dsir.features.ngrams import Features
from dsir.filters.contamination import Contamination
from dsir.filters.examples import ExampleIndex
from dsir.io import in_memory
from dsir.io.records import Fields, Reader, find_field
from dsir.io.sources import PathLike
from dsir.io.tables import column_of
from dsir.io.values import number_of, shown
from dsir.io.writer import weight_columns
from dsir.pipeline.model_file import ModelFile, check_label
from dsir.scorers.base import Scorer, stored_scorer
from dsir.simd.jit import Floats, Integers

TOKENS = "dsir_tokens"  # many datasets have a column named tokens


@dataclass(frozen=True)
class LogWeights:
    """Computes log-weights. It holds little of a model, since `datasets` and datatrove pickle it."""

    scorer: Scorer
    target_count: int
    temperature: float

    @staticmethod
    def of(model: "Model") -> "LogWeights":
        return model._log_weights

    def __call__(self, batches: Iterable[Batch], records: Iterable[Any] = ()) -> tuple[Floats, Integers]:
        """Return the log-weights as targets × texts, and each text's number of tokens.

        `records` has a dict for each text, with the scorer's fields. It is read only if there are any.
        """
        records = list(records) if self.scorer.fields else []
        numbers = {field: _numbers(records, field) for field in self.scorer.fields}
        results = [(np.empty((self.target_count, 0)), np.empty(0, np.int64))]
        first = 0
        for batch in batches:
            fields = {field: values[first : first + len(batch)] for field, values in numbers.items()}
            results.append(self.scorer.score(replace(Documents.of(batch), fields=fields)))
            first += len(batch)
        scores, tokens = zip(*results, strict=True)
        return np.concatenate(scores, axis=1) / self.temperature, np.concatenate(tokens)


class Model:
    """A model that `fit` or `select` wrote, or a fastText classifier.

    It can be pickled, shared by threads, and used as a path.

    Args:
        path: The model's file or URL.
        label: The class of a fastText classifier whose probability is the score.

    Attributes:
        settings: The options that the model was fitted with.
        targets: The names of its targets.
    """

    __module__ = "dsir"  # a pickle names its class's module, and this one is public

    @plain_os_errors()
    def __init__(self, path: PathLike, label: str | None = None) -> None:
        file = ModelFile.load(path, {"label": label}, "The model")
        check_label(label, [file])
        self._path = file.path
        self._features = file.model.features
        self._log_weights = LogWeights(file.model.scorer, len(file.model.targets), file.model.temperature)
        self._contamination = file.model.contamination(decontaminate=True)
        self.settings: dict[str, Any] = file.settings
        self.targets: list[str] = [target.name for target in file.model.targets]

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values under fixed names, so that a pickle names no internal class."""
        state: dict[str, Any] = {"path": self._path, "settings": self.settings, "targets": self.targets}
        state["examples"] = [index.stored() for index in self._contamination.indexes]
        state["target_digests"] = self._contamination.target_digests
        return state | {"features": astuple(self._features), "scorer": self._log_weights.scorer.stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._path = state["path"]
        self._features = Features(*state["features"])
        self.settings = state["settings"]
        self.targets = state["targets"]
        values = state["scorer"] | {"features": self._features, "targets": self.targets}
        scorer = stored_scorer(self.settings["method"], values)
        self._log_weights = LogWeights(scorer, len(self.targets), self.settings.get("temperature", 1.0))
        indexes = tuple(ExampleIndex.from_stored(*stored) for stored in state["examples"])
        self._contamination = Contamination(indexes, True, state["target_digests"])

    def __fspath__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"dsir.Model({self._path!r})"

    def score(self, texts: Iterable[Any]) -> Floats:
        """Score some texts.

        Args:
            texts: Strings in a list, an Arrow column or the like. A null is an empty text.

        Returns:
            Each text's log-weight. If the targets were given shares, there is a column for each target.
        """
        for field in self._log_weights.scorer.fields:
            raise UsageError(
                f'This model reads the field "{field}", which texts lack. Use its mapper on rows.'
            )
        log_weights = self._log_weights(in_memory.column_batches(texts))[0]
        return log_weights.T if len(log_weights) > 1 else log_weights[0]

    def mapper(self, text_field: Fields = "text", column: str = "log_weight") -> Callable[[Any], Any]:
        """Make a function that scores batches of rows.

        Args:
            text_field: The field that holds the text, or several to join.
            column: The name of the column to add for the log-weights.

        Returns:
            A function for `Dataset.map(..., batched=True)`, which adds `column` and `dsir_tokens`.
        """
        reader = Reader(Reader.of(text_field, "fail").fields, flag="text_field", may_skip=False)
        return partial(_with_scores, self._log_weights, reader, column)


def contamination_of(model: Model) -> Contamination:
    """Return the examples that a model keeps out of a selection."""
    return model._contamination


def _with_scores(compute: LogWeights, reader: Reader, column: str, batch: Any) -> Any:
    """Return a table with the new columns added, or for a dict just those columns, which `datasets` adds."""
    log_weights, tokens = compute(
        in_memory.field_batches(batch, reader), _records(batch, compute.scorer.fields)
    )
    added = weight_columns(log_weights, column) | {TOKENS: tokens}
    if isinstance(batch, Mapping):
        # A streaming dataset passes the values on as they are, so they must be Python's own.
        return {name: values.tolist() for name, values in added.items()}
    if not isinstance(batch, pa.Table):
        return batch.assign(**added)
    batch = batch.select([name for name in batch.column_names if name not in added])
    for name, values in added.items():
        batch = batch.append_column(name, pa.array(values))
    return batch


def _records(batch: Any, fields: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Yield a dict for each row of a table or a dict of columns, with the columns that hold `fields`."""
    table = None if isinstance(batch, Mapping) else pa.table(batch)
    names = list(batch) if table is None else table.column_names
    columns = {}
    for field in fields:
        name = column_of(field, names)
        if not name:
            raise DsirError(f'The model reads the field "{field}", and the batch has only {some_of(names)}.')
        columns[name] = batch[name] if table is None else table[name].to_pylist()
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))


def _numbers(records: list[Any], field: str) -> Floats:
    """Return the number in each record's dotted `field`. Raises DsirError if one has none."""
    values = [find_field(record, field)[1] for record in records]
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    numbers = np.array(list(map(number_of, values)), np.float64)
    for index in np.flatnonzero(~np.isfinite(numbers)):
        raise DsirError(
            f'Row {index} of the batch: the field "{field}" is {shown(values[index])}, not a number.\n'
            "Give each row its score, or leave such rows out first."
        )
    return numbers
