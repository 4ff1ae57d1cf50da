"""The log of what --exclude matched: a line of JSON for each row of the pool."""

import json
import logging
from typing import Any

from dsir.filters.base import Exclusion
from dsir.pipeline.score import ScoredPool, ScoredShard
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Executor, Progress, ordered
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_log(path: AnyPath, pool: ScoredPool, exclusion: Exclusion, executor: Executor) -> None:
    count, first = 0, ""
    with atomic_write(path) as file:
        for matches in ordered(executor.map(_matches, pool.shards, "Listing matches", brief=True)):
            for match, owner in matches:
                entry = {"format_version": FORMAT_VERSION, **match, "shared_with": exclusion.origin(owner)}
                file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                count, first = count + 1, first or '{source}, row {row}: "{words}"'.format(**entry)
    if count:
        log.info("Rows that match --exclude: %d, all in %s. The first is %s", count, path, first)


def _matches(shard: ScoredShard, _: Progress) -> list[tuple[dict[str, Any], int]]:
    found = []
    for segment in shard.segments:
        matches, (spans, rows) = segment.matches(), segment.origins()
        for k, at in enumerate(matches["document"]):
            source, words = shard.shard.spans[spans[at]].file.path, " ".join(matches["words"][k].split())
            found.append(({"source": source, "row": int(rows[at]), "words": words}, int(matches["owner"][k])))
    return found
