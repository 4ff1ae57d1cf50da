"""`dsir blend`: a mixture, written out as shuffled shards."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from dsir.commands.run import CommandConfig, Run, RunOptions, StepsResult, run_command
from dsir.errors import DsirError, plain_os_errors
from dsir.features.ngrams import Features
from dsir.filters.examples import ExampleIndex
from dsir.io.records import Fields
from dsir.io.sources import Data, NamedData, PathLike, Source
from dsir.mixture import blend_outputs, blending
from dsir.mixture.clusters import Clusters
from dsir.mixture.counts import WORD_SAMPLE_BYTES, DomainCounts
from dsir.mixture.domains import Domains, DomainsConfig
from dsir.mixture.weights import WEIGHTS_FILE, WeightsFile, totals_of
from dsir.options import Amount, amount_of, whole_number
from dsir.pipeline.blend_checks import BlendCheckJob, CheckedRows, check_rows
from dsir.pipeline.blend_examples import EXAMPLES_FILE, blend_contamination, load_examples
from dsir.pipeline.blend_logs import write_blend_logs
from dsir.pipeline.blend_validation import choose_validation
from dsir.pipeline.config import FilterConfig
from dsir.pipeline.drop_logs import log_names
from dsir.pipeline.layout import OutputConfig, with_schema
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import write_json
from dsir.runtime.config import Options, cache_key, input_files, section, setting, unrecorded
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import VALIDATION
from dsir.stores.url import AnyPath, to_path
from dsir.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class BlendResult:
    """The folder `out`, and the contents of its `manifest`, which has each domain's share and epochs."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class BlendConfig(CommandConfig):
    """The checked options of `dsir blend`."""

    command: ClassVar[str] = "blend"
    writes_card: ClassVar[bool] = True
    same_command_only: ClassVar[bool] = True
    extra_outputs: ClassVar[tuple[str, ...]] = (WEIGHTS_FILE, VALIDATION)
    tokens: int = setting("tokens")
    seed: int = setting("seed")
    by_domain: bool = setting("by_domain")
    validation: int = setting("validation", omit=0)
    tokenizer_name: str | None = setting("tokenizer", omit=None)
    tokenizer: Tokenizer | None = input_files("tokenizer", lambda tokenizer: tokenizer.identity)
    output: OutputConfig = section()
    pool: DomainsConfig = section()
    weights_source: Source = unrecorded()
    weights: WeightsFile = input_files("weights", WeightsFile.record)
    clusters: Clusters | None = input_files("clusters", lambda clusters: clusters.identity)
    filters: FilterConfig = section()
    # The index of the target that the weights were found for.
    target_examples: ExampleIndex | None = input_files("examples", lambda index: cache_key(*index.stored()))

    @classmethod
    def from_options(cls, options: Options) -> "BlendConfig":
        tokens = int(amount_of("tokens", options["tokens"], "--tokens"))
        seed = whole_number("--seed", options["seed"])
        validation = 0
        if options["validation"] not in (None, 0, "0"):
            validation = int(amount_of("docs", options["validation"], "--validation"))
        OutputConfig.check(options)
        run = RunOptions.from_options(options)
        weights_path = to_path(options["weights"])
        weights = WeightsFile.load(weights_path)
        domains = Domains.of_weights(options["pool"], weights, weights_path, options)
        reader = domains.pool.reader
        if reader.skips and any(file.format == "parquet" for file in domains.pool.files):
            # Counting must meet the same damage as drawing, which reads every column.
            domains = replace(domains, all_columns=True)
        filters = FilterConfig.from_options({**options, "filter_options": {}}, reader)
        target_examples = None
        if filters.decontaminate and weights.has_examples:
            target_examples = load_examples(weights_path.with_name(EXAMPLES_FILE))
        tokenizer = _tokenizer_of(options["tokenizer"], weights, weights_path)
        return cls(
            run=run,
            tokens=tokens,
            seed=seed,
            by_domain=bool(options["by_domain"]),
            validation=validation,
            tokenizer_name=tokenizer.name if tokenizer else None,
            tokenizer=tokenizer,
            output=OutputConfig.from_options(options, domains.pool),
            pool=DomainsConfig.of(domains),
            weights_source=Source.of_file(options["weights"], reader),
            weights=weights,
            clusters=domains.clusters,
            filters=filters,
            target_examples=target_examples,
        )


def _tokenizer_of(given: PathLike | None, weights: WeightsFile, path: AnyPath) -> Tokenizer | None:
    """Return the tokenizer that is `given`, or else that of the `weights`, which are at `path`."""
    if given is not None:
        return None if given == OWN_TOKENS else Tokenizer(given)
    try:
        return None if weights.tokenizer is None else Tokenizer(weights.tokenizer)
    except DsirError as error:
        raise DsirError(
            f"{error}\nThat is the tokenizer of {path}. "
            f"To count dsir tokens instead, add --tokenizer {OWN_TOKENS}."
        ) from error


@plain_os_errors()
def blend(
    pool: Data | None = None,
    *,
    weights: PathLike,
    tokens: Amount,
    out: PathLike,
    tokenizer: PathLike | None = None,
    validation: Amount | None = None,
    by_domain: bool = False,
    domain: NamedData | None = None,
    domain_field: str | None = None,
    dedupe: bool = True,
    decontaminate: bool = True,
    exclude: Data | None = None,
    seed: int = 0,
    format: str | None = None,
    compress: str | None = None,
    shard_size: Amount | None = None,
    text_field: Fields | None = None,
    exclude_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> BlendResult:
    """Write a mixture of a pool's domains as shuffled shards, repeating rows where a domain is too small.

    Args:
        pool: Files, folders, patterns or tables. Optional if `domain` or the weights name the files.
        weights: The weights.json of `mix`, a DoReMi config, or a JSON object of shares by name.
        tokens: How many tokens to write, such as "10B".
        out: The folder to write.
        tokenizer: A tokenizer.json or a Hub model, whose tokens `tokens` and the shares count. By default
            that of `weights`, if any. "dsir" counts words and punctuation marks.
        validation: How many rows of each domain to set aside in `out`/validation. Neither they nor their
            near-copies are among the other rows.
        by_domain: Write a folder for each domain, and a weights.json that names those folders.
        domain: Each domain's data, as {name: data} or as "NAME=PATH" strings. By default, as for `weights`.
        domain_field: The field that names a row's domain. By default, as for `weights`.
        dedupe: Drop rows that have most of their text in others, of any domain, and still meet the weights.
        decontaminate: Drop rows that contain an example of `exclude`, or of the target of `weights`.
        exclude: Examples to keep out. A row that shares 13 consecutive words with one is dropped too.
        seed: The seed that chooses and shuffles the rows.
        format: "jsonl" or "parquet". The default is "parquet" only for a pool that is all Parquet.
        compress: "none", "gzip" or "zstd". By default, JSON Lines is plain and Parquet uses Snappy.
        shard_size: The size of each file before compression, such as "500MB". By default, 128 MB.
        text_field: The field that holds a row's text, or several to join. By default, as for `weights`.
        exclude_field: The same for `exclude`. By default a row's text field, or else all its strings.
        on_error: "fail" stops at a bad record or a damaged file; "skip" counts it and goes on.
        workers: How many cores to use. The default is all, within the CPU and memory limits.
        executor: Run on "local" threads, or on "ray".
        address: A Ray cluster's "HOST:PORT", or "auto". It implies executor="ray".
        work_dir: Where finished work and the shuffle's files are kept. The default is a folder in `out`.
        overwrite: Replace what another run of dsir wrote to `out`.
        quiet: Show no progress.

    Returns:
        The output folder and the manifest.
    """
    finished = run_command(BlendConfig.from_options(locals()), _steps)
    blend_outputs.warn_of_shares(finished.manifest)
    return BlendResult(finished.out, finished.manifest)


def _steps(config: BlendConfig, run: Run) -> StepsResult:
    domains = config.pool.domains
    pool = domains.pool
    filters = config.filters
    out = run.folder.path

    # 1. Count the domains. A tokenizer's tokens are estimated here, and counted in the checks.
    tokenizer = config.tokenizer
    file = config.weights_source.name
    sample_bytes = WORD_SAMPLE_BYTES if filters.exclude or tokenizer else 0
    counts = blending.count_weighted_domains(
        domains, config.weights, file, sample_bytes, run.ledger, run.executor
    )
    wanted = blending.wanted_tokens(config.weights, config.tokens)
    ratios = {name: tokenizer.ratio(counts.sample(name), Features()) if tokenizer else 1.0 for name in wanted}
    available = {name: counts.sizes[name].tokens * ratios[name] for name in wanted}

    # 2. Set the validation rows aside.
    pieces = counts.pieces(WORD_SAMPLE_BYTES)
    contamination = blend_contamination(filters, config.target_examples, pieces, run.executor)
    job = BlendCheckJob(contamination, filters.dedupe, config.seed, tokenizer, None)
    validation = blending.ValidationRows.none()
    if config.validation:
        validation, set_aside = choose_validation(
            config.validation, list(wanted), job, domains, counts, run.ledger, run.executor
        )
        job = replace(job, set_aside=set_aside)

    # 3. Find the leaks and the copies among the rows that could be written.
    checked = None
    sizes = counts.sizes
    if filters.dedupe or contamination.drops_rows or tokenizer or job.set_aside:
        checked = check_rows(job, domains, counts, wanted, available, run.ledger, run.executor)
        sizes = {name: domain.usable for name, domain in checked.domains.items()}

    # 4. Give each domain its quota, and draw the rows.
    output = with_schema(config.output.for_reader(pool.reader), pool.files, pool.reader, False, run.executor)
    plan = blending.BlendPlan(
        domains=domains,
        weights=config.weights.counted_by(config.tokenizer_name, ratios),
        quotas=blending.quotas_of(wanted, sizes, config.by_domain, output.part_bytes),
        seed=config.seed,
        first_rows=blending.first_rows_of(domains, counts),
        usable=checked.usable_rows(run.ledger) if checked else None,
        validation=validation,
        output=output,
        spills=run.spill_folder,
    )
    drawn = blending.draw_rows(plan, run.executor)
    if not totals_of(drawn.domains)["tokens"]:
        raise DsirError(f"--tokens {config.tokens:,} leaves no room for a whole row. Raise it.")

    # 5. Shuffle and write them.
    parts = blend_outputs.plan_parts(plan, drawn, config.by_domain, out)
    logs = log_names(contamination, filters.dedupe or job.set_aside is not None)
    run.folder.begin([*parts, *logs, *([WEIGHTS_FILE] if config.by_domain else [])])
    blend_outputs.write_parts(plan, drawn, list(parts.values()), run.executor)
    if config.by_domain:
        write_json(out / WEIGHTS_FILE, blend_outputs.weights_of_folders(plan, drawn, out).to_json())

    # 6. List the rows that were dropped.
    if checked is None:
        return StepsResult(
            blend_outputs.manifest_counts(plan, drawn, counts, available) | pool.for_manifest()
        )
    write_blend_logs(out, logs, checked, contamination, run.ledger, run.executor)
    return StepsResult(_checked_summary(plan, drawn, counts, available, checked) | pool.for_manifest())


def _checked_summary(
    plan: blending.BlendPlan,
    drawn: blending.DrawnRows,
    counts: DomainCounts,
    available: Mapping[str, float],
    checked: CheckedRows,
) -> JsonObject:
    """Return the manifest's counts for a blend whose rows were checked. Epochs are of what is left."""
    epoch_tokens = {name: domain.tokens_left(available[name]) for name, domain in checked.domains.items()}
    summary = blend_outputs.manifest_counts(plan, drawn, counts, epoch_tokens)
    for name, domain in checked.domains.items():
        summary["domains"][name]["filtered"] = domain.dropped.documents
    summary["filtered"] = checked.dropped_by_reason
    summary["documents"]["filtered"] = sum(summary["filtered"].values())
    return summary
