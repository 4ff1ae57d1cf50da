"""`dsir explain`: the n-grams that raise and lower a score."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, plain_os_errors
from dsir.features import twin
from dsir.io.sources import PathLike
from dsir.options import whole_number
from dsir.pipeline.fit import Stored
from dsir.reporting.top_ngrams import Spelled
from dsir.scorers import match
from dsir.scorers.model import Model


@dataclass(frozen=True)
class ExplainResult:
    settings: dict[str, Any]
    targets: list[dict[str, Any]]


@plain_os_errors()
def explain(model: PathLike, text: str | None = None, *, top: int = 20) -> ExplainResult:
    """For each of a model's targets, its weightiest n-grams, or with `text` their parts of its log-weight."""
    top, stored = whole_number("--top", top, least=1), Stored.load(model, label="MODEL")
    loaded = stored.loaded
    if text is not None:
        found = [_parts(loaded, k, text.encode(errors="replace").decode()) for k in range(len(loaded.tables))]
    elif not (found := loaded.ngrams):
        raise DsirError(
            f"{model} is from an earlier dsir, which stored no n-grams. Give a TEXT, or fit it again."
        )
    targets = [
        {"name": target.name, **its, "raising": its["raising"][:top], "lowering": its["lowering"][:top]}
        for target, its in zip(loaded.targets, found, strict=True)
    ]
    return ExplainResult(stored.settings, targets)


def _parts(model: Model, target: int, text: str) -> dict[str, Any]:
    """The weights add up to the log-weight, before repetition takes its toll."""
    batch, spelled = Batch.of([text]), Spelled(text, model.features)
    log_weights, tokens = model.scorer.score(batch, model.tables)
    buckets = model.features.extract(batch, listing=True).listed.tolist()
    places, scale, merit = list(range(len(buckets))), 1 / model.temperature, 1.0
    if model.usual_novelty is not None:
        places = np.flatnonzero(twin.is_fresh(buckets, model.features)).tolist()
        scale /= len(places) + match.NEUTRAL_NGRAMS
        merit = float(model.scorer.merits(model.features.extract(batch, fresh=True))[target, 0])
    counts = Counter((spelled[place], buckets[place]) for place in places)
    parts: list[dict[str, Any]] = [
        {"ngram": ngram, "weight": float(count * model.tables[target, bucket] * scale), "count": count}
        for (ngram, bucket), count in counts.items()
    ]
    return {
        "log_weight": float(log_weights[target, 0] / model.temperature),
        "tokens": int(tokens[0]),
        "merit": merit,
        "raising": sorted((part for part in parts if part["weight"] > 0), key=lambda part: -part["weight"]),
        "lowering": sorted((part for part in parts if part["weight"] < 0), key=lambda part: part["weight"]),
    }
