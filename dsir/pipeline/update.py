"""--update: the finished selection that a run adds to. Whether it may, what is new, and the totals."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from dsir.errors import DsirError, some_of
from dsir.io.records import Reader
from dsir.io.rows import MAX_LISTED
from dsir.io.schemas import common_schema, shape_of_type
from dsir.io.sources import Source
from dsir.io.writer import OutputFormat
from dsir.logs import Log
from dsir.pipeline.budget import BUDGET_UNITS, SUBWORDS, UNITS
from dsir.pipeline.checks import CheckJob, ranking_of
from dsir.pipeline.config import FitConfig
from dsir.pipeline.drop_logs import COPIES_LOG, LEAKS_LOG
from dsir.pipeline.model_file import ModelFile
from dsir.pipeline.report import PAGE, REPORT
from dsir.pipeline.selected_sketches import (
    EarlierSketches,
    keep_selected,
    load_blocks,
    save_blocks,
    sketch_parts,
)
from dsir.pipeline.threshold import Selection
from dsir.reporting.text import cutoff_of, rounded_down
from dsir.runtime.config import cache_key
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger, digest
from dsir.runtime.output_folder import MODEL_FILE, OutputFolder, difference
from dsir.scorers.base import Scorer
from dsir.scorers.column import ColumnScorer
from dsir.scorers.model import SelectionModel
from dsir.stores.url import AnyPath

log = Log(__name__)

# The earlier run may have had any budget, and may have fitted the model that this one is given.
_MAY_DIFFER = (*BUDGET_UNITS, "target_field", "label_field", "label", "score_field")
_NOT_SUMMARY = (
    "format_version",
    "dsir_version",
    "command",
    "settings",
    "inputs",
    "kernels_version",
    "outputs",
)
_START_AGAIN = "select into another --out, without --update"


def _sketches_key(manifest: JsonObject) -> str:
    """Return the ledger key under which a selection's sketches are listed."""
    return digest(
        "selected sketches", *(manifest[key] for key in ("settings", "inputs", "documents", "bytes"))
    )


def keep_sketches(
    manifest: JsonObject,
    job: CheckJob,
    selection: Selection,
    pool: Source,
    ledger: Ledger,
    executor: Executor,
) -> None:
    """Keep the sketches of a selection's documents for its next update, given what its manifest will say."""
    blocks = keep_selected(
        selection.pool,
        selection.checked.blocks,
        ranking_of(selection.pool, job),
        selection.draw,
        selection.cutoffs,
        [file.path for file in pool.files],
        ledger,
        executor,
    )
    if blocks is not None:
        save_blocks(ledger, _sketches_key(manifest), [*(job.earlier.blocks if job.earlier else ()), *blocks])


@dataclass(frozen=True)
class EarlierSelection:
    """The finished selection in the folder `out`."""

    out: AnyPath
    manifest: JsonObject
    model: SelectionModel

    @classmethod
    def checked(
        cls, out: AnyPath, manifest: JsonObject, config: FitConfig, record: JsonObject
    ) -> "EarlierSelection":
        """Return it, once sure that a run with this `config` and `record` selects by the same rules."""
        earlier = cls(out, manifest, SelectionModel.load(out / MODEL_FILE))
        earlier._check_settings(record["settings"])
        file = config.model_file
        earlier._check_scorer(file.model.scorer if file else ColumnScorer(str(config.quality.score_field)))
        earlier._check_cutoffs(config.budget.min_score or ())
        return earlier

    @property
    def outputs(self) -> list[str]:
        return [output["path"] for output in self.manifest["outputs"]]

    @property
    def parts(self) -> list[str]:
        """The paths of its data files."""
        return [path for path in self.outputs if path.startswith("data/")]

    @property
    def log_sizes(self) -> dict[str, int]:
        sizes = {output["path"]: output["size"] for output in self.manifest["outputs"]}
        return {name: sizes[name] for name in (LEAKS_LOG, COPIES_LOG) if name in sizes}

    @property
    def summary(self) -> JsonObject:
        return {key: value for key, value in self.manifest.items() if key not in _NOT_SUMMARY}

    def for_new_files(self, config: FitConfig) -> FitConfig:
        """Return `config` without the files that were read before. Raises if one is gone or has changed."""
        pool = config.pool
        before = {file["path"]: file for file in self.manifest["inputs"]["pool"]}
        now = {file.identity["path"]: file for file in pool.files}
        if gone := [path for path in before if path not in now]:
            raise DsirError(
                f"{self.out} was selected from {some_of(gone)}, which the pool no longer has.\n"
                f"--update only adds shards. Name all of the pool, restore what is gone, or {_START_AGAIN}."
            )
        if changed := [now[path].name for path in before if now[path].identity != before[path]]:
            raise DsirError(
                f"{some_of(changed)} has another size, time or version than when {self.out} was made.\n"
                f"--update only adds shards. Restore what was there, or {_START_AGAIN}."
            )
        config = replace(config, pool=replace(pool, files=[now[path] for path in now if path not in before]))
        if config.model_file and not config.model_file.is_converted:
            return config
        # The selection's own model has the counts of the pool's words, so the new files need no sample.
        source = Source.of_file(self.out / MODEL_FILE, Reader())
        return replace(
            config, model_file=ModelFile(self.model, config.scorer, source, self.model.chunk, False)
        )

    def refuse_changed_parts(self, changed_outputs: Sequence[str]) -> None:
        """Raise if any of the outputs that are not as the manifest says is a part."""
        for path in changed_outputs:
            if path.startswith(("data/", "index/")):
                raise DsirError(
                    f"{self.out / path} was removed or changed, so nothing can be added to the selection.\n"
                    f"Restore it, or {_START_AGAIN}."
                )

    def check_examples(self, model: SelectionModel) -> None:
        """Raise unless a run's `model` keeps out the same examples as this selection's."""
        before, now = (
            {(index.reason, index.inputs_digest) for index in m.examples} for m in (self.model, model)
        )
        if before != now:
            raise DsirError(
                f"{self.out} was checked against other examples: --exclude or --heldout differs, or has "
                f"changed.\nTo keep out the same ones, give --model {self.out / MODEL_FILE} without those "
                f"flags. Or {_START_AGAIN}."
            )

    def begin(self, folder: OutputFolder, new_outputs: Sequence[str]) -> None:
        """Record the outputs of the updated selection. A report that the user has removed is none."""
        kept = [path for path in self.outputs if path not in (REPORT, PAGE) or (self.out / path).is_file()]
        folder.begin(list(dict.fromkeys([*kept, *new_outputs])))

    def sketches(self, new_pool: Source, ledger: Ledger, executor: Executor) -> EarlierSketches:
        """Return the sketches of its documents, for a run on the `new_pool`."""
        new_files = len(new_pool.files)
        key = _sketches_key(self.manifest)
        blocks = load_blocks(ledger, key, executor)
        if blocks is None:
            log.info("The work folder has no sketches of the earlier rows, so the parts are read once.")
            out = self.out.absolute()
            parts = [(out / path, out / f"index/{_part_stem(path)}.parquet") for path in self.parts]
            blocks = sketch_parts(parts, Reader(new_pool.reader.fields), ledger, key, executor)
            save_blocks(ledger, key, blocks)
        return EarlierSketches(ledger, cache_key(key, blocks, new_files), blocks, new_files)

    def continued(self, output: OutputFormat) -> OutputFormat:
        """Return an `output` with this selection's Parquet columns too, even if the new rows lack some."""
        if output.format != "parquet":
            return output
        earlier = _schema_of(self.out / self.parts[0])
        if output.schema is None:
            return replace(output, shape=shape_of_type(pa.struct(earlier)))
        schema, mixed = common_schema([earlier, output.schema])
        return replace(output, schema=schema, mixed=mixed | output.mixed)

    def warn_of_other_columns(self, new_part: AnyPath) -> None:
        """Log a warning if a new Parquet part cannot be read as one table with the earlier ones."""
        if not _schema_of(self.out / self.parts[0]).equals(_schema_of(new_part)):
            log.warning(
                "The new rows have other fields or types than the earlier ones, so the parts differ in "
                f"schema. For one schema, {_START_AGAIN}."
            )

    def with_added(self, added: JsonObject, files: int, parts: int) -> JsonObject:
        """Return the summary of the whole selection, given that of what an update has `added`."""
        before = self.manifest
        summary = dict(added)
        for key in (*UNITS, SUBWORDS, "filtered"):
            if key in added:
                summary[key] = _sums(before.get(key, {}), added[key])
        summary["targets"] = [
            target | {"selected": _sums(earlier["selected"], target["selected"])}
            for earlier, target in zip(before["targets"], added["targets"], strict=True)
        ]
        for key, most in (("skipped_lines", MAX_LISTED), ("damaged", None)):
            if key in before or key in added:
                summary[key] = [*before.get(key, ()), *added.get(key, ())][:most]
        update = {"files": files, "first_part": len(self.parts), "parts": parts}
        update |= {unit: added[unit] for unit in UNITS}
        inputs = {name: files for name, files in before["inputs"].items() if name != "pool"}
        first_run = before.get("first_run") or {"settings": before["settings"], "inputs": inputs}
        return summary | {"first_run": first_run, "updates": [*before.get("updates", ()), update]}

    def _check_settings(self, settings: JsonObject) -> None:
        before, now = (
            {"command": "", "inputs": {}, "settings": {k: v for k, v in each.items() if k not in _MAY_DIFFER}}
            for each in (self.manifest["settings"], settings)
        )
        if before != now:
            raise DsirError(
                f"{self.out} was selected with other options: {difference(before, now)}.\n"
                f"Give the same ones, or {_START_AGAIN}."
            )

    def _check_scorer(self, scorer: Scorer) -> None:
        if cache_key(scorer) != cache_key(self.model.scorer):
            raise DsirError(
                f"{self.out} was selected by other scores.\n"
                f"Give --model {self.out / MODEL_FILE}, or {_START_AGAIN}."
            )

    def _check_cutoffs(self, min_scores: Sequence[float]) -> None:
        """A cut-off may be as the earlier run printed it, which is rounded down."""
        cutoffs = [target.get("min_score") for target in self.manifest["targets"]]
        if None in cutoffs:
            raise DsirError(f"{self.out} has no cut-off to go on with. Instead, {_START_AGAIN}.")
        pairs = zip(min_scores, cutoffs, strict=True)
        if not all(float(rounded_down(cutoff)) <= score <= cutoff for score, cutoff in pairs):
            raise DsirError(
                f"{self.out} was selected with another cut-off.\n"
                f"Give --min-score {cutoff_of(cutoffs)}, or {_START_AGAIN}."
            )


def _schema_of(part: AnyPath) -> pa.Schema:
    with part.open("rb") as file:
        return pq.read_schema(file)


def _part_stem(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]


def _sums(before: JsonObject, added: JsonObject) -> JsonObject:
    """Add earlier counts to those that an update has too."""
    return {
        key: value + before.get(key, 0) if isinstance(value, int) else value for key, value in added.items()
    }
