"""`dsir fit`: fit a model as `dsir select` would, and save it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsir.commands.run import RunOptions, writable_path
from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.io.records import Fields
from dsir.io.sources import Data, PathLike, TargetData
from dsir.logs import Log
from dsir.options import Amount
from dsir.pipeline.budget import BUDGET_UNITS, DEFAULT_FRACTION
from dsir.pipeline.config import FitConfig, refuse_unknown_keywords
from dsir.pipeline.fair_fit import fit_fairly
from dsir.pipeline.report import validation_figures
from dsir.pipeline.targets import warn_of_weak_signal
from dsir.runtime.atomic import atomic_write, remove_folder
from dsir.runtime.config import record_of
from dsir.runtime.config_file import write_config_beside
from dsir.runtime.ledger import Ledger
from dsir.runtime.output_folder import WORK
from dsir.scorers.model import SelectionModel
from dsir.stores.url import AnyPath

log = Log(__name__)


@dataclass(frozen=True)
class FitResult:
    """The model's file `out`, the `settings` that it was fitted with, and a summary of its `targets`.

    A fit to labels also has its `validation`, as report.json gives it.
    """

    out: AnyPath
    settings: dict[str, Any]
    targets: list[dict[str, Any]]
    validation: dict[str, Any] | None = None


@plain_os_errors()
def fit(
    pool: Data,
    *,
    out: PathLike,
    target: TargetData | None = None,
    avoid: Data | None = None,
    labels: Data | None = None,
    label_field: str | None = None,
    label: str | None = None,
    score_field: str | None = None,
    model: PathLike | None = None,
    heldout: Data | None = None,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    min_score: float | Sequence[float] | None = None,
    per: str | None = None,
    tokenizer: PathLike | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    temperature: float | None = None,
    chunk: int | None = None,
    min_tokens: int | None = None,
    where: str | Sequence[str] | None = None,
    quality_filter: bool = False,
    dedupe: bool | None = None,
    decontaminate: bool | None = None,
    exclude: Data | None = None,
    text_field: Fields = "text",
    target_field: Fields | None = None,
    exclude_field: Fields | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    executor: str | None = None,
    address: str | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **filter_options: Any,
) -> FitResult:
    """Fit the model that `select` would, and save it as the file `out`.

    Args:
        pool: The text that will be selected from. Only a sample of a large pool is read.
        out: The file to write, such as "model.npz".
        target, avoid, labels, label_field, label, score_field: The signal, as for `select`.
        model: A fastText classifier to convert, as the signal.
        docs, tokens, bytes, fraction, min_score, per, tokenizer: The budget to fit a "match" model for, as
            for `select`. By default, a tenth of the pool.
        heldout, method, features, ngrams, buckets, temperature, chunk, min_tokens: As for `select`.
        where, quality_filter, dedupe, decontaminate, exclude, **filter_options: As for `select`. A "match"
            model is fitted on the documents that pass them. Any model stores hashes of the examples.
        text_field, target_field, exclude_field, on_error: How to read the inputs, as for `select`.
        workers, executor, address, work_dir, overwrite, quiet: Where and how to run, as for `select`.

    Returns:
        The model's path, settings and targets.
    """
    refuse_unknown_keywords("fit", filter_options)
    options = dict(locals())
    has_budget = any(options[name] is not None for name in BUDGET_UNITS)
    run = RunOptions.from_options(options)
    config = FitConfig.from_options(options if has_budget else options | {"fraction": DEFAULT_FRACTION})
    if config.model_file and not config.model_file.is_converted:
        raise UsageError(f"{config.model_file.path} is a dsir model already. Give it to `dsir select`.")
    path = writable_path("--out", out, config)
    fitted = _existing_model(path, config.digest(), overwrite)
    default_work = path.absolute().with_name(f".{path.name}{WORK}")  # kept until the model is written
    work = default_work if work_dir is None else writable_path("--work-dir", work_dir, config).absolute()
    if fitted is None:
        if not has_budget and config.scorer.depends_on_budget:
            log.info("No budget was given, so the model is fitted for --fraction %s.", DEFAULT_FRACTION)
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with run.executor.sharing(work):
            fitted = fit_fairly(config, config.filters.build(), Ledger(work), run.executor).model
            fitted = replace(fitted, fitted_on=config.digest())  # a converted model has none
            with atomic_write(path) as file:
                fitted.save(file)
    remove_folder(default_work)
    write_config_beside(path, "fit", options)
    warn_of_weak_signal(fitted)
    if fitted.pool_skipped:
        log.warning("Bad records skipped in the pool's sample: %d.", fitted.pool_skipped)
    settings = record_of(config.scorer, {"target_field": config.target_field})["settings"]
    return FitResult(
        path, settings, [target.stored() for target in fitted.targets], validation_figures(fitted, None)
    )


def _existing_model(path: AnyPath, digest: str, overwrite: bool) -> SelectionModel | None:
    """Return the model at `path` if it is the one that was asked for, or None if the path may be written."""
    if not (path.exists() if isinstance(path, Path) else path.is_file()):
        return None
    try:
        model = SelectionModel.load(path)
    except (DsirError, IsADirectoryError):
        raise DsirError(f"--out {path} exists and is not a dsir model. Name another file.") from None
    if model.fitted_on == digest:
        log.info("%s is already this model.", path)
        return model
    if not overwrite:
        raise DsirError(f"{path} is another model. Add --overwrite to replace it, or choose another --out.")
    return None
