"""The examples that a blend keeps out: those of --exclude, and those of the target of `dsir mix`.

`dsir mix` stores its target's index beside weights.json. The file has hashes, and no text.
"""

import json
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from dsir.errors import DsirError, check_format_version
from dsir.filters.contamination import CONTAMINATED, EXCLUDED, Contamination
from dsir.filters.examples import ExampleIndex
from dsir.filters.indexing import read_examples
from dsir.filters.rarity import PoolCounts
from dsir.io.sources import Source
from dsir.pipeline.config import FilterConfig
from dsir.runtime.executor import Executor
from dsir.sampling import RowSample
from dsir.stores.url import AnyPath

FORMAT_VERSION = 1
EXAMPLES_FILE = "examples.npz"


def index_targets(targets: Sequence[Source], pool_pieces: RowSample, executor: Executor) -> ExampleIndex:
    """Index the examples of a mixture's targets. `pool_pieces` is from `DomainCounts.pieces`."""
    (index,) = read_examples(targets, CONTAMINATED, _pool_counts(pool_pieces), executor)
    return index


def blend_contamination(
    filters: FilterConfig, of_targets: ExampleIndex | None, pool_pieces: RowSample, executor: Executor
) -> Contamination:
    """Return the examples that drop a blend's rows. `pool_pieces` is needed only with --exclude."""
    indexes = [] if of_targets is None else [of_targets]
    if filters.exclude:
        indexes += read_examples(filters.exclude, EXCLUDED, _pool_counts(pool_pieces), executor)
    return Contamination(tuple(indexes), filters.decontaminate).only_dropping()


def write_examples(index: ExampleIndex, file: BinaryIO) -> None:
    """Write the index of a mixture's targets to an open file."""
    header, arrays = index.stored()
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "header": json.dumps(header), **arrays}
    np.savez(file, **stored)


def load_examples(path: AnyPath) -> ExampleIndex:
    """Read the file that `write_examples` wrote."""
    if not path.is_file():
        raise DsirError(
            f"{path} is missing. `dsir mix --target` writes it, to keep the target's examples out of a blend."
            "\nPut it beside the weights, or add --no-decontaminate."
        )
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_format_version(path, int(stored["format_version"]), FORMAT_VERSION)
            return ExampleIndex.from_stored(json.loads(str(stored["header"])), stored)
    except (EOFError, IndexError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DsirError(f"{path} is damaged. `dsir mix --target` writes it.") from error


def _pool_counts(pieces: RowSample) -> PoolCounts:
    return PoolCounts.of(pieces.texts, pieces["key"]) if len(pieces) else PoolCounts.unknown()
