"""`dsir fit`: the model alone."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsir.commands.run import checked, executor_of
from dsir.errors import DsirError, plain_os_errors
from dsir.features.subwords import Tokenizer
from dsir.filters.base import Filters
from dsir.io.records import Fields, Reader
from dsir.io.sources import Data, PathLike, Source, TargetData
from dsir.options import Amount
from dsir.pipeline.budget import Budget
from dsir.pipeline.fit import Fitting
from dsir.pipeline.goal import Goal
from dsir.pipeline.rule import Rule
from dsir.pipeline.targets import Targets, warn_of_small
from dsir.runtime.atomic import atomic_write, remove_folder
from dsir.runtime.ledger import Ledger
from dsir.runtime.output_folder import WORK
from dsir.scorers.model import Model
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

_USUAL = 0.1


@dataclass(frozen=True)
class FitResult:
    out: AnyPath
    settings: dict[str, Any]
    targets: list[dict[str, Any]]


@plain_os_errors()
def fit(
    pool: Data,
    *,
    target: TargetData,
    out: PathLike,
    heldout: Data | None = None,
    docs: Amount | None = None,
    tokens: Amount | None = None,
    bytes: Amount | None = None,
    fraction: Amount | None = None,
    tokenizer: PathLike | None = None,
    method: str | None = None,
    features: str | None = None,
    ngrams: int | None = None,
    buckets: int | None = None,
    temperature: float | None = None,
    chunk: int | None = None,
    min_tokens: int | None = None,
    quality_filter: bool = False,
    dedupe: bool = False,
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
) -> FitResult:
    """Fit the model that `select` would, and save it as the file `out`.

    The keywords are the options of `dsir fit`. Under `match`, the budget is a tenth unless one is given.
    """
    unsaid = all(amount is None for amount in (docs, tokens, bytes, fraction))
    budget = Budget.one_of(docs=docs, tokens=tokens, bytes=bytes, fraction=_USUAL if unsaid else fraction)
    reader, runner = Reader.of(text_field, on_error), executor_of(executor, address, workers, quiet)
    shape = {"method": method, "features": features, "ngrams": ngrams, "buckets": buckets}
    rule = Rule.of(min_tokens=min_tokens, temperature=temperature, chunk=chunk, **shape)
    fitting = Fitting(rule, Targets.find(target, heldout, reader, target_field))
    filters = Filters.plan(quality_filter, dedupe, exclude, exclude_field, reader, fitting.sources)
    source = Source.find_pool(pool, reader)
    goal = Goal(budget, None if tokenizer is None else Tokenizer(tokenizer), filters)
    sources = [source, *fitting.sources, *filters.sources]
    path = checked("--out", out, sources)
    model = _earlier_model(path, fitting.identity(source, goal), overwrite)
    beside = path.absolute().with_name(f".{path.name}{WORK}")  # until the model is written
    work = beside if work_dir is None else checked("--work-dir", work_dir, sources).absolute()
    if model is None:
        if unsaid and rule.method == "match":
            log.info("No budget was given, so the model is fitted for --fraction %s.", _USUAL)
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with runner.sharing(work):
            model = fitting.model(source, goal, filters.screen(rule.chunk, runner), Ledger(work), runner)
            with atomic_write(path) as file:
                model.save(file)
    remove_folder(beside)
    warn_of_small(model.targets)
    if model.pool_skipped:
        log.warning("Bad records skipped in the pool's sample: %d.", model.pool_skipped)
    return FitResult(path, fitting.settings, [asdict(target) for target in model.targets])


def _earlier_model(path: AnyPath, identity: str, overwrite: bool) -> Model | None:
    """The model at `path` if it is the one asked for; None if the place is free to write."""
    if not (path.exists() if isinstance(path, Path) else path.is_file()):
        return None
    try:
        model = Model.load(path)
    except (DsirError, IsADirectoryError):
        raise DsirError(f"--out {path} exists and is not a dsir model. Name another file.") from None
    if model.fitted_on == identity:
        log.info("%s is already this model.", path)
        return model
    if not overwrite:
        raise DsirError(f"{path} is another model. Add --overwrite to replace it, or choose another --out.")
    return None
