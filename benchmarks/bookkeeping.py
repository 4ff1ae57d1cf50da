"""What the driver does for a pool too large to store here: the cut-off, and the plan. Needs Linux.

    python benchmarks/bookkeeping.py [--scores 1B] [--shards 100K]

The scores are simulated, and go through the passes that `dsir select` uses. Each cut-off is then checked by
counting, without histograms. The shards are sparse files, which are never read.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import in_another_process

from dsir.commands.run import writable_path
from dsir.io import shards
from dsir.io.files import File
from dsir.io.reading import SEGMENT_ROWS
from dsir.io.records import Reader
from dsir.io.sources import Source
from dsir.options import amount_of
from dsir.pipeline.candidates import Draw
from dsir.pipeline.cutoff_search import CutoffSearch
from dsir.pipeline.scored import ScoredPool
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import Ledger
from dsir.runtime.output_folder import OutputFolder
from dsir.sampling import gumbel

LEVELS = 1_000
EMPTY_ENTRY = {
    "documents": 0,
    "tokens": 0,
    "bytes": 0,
    "row_counts": [],
    "arrays": [],
    "skipped": {},
    "last_digest": 0,
}


@dataclass(frozen=True)
class Simulated:
    """Stands in for the ledger. Scores have few distinct values, so that without noise millions tie."""

    def arrays(self, key, *names):
        number, rows = json.loads(key)
        draws = np.random.default_rng(number).integers(0, LEVELS, (2, rows), np.uint32)
        columns = {"scores": draws[:1] / 64 - 8, "digests": number * SEGMENT_ROWS + np.arange(rows)}
        return [columns.get(name, draws[1] + 1) for name in names]


def simulated_pool(scores):
    pool, shard = ScoredPool(), shards.Shard((shards.Span(File("", "", "", 1, 0)),))
    for number, first in enumerate(range(0, scores, SEGMENT_ROWS)):
        rows = min(SEGMENT_ROWS, scores - first)
        entry = EMPTY_ENTRY | {"documents": rows}
        pool.add(shard, [0], Simulated(), [(entry, json.dumps([number, rows]))])
    return pool


def cutoff(scores, top_k):
    pool, draw, budget = simulated_pool(scores), Draw("tokens", top_k=top_k), scores * LEVELS // 20 + 7
    start = time.process_time()
    with tempfile.TemporaryDirectory() as work, Threads(2, quiet=True) as threads:
        found = CutoffSearch(pool, draw, "simulated", Ledger(Path(work)), threads).cutoff(
            [], np.array([budget])
        )
    seconds, memory = time.process_time() - start, peak()

    def extremes(shard):
        """The tokens taken; the last row that is, and the first that is not, with its tokens."""
        scores = shard.segments[0].scores()
        keys = scores.scores[0] + (0 if top_k else gumbel(scores.digests, draw.seed, 0))
        taken = found.takes(keys, scores.numbers)
        worst, best = keys[taken].min(initial=np.inf), keys[~taken].max(initial=-np.inf)
        last, first = scores.numbers[taken & (keys == worst)], np.flatnonzero(~taken & (keys == best))
        after = [(-best, scores.numbers[row], scores.tokens[row]) for row in first[:1]]
        return (
            scores.tokens[taken].sum(),
            (-worst, last.max(initial=0)),
            after,
            (keys == found.key).sum(),
        )

    with Threads(2) as threads:
        sums, lasts, firsts, ties = zip(*threads.call_each(extremes, pool.shards), strict=True)
    first = min(row for rows in firsts for row in rows)
    if not (max(lasts) < first[:2] and found.size == sum(sums) <= budget < sum(sums) + first[2]):
        raise AssertionError("the cut-off is wrong")
    draw_name = f"--top-k, with {sum(ties):,} rows tied at it" if top_k else "a draw"
    return f"The cut-off of {draw_name}, exact on {scores:,} scores", seconds, memory


def plan(count):
    """From the pool's name to the first task, and then from the tasks' results to the manifest."""
    with tempfile.TemporaryDirectory() as name:
        for k in range(count):
            path = Path(name, "pool", f"{k // 1000:03d}", f"{k:06d}.jsonl.zst")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, 1 << 28)
        start = time.process_time()
        source = Source.find(Path(name, "pool"), Reader())
        out = writable_path("--out", Path(name, "out"), source)
        work = out / ".work"
        ledger = Ledger(work)
        run = {"command": "select", "settings": {}, "inputs": {"pool": source.identity}}
        with OutputFolder(out, work, run, False) as folder:
            planned, pool = shards.plan_shards(source.files), ScoredPool()
            seconds = time.process_time() - start
            for k, shard in enumerate(planned):
                entry = EMPTY_ENTRY | {"documents": 1, "row_counts": [(0, 1)]}
                pool.add(shard, [k], ledger, [(entry, f"{k:024d}{segment:08d}") for segment in range(4)])
            folder.finish(**pool.for_manifest())
    return f"Planning {len(planned):,} shards (memory: with four segments of scores each)", seconds, peak()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scores", default="1B")
    parser.add_argument("--shards", default="100K")
    options = parser.parse_args()
    scores, count = (int(amount_of("docs", given, "--docs")) for given in (options.scores, options.shards))
    print("Two workers\n\n| Work | CPU seconds | Peak memory, MB |\n|---|--:|--:|")
    for work in ((plan, count // 100), (plan, count), (cutoff, scores, False), (cutoff, scores, True)):
        name, seconds, memory = in_another_process(*work)
        print(f"| {name} | {seconds:.1f} | {memory / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
