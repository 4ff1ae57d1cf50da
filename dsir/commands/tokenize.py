"""`dsir tokenize`: rows, written as the token files that a trainer reads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dsir.commands.run import CommandConfig, Run, RunOptions, StepsResult, run_command
from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, NamedData, PathLike, Source
from dsir.logs import Log
from dsir.mixture import tokenizing
from dsir.mixture.clusters import Clusters
from dsir.mixture.domains import Domains, DomainsConfig
from dsir.mixture.token_inputs import find_token_inputs, may_repeat_rows, writers_of
from dsir.mixture.tokenizing import TokenizedPool, TokenizeJob, TokenPart
from dsir.mixture.weights import WEIGHTS_FILE, DomainInfo, WeightsFile
from dsir.options import Amount, one_of, shard_size_of
from dsir.reporting.text import OWN_TOKENS
from dsir.runtime.atomic import write_json
from dsir.runtime.config import Options, input_files, section, setting, unrecorded
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import VALIDATION
from dsir.stores.url import AnyPath
from dsir.tokens.files import TOKEN_FORMATS
from dsir.tokens.tokenizer import Tokenizer

log = Log(__name__)


@dataclass(frozen=True)
class TokenizeResult:
    """The folder `out`, and the contents of its `manifest`, which has each domain's files and counts."""

    out: AnyPath
    manifest: dict[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class TokenizeConfig(CommandConfig):
    """The checked options of `dsir tokenize`."""

    command: ClassVar[str] = "tokenize"
    same_command_only: ClassVar[bool] = True
    extra_outputs: ClassVar[tuple[str, ...]] = (WEIGHTS_FILE, VALIDATION)
    to: str = setting("to")
    tokenizer_name: str = setting("tokenizer")
    tokenizer: Tokenizer = input_files("tokenizer", lambda tokenizer: tokenizer.identity)
    eos_token: str | None = setting("eos_token")
    shard_size: int | None = setting("shard_size", omit=None)
    pool: DomainsConfig = section()
    validation: Domains | None = input_files("validation", lambda domains: domains.pool.identity)
    weights: dict[str, float] = input_files("weights")  # of --weights, or of the blend that is read
    has_repeats: bool = input_files("repeats")
    mixture: WeightsFile | None = input_files("cap", lambda file: [file.train_tokens, file.max_epochs])
    mixture_source: Source | None = unrecorded()
    clusters: Clusters | None = input_files("clusters", lambda clusters: clusters.identity)

    @classmethod
    def from_options(cls, options: Options) -> "TokenizeConfig":
        to = one_of("--to", options["to"], TOKEN_FORMATS)
        shard_size = shard_size_of(options["shard_size"])
        run = RunOptions.from_options(options)
        inputs = find_token_inputs(options)
        name = inputs.tokenizer if options["tokenizer"] is None else options["tokenizer"]
        if name is None:
            raise UsageError("Give --tokenizer: a tokenizer.json, or a model on the Hugging Face Hub.")
        tokenizer = Tokenizer(name, options["eos_token"])
        tokenizer.check_end_of_text()
        writers = writers_of(inputs.training.pool)
        _warn_of_other_units(writers, tokenizer.name)
        if inputs.mixture and inputs.training.names:
            _check_domains(inputs.training.names, inputs.weights)
        return cls(
            run=run,
            to=to,
            tokenizer_name=tokenizer.name,
            tokenizer=tokenizer,
            eos_token=tokenizer.eos_token,
            shard_size=shard_size,
            pool=DomainsConfig.of(inputs.training),
            validation=inputs.validation,
            weights=inputs.weights,
            has_repeats=may_repeat_rows(writers),
            mixture=inputs.mixture,
            mixture_source=Source.of_file(options["weights"], Reader()) if inputs.mixture else None,
            clusters=inputs.training.clusters,
        )


def _warn_of_other_units(writers: Sequence[JsonObject], tokenizer_name: str) -> None:
    """Warn if a blend's shares, or a selection's budget, were met in other tokens than will be written."""
    units = {
        manifest["settings"].get("tokenizer") or OWN_TOKENS
        for manifest in writers
        if manifest["command"] == "blend" or manifest["settings"].get("tokenizer")
    }
    if others := sorted(units - {tokenizer_name}):
        log.warning(
            f"The rows were counted in tokens of {some_of(others)}, so their budget and shares do not hold "
            f"in these. For true ones, make them again with --tokenizer {tokenizer_name}."
        )


def _check_domains(names: Collection[str], weights: Mapping[str, float]) -> None:
    """Raise unless the domains with these `names` include all that have weight."""
    if missing := [name for name, weight in weights.items() if weight and name not in names]:
        raise DsirError(
            f"--weights has {some_of(missing)}, but the input has only {some_of(list(names))}.\n"
            "Give the pool that the weights are for, or name its domains with --domain or --domain-field."
        )


@plain_os_errors()
def tokenize(
    paths: Data | None = None,
    *,
    to: str,
    out: PathLike,
    tokenizer: PathLike | None = None,
    eos_token: str | None = None,
    shard_size: Amount | None = None,
    weights: PathLike | None = None,
    domain: NamedData | None = None,
    domain_field: str | None = None,
    text_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> TokenizeResult:
    """Write rows as a trainer's token files, with a folder for each domain.

    Rows keep their order, and each ends with the end-of-text token. A row's text gives no special token, even
    if it spells one. `export(out, to=...)` then gives the trainer's config.

    Args:
        paths: The folder of a selection or a blend, or any files, folders, patterns or tables.
        to: "megatron" (.bin and .idx, also for NeoX), "nanotron" (.ds) or "npy" (flat arrays, for OLMo).
        out: The folder to write.
        tokenizer: A tokenizer.json, a folder with one, or a Hub model. By default, the one that the selection
            or the blend was counted with.
        eos_token: The end-of-text token, such as "</s>". By default, the tokenizer's own.
        shard_size: The size of each file of tokens, such as "500MB". By default, 2 GB.
        weights: The weights.json of `mix`, which gives the domains, their weights, the text field and the
            tokenizer, as for `blend`.
        domain: Each domain's data, as {name: data} or as "NAME=PATH" strings. By default the domains are
            those of a blend, or else as for `mix`.
        domain_field: The field that names a row's domain.
        text_field: The field that holds a row's text, or several to join. By default that of the selection or
            the blend, or else "text".
        on_error: "fail" stops at a bad record or a damaged file; "skip" counts it and goes on.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The output folder and the manifest.
    """
    finished = run_command(TokenizeConfig.from_options(locals()), _steps)
    SkippedRecords.in_manifest(finished.manifest).warn("the input")
    return TokenizeResult(finished.out, finished.manifest)


def _steps(config: TokenizeConfig, run: Run) -> StepsResult:
    domains = config.pool.domains
    tokenizer = config.tokenizer
    part_bytes = config.shard_size or tokenizing.PART_BYTES
    job = TokenizeJob(tokenizer, TOKEN_FORMATS[config.to], part_bytes, run.spill_folder)

    # 1. Tokenize the rows.
    training = job.tokenize(domains, run.executor)
    if not training.pieces:
        raise domains.pool.empty_error("input", training.skipped)
    if empty := [name for name in domains.names if name not in training.pieces]:
        log.warning("Left out, since they have no text: %s.", some_of(empty))
    weights = config.weights
    if config.mixture:
        _check_domains(training.pieces, weights)
        weights = dict.fromkeys(training.pieces, 0.0) | weights
    validation = job.tokenize(config.validation, run.executor) if config.validation else None

    # 2. Join each domain's tokens into parts.
    training_parts = job.plan_parts(training, "data")
    validation_parts = job.plan_parts(validation, VALIDATION) if validation else []
    parts = [*training_parts, *validation_parts]
    run.folder.begin(
        [WEIGHTS_FILE, *(part.name + suffix for part in parts for suffix in job.format.suffixes)]
    )
    job.write(parts, run.folder.path, run.executor)

    # 3. List them, with their true counts.
    rows = _domain_rows(training, training_parts, weights)
    write_json(run.folder.path / WEIGHTS_FILE, _weights_file(config, rows).to_json())
    summary: JsonObject = {
        unit: {"written": sum(row[unit] for row in rows.values())}
        for unit in ("documents", "tokens", "bytes")
    }
    empty_rows = training.rows - summary["documents"]["written"]
    summary["documents"] |= {"read": training.rows, "filtered": empty_rows, "skipped": training.skipped.count}
    summary |= {
        "filtered": {"empty": empty_rows},
        "token_unit": tokenizer.name,
        "tokenizer": {"name": tokenizer.name, "vocabulary_size": tokenizer.size, "eos_id": tokenizer.eos_id},
        "dtype": job.dtype.name,
        "domains": rows,
        VALIDATION: _domain_rows(validation, validation_parts, weights) if validation else {},
    }
    return StepsResult(summary | training.skipped.for_manifest() | domains.pool.for_manifest())


def _domain_rows(pool: TokenizedPool, parts: Sequence[TokenPart], weights: Mapping[str, float]) -> JsonObject:
    """Return what the manifest says of each domain. Unless all have `weights`, they count by their tokens."""
    rows: JsonObject = {}
    for part in parts:
        empty = {"documents": 0, "tokens": 0, "bytes": pool.text_bytes[part.domain], "parts": []}
        row = rows.setdefault(part.domain, empty)
        row["documents"] += part.documents
        row["tokens"] += part.size
        row["parts"].append({"path": part.name, "documents": part.documents, "tokens": part.size})
    if not rows.keys() <= weights.keys():
        weights = {name: row["tokens"] for name, row in rows.items()}
    total = sum(weights[name] for name in rows)
    return {name: {"weight": weights[name] / total, **row} for name, row in rows.items()}


def _weights_file(config: TokenizeConfig, rows: JsonObject) -> WeightsFile:
    domains = config.pool.domains
    patterns = domains.patterns()
    total = sum(row["tokens"] for row in rows.values())
    return WeightsFile(
        weights={name: row["weight"] for name, row in rows.items()},
        natural={name: row["tokens"] / total for name, row in rows.items()},
        domains={
            name: DomainInfo.from_json(row | {"paths": patterns.get(name, [])}) for name, row in rows.items()
        },
        tokenizer=config.tokenizer_name,
        text_field=config.pool.text_field,
        split_by="field" if domains.domain_field else "paths",
        domain_field=domains.domain_field,
        train_tokens=config.mixture.train_tokens if config.mixture else None,
        max_epochs=config.mixture.max_epochs if config.mixture else None,
    )
