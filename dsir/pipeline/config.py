"""The checked options that the stages share: the filters, and all that a model is fitted from.

Each config is built from a command's keyword arguments by `from_options`, and declares how its fields are
recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np

from dsir.errors import DsirError, UsageError, flag_of
from dsir.filters import FILTERS
from dsir.filters.base import Filter
from dsir.io.records import Reader
from dsir.io.sources import Source, find_each, find_targets, is_given
from dsir.pipeline.budget import Budget
from dsir.pipeline.candidates import Draw
from dsir.pipeline.model_file import ModelFile, check_label
from dsir.pipeline.row_fields import WantedFields
from dsir.pipeline.scorer_config import ScorerConfig
from dsir.pipeline.signals import QualitySignal, signal_flag
from dsir.runtime.config import Options, cache_key, input_files, record_of, section, setting

_FLOAT32_WHOLE_NUMBERS = 1 << 24  # a larger score, such as a time, is not kept in float32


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
        feature_kinds: Sequence[str | None] = (),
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


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """How a command gets its model: fitted to `targets` or to a `quality` signal, or read from a file."""

    pool: Source = input_files("pool", files_record)
    targets: list[Source] = input_files("target", shares_record)
    model_file: ModelFile | None = input_files("model", ModelFile.record)
    heldout: list[Source] = input_files("heldout", fields_record)
    quality: QualitySignal = section()
    budget: Budget = section()
    filters: FilterConfig = section()
    scorer: ScorerConfig = section()
    target_field: str | list[str] | None = setting("target_field", omit=None)

    @classmethod
    def from_options(cls, options: Options) -> "FitConfig":
        budget = Budget.from_options(options)
        reader = Reader.of(options["text_field"], options["on_error"])
        target_reader = reader.on(options["target_field"], "--target-field")
        flag = signal_flag(options)
        reads_rows = flag in ("--target", "--avoid", "--labels")
        if options["target_field"] and not (reads_rows or is_given(options["heldout"])):
            raise UsageError(f"--target-field does not go with {flag}, which reads no target.")
        model_file = None
        if flag == "--model":
            model_file = ModelFile.load(options["model"], options)
            check_label(options["label"], [model_file])
            scorer = model_file.config
        elif flag == "--target":
            scorer = ScorerConfig.for_target(options)
        else:
            scorer = ScorerConfig.for_quality(
                "column" if flag == "--score-field" else "labels", flag, options
            )
        if options["target"] is None:
            targets: list[Source] = []
            heldout = find_each(options["heldout"], target_reader)
        else:
            targets, heldout = find_targets_and_heldout(options, target_reader)
        if model_file:
            budget.check_targets(len(model_file.model.targets))
        else:
            budget.check_targets(sum(target.share is not None for target in targets) or 1)
        return cls(
            filters=FilterConfig.from_options(options, reader, [scorer.feature_kind], [*targets, *heldout]),
            pool=Source.find_pool(options["pool"], reader.with_where(options["where"])),
            quality=QualitySignal.from_options(options, target_reader, targets),
            targets=targets,
            model_file=model_file,
            heldout=heldout,
            budget=budget.with_tokenizer(options["tokenizer"]),
            scorer=scorer,
            target_field=target_reader.setting if reads_rows else None,
        )

    @property
    def fields(self) -> WantedFields:
        """What is read of the pool's rows besides their text."""
        if self.model_file:
            return WantedFields(self.model_file.model.scorer.fields, self.budget.per)
        return WantedFields((self.quality.score_field,) if self.quality.score_field else (), self.budget.per)

    @property
    def min_keys(self) -> list[float]:
        """Each target's lowest key under --min-score, or none under another budget."""
        min_scores = self.budget.min_score or ()
        return list(map(_lowest_spelling, min_scores) if self.fields.numbers else min_scores)

    @property
    def filter_flags(self) -> list[str]:
        """The flags that keep documents out of the fit of a scorer that depends on the budget."""
        return ["--where", *self.filters.flags] if self.pool.reader.where else self.filters.flags

    def draw(self, seed: int, top_k: bool) -> Draw:
        """Return how documents are drawn by this model's scores."""
        scorer = self.scorer
        return Draw(self.budget.unit, seed, top_k, scorer.min_tokens, scorer.temperature, self.filters.dedupe)

    def digest(self) -> str:
        """Return a digest of all that a fitted model depends on. Model files store it as `fitted_on`."""
        record = record_of(self)
        pool = record["inputs"].pop("pool")
        limits = record_of(self.budget, self.filters)
        for group in record:
            record[group] = {key: value for key, value in record[group].items() if key not in limits[group]}
        parts = [*record.values(), pool, self.pool.reader, self.scorer.features]
        if self.scorer.takes_top:
            parts.append("top")
        if self.scorer.depends_on_budget:
            parts += limits.values()
        elif self.filters.dedupe or self.filters.decontaminate or self.filters.exclude:
            parts += record_of(replace(self.filters, values={})).values()
        return cache_key(*parts)


def _lowest_spelling(score: float) -> float:
    """Return the lowest number that a column may hold for `score`. In float32, 4.1 is a little under 4.1."""
    if abs(score) < _FLOAT32_WHOLE_NUMBERS and float(str(np.float32(score))) == score:
        return min(score, float(np.float32(score)))
    return score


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
