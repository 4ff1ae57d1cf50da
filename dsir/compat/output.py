"""Writing the chosen examples, as one numbered JSON Lines file for each strand."""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat.drawing import Mask
from dsir.compat.examples import Input, Strand, by_input, is_path, numbered_lines
from dsir.compat.numbered import aside, numbered, publish
from dsir.compat.workers import results
from dsir.errors import DsirError
from dsir.io.files import MARK
from dsir.runtime.atomic import atomic_write
from dsir.runtime.executor import Progress

_SUFFIX = ".jsonl"


@dataclass(frozen=True)
class _Wanted:
    """Of one dataset."""

    strands: Sequence[Strand]
    chosen: Mask

    @property
    def name(self) -> str:
        return self.strands[0].name

    @property
    def size(self) -> int:
        return self.strands[0].size


def check_out_dir(out: Path, datasets: Iterable[Any]) -> None:
    """Its numbered files will be replaced, so they must be an earlier selection and nothing else."""
    if out.exists() and not out.is_dir():
        raise DsirError(f"out_dir {out} is a file. Name a folder.")
    for path in chain.from_iterable(map(_paths_in, datasets)):
        if out.resolve() in (path.parent.resolve(), path.resolve().parent, path.resolve()):
            raise DsirError(
                f"out_dir {out} holds the input {path}, and inputs are never written to.\n"
                "Choose another out_dir; the weights are kept."
            )
    if others := [path for k, path in enumerate(numbered(out, _SUFFIX)) if path.stem != str(k)]:
        raise DsirError(
            f"out_dir {out} holds {others[0].name}, which is no part of a selection and would be lost.\n"
            "Move it, or choose another out_dir; the weights are kept."
        )


def _paths_in(dataset: Any, inside: bool = False) -> Iterator[Path]:
    """A load callback may take a pattern, or a list or a dictionary. Strings inside those may be texts."""
    if isinstance(dataset, list | tuple | Mapping):
        for item in dataset.values() if isinstance(dataset, Mapping) else dataset:
            yield from _paths_in(item, inside=True)
    elif is_path(dataset) and ((name := os.fspath(dataset)).endswith(_SUFFIX) or not inside):
        yield from map(Path, [name] if os.path.exists(name) else glob.iglob(name, recursive=True))


def write(strands: Sequence[Strand], masks: Sequence[Mask], out: Path, via: Path, num_proc: int) -> None:
    """Into a folder of their own in `via` first, so that a failure leaves `out` as it was."""
    wanted = [
        _Wanted(its, _interleaved([masks[strand.number] for strand in its])) for its in by_input(strands)
    ]
    elsewhere = via if via.resolve() != out.resolve() else None
    with ExitStack() as stack:
        near = stack.enter_context(aside(out))
        staged = stack.enter_context(aside(elsewhere)) if elsewhere else near
        list(results(partial(_copy, staged), wanted, "Writing", num_proc, bool(strands[0].input.lines_in)))
        for path in numbered(staged, _SUFFIX) if elsewhere else ():
            shutil.move(path, near)
        publish(near, out, _SUFFIX)
    if elsewhere:
        with suppress(OSError):  # it holds something else
            elsewhere.rmdir()


def _interleaved(masks: Sequence[Mask]) -> Mask:
    whole = np.zeros(sum(map(len, masks)), bool)
    for first, mask in enumerate(masks):
        whole[first :: len(masks)] = mask
    return whole


def _copy(folder: Path, wanted: _Wanted, progress: Progress) -> None:
    its, rows = wanted.strands[0].input, 0
    found = (
        (line for _, line in numbered_lines(its.lines_in, progress)) if its.lines_in else its.load(its.given)
    )
    chosen = map(int, np.flatnonzero(wanted.chosen))
    with ExitStack() as stack:
        files = [
            stack.enter_context(atomic_write(folder / f"{strand.number}{_SUFFIX}"))
            for strand in wanted.strands
        ]
        due = next(chosen, None)
        for rows, example in enumerate(found, 1):
            if rows - 1 == due:
                line = example.removeprefix(MARK).strip() if its.lines_in else _as_json(example, its, rows)
                files[(rows - 1) % len(files)].write(line + b"\n")
                due = next(chosen, None)
    if rows != len(wanted.chosen):
        raise DsirError(
            f"{its.name} has {rows:,} examples, but had {len(wanted.chosen):,} when they were weighed.\n"
            "Call compute_importance_weights() again. raw_load_dataset_fn must give the same ones each time."
        )


def _as_json(example: Any, its: Input, number: int) -> bytes:
    try:
        return json.dumps(example).encode()
    except (TypeError, ValueError) as error:
        raise DsirError(
            f"{its.name}, example {number}: JSON cannot hold it ({error}).\n"
            "Have raw_load_dataset_fn give plain values; the weights are kept."
        ) from None
