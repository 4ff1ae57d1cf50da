"""The checked options that say how rows are cut, scored and drawn."""

from dataclasses import dataclass, replace

from dsir.errors import UsageError, flag_of
from dsir.features.ngrams import Features
from dsir.options import positive_number, whole_number
from dsir.pipeline.labelled import DEFAULT_BUCKETS
from dsir.runtime.config import Options, setting, unrecorded
from dsir.scorers import QUALITY_SCORERS, SCORERS
from dsir.scorers.base import scorer_class
from dsir.scorers.model import NO_NGRAMS, SelectionModel

_PAPER_CHUNK_WORDS = 128
_MAX_CHUNK_WORDS = 1 << 31  # more than any row has
_MIN_TEMPERATURE = 1e-9


@dataclass(frozen=True)
class ScorerConfig:
    """How rows are cut, scored and drawn, with the method's defaults filled in."""

    method: str = setting("method")
    # These three are None for a scorer that does not go by dsir's n-grams.
    feature_kind: str | None = setting("features", omit=None)
    ngrams: int | None = setting("ngrams", omit=None)
    buckets: int | None = setting("buckets", omit=None)
    min_tokens: int = setting("min_tokens")
    temperature: float = setting("temperature", omit=1.0)
    chunk: int | None = setting("chunk", omit=None)
    # Whether the draw has no noise, even without --top-k. It follows from the signal and --temperature.
    takes_top: bool = unrecorded()

    @classmethod
    def for_target(cls, options: Options) -> "ScorerConfig":
        """Return the config of a scorer that is fitted to --target."""
        given = {name: value for name, value in options.items() if value is not None}
        # `reference` exists to agree with the paper's package, so it brings that package's method.
        method = given.get("method", "dsir" if given.get("features") == "reference" else "match")
        if method not in list(SCORERS):  # a list, since the value may be unhashable
            raise UsageError(f"--method must be {' or '.join(SCORERS)}, not {method!r}.")
        scorer = scorer_class(method)
        buckets = given.get("buckets", scorer.default_buckets)
        features = Features(given.get("features", "fast"), given.get("ngrams", 2), buckets)
        defaults = scorer.default_min_tokens, scorer.default_temperature, None, False
        return cls(method, features.kind, features.ngrams, features.buckets, *defaults).adjusted(options)

    @classmethod
    def for_quality(cls, method: str, flag: str, options: Options) -> "ScorerConfig":
        """Return the config of the scorer `method` of QUALITY_SCORERS, which `flag` has chosen."""
        given = {name: value for name, value in options.items() if value is not None}
        config = cls(method, None, None, None, min_tokens=0, temperature=1.0, chunk=None, takes_top=True)
        unused = ["method", "features"]
        if method == "labels":
            features = Features("fast", given.get("ngrams", 2), given.get("buckets", DEFAULT_BUCKETS))
            config = config._with_features(features)
        else:
            unused += ["ngrams", "buckets"]
        for name in unused:
            if name in given:
                raise UsageError(f"{flag_of(name)} does not go with {flag}. Drop it.")
        return config.adjusted(options)

    @classmethod
    def of_model(cls, model: SelectionModel) -> "ScorerConfig":
        """Return the config that a model was fitted with."""
        drawing = model.min_tokens, model.temperature, model.chunk, model.takes_top
        config = cls(model.scorer.name, None, None, None, *drawing)
        if config.is_quality and model.features == NO_NGRAMS:
            return config
        return config._with_features(model.features)

    def _with_features(self, features: Features) -> "ScorerConfig":
        return replace(self, feature_kind=features.kind, ngrams=features.ngrams, buckets=features.buckets)

    @property
    def is_quality(self) -> bool:
        return self.method in QUALITY_SCORERS

    @property
    def depends_on_budget(self) -> bool:
        return not self.is_quality and scorer_class(self.method).depends_on_budget

    @property
    def features(self) -> Features:
        if not (self.feature_kind and self.ngrams and self.buckets):
            return NO_NGRAMS
        return Features(self.feature_kind, self.ngrams, self.buckets)

    def adjusted(self, options: Options) -> "ScorerConfig":
        """Return this config with --chunk, --min-tokens and --temperature applied. They need no new fit."""
        config = self
        if options.get("chunk") is not None:
            chunk = min(whole_number("--chunk", options["chunk"], least=1), _MAX_CHUNK_WORDS)
            # The default length limit shrinks with the chunks, or no short chunk would pass it.
            old_words = min(self.chunk or _PAPER_CHUNK_WORDS, _PAPER_CHUNK_WORDS)
            config = replace(
                config, chunk=chunk, min_tokens=self.min_tokens * min(chunk, old_words) // old_words
            )
        if options.get("min_tokens") is not None:
            config = replace(config, min_tokens=whole_number("--min-tokens", options["min_tokens"]))
        if options.get("temperature") is not None:
            config = replace(
                config, temperature=_checked_temperature(options["temperature"]), takes_top=False
            )
        if self.is_quality and options.get("top_k"):  # a temperature would only rescale the scores
            config = replace(config, temperature=1.0, takes_top=True)
        return config

    def applied_to(self, model: SelectionModel) -> SelectionModel:
        """Return the model with the settings that need no new fit."""
        return replace(
            model,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            chunk=self.chunk,
            takes_top=self.takes_top,
        )


def _checked_temperature(value: object) -> float:
    try:
        temperature = positive_number("--temperature", value)
        if temperature < _MIN_TEMPERATURE:
            raise UsageError(f"--temperature must be {_MIN_TEMPERATURE:g} or more.")
    except UsageError as error:
        raise UsageError(f"{error} For no noise at all, use --top-k.") from None
    return temperature
