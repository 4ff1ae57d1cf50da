"""Reading the file of --model: a model that dsir wrote, or a fastText classifier, which is converted."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError
from dsir.io.records import Reader
from dsir.io.sources import PathLike, Source
from dsir.pipeline.scorer_config import ScorerConfig
from dsir.runtime.config import Options, cache_key, record_of
from dsir.runtime.ledger import JsonObject
from dsir.scorers.fasttext.scorer import FastTextScorer, convert, is_fasttext_file
from dsir.scorers.model import STORED_NGRAMS, SelectionModel, TargetSummary
from dsir.stores.url import strip_file_scheme, to_path


@dataclass(frozen=True)
class ModelFile:
    """A model that was read from a file, with a run's options applied."""

    model: SelectionModel
    config: ScorerConfig
    source: Source
    fitted_chunk: int | None  # --chunk as the file has it
    is_converted: bool  # whether the file is fastText's

    @classmethod
    def load(cls, path: PathLike, options: Options, argument: str = "--model") -> "ModelFile":
        """Read the model at `path`. `argument` is what messages call it."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"{argument} must be a path, such as a fit's `out`, not a {type(path).__name__}."
            )
        name = strip_file_scheme(os.fspath(path))
        if not to_path(name).is_file():
            raise DsirError(f"{argument} {name}: no such file. Check the path; `dsir fit` writes a model.")
        source = Source.of_file(name, Reader())
        is_converted = is_fasttext_file(to_path(name))
        model = _converted(name, options.get("label")) if is_converted else SelectionModel.load(to_path(name))
        fitted = ScorerConfig.of_model(model)
        settings = record_of(fitted)["settings"]
        for option in ("method", "features", "ngrams", "buckets"):
            if options.get(option) is None or options[option] == settings.get(option):
                continue
            if option not in settings:
                raise UsageError(f"--{option} does not go with the model {name}. Drop it.")
            raise UsageError(
                f"{name} was fitted with --{option} {settings[option]}. Drop --{option}, or fit again."
            )
        config = fitted.adjusted(options)
        return cls(config.applied_to(model), config, source, model.chunk, is_converted)

    @property
    def path(self) -> str:
        return self.source.files[0].path

    @property
    def settings(self) -> JsonObject:
        return dict(record_of(self.config)["settings"])

    def record(self) -> JsonObject:
        """Return how a run records this model. `select --scores` finds a model's scores by the digest."""
        model = self.model
        # A quality signal's scores do not depend on the pool that it was fitted beside.
        fitted_on = "" if model.is_quality else model.fitted_on
        record = {"path": self.path, "digest": cache_key(model.scorer, fitted_on)}
        if model.pool_words:  # `select` stores a model with its own run's examples and settings
            examples = [(index.reason, index.inputs_digest) for index in model.examples]
            record["state"] = cache_key(examples, model.target_digests, model.fitted_on, self.config)
        return record


def _converted(name: str, label: object) -> SelectionModel:
    scorer = convert(to_path(name), None if label is None else str(label))
    model = SelectionModel.of_quality(scorer, TargetSummary.named(f"{scorer.label} of {name}"))
    no_text = model.pool_counts, Batch.of([])  # it lists the words of its own dictionary
    return replace(model, top_ngrams=[scorer.top_ngrams(0, no_text, no_text, STORED_NGRAMS)])


def check_label(label: str | None, files: Sequence[ModelFile]) -> None:
    """Raise if --label is given, and is of no use to any of the models."""
    if label is None or any(file.is_converted for file in files):
        return
    scorer = files[0].model.scorer
    if isinstance(scorer, FastTextScorer) and re.fullmatch(
        rf"(.*[\W_])?{re.escape(str(label))}", scorer.label
    ):
        return
    raise UsageError(
        f"--label chooses a class of --labels or of a fastText file, and {files[0].path} is a dsir model, "
        "whose class is fixed. Drop --label."
    )
