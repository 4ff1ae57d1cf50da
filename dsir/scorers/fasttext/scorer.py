"""A fastText classifier as a scorer: a document's score is the probability of one label."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.features.documents import Documents
from dsir.features.ngrams import token_counts
from dsir.runtime.config import cache_key
from dsir.runtime.ledger import JsonObject
from dsir.scorers.base import CountedText, Explanation, Scorer
from dsir.scorers.fasttext.file import LOSSES, MAGIC, FastTextFile
from dsir.scorers.fasttext.folding import fold
from dsir.scorers.fasttext.kernel import LABEL_PREFIX
from dsir.scorers.fasttext.table import FastTextTable, check_array
from dsir.simd.jit import Floats, Integers
from dsir.stores.url import AnyPath

_LOG_FLOOR = 1e-5  # fastText adds this to a probability before it takes the logarithm
_SIGMOID_LIMIT = 8  # fastText's table of the sigmoid runs from minus this to this
_SIGMOID_STEPS = 32  # for each unit
_TIE_BREAK = 1e-5  # the weight of the true sigmoid, which ranks the documents within a step of that table
_NUMBERS_AT_ONCE = 1 << 20  # documents × margins
_MOST_LISTED_LABELS = 12


@dataclass(frozen=True, eq=False)
class FastTextScorer(Scorer):
    """Gives the probability that the library's `predict` gives `label`, with newlines read as spaces."""

    name: ClassVar[str] = "fasttext"
    label: str  # as the model spells it, prefix included
    loss: str  # by fastText's names
    table: FastTextTable
    to_margins: Floats | None  # as `folding.fold` returns it

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or self.loss not in LOSSES.values():
            raise ValueError("the label or the loss is unknown")
        if self.to_margins is not None:
            check_array(self.to_margins, np.float64, 2)
            if len(self.to_margins) != self.table.weights.shape[1]:
                raise ValueError("the output matrix does not fit the weights")
        if self.loss in ("ns", "ova") and self._margin_count != 1:
            raise ValueError("the weights do not fit the loss")

    @cached_property
    def identity(self) -> str:
        """A digest of all that the scores depend on. It is kept, since the weights may take gigabytes."""
        return cache_key(self.name, self.stored())

    def score(self, documents: Documents) -> tuple[Floats, Integers]:
        texts = documents.texts
        scores = np.empty((1, len(texts)))
        step = max(_NUMBERS_AT_ONCE // max(self._margin_count, 1), 1)
        for first in range(0, len(texts), step):
            sums, counts = self.table.sums(Batch(texts.data, texts.offsets[first : first + step + 1]))
            margins = self._margins(sums / np.maximum(counts, 1)[:, None])
            # The library predicts no label for a text without features.
            scores[0, first : first + step] = np.where(counts, self._probabilities(margins), 0)
        return scores, token_counts(texts)

    def stored(self) -> dict[str, Any]:
        table = self.table
        settings = {
            "label": self.label,
            "loss": self.loss,
            "buckets": table.buckets,
            "word_ngrams": table.word_ngrams,
            "min_chars": table.min_chars,
            "max_chars": table.max_chars,
        }
        return {
            "fasttext": settings,
            "fasttext_dictionary": np.frombuffer(table.dictionary.joined, np.uint8),
            "fasttext_dictionary_sizes": table.dictionary.sizes,
            "fasttext_word_features": table.word_features,
            "fasttext_weights": table.weights,
            "fasttext_kept_buckets": table.kept_buckets,
            "fasttext_to_margins": self.to_margins,
        }

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "FastTextScorer":
        try:
            settings = values["fasttext"]
            table = FastTextTable(
                dictionary=_stored_dictionary(
                    values["fasttext_dictionary"], values["fasttext_dictionary_sizes"]
                ),
                word_features=values["fasttext_word_features"],
                weights=values["fasttext_weights"],
                buckets=settings["buckets"],
                kept_buckets=values["fasttext_kept_buckets"],
                word_ngrams=settings["word_ngrams"],
                min_chars=settings["min_chars"],
                max_chars=settings["max_chars"],
            )
            return cls(settings["label"], settings["loss"], table, values["fasttext_to_margins"])
        except (KeyError, TypeError) as error:
            raise ValueError("a part of the fastText model is missing") from error

    def explain(self, text: str, target: int, temperature: float) -> Explanation:
        """List the text's words and word n-grams. A word's weight includes its character n-grams.

        The weights add up to the label's log-odds if it has one margin. Several margins are averaged, each
        by how much it costs the label in this text.
        """
        sums, counts = self.table.sums(Batch.of([text]))
        features = max(int(counts[0]), 1)
        direction = self._direction(sums / features) / features
        weights = {}
        occurrences: Counter[str] = Counter()
        for ngram, rows in self.table.listed_features(text):
            if rows:
                weights[ngram] = float((self.table.weights[rows] * direction).sum())
                occurrences[ngram] += 1
        return Explanation(
            [
                {"ngram": ngram, "weight": count * weights[ngram], "count": count}
                for ngram, count in occurrences.items()
            ]
        )

    def top_ngrams(self, target: int, wanted: CountedText, pool: CountedText, count: int) -> JsonObject:
        """List the model's words of highest and lowest weight. A model does not spell out its n-grams."""
        table = self.table
        direction = self._direction(np.zeros((1, table.weights.shape[1])))
        weights = np.einsum("wc,c->w", table.weights[: table.word_count], direction)
        listed: JsonObject = {}
        for side, signed in (("raising", weights), ("lowering", -weights)):
            order = np.argsort(-signed, kind="stable")[:count]
            words = order[signed[order] > 0].tolist()
            listed[side] = [{"ngram": table.spelled(word), "weight": float(weights[word])} for word in words]
        return listed

    @property
    def _margin_count(self) -> int:
        matrix = self.table.weights if self.to_margins is None else self.to_margins
        return int(matrix.shape[1])

    def _margins(self, means: Floats) -> Floats:
        if self.to_margins is None:
            return means
        # Not by BLAS, whose rounding would depend on the other documents of the batch.
        margins: Floats = np.einsum("dc,cm->dm", means, self.to_margins)
        return margins

    def _probabilities(self, margins: Floats) -> Floats:
        """Turn documents × margins into the label's probabilities.

        The library's floor is left out where it adds just 1e-5. Along a path of the tree it adds up.
        """
        probabilities: Floats
        if self.loss == "softmax":
            with np.errstate(over="ignore"):
                probabilities = 1 / (1 + np.exp(-margins).sum(axis=1))
        elif self.loss == "hs":
            probabilities = (_sigmoid(margins) + _LOG_FLOOR).prod(axis=1)
        else:
            margin = margins[:, 0]
            stepped = _sigmoid(np.floor(margin * _SIGMOID_STEPS) / _SIGMOID_STEPS)
            stepped[margin < -_SIGMOID_LIMIT] = 0
            stepped[margin > _SIGMOID_LIMIT] = 1
            probabilities = stepped + _TIE_BREAK * (_sigmoid(margin) - stepped)
        return probabilities

    def _direction(self, means: Floats) -> Floats:
        """Return the gradient of the log-probability at a text's mean row, in units of a margin."""
        margins = self._margins(means)[0]
        costs = -margins if self.loss == "softmax" else -np.logaddexp(0, margins)
        shares: Floats = np.exp(costs - np.logaddexp.reduce(costs))
        return shares if self.to_margins is None else (self.to_margins * shares).sum(axis=1)


def is_fasttext_file(path: AnyPath) -> bool:
    """Return whether a file begins as fastText's .bin and .ftz files do."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def convert(path: AnyPath, label: str | None) -> FastTextScorer:
    """Read a fastText classifier, and keep what one label needs. `label` may lack the model's prefix."""
    with path.open("rb") as file:
        model = FastTextFile.read(file, str(path))
        labels = [name.decode(errors="replace") for name in model.labels]
        index = _label_index(labels, label, str(path))
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                return FastTextScorer(labels[index], model.settings.loss, *fold(model, index))
        except ValueError as error:
            raise DsirError(
                f"{path} is a damaged fastText model: {error}. Download or train it again."
            ) from error


def _label_index(labels: list[str], wanted: str | None, name: str) -> int:
    """Find a label by its full or its short name. Raises UsageError, with the labels, if there is none."""
    prefix = _label_prefix(labels)
    short_names = [label.removeprefix(prefix) for label in labels]
    for names in (labels, short_names):
        if wanted in names:
            return names.index(wanted)
    problem = f"{name} is a fastText model, which needs --label."
    if wanted is not None:
        problem = f"--label {wanted}: {name} has no such label."
    if len(labels) <= _MOST_LISTED_LABELS:
        raise UsageError(f"{problem} Its labels are: {_printable(short_names)}.")
    kind = "commonest"
    listed = short_names[:_MOST_LISTED_LABELS]
    if wanted is not None:
        kind = "nearest"
        listed = _nearest(wanted.removeprefix(prefix).lower(), short_names)
    raise UsageError(f"{problem} Of its {len(labels):,} labels, the {kind} are: {_printable(listed)}.")


def _label_prefix(labels: list[str]) -> str:
    """Return the usual prefix, or else what all labels share, up to its last symbol if it has one."""
    shared = os.path.commonprefix(labels)  # noqa: RUF071
    if shared.startswith(LABEL_PREFIX.decode()):
        return LABEL_PREFIX.decode()
    return re.sub(r"(?<=[\W_])[^\W_]+\Z", "", shared)


def _nearest(wanted: str, names: list[str]) -> list[str]:
    """Return the names most like `wanted`. Those that begin with it come first, as eng_Latn does for en."""

    def likeness(name: str) -> tuple[bool, float]:
        return name.lower().startswith(wanted), difflib.SequenceMatcher(None, wanted, name.lower()).ratio()

    return sorted(names, key=likeness, reverse=True)[:_MOST_LISTED_LABELS]


def _printable(names: list[str]) -> str:
    return ", ".join(name if name.isprintable() else repr(name) for name in names)


def _stored_dictionary(joined: Any, sizes: Any) -> Batch:
    check_array(joined, np.uint8, 1)
    check_array(sizes, np.int64, 1)
    if ((sizes < 0) | (sizes > len(joined))).any() or sizes.sum() != len(joined):
        raise ValueError("the dictionary does not fit its sizes")
    return Batch.from_sizes([joined], sizes)


def _sigmoid(margins: Floats) -> Floats:
    probabilities: Floats = np.exp(-np.logaddexp(0, -margins))
    return probabilities
