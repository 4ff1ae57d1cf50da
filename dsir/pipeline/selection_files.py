"""Writing a selection's folder: the model, the logs, and the parts with their index."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dsir.io.sources import Source
from dsir.io.spills import SpillFolder
from dsir.io.writer import OutputFormat
from dsir.pipeline.budget import UNITS
from dsir.pipeline.checks import CheckJob
from dsir.pipeline.drop_logs import Tally, log_names, write_logs
from dsir.pipeline.fetch import FetchJob
from dsir.pipeline.layout import OutputConfig, PartGroup, plan_parts, with_schema
from dsir.pipeline.report import PAGE, REPORT
from dsir.pipeline.report_samples import ReportSampling, SampleRates
from dsir.pipeline.spool import Spool
from dsir.pipeline.threshold import Selection
from dsir.pipeline.update import EarlierSelection
from dsir.pipeline.write import PartWriter
from dsir.reporting.samples import ReportSamples
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor
from dsir.runtime.output_folder import MODEL_FILE, OutputFolder
from dsir.scorers.model import SelectionModel


class WrittenSelection(NamedTuple):
    parts: int  # 0 only for an update that selects nothing
    samples: ReportSamples
    tallies: Mapping[str, Tally]  # by each log's name


@dataclass(frozen=True, kw_only=True)
class SelectionWriter:
    """Where and how a run writes the rows that it has selected from `pool`."""

    pool: Source
    output: OutputConfig
    shuffle: bool
    domain_field: str | None
    folder: OutputFolder
    spill_folder: SpillFolder
    executor: Executor

    def write(
        self, model: SelectionModel, selection: Selection, job: CheckJob, earlier: EarlierSelection | None
    ) -> WrittenSelection:
        """Write a new selection, or add to an `earlier` one. `job` is that of the checks."""
        out = self.folder.path
        output = self._output_format(model, selection)
        if earlier:
            output = earlier.continued(output)
        groups = []
        if selection.total("documents"):
            first = len(earlier.parts) if earlier else 0
            groups = plan_parts(selection, output, self.shuffle, out.absolute(), self.executor.workers, first)
        paths = [path for group in groups for path in group.paths]
        names = ["/".join(str(path).split("/")[-2:]) for path in paths]
        names += log_names(job.contamination, selection.draw.dedupe)
        if earlier:
            earlier.begin(self.folder, names)
        else:
            self.folder.begin([*names, MODEL_FILE, REPORT, PAGE])
            with atomic_write(out / MODEL_FILE) as file:
                model.save(file)

        sources = [file.path for file in self.pool.files]
        sources += job.earlier.sources if job.earlier else []
        log_sizes = earlier.log_sizes if earlier else {}
        tallies = write_logs(out, selection, job.contamination, sources, self.executor, log_sizes)
        if not groups:
            return WrittenSelection(0, ReportSamples(), tallies)
        totals = {unit: selection.total(unit) for unit in UNITS}
        rates = SampleRates(0, 0) if earlier else SampleRates.of(selection.pool.matching_totals, totals)
        samples = self._write_parts(model, selection, output, groups, rates)
        if earlier and output.format == "parquet":
            earlier.warn_of_other_columns(paths[0])
        return WrittenSelection(sum(len(group.parts) for group in groups), samples, tallies)

    def _output_format(self, model: SelectionModel, selection: Selection) -> OutputFormat:
        """Return the format, with the schema of the files that have a selected row."""
        shards = [shard for shard in selection.pool.shards if selection.amounts_in(shard).any()]
        files = [self.pool.files[k] for k in sorted({k for shard in shards for k in shard.files})]
        reader = self.pool.reader
        return with_schema(self.output.for_reader(reader), files, reader, bool(model.chunk), self.executor)

    def _write_parts(
        self,
        model: SelectionModel,
        selection: Selection,
        output: OutputFormat,
        groups: list[PartGroup],
        rates: SampleRates,
    ) -> ReportSamples:
        fetching = FetchJob(
            reader=self.pool.reader,
            chunk=model.chunk,
            output=output,
            draw=selection.draw,
            cutoffs=selection.cutoffs,
            spool=Spool(self.spill_folder.folder),
            sampling=ReportSampling(rates, self.domain_field, model.target_digests),
        )
        sources = [file.path for file in self.pool.files]
        shuffled_parts = len(groups[0].parts) if self.shuffle else 0
        return PartWriter(fetching, self.spill_folder, sources, shuffled_parts).write(groups, self.executor)
