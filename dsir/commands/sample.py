"""`dsir sample`: a fair sample of a pool's rows, to be labelled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from dsir.commands.run import CommandConfig, Run, RunOptions, StepsResult, run_command
from dsir.errors import plain_os_errors
from dsir.io.condition_check import check_conditions
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.shards import plan_shards
from dsir.io.sources import Data, PathLike, Source
from dsir.logs import Log
from dsir.options import Amount, amount_of, whole_number
from dsir.pipeline.config import files_record
from dsir.pipeline.fair_sample import FairSampleJob
from dsir.pipeline.layout import OutputConfig, with_schema
from dsir.runtime.config import Options, input_files, section, setting
from dsir.stores.url import AnyPath

log = Log(__name__)


@dataclass(frozen=True)
class SampleResult:
    """The folder `out`, whose `data` folder has the rows, and the contents of its `manifest`."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class SampleConfig(CommandConfig):
    """The checked options of `dsir sample`."""

    command: ClassVar[str] = "sample"
    same_command_only: ClassVar[bool] = True
    pool: Source = input_files("pool", files_record)
    docs: int = setting("docs")
    seed: int = setting("seed")
    where: list[str] = setting("where", omit=[])
    text_field: str | list[str] = setting("text_field")
    on_error: str = setting("on_error")
    output: OutputConfig = section()

    @classmethod
    def from_options(cls, options: Options) -> "SampleConfig":
        docs = int(amount_of("docs", options["docs"], "--docs"))
        seed = whole_number("--seed", options["seed"])
        reader = Reader.of(options["text_field"], options["on_error"]).with_where(options["where"])
        OutputConfig.check(options)
        run = RunOptions.from_options(options)
        pool = Source.find_pool(options["pool"], reader)
        return cls(
            run=run,
            # The first of a text's copies is written, so the files need an order of their own.
            pool=replace(pool, files=sorted(pool.files, key=lambda file: file.path)),
            docs=docs,
            seed=seed,
            where=list(map(str, reader.where)),
            text_field=reader.setting,
            on_error=reader.on_error,
            output=OutputConfig.from_options(options, pool),
        )


@plain_os_errors()
def sample(
    pool: Data,
    *,
    docs: Amount,
    out: PathLike,
    seed: int = 0,
    where: str | Sequence[str] | None = None,
    format: str | None = None,
    compress: str | None = None,
    shard_size: Amount | None = None,
    text_field: Fields = "text",
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> SampleResult:
    """Write a random sample of a pool's rows, whole and in random order, for a model or people to label.

    Every distinct text has the same chance, and is written at most once. Empty rows are left out.

    Args:
        pool: Files, folders, patterns or tables.
        docs: How many rows to write, such as 5000 or "500K". A smaller pool is written whole, with a warning.
        out: The folder to write.
        seed: The seed that chooses and orders the rows. With the same seed, a larger sample begins with a
            smaller one.
        where: A condition that the rows must meet, such as "language = en", or a list of conditions.
        format: "jsonl" or "parquet". The default is "parquet" only for a pool that is all Parquet.
        compress: "none", "gzip" or "zstd". By default, JSON Lines is plain and Parquet uses Snappy.
        shard_size: The size of each file before compression, such as "500MB". By default, 128 MB.
        text_field: The field that holds a row's text, or several to join.
        on_error: "fail" stops at a bad record or a damaged file; "skip" counts it and goes on.
        workers: How many cores to use. The default is all, within the CPU and memory limits.
        executor: Run on "local" threads, or on "ray".
        address: A Ray cluster's "HOST:PORT", or "auto". It implies executor="ray".
        work_dir: Where finished work and the drawn rows are kept. The default is a folder in `out`.
        overwrite: Replace another sample in `out`, unless its files have been edited.
        quiet: Show no progress.

    Returns:
        The output folder and the manifest.
    """
    config = SampleConfig.from_options(locals())
    finished = run_command(config, _steps)
    SkippedRecords.in_manifest(finished.manifest).warn("the pool")
    if finished.manifest["budget"]["exhausted"]:
        log.warning(
            "The pool has only %s distinct texts%s, not the %s that --docs asks for. All were written.",
            f"{finished.manifest['documents']['selected']:,}",
            " that meet --where" if config.where else "",
            f"{config.docs:,}",
        )
    return SampleResult(finished.out, finished.manifest)


def _steps(config: SampleConfig, run: Run) -> StepsResult:
    pool = config.pool
    check_conditions(pool, run.executor)
    output = with_schema(config.output.for_reader(pool.reader), pool.files, pool.reader, False, run.executor)
    job = FairSampleJob(pool.reader, config.docs, config.seed, output, run.spill_folder)
    shards = plan_shards(pool.files)

    # 1. Read the pool, and spill the rows that may be in the sample.
    rows, counts, skipped = job.draw(shards, run.executor)
    if not len(rows):
        raise pool.empty_error("pool", skipped)

    # 2. Write those that are.
    paths = job.part_paths(rows)
    run.folder.begin(paths)
    job.write(shards, rows, [run.folder.path / path for path in paths], run.executor)

    filtered = {reason: counts[reason] for reason in ("where", "empty") if counts[reason]}
    documents = {
        "read": counts["read"],
        "selected": len(rows),
        "filtered": sum(filtered.values()),
        "skipped": skipped.count,
    }
    budget = {"unit": "documents", "amount": config.docs, "exhausted": len(rows) < config.docs}
    summary = {"documents": documents, "filtered": filtered, "budget": budget}
    return StepsResult(summary | skipped.for_manifest() | pool.for_manifest())
