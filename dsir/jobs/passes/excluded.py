"""The log of what --exclude matched: a line of JSON for each row of the pool."""

import json
import logging
from pathlib import Path

from dsir.jobs.passes.scoring import ScoredPool
from dsir.jobs.screen import Exclusion
from dsir.runtime.files import atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_log(path: Path, pool: ScoredPool, exclusion: Exclusion) -> None:
    count, first = 0, ""
    with atomic(path) as file:
        for shard, segment in ((each.shard, part) for each in pool.shards for part in each.segments):
            matches, (spans, rows) = segment.matches(), segment.origins()
            for k, at in enumerate(matches["document"]):
                entry = {
                    "format_version": FORMAT_VERSION,
                    "source": shard.spans[spans[at]].file.path,
                    "row": int(rows[at]),
                    "words": " ".join(matches["words"][k].split()),
                    "shared_with": exclusion.origin(int(matches["owner"][k])),
                }
                file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                count, first = count + 1, first or '{source}, row {row}: "{words}"'.format(**entry)
    if count:
        log.info("Rows that match --exclude: %d, all in %s. The first is %s", count, path, first)
