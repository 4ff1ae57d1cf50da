"""A blend's excluded.log and duplicates.log, whose lines are as in a selection's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dsir.filters.contamination import Contamination
from dsir.io.records import without_surrogates
from dsir.pipeline import drop_logs
from dsir.pipeline.blend_checks import CheckedRows
from dsir.pipeline.drop_logs import COPIES_LOG, LEAKS_LOG, ROWS_SHOWN, Tally
from dsir.pipeline.findings import load_leaks
from dsir.pipeline.sketch_blocks import BlockCopies
from dsir.runtime.executor import Executor, Progress, ordered
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath


def write_blend_logs(
    out: AnyPath,
    names: Sequence[str],
    checked: CheckedRows,
    contamination: Contamination,
    ledger: Ledger,
    executor: Executor,
) -> None:
    """Write the logs `names` to `out`, with a line for each row that the checks dropped."""
    entries = []
    for segment in checked.segments:
        if segment.leaks:
            entries.append(_DropsEntry(LEAKS_LOG, segment.key))
        entries += [_DropsEntry(COPIES_LOG, key) for key in segment.copies_keys]
    paths = sorted(checked.file_firsts, key=lambda path: checked.file_firsts[path])
    firsts = np.array([checked.file_firsts[path] for path in paths])
    task = _BlendLogTask(contamination, ledger, list(map(without_surrogates, paths)), firsts)
    pieces = ordered(executor.map(task.run, entries, "Listing drops", brief=True, unit="file"))
    drop_logs.write_log_pieces(out, names, pieces, {})


class _DropsEntry(NamedTuple):
    """A ledger entry with leaks or with copies, and the `name` of the log that they go to."""

    name: str
    key: str
    size: int = 1


@dataclass(frozen=True)
class _BlendLogTask:
    contamination: Contamination
    ledger: Ledger
    sources: Sequence[str]  # the paths of the files that have rows
    firsts: Integers  # the number in the pool of each one's first row

    def run(self, entry: _DropsEntry, _: Progress) -> tuple[str, bytes, Tally]:
        """Return the name of the entry's log, its lines, and its tally."""
        if entry.name == LEAKS_LOG:
            leaks = load_leaks(self.ledger, entry.key)
            numbers = leaks["number"]
            details = (drop_logs.leak_details(self.contamination, leaks, k) for k in range(len(leaks)))
        else:
            found = BlockCopies.load(self.ledger, entry.key)
            numbers = found.numbers
            details = (drop_logs.copy_details(*origin) for origin in self._origins(found.original_rows))
        drops: list[JsonObject] = [
            {"source": source, "row": row} | detail
            for (source, row), detail in zip(self._origins(numbers), details, strict=True)
        ]
        tally = Tally()
        tally.removed = len(drops)
        tally.removed_rows = drops[:ROWS_SHOWN]
        return entry.name, drop_logs.log_lines(drops), tally

    def _origins(self, numbers: Integers) -> list[tuple[str, int]]:
        """Return the path and the row in that file for each number in the pool."""
        files = np.searchsorted(self.firsts, numbers, "right") - 1
        rows = numbers - self.firsts[files]
        return [(self.sources[file], row) for file, row in zip(files.tolist(), rows.tolist(), strict=True)]
