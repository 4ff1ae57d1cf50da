"""`dsir compare`: train the same small model on each of several selections, and on a random sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from dsir.commands.run import CommandConfig, ResultWithReport, Run, RunOptions, StepsResult, run_command
from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.features.subwords import BytePairs
from dsir.filters.rarity import PoolCounts
from dsir.io.records import Fields, Reader
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Data, PathLike, Source, find_each
from dsir.logs import Log, recording_warnings
from dsir.pipeline.config import fields_record, files_record
from dsir.pipeline.heldout_text import HeldoutText, distinct_names
from dsir.pipeline.report import PAGE, REPORT, sample_pool, write_report
from dsir.pipeline.selection_text import SelectionReader, SelectionText
from dsir.proxies.config import ProxyConfig
from dsir.proxies.pieces import shuffled_text
from dsir.proxies.runs import BYTES_PER_TOKEN, MIN_WINDOWS, NGRAM_STEPS, SHORT_RUN_TOKENS, losses_by_text
from dsir.proxies.training import ProxyFactory, ProxySpec, TrialRunner
from dsir.proxies.windows import Windows
from dsir.reporting.comparison import RANDOM, build_report
from dsir.runtime.atomic import read_json
from dsir.runtime.config import Options, input_files, section, setting
from dsir.runtime.output_folder import MANIFEST
from dsir.stores.url import AnyPath, to_path
from dsir.tokens.tokenizer import Tokenizer

log = Log(__name__)

_CURVE = (1 / 27, 1 / 9, 1 / 3, 1)  # the lengths of the runs, as shares of the longest


@dataclass(frozen=True)
class CompareResult(ResultWithReport):
    """The folder `out`, the `bits_per_byte` by selection and held-out set, the `manifest` and the `report`.

    Under torchrun, all but `out` are empty in every process but the first.
    """

    out: AnyPath
    bits_per_byte: dict[str, dict[str, float]]
    manifest: dict[str, Any] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


def _selections_record(selections: Mapping[str, Source]) -> object:
    return [{"name": name, "files": source.identity} for name, source in selections.items()]


@dataclass(frozen=True, kw_only=True)
class CompareConfig(CommandConfig):
    """The checked options of `dsir compare`."""

    command: ClassVar[str] = "compare"
    writes_report: ClassVar[bool] = True
    same_command_only: ClassVar[bool] = True
    selections: dict[str, Source] = input_files("selections", _selections_record)
    pool: Source = input_files("pool", files_record)
    heldout: list[Source] = input_files("heldout", fields_record)
    heldout_names: list[str] = input_files("heldout_names")
    proxy: ProxyConfig = section()
    tokenizer: Tokenizer | None = input_files("tokenizer", lambda tokenizer: tokenizer.identity)
    text_field: str | list[str] = setting("text_field")
    selected_field: str | list[str] | None = setting("selected_field", omit=None)
    on_error: str = setting("on_error")

    @classmethod
    def from_options(cls, options: Options, proxy: ProxyConfig) -> "CompareConfig":
        run = RunOptions.from_options(options)
        reader = Reader.of(options["text_field"], options["on_error"])
        selected_reader = reader.on(options["selected_field"], "--selected-field")
        heldout = find_each(options["heldout"], reader.on(options["heldout_field"], "--heldout-field"))
        if not heldout:
            raise UsageError("Give at least one --heldout, the text to score the models on.")
        return cls(
            run=run,
            selections=_find_selections(options["selections"], selected_reader),
            pool=Source.find_pool(options["pool"], reader),
            heldout=heldout,
            heldout_names=distinct_names(heldout, "held-out set"),
            proxy=proxy,
            tokenizer=None if options["tokenizer"] is None else Tokenizer(options["tokenizer"]),
            text_field=reader.setting,
            selected_field=selected_reader.setting if options["selected_field"] else None,
            on_error=reader.on_error,
        )


def _find_selections(given: Data | Mapping[str, Data], reader: Reader) -> dict[str, Source]:
    if isinstance(given, Mapping):
        selections = {str(name): Source.find(data, reader) for name, data in given.items()}
    else:
        sources = find_each(given, reader, streams=False)
        selections = dict(zip(distinct_names(sources, "selection"), sources, strict=True))
    if not selections:
        raise UsageError("Name at least one selection.")
    if RANDOM in selections:
        raise UsageError(f'"{RANDOM}" is the name of the sample of the pool. Name that selection ./{RANDOM}.')
    return selections


@plain_os_errors()
@recording_warnings()
def compare(
    selections: Data | Mapping[str, Data],
    *,
    pool: Data,
    heldout: Data,
    out: PathLike,
    proxy: str = "ngram",
    size: str | None = None,
    device: str | None = None,
    steps: int | None = None,
    tokenizer: PathLike | None = None,
    repeats: int | None = None,
    seed: int = 0,
    text_field: Fields = "text",
    selected_field: Fields | None = None,
    heldout_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> CompareResult:
    """Train a small model on equal tokens of each selection and of the pool, and compare the held-out losses.

    Args:
        selections: One selection or a list, from dsir or from other tools. Each is a file, a folder, a
            pattern or a table. A dict gives them names, and may give each a list of files.
        pool: The text that they were selected from. A random sample of it is compared too, as "random".
        heldout: The text to score the models on. Each entry of a list is a set of its own. Rows that have its
            text are not trained on.
        out: The folder for report.json and report.html.
        proxy: The small model: "ngram" or "transformer".
        size, device: The transformer's size, and where it runs, as for `mix`.
        steps: The most steps of a run. By default 200 for "ngram", which is a million tokens.
        tokenizer: A tokenizer.json or a Hub model to train with. By default, one is learned from the pool.
        repeats: How many seeds to train with, each on its own part of a selection. By default 5, or 3 for the
            transformer.
        seed: Seeds the division into parts, and the training.
        selected_field: The field that holds the text in `selections`. By default, `text_field`.
        heldout_field: The same for `heldout`.
        text_field, on_error: How to read the inputs, as for `select`.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The output folder, the losses, the manifest and the report.
    """
    options = dict(locals())
    proxy_config = ProxyConfig.from_options(options, ngram_repeats=5, transformer_repeats=3, min_repeats=2)
    with proxy_config.started() as new_proxy:
        if new_proxy is None:
            return CompareResult(to_path(out), {}, {}, {})
        finished = run_command(CompareConfig.from_options(options, proxy_config), partial(_steps, new_proxy))
    log.repeat(finished.report["warnings"])  # of a run that had finished before
    return CompareResult(finished.out, finished.report["bits_per_byte"], finished.manifest, finished.report)


def _steps(new_proxy: ProxyFactory, config: CompareConfig, run: Run) -> StepsResult:
    proxy = config.proxy
    longest = proxy.longest_spec(NGRAM_STEPS)

    _warn_of_fitted_heldout(config)

    # 1. Read the held-out text. A sample of the pool tells its own words from stock phrases.
    pool_rows = sample_pool(config.pool, None, run.executor)[0].rows()
    heldout = HeldoutText.read(config.heldout, PoolCounts.of(pool_rows.texts, pool_rows["key"]), run.executor)
    # The vocabulary is the pool's, so that it favours no selection.
    vocabulary = config.tokenizer or BytePairs([str(pool_rows.texts.joined, "utf-8")])
    del pool_rows

    # 2. Read each selection and a sample of the pool, and keep enough of each for all seeds, without leaks.
    reader = SelectionReader(
        heldout.leaks, BYTES_PER_TOKEN * longest.tokens * proxy.repeats, run.ledger, run.executor
    )
    selections = {name: reader.read_whole(source) for name, source in config.selections.items()}
    read = selections | {RANDOM: reader.read_pool(config.pool)}

    # 3. Tokenize them.
    texts = {name: _training_text(name, text, proxy.seed) for name, text in read.items()}
    windows_of = partial(Windows.of, vocabulary=vocabulary, context=longest.context)
    training = run.executor.local.call_each(windows_of, [[text] for text in texts.values()])
    scored = windows_of(heldout.texts)
    spec = _equal_run(longest, list(texts), training, proxy.repeats)

    # 4. Train and score. Each point of a curve is a whole run of its own.
    curves = {}
    with proxy.training_threads(run.executor.local) as threads:
        for of_run in dict.fromkeys(spec.shortened(share * spec.windows) for share in _CURVE):
            runner = TrialRunner(of_run, vocabulary.size, new_proxy, run.ledger, threads)
            label = f"Training on {of_run.tokens:,} tokens"
            curves[of_run.tokens] = losses_by_text(runner, training, of_run.windows, scored, proxy, label)

    # 5. Report.
    overlap = {
        name: {other: text.overlap_with(selections[other]) for other in selections if other != name}
        for name, text in selections.items()
    }
    counts = {name: text.counts for name, text in read.items()}
    report = build_report(
        proxy.for_report(spec, vocabulary.size), counts, config.heldout_names, curves, overlap
    )
    skipped = SkippedRecords.of([heldout.skipped, *(text.skipped for text in read.values())])
    summary = {
        "documents": {"read": sum(of["documents"] for of in counts.values()), "skipped": skipped.count}
    }
    run.folder.begin([REPORT, PAGE])
    write_report(run.folder.path, report, run.record, "comparison.html")
    return StepsResult(summary | skipped.for_manifest() | config.pool.for_manifest(), report)


def _warn_of_fitted_heldout(config: CompareConfig) -> None:
    """Warn of each selection on this machine whose manifest has a held-out file as its target."""
    heldout = {file.path: file.name for source in config.heldout for file in source.files}
    for name, selection in config.selections.items():
        path = Path(selection.files[0].path).parent.parent / MANIFEST
        manifest = read_json(path) if path.is_file() else None
        targets = manifest["inputs"].get("target", []) if manifest and "kernels_version" in manifest else []
        fitted = {file["path"] for target in targets for file in target["files"]}
        if both := [heldout[path] for path in heldout if path in fitted]:
            log.warning(
                f"{name} was selected with {some_of(both)} as its target, so the comparison favours it. "
                "Hold out text that no selector was fitted on."
            )


def _described(name: str) -> str:
    return "the pool" if name == RANDOM else f"the selection {name}"


def _training_text(name: str, text: SelectionText, seed: int) -> str:
    if not len(text.pieces.rows()):
        raise DsirError(
            f"Every row of {_described(name)} has text of --heldout, so nothing is left to train on.\n"
            "Hold out text that is not in it."
        )
    return shuffled_text(text.pieces.rows(), seed)


def _equal_run(longest: ProxySpec, names: Sequence[str], texts: Sequence[Windows], repeats: int) -> ProxySpec:
    """Return the longest run for which every text has a part of its own for each repeat."""
    windows, name = min((len(text.tokens), name) for name, text in zip(names, texts, strict=True))
    if windows // repeats < MIN_WINDOWS:
        raise DsirError(
            f"There is too little text in {_described(name)}: about {windows * longest.context:,} tokens, of "
            f"which each of {repeats} seeds needs {MIN_WINDOWS * longest.context:,}.\n"
            "Add text, or lower --repeats."
        )
    spec = longest.shortened(windows // repeats)
    if spec.tokens < min(SHORT_RUN_TOKENS, longest.tokens):
        log.warning(
            f"Each model trains on only {spec.tokens:,} tokens, since {_described(name)} is small. "
            "So short a run favours narrow text more than a long one would."
        )
    return spec
