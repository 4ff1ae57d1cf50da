"""Writing the chosen examples, as one numbered JSON Lines file for each virtual shard."""

import glob
import json
import os
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat import workers
from dsir.compat.drawing import Mask
from dsir.compat.examples import VirtualShard, by_dataset, is_path, numbered_lines
from dsir.compat.numbered import numbered_files, publish, staging_folder
from dsir.errors import DsirError
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Progress

_SUFFIX = ".jsonl"


@dataclass(frozen=True)
class _DatasetSelection:
    name: str
    size: int  # in bytes, for the progress bar
    shards: Sequence[VirtualShard]
    chosen: Mask  # over all the dataset's examples, in order


def check_out_dir(out_dir: Path, sources: Iterable[Any]) -> None:
    """Refuse a folder that holds one of the datasets, or numbered files that are no earlier selection."""
    if out_dir.exists() and not out_dir.is_dir():
        raise DsirError(f"out_dir {out_dir} is a file. Name a folder.")
    for path in chain.from_iterable(map(_paths_in, sources)):
        if out_dir.resolve() in (path.parent.resolve(), path.resolve().parent, path.resolve()):
            raise DsirError(
                f"out_dir {out_dir} holds the input {path}, and inputs are never written to.\n"
                "Choose another out_dir; the weights are kept."
            )
    for number, path in enumerate(numbered_files(out_dir, _SUFFIX)):
        if path.stem != str(number):
            raise DsirError(
                f"out_dir {out_dir} holds {path.name}, which is no part of a selection and would be lost.\n"
                "Move it, or choose another out_dir; the weights are kept."
            )


def _paths_in(source: Any, nested: bool = False) -> Iterator[Path]:
    """A load callback may take a pattern, or a list or a dictionary. Strings inside those may be texts."""
    if isinstance(source, list | tuple | Mapping):
        for item in source.values() if isinstance(source, Mapping) else source:
            yield from _paths_in(item, nested=True)
    elif is_path(source):
        name = os.fspath(source)
        if name.endswith(_SUFFIX) or not nested:
            yield from map(Path, [name] if os.path.exists(name) else glob.iglob(name, recursive=True))


def write(
    shards: Sequence[VirtualShard], masks: Sequence[Mask], out_dir: Path, scratch_dir: Path, num_proc: int
) -> None:
    """Write the examples that each shard's mask chooses. A failure leaves `out_dir` as it was.

    The files are first written in a temporary folder inside `scratch_dir`, which may be `out_dir` itself.
    """
    selections = [_selection(group, masks) for group in by_dataset(shards)]
    in_threads = bool(shards[0].dataset.file_dsir_loads)
    separate_scratch = scratch_dir.resolve() != out_dir.resolve()
    with ExitStack() as stack:
        staged = stack.enter_context(staging_folder(out_dir))
        scratch = stack.enter_context(staging_folder(scratch_dir)) if separate_scratch else staged
        list(workers.map_items(partial(_write_dataset, scratch), selections, "Writing", num_proc, in_threads))
        if separate_scratch:
            for path in numbered_files(scratch, _SUFFIX):
                shutil.move(path, staged)
        publish(staged, out_dir, _SUFFIX)
    if separate_scratch:
        with suppress(OSError):  # It holds other files.
            scratch_dir.rmdir()


def _selection(shards: Sequence[VirtualShard], masks: Sequence[Mask]) -> _DatasetSelection:
    """Interleave the masks of one dataset's shards."""
    chosen = np.zeros(sum(len(masks[shard.number]) for shard in shards), bool)
    for shard in shards:
        chosen[shard.first :: shard.step] = masks[shard.number]
    return _DatasetSelection(shards[0].name, shards[0].size, shards, chosen)


def _write_dataset(folder: Path, selection: _DatasetSelection, progress: Progress) -> None:
    dataset = selection.shards[0].dataset
    file = dataset.file_dsir_loads
    examples = (line for _, line in numbered_lines(file, progress)) if file else dataset.load(dataset.source)
    paths = [folder / f"{shard.number}{_SUFFIX}" for shard in selection.shards]
    chosen_rows = map(int, np.flatnonzero(selection.chosen))
    next_chosen = next(chosen_rows, None)
    row = 0
    with ExitStack() as stack:
        outputs = [stack.enter_context(atomic_write(path)) for path in paths]
        for example in examples:
            if row == next_chosen:
                line = (
                    example.removeprefix(BOM_UTF8).strip() if file else _to_json(example, dataset.name, row)
                )
                outputs[row % len(outputs)].write(line + b"\n")
                next_chosen = next(chosen_rows, None)
            row += 1
    if row != len(selection.chosen):
        raise DsirError(
            f"{dataset.name} has {row:,} examples, but had {len(selection.chosen):,} when they were "
            "weighed.\n"
            "Call compute_importance_weights() again. raw_load_dataset_fn must give the same ones each time."
        )


def _to_json(example: Any, dataset_name: str, row: int) -> bytes:
    try:
        return json.dumps(example).encode()
    except (TypeError, ValueError) as error:
        raise DsirError(
            f"{dataset_name}, example {row + 1}: JSON cannot hold it ({error}).\n"
            "Have raw_load_dataset_fn give plain values; the weights are kept."
        ) from None
