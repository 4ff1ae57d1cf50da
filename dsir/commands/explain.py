"""`dsir explain`: the n-grams that raise and lower a score."""

from dataclasses import dataclass
from typing import Any

from dsir.batch import Batch
from dsir.errors import DsirError, plain_os_errors
from dsir.features.documents import Documents
from dsir.io.sources import PathLike
from dsir.options import whole_number
from dsir.pipeline.model_file import ModelFile, check_label
from dsir.runtime.ledger import JsonObject
from dsir.scorers.model import SelectionModel


@dataclass(frozen=True)
class ExplainResult:
    """The model's `settings`, and for each of its `targets` the `raising` and `lowering` n-grams."""

    settings: dict[str, Any]
    targets: list[dict[str, Any]]


@plain_os_errors()
def explain(
    model: PathLike, text: str | None = None, *, top: int = 20, label: str | None = None
) -> ExplainResult:
    """List the n-grams that matter most to a model, or to one text's log-weight.

    Args:
        model: A model from `fit` or `select`, or a fastText classifier.
        text: A text to explain. Its n-grams' weights add up to its log-weight, before any repetition penalty.
            Under a quality signal they add up to a number that the score rises with.
        top: How many raising n-grams to list, and how many lowering ones.
        label: The class of a fastText classifier to explain.

    Returns:
        The model's settings, and the n-grams for each of its targets.
    """
    top = whole_number("--top", top, least=1)
    file = ModelFile.load(model, {"label": label}, "MODEL")
    check_label(label, [file])
    entries = file.model.top_ngrams
    if text is not None:
        for field in file.model.scorer.fields:
            raise DsirError(f'{model} takes the score from a row\'s field "{field}", so a text has none.')
        text = text.encode(errors="replace").decode()
        entries = [_explain_text(file.model, k, text) for k in range(len(file.model.targets))]
    elif not entries:
        raise DsirError(
            f"{model} is from an earlier dsir, which stored no n-grams. Give a TEXT, or fit it again."
        )
    targets = [
        {"name": target.name, **entry, "raising": entry["raising"][:top], "lowering": entry["lowering"][:top]}
        for target, entry in zip(file.model.targets, entries, strict=True)
    ]
    return ExplainResult(file.settings, targets)


def _explain_text(model: SelectionModel, target: int, text: str) -> JsonObject:
    scores, tokens = model.scorer.score(Documents.of(Batch.of([text])))
    ngrams, repetition_penalty = model.scorer.explain(text, target, model.temperature)
    return {
        "log_weight": float(scores[target, 0] / model.temperature),
        "tokens": int(tokens[0]),
        "merit": repetition_penalty,
        "raising": sorted(
            (entry for entry in ngrams if entry["weight"] > 0), key=lambda entry: -entry["weight"]
        ),
        "lowering": sorted(
            (entry for entry in ngrams if entry["weight"] < 0), key=lambda entry: entry["weight"]
        ),
    }
