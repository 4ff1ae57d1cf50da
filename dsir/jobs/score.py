"""`dsir score`: every row's scores, as Parquet."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dsir.corpus.losses import Losses
from dsir.corpus.reader import Reader
from dsir.jobs.inputs import Fields, PathLike, Paths, Source, plain_os_errors
from dsir.jobs.passes.scoring import ScoredShard, score_pool
from dsir.jobs.passes.tables import part_name, row_table
from dsir.jobs.places import folder_places
from dsir.jobs.recipe import Stored
from dsir.jobs.screen import Screen
from dsir.runtime.executor import Threads, Tick, in_order
from dsir.runtime.folder import OutputFolder
from dsir.runtime.ledger import Ledger


@dataclass(frozen=True)
class ScoreResult:
    out: Path
    manifest: dict[str, Any]


@dataclass(frozen=True)
class _Part:
    shard: ScoredShard
    name: str

    @property
    def size(self) -> int:
        return self.shard.size


@plain_os_errors()
def score(
    pool: Paths,
    *,
    model: PathLike,
    out: PathLike,
    text_field: Fields = "text",
    on_error: str = "fail",
    workers: int | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ScoreResult:
    """Write every row's log-weights and sizes to `out`/scores. The keywords are `dsir score`'s options."""
    reader, threads = Reader.of(text_field, on_error), Threads(workers, quiet)
    stored, source = Stored.load(model), Source.find(pool, reader)
    path, work = folder_places(out, work_dir, [source, *stored.sources])
    settings = {"text_field": reader.setting, "on_error": on_error}
    run = {"command": "score", "settings": settings, "inputs": {"pool": source.identity, **stored.inputs}}
    with OutputFolder(path, work, run, overwrite) as folder, threads:
        manifest = folder.finished()
        if manifest is None:
            scored = score_pool(source, stored.loaded, Screen(stored.rule.chunk), Ledger(work), threads)
            names = [f"scores/{part_name(k, len(scored.shards))}.parquet" for k in range(len(scored.shards))]
            folder.begin(names)
            parts = [_Part(shard, name) for shard, name in zip(scored.shards, names, strict=True)]
            in_order(
                threads.map(partial(_export, path, stored.rule.temperature), parts, "Writing", brief=True)
            )
            targets = [{"name": target.name, "share": target.share} for target in stored.loaded.targets]
            manifest = folder.finish(**scored.facts(), targets=targets)
    Losses.in_manifest(manifest).warn("the pool")
    return ScoreResult(path, manifest)


def _export(out: Path, temperature: float, part: _Part, tick: Tick) -> None:
    with row_table(out / part.name, [span.file.path for span in part.shard.shard.spans]) as add:
        for segment in part.shard.segments:
            scores = segment.scores()
            several = len(scores.log_weights) > 1
            each = enumerate(scores.log_weights / temperature)
            columns = segment.stretches() | {
                f"log_weight_{k}" if several else "log_weight": w for k, w in each
            }
            add(*segment.origins(), {**columns, "tokens": scores.tokens, "bytes": scores.bytes})
            tick(0)
