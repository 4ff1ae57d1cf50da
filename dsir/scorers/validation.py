"""What cross-validation showed about a model that was fitted to labels. A model file keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats

MAX_ROWS = 20_000  # that a validation keeps
_ARRAYS = ("predictions", "labels", "weights")


@dataclass(frozen=True)
class Validation:
    """Scores of labelled texts, each from a model that was fitted without that text."""

    predictions: Floats
    labels: Floats  # for classes, 1 for the wanted class and 0 for the others
    weights: Floats  # how many held-out texts each stands for; a sample keeps more of a rare class
    is_classes: bool
    texts: int  # how many different texts the model was fitted on
    folds: int  # how many fifths of them were held out in turn
    regularisation: float  # the chosen penalty of the ridge regression

    def stored(self) -> tuple[JsonObject, dict[str, NDArray[Any]]]:
        """Return a header and some arrays for a model file."""
        header = {
            "is_classes": self.is_classes,
            "texts": self.texts,
            "folds": self.folds,
            "regularisation": self.regularisation,
        }
        return header, {"predictions": self.predictions, "labels": self.labels, "weights": self.weights}

    @classmethod
    def from_stored(cls, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> "Validation":
        """Return the validation that `stored` describes. Raises ValueError if its arrays are damaged."""
        predictions, labels, weights = (np.asarray(arrays[name], np.float64) for name in _ARRAYS)
        columns = np.stack([predictions, labels, weights])
        if columns.ndim != 2 or not columns.size or not np.isfinite(columns).all() or weights.min() <= 0:
            raise ValueError("the validation's arrays are damaged")
        return cls(
            predictions,
            labels,
            weights,
            is_classes=bool(header["is_classes"]),
            texts=int(header["texts"]),
            folds=int(header["folds"]),
            regularisation=float(header["regularisation"]),
        )
