"""`dsir score`: every row's scores, as Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa

from dsir.commands.run import executor_of, folder_places
from dsir.errors import UsageError, plain_os_errors
from dsir.filters.base import Filters
from dsir.io import shards
from dsir.io.paths import folder_of
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, PathLike, Paths, Source, in_use, path_names
from dsir.io.writer import part_name, row_table, weight_columns
from dsir.mixture.weights import folder_names
from dsir.pipeline.candidates import REASONS
from dsir.pipeline.fit import Stored
from dsir.pipeline.score import ScoredPool, ScoredShard, Scoring, score_pool
from dsir.pipeline.score_cache import ArrayPart
from dsir.runtime.executor import Executor, Progress, in_order
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.runtime.output_folder import OutputFolder
from dsir.stores.url import AnyPath


@dataclass(frozen=True)
class ScoreResult:
    """With `part`, `out` is that part's own folder."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class _Table:
    shard: ScoredShard
    name: str
    temperature: float

    @property
    def size(self) -> int:
        return self.shard.size


@plain_os_errors()
def score(
    pool: Data,
    *,
    model: Paths,
    out: PathLike,
    part: str | None = None,
    chunk: int | None = None,
    quality_filter: bool = False,
    dedupe: bool = False,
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
) -> ScoreResult:
    """Write every row's log-weights and sizes to `out`/scores. The keywords are `dsir score`'s options."""
    reader, runner = Reader.of(text_field, on_error), executor_of(executor, address, workers, quiet)
    portion = None if part is None else ArrayPart.parse(part)
    if not (models := [Stored.load(name, chunk=chunk) for name in dict.fromkeys(path_names(model))]):
        raise UsageError("Give at least one --model.")
    filters = Filters.plan(quality_filter, dedupe, exclude, exclude_field, reader, [])
    source = Source.find_pool(pool, reader)
    path, work = folder_places(
        out,
        work_dir,
        [source, *(its.file for its in models), *filters.sources],
        portion.folder if portion else None,
    )
    if portion:
        source = replace(source, files=shards.files_of_part(source.files, portion.number - 1, portion.count))
    settings = {"text_field": reader.setting, "on_error": on_error, **filters.settings}
    settings |= in_use(part=portion and str(portion), chunk=chunk and models[0].rule.chunk)
    each = [its.inputs["model"] for its in models]
    inputs = {"pool": source.identity, **filters.inputs}
    inputs |= {"models": each} if len(models) > 1 else {"model": each[0]}
    run = {"command": "score", "settings": settings, "inputs": inputs}
    with OutputFolder(path, work, run, overwrite) as folder, runner.sharing(path, work):
        if (manifest := folder.finished()) is None:
            screen, ledger = filters.screen(None, runner), Ledger(work)
            scorings = [Scoring.of(its.loaded, replace(screen, chunk=its.rule.chunk)) for its in models]
            scored = score_pool(source, scorings, ledger, runner, expected=folder.was_used)
            if not (portion or scored[0].totals["tokens"]):
                raise source.no_text("pool", scored[0].losses)
            facts = _write(folder, models, scored, ledger, runner)
            manifest = folder.finish(**facts, **source.facts, **in_use(work_dir=work_dir and str(work)))
    SkippedRecords.in_manifest(manifest).warn("the pool")
    return ScoreResult(path, manifest)


def _write(
    folder: OutputFolder,
    models: Sequence[Stored],
    pools: Sequence[ScoredPool],
    ledger: Ledger,
    executor: Executor,
) -> JsonObject:
    """Returns what the manifest says: of the first model, and of each if there are several."""
    tables, each = [], []
    for stored, scored, place in zip(models, pools, _folders(models), strict=True):
        for k, shard in enumerate(scored.shards):
            name = f"{place}/{part_name(k, len(scored.shards))}.parquet"
            tables.append(_Table(shard, name, stored.rule.temperature))
        targets = [{"name": target.name, "share": target.share} for target in stored.loaded.targets]
        totals = {unit: {"read": total} for unit, total in scored.totals.items()}
        each.append({"path": stored.file.files[0].path, "scores": place, **totals, "targets": targets})
    folder.begin([table.name for table in tables])
    task = partial(_export, folder.path.absolute(), folder.identity, ledger)
    in_order(executor.map(task, tables, "Writing", brief=True))
    return pools[0].facts() | {"targets": each[0]["targets"]} | in_use(models=len(each) > 1 and each)


def _folders(models: Sequence[Stored]) -> list[str]:
    """Of several models, each is known by what sets its path apart."""
    if len(models) == 1:
        return ["scores"]
    paths = [its.file.files[0].path.removesuffix(".npz") for its in models]
    shared = len(folder_of(paths)) + 1
    names = [f"{path[shared:].removesuffix('/model')}{' ' * k}" for k, path in enumerate(paths)]  # all differ
    return [f"scores/{folder_names(names)[name]}" for name in names]


def _export(out: AnyPath, run: str, ledger: Ledger, table: _Table, progress: Progress) -> None:
    path, key = out / table.name, digest("scores", run, str(out.resolve()), table.name)
    if ledger.load_written(key, [path]):
        return
    with row_table(path, [span.file.path for span in table.shard.shard.spans]) as add:
        for segment in table.shard.segments:
            scores = segment.scores()
            columns = segment.stretches() | weight_columns(scores.log_weights / table.temperature)
            columns |= {"tokens": scores.tokens, "bytes": scores.bytes}
            if scores.screened is not None:
                columns["filtered"] = pa.array([None, *REASONS]).take(scores.screened)
            add(*segment.origins(), columns)
            progress(0)
    ledger.put_written(key, [path], {})
