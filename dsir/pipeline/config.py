"""The checked options that the stages share: the budget, the filters, the scorer, and a model's inputs.

Each config is built from a command's keyword arguments by `from_options`, and declares how its fields are
recorded.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pkgutil import resolve_name
from typing import Any

from dsir.errors import DsirError, UsageError, flag_of
from dsir.features.ngrams import Features
from dsir.features.subwords import Tokenizer
from dsir.filters import FILTERS
from dsir.filters.base import Filter
from dsir.io.records import Reader
from dsir.io.sources import PathLike, Source, find_each, find_targets, is_given
from dsir.options import amount_of, positive_number, whole_number
from dsir.runtime.config import Options, cache_key, input_files, record_of, section, setting
from dsir.runtime.ledger import JsonObject
from dsir.scorers import SCORERS
from dsir.scorers.base import PoolSample, scorer_class
from dsir.scorers.model import SelectionModel
from dsir.stores.url import strip_file_scheme, to_path

UNITS = ("documents", "tokens", "bytes")
# The options that give a budget, and the unit that each counts in.
BUDGET_UNITS = {"docs": "documents", "tokens": "tokens", "bytes": "bytes", "fraction": "tokens"}
_PAPER_CHUNK_WORDS = 128
_MAX_CHUNK_WORDS = 1 << 31  # more than any row has
_MIN_TEMPERATURE = 1e-9


def refuse_unknown_keywords(function: str, filter_options: Options) -> None:
    """Raise as Python would, if a public function's extra keywords are not options of filters."""
    for name in filter_options.keys() - FILTERS.keys():
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def files_record(source: Source) -> object:
    """Return how a run records an input's files."""
    return source.identity


def shares_record(targets: Sequence[Source]) -> object:
    """Return how a run records its targets."""
    return [{"files": target.identity, "share": target.share} for target in targets]


def fields_record(sources: Sequence[Source]) -> object:
    """Return how a run records inputs that each have a text field of their own."""
    return [{"files": source.identity, "field": source.reader.setting} for source in sources]


def exclusions_record(sources: Sequence[Source]) -> object:
    """Return how a run records --exclude. A field that the user named is the only one that is read."""
    records = []
    for source in sources:
        only_field = {} if source.reader.all_strings else {"only_field": True}
        records.append({"files": source.identity, "field": source.reader.setting, **only_field})
    return records


@dataclass(frozen=True)
class Budget:
    """How much to select. Exactly one of the four amounts is set."""

    docs: Fraction | None = setting("docs", omit=None, encode=int)
    tokens: Fraction | None = setting("tokens", omit=None, encode=int)
    bytes: Fraction | None = setting("bytes", omit=None, encode=int)
    fraction: Fraction | None = setting("fraction", omit=None, encode=float)
    tokenizer: Tokenizer | None = setting("tokenizer", omit=None, encode=lambda tokenizer: tokenizer.name)
    tokenizer_digest: str | None = input_files("tokenizer")

    @classmethod
    def from_options(cls, options: Options) -> "Budget":
        given = [name for name in BUDGET_UNITS if options.get(name) is not None]
        if len(given) != 1:
            raise UsageError("Give exactly one budget: --docs, --tokens, --bytes or --fraction.")
        amounts: dict[str, Any] = dict.fromkeys(BUDGET_UNITS)
        amounts[given[0]] = amount_of(given[0], options[given[0]], flag_of(given[0]))
        return cls(**amounts, tokenizer=None, tokenizer_digest=None)

    def with_tokenizer(self, name: PathLike | None) -> "Budget":
        """Return this budget with --tokenizer loaded. That may download it, so it comes after the checks."""
        if name is None:
            return self
        tokenizer = Tokenizer(name)
        return replace(self, tokenizer=tokenizer, tokenizer_digest=tokenizer.identity)

    @property
    def option(self) -> str:
        """The name of the amount that is set."""
        return next(name for name in BUDGET_UNITS if getattr(self, name))

    @property
    def amount(self) -> Fraction:
        return Fraction(getattr(self, self.option))

    @property
    def unit(self) -> str:
        return BUDGET_UNITS[self.option]

    @property
    def counting_tokenizer(self) -> Tokenizer | None:
        """--tokenizer, if the budget is counted in its tokens."""
        return self.tokenizer if self.unit == "tokens" else None

    def token_ratio(self, sample: PoolSample) -> float:
        """Return the budget's tokens for each of dsir's, in a random sample of the pool."""
        if self.counting_tokenizer is None or not len(sample.kept):
            return 1.0
        return self.counting_tokenizer.ratio(sample.kept.texts, sample.features, sample.kept["copies"])

    def share_of(self, sample: PoolSample) -> float:
        """Return the budget as a share of the pool that a random sample is from. It may be above 1."""
        if self.fraction:
            return float(self.fraction)
        return float(self.amount) / max(sample.pool_totals[self.unit] * self.token_ratio(sample), 1)

    def exact_amount(self, pool_totals: Mapping[str, int]) -> int:
        """Return the budget in its unit, given the pool's size in each unit."""
        total = pool_totals[self.unit]
        amount = int(self.fraction * total if self.fraction else self.amount)
        if amount > total:
            raise DsirError(
                f"The budget of {amount:,} {self.unit} is larger than the pool, which has {total:,}.\n"
                f"Lower --{self.option}; the scores are kept for the next run."
            )
        return amount


@dataclass(frozen=True)
class FilterConfig:
    """Which documents to drop."""

    values: dict[str, Any] = section()  # of the options in FILTERS that are on
    dedupe: bool = setting("dedupe", omit=False)
    decontaminate: bool = setting("decontaminate", omit=False)
    exclude: list[Source] = input_files("exclude", exclusions_record)

    @classmethod
    def from_options(
        cls,
        options: Options,
        reader: Reader,
        feature_kinds: Sequence[str] = (),
        targets: Sequence[Source] = (),
    ) -> "FilterConfig":
        """Check the options, for scorers with the given kinds of features."""
        values = {}
        for name, option in FILTERS.items():
            value = options["filter_options"].get(name, options.get(name))
            if value is not None and (value or option.value_type is not bool):
                values[name] = option.value_type(value)
        # `reference` exists to agree with the paper's package, which drops neither copies nor leaks.
        default = set(feature_kinds) != {"reference"}
        dedupe, decontaminate = (
            default if options[name] is None else bool(options[name]) for name in ("dedupe", "decontaminate")
        )
        return cls(values, dedupe, decontaminate, find_exclude(options, reader, targets))

    @property
    def flags(self) -> list[str]:
        """The flags of FILTERS that are in use."""
        return [flag_of(name) for name in self.values]

    def build(self) -> tuple[Filter, ...]:
        """Return the filters of FILTERS that are in use."""
        filters: list[Filter] = []
        for name, value in self.values.items():
            filter_class = resolve_name(FILTERS[name].filter_class)
            filters.append(filter_class() if value is True else filter_class(value))
        return tuple(filters)


@dataclass(frozen=True)
class ScorerConfig:
    """How rows are cut, scored and drawn, with the method's defaults filled in."""

    method: str = setting("method")
    feature_kind: str = setting("features")
    ngrams: int = setting("ngrams")
    buckets: int = setting("buckets")
    min_tokens: int = setting("min_tokens")
    temperature: float = setting("temperature", omit=1.0)
    chunk: int | None = setting("chunk", omit=None)

    @classmethod
    def from_options(cls, options: Options) -> "ScorerConfig":
        given = {name: value for name, value in options.items() if value is not None}
        # `reference` exists to agree with the paper's package, so it brings that package's method.
        method = given.get("method", "dsir" if given.get("features") == "reference" else "match")
        if method not in list(SCORERS):  # a list, since the value may be unhashable
            raise UsageError(f"--method must be {' or '.join(SCORERS)}, not {method!r}.")
        scorer = scorer_class(method)
        buckets = given.get("buckets", scorer.default_buckets)
        features = Features(given.get("features", "fast"), given.get("ngrams", 2), buckets)
        defaults = scorer.default_min_tokens, scorer.default_temperature, None
        return cls(method, features.kind, features.ngrams, features.buckets, *defaults).adjusted(options)

    @property
    def features(self) -> Features:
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
            config = replace(config, temperature=_checked_temperature(options["temperature"]))
        return config


def _checked_temperature(value: object) -> float:
    try:
        temperature = positive_number("--temperature", value)
        if temperature < _MIN_TEMPERATURE:
            raise UsageError(f"--temperature must be {_MIN_TEMPERATURE:g} or more.")
    except UsageError as error:
        raise UsageError(f"{error} For no noise at all, use --top-k.") from None
    return temperature


@dataclass(frozen=True)
class ModelFile:
    """A model that was read from a file, with a run's options applied."""

    model: SelectionModel
    config: ScorerConfig
    source: Source
    fitted_chunk: int | None  # --chunk as the file has it

    @classmethod
    def load(cls, path: PathLike, options: Options, label: str = "--model") -> "ModelFile":
        """Read the model at `path`. `label` is what messages call the argument."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"{label} must be a path, such as a fit's `out`, not a {type(path).__name__}.")
        name = strip_file_scheme(os.fspath(path))
        if not to_path(name).is_file():
            raise DsirError(f"{label} {name}: no such file. Check the path; `dsir fit` writes a model.")
        source = Source.of_file(name, Reader())
        model = SelectionModel.load(to_path(name))
        features = model.features
        fixed: JsonObject = {"method": model.scorer.name, "features": features.kind}
        fixed |= {"ngrams": features.ngrams, "buckets": features.buckets}
        for option, value in fixed.items():
            if options.get(option) not in (None, value):
                raise UsageError(f"{name} was fitted with --{option} {value}. Drop --{option}, or fit again.")
        config = ScorerConfig.from_options(fixed)
        config = replace(
            config, min_tokens=model.min_tokens, temperature=model.temperature, chunk=model.chunk
        )
        config = config.adjusted(options)
        adjusted = replace(
            model, min_tokens=config.min_tokens, temperature=config.temperature, chunk=config.chunk
        )
        return cls(adjusted, config, source, model.chunk)

    @property
    def path(self) -> str:
        return self.source.files[0].path

    @property
    def settings(self) -> JsonObject:
        return dict(record_of(self.config)["settings"])

    def record(self) -> JsonObject:
        """Return how a run records this model. `select --scores` finds a model's scores by the digest."""
        return {"path": self.path, "digest": cache_key(self.model.scorer, self.model.fitted_on)}


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """How a command gets its model: fitted to `targets`, or read from `model_file`."""

    pool: Source = input_files("pool", files_record)
    targets: list[Source] = input_files("target", shares_record)
    model_file: ModelFile | None = input_files("model", ModelFile.record)
    heldout: list[Source] = input_files("heldout", fields_record)
    budget: Budget = section()
    filters: FilterConfig = section()
    scorer: ScorerConfig = section()
    target_field: str | list[str] | None = setting("target_field", omit=None)

    @classmethod
    def from_options(cls, options: Options) -> "FitConfig":
        budget = Budget.from_options(options)
        reader = Reader.of(options["text_field"], options["on_error"])
        target_reader = reader.on(options["target_field"], "--target-field")
        if (options["target"] is None) == (options.get("model") is None):
            raise UsageError("Give either --target or --model.")
        if options["target"] is not None:
            model_file = None
            scorer = ScorerConfig.from_options(options)
            targets, heldout = find_targets_and_heldout(options, target_reader)
        else:
            if options["target_field"] and not is_given(options["heldout"]):
                raise UsageError("--target-field does not go with --model, which reads no target.")
            model_file = ModelFile.load(options["model"], options)
            scorer = model_file.config
            targets = []
            heldout = find_each(options["heldout"], target_reader)
        return cls(
            filters=FilterConfig.from_options(options, reader, [scorer.feature_kind], [*targets, *heldout]),
            pool=Source.find_pool(options["pool"], reader),
            targets=targets,
            model_file=model_file,
            heldout=heldout,
            budget=budget.with_tokenizer(options["tokenizer"]),
            scorer=scorer,
            target_field=target_reader.setting if targets else None,
        )

    def digest(self) -> str:
        """Return a digest of all that a fitted model depends on. Model files store it as `fitted_on`."""
        record = record_of(self)
        pool = record["inputs"].pop("pool")
        limits = record_of(self.budget, self.filters)
        for group in record:
            record[group] = {key: value for key, value in record[group].items() if key not in limits[group]}
        parts = [*record.values(), pool, self.pool.reader, self.scorer.features]
        if scorer_class(self.scorer.method).depends_on_budget:
            parts += limits.values()
        elif self.filters.dedupe or self.filters.decontaminate or self.filters.exclude:
            parts += record_of(replace(self.filters, values={})).values()
        return cache_key(*parts)


def find_targets_and_heldout(options: Options, reader: Reader) -> tuple[list[Source], list[Source]]:
    """Find the files of --target and of --heldout, which must not overlap."""
    targets = find_targets(options["target"], reader)
    heldout = find_each(options["heldout"], reader)
    fitted = {file.real for target in targets for file in target.files}
    for file in (file for source in heldout for file in source.files if file.real in fitted):
        raise DsirError(f"{file.name} is in both --target and --heldout. Hold out text that is not fitted.")
    return targets, heldout


def find_exclude(options: Options, reader: Reader, targets: Sequence[Source]) -> list[Source]:
    """Find the files of --exclude. One that is also among `targets` has that target's field by default."""
    field = options["exclude_field"]
    example_reader = reader.on(field, "--exclude-field")
    if not field:
        example_reader = example_reader.or_all_strings()
    exclude = find_each(options["exclude"], example_reader, which_splits="all")
    if field and not exclude:
        raise UsageError("--exclude-field needs --exclude.")
    for k, source in enumerate(exclude):
        for target in targets:
            if not field and {file.real for file in source.files} & {file.real for file in target.files}:
                exclude[k] = replace(source, reader=replace(example_reader, fields=target.reader.fields))
    return exclude
