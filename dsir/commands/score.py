"""`dsir score`: score every document of a pool, and write the log-weights as Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dsir.commands.run import CommandConfig, Run, RunOptions, StepsResult, output_paths, run_command
from dsir.errors import UsageError, plain_os_errors
from dsir.filters.base import KEPT, reason_code, reason_names
from dsir.io.paths import common_folder
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import ShardTask, files_of_part
from dsir.io.sources import Data, PathLike, Paths, Source, path_names
from dsir.io.writer import part_name, row_table, weight_columns
from dsir.mixture.weights import folder_names
from dsir.pipeline.budget import per_field_of
from dsir.pipeline.config import FilterConfig, files_record, refuse_unknown_keywords
from dsir.pipeline.fit import with_examples
from dsir.pipeline.model_file import ModelFile, check_label
from dsir.pipeline.score import ScoringJob, log_reuse, score_pool
from dsir.pipeline.score_cache import ArrayPart
from dsir.pipeline.scored import ScoredPool, Segment
from dsir.runtime.config import Options, input_files, section, setting, unrecorded
from dsir.runtime.executor import Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.stores.url import AnyPath


@dataclass(frozen=True)
class ScoreResult:
    """The folder `out`, which with `part` is that part's own, and the contents of its `manifest`."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(CommandConfig):
    """The checked options of `dsir score`."""

    command: ClassVar[str] = "score"
    pool: Source = input_files("pool", files_record)  # under --part, that part's files
    whole_pool: Source = unrecorded()
    text_field: str | list[str] = setting("text_field")
    on_error: str = setting("on_error")
    where: list[str] = setting("where", omit=[])
    per: str | None = setting("per", omit=None)
    label: str | None = setting("label", omit=None)
    filters: FilterConfig = section()
    part: ArrayPart | None = setting("part", omit=None, encode=str)
    chunk: int | None = setting("chunk", omit=None)
    # One model is recorded as `model`, and several as `models`.
    one_model: ModelFile | None = input_files("model", ModelFile.record)
    several_models: list[ModelFile] = input_files("models", lambda files: [file.record() for file in files])

    @classmethod
    def from_options(cls, options: Options) -> "ScoreConfig":
        run = RunOptions.from_options(options)
        reader = Reader.of(options["text_field"], options["on_error"])
        part = None if options["part"] is None else ArrayPart.parse(options["part"])
        models = [ModelFile.load(name, options) for name in dict.fromkeys(path_names(options["model"]))]
        if not models:
            raise UsageError("Give at least one --model.")
        check_label(options["label"], models)
        pool = Source.find_pool(options["pool"], reader.with_where(options["where"]))
        return cls(
            run=run,
            where=list(map(str, pool.reader.where)),
            per=per_field_of(options),
            label=options["label"],
            filters=FilterConfig.from_options(options, reader, [file.config.feature_kind for file in models]),
            pool=pool,
            whole_pool=pool,
            text_field=reader.setting,
            on_error=reader.on_error,
            part=part,
            chunk=None if options["chunk"] is None else models[0].config.chunk,
            one_model=models[0] if len(models) == 1 else None,
            several_models=models if len(models) > 1 else [],
        )

    @property
    def models(self) -> list[ModelFile]:
        return [self.one_model] if self.one_model else self.several_models

    @property
    def subfolder(self) -> str | None:
        return self.part.folder if self.part else None


@plain_os_errors()
def score(
    pool: Data,
    *,
    model: Paths,
    out: PathLike,
    label: str | None = None,
    part: str | None = None,
    chunk: int | None = None,
    per: str | None = None,
    where: str | Sequence[str] | None = None,
    quality_filter: bool = False,
    dedupe: bool | None = None,
    decontaminate: bool | None = None,
    exclude: Data | None = None,
    text_field: Fields = "text",
    exclude_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **filter_options: Any,
) -> ScoreResult:
    """Write every document's log-weights and sizes as Parquet, in `out`/scores.

    `select(model=..., scores=out)` then selects without scoring again, if it is given the same filters.

    Args:
        pool: The text to score, given as for `select`.
        model: A model from `fit` or `select`, or a fastText classifier. Several share one pass over the pool.
        out: The folder to write.
        label: The class of a fastText classifier whose probability is the score.
        part: "I/N" scores one of N parts of the pool, for an array job. I may count from 0 or from 1.
        chunk: Cut rows into chunks of this many words. By default, as the model was fitted.
        per, where, quality_filter, **filter_options: The groups and the filters that the selection will have.
        dedupe: Only recorded. Copies are found by the selection, and the scores serve one with or without it.
        decontaminate, exclude: Mark the rows that contain an example of the model, or of `exclude`, in the
            column `filtered`. `decontaminate` is on by default, as for `select`.
        text_field, exclude_field, on_error: How to read the inputs, as for `select`.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The output folder, with its manifest.
    """
    refuse_unknown_keywords("score", filter_options)
    config = ScoreConfig.from_options(locals())
    if config.part:
        output_paths(config)  # a part must not write into another part's input either
        files = files_of_part(config.pool.files, config.part.number - 1, config.part.count)
        config = replace(config, pool=replace(config.pool, files=files))
    finished = run_command(config, _steps)
    SkippedRecords.in_manifest(finished.manifest).warn("the pool")
    return ScoreResult(finished.out, finished.manifest)


def _steps(config: ScoreConfig, run: Run) -> StepsResult:
    filters = config.filters.build()
    scorings = []
    for file in config.models:
        model = with_examples(file.model, config.whole_pool, config.filters, (), run.ledger, run.executor)
        contamination = model.contamination(config.filters.decontaminate)
        job = ScoringJob.of(model, filters, config.per)
        scorings.append(replace(job, contamination=contamination) if contamination.drops_rows else job)
    for fields in dict.fromkeys(job.fields for job in scorings):
        fields.check(config.whole_pool, run.executor)
    scored = score_pool(config.pool, scorings, run.ledger, run.executor)
    log_reuse(scored, run.folder.was_used)
    if not (config.part or scored[0].totals["tokens"]):
        raise config.pool.empty_error("pool", scored[0].skipped)
    by_model = _write_tables(run, config.models, scorings, scored)
    summary = scored[0].for_manifest() | {"targets": by_model[0]["targets"]}
    if len(by_model) > 1:
        summary["models"] = by_model
    summary |= config.pool.for_manifest()
    if config.run.work_dir:
        summary["work_dir"] = str(run.ledger.folder)
    return StepsResult(summary)


@dataclass(frozen=True)
class _ScoreTable(ShardTask):
    """One Parquet file to write: a shard's scores under one model."""

    segments: list[Segment]
    file_name: str
    temperature: float
    marks_leaks: bool


def _write_tables(
    run: Run, models: Sequence[ModelFile], jobs: Sequence[ScoringJob], pools: Sequence[ScoredPool]
) -> list[JsonObject]:
    """Write each model's scores. Returns what the manifest says of each model."""
    tables, by_model = [], []
    for file, job, scored, folder in zip(models, jobs, pools, _score_folders(models), strict=True):
        for k, shard in enumerate(scored.shards):
            name = f"{folder}/{part_name(k, len(scored.shards))}.parquet"
            tables.append(
                _ScoreTable(
                    shard.shard, shard.segments, name, file.model.temperature, bool(job.contamination)
                )
            )
        targets = [{"name": target.name, "share": target.share} for target in file.model.targets]
        totals = {unit: {"read": total} for unit, total in scored.totals.items()}
        by_model.append({"path": file.path, "scores": folder, **totals, "targets": targets})
    run.folder.begin([table.file_name for table in tables])
    task = partial(_write_table, run.folder.path.absolute(), run.folder.identity, run.ledger)
    in_order(run.executor.map(task, tables, "Writing", brief=True))
    return by_model


def _score_folders(models: Sequence[ModelFile]) -> list[str]:
    """Return each model's folder. Several models are named by the part of their paths that differs."""
    if len(models) == 1:
        return ["scores"]
    paths = [file.path.removesuffix(".npz") for file in models]
    shared = len(common_folder(paths)) + 1
    # The spaces make equal names differ, and `folder_names` drops them.
    names = [path[shared:].removesuffix("/model") + " " * k for k, path in enumerate(paths)]
    return [f"scores/{folder_names(names)[name]}" for name in names]


def _write_table(
    out: AnyPath, run_digest: str, ledger: Ledger, table: _ScoreTable, progress: Progress
) -> None:
    path = out / table.file_name
    key = digest("scores", run_digest, str(out.resolve()), table.file_name)
    if ledger.load_written(key, [path]):
        return
    with row_table(path, [span.file.path for span in table.shard.spans]) as add:
        for segment in table.segments:
            scores = segment.scores()
            reasons = scores.drop_reasons
            log_weights = scores.scores / table.temperature
            if reasons is not None:
                log_weights[:, reasons == reason_code("where")] = np.nan  # their text was not read
            columns = segment.char_ranges() | weight_columns(log_weights)
            columns |= {"tokens": scores.tokens, "bytes": scores.bytes}
            if table.marks_leaks:
                leaks = segment.leak_reasons()
                reasons = leaks if reasons is None else np.where(leaks == KEPT, reasons, leaks)
            if reasons is not None:
                columns["filtered"] = pa.array([None, *reason_names()]).take(reasons)
            add(*segment.origins(), columns)
            progress(0)
    ledger.put_written(key, [path], {})
