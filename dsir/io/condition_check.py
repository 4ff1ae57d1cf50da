"""Refuse a condition that no row of the pool could meet, because of its field's name or its value's type.

One row that suits a condition clears it, so the check usually ends in the pool's first block. Only a whole
pass can tell a misspelt field of JSON from a rare one, so that pass begins with a warning.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dsir.errors import DsirError
from dsir.io.columns import FieldValues
from dsir.io.conditions import FLAG, ORDERS, Condition
from dsir.io.files import File
from dsir.io.formats import open_span
from dsir.io.matching import WRONG_TYPE, outcome
from dsir.io.records import Reader
from dsir.io.rows import RowBlock
from dsir.io.shards import Shard, Span, plan_shards
from dsir.io.sources import Source
from dsir.io.tables import OptionalField
from dsir.logs import Log
from dsir.runtime.executor import Executor, Progress, Threads, ordered

log = Log(__name__)

_FILES_TRIED_FIRST = 32
_HEAD_BYTES = 1 << 20
_ENOUGH_MISMATCHES = 100  # in the heads of those files, to refuse a condition without reading on
_QUIET_BYTES = 256 << 20  # a smaller pool is read through without a warning


@dataclass
class _Evidence:
    """What some rows show about one condition."""

    is_cleared: bool = False
    mismatches: int = 0  # values that certainly have the wrong type
    error: str = ""  # the message for the first value that does not suit the condition

    def add(self, later: "_Evidence") -> None:
        self.is_cleared |= later.is_cleared
        self.mismatches += later.mismatches
        self.error = self.error or later.error


def check_field(pool: Source, field: str, flag: str, executor: Executor) -> None:
    """Raise DsirError if no row of the pool has the `field` that `flag` names."""
    has_field = replace(Condition.parse("field != null"), field=field)
    check_conditions(replace(pool, reader=replace(pool.reader, where=(has_field,))), executor, flag)


def check_conditions(pool: Source, executor: Executor | None = None, flag: str = FLAG) -> None:
    """Raise DsirError if no row has a value of the right type in a field that the pool's conditions name.

    It does so even under --on-error skip. The `executor` reads the whole pool if its first rows do not tell.
    """
    reader = replace(pool.reader, where=())
    doubts = {condition: _Evidence() for condition in pool.reader.where}
    for file in pool.files[:: math.ceil(len(pool.files) / _FILES_TRIED_FIRST) or 1]:
        if doubts:
            _add(doubts, _search(reader, list(doubts), _HEAD_BYTES, Shard((Span(file),)), lambda _: None))
    for evidence in doubts.values():
        if evidence.mismatches >= _ENOUGH_MISMATCHES:
            raise DsirError(evidence.error)
    if not doubts:
        return
    if sum(file.size for file in pool.files) > _QUIET_BYTES:
        doubt = _error(pool.files, reader, *next(iter(doubts.items())), flag)
        log.warning("Reading on to check %s, as the first rows alone give this error: %s", flag, doubt)
    task = partial(_search, reader, list(doubts), math.inf)
    with nullcontext(executor) if executor else Threads(quiet=True) as runner:
        for found in ordered(runner.map(task, plan_shards(pool.files), f"Checking {flag}", brief=True)):
            _add(doubts, found)
            if not doubts:
                return
    raise _error(pool.files, reader, *next(iter(doubts.items())), flag)


def _add(doubts: dict[Condition, _Evidence], found: dict[Condition, _Evidence]) -> None:
    """Add what was found to `doubts`, and remove the conditions that it clears."""
    for condition in list(doubts):
        doubts[condition].add(found[condition])
        if doubts[condition].is_cleared:
            del doubts[condition]


def _search(
    reader: Reader, conditions: Sequence[Condition], max_bytes: float, shard: Shard, progress: Progress
) -> dict[Condition, _Evidence]:
    """Read up to `max_bytes` of each of a shard's spans, or until all the conditions are cleared."""
    found = {condition: _Evidence() for condition in conditions}
    keep = [OptionalField(condition.field) for condition in conditions]
    for span in shard.spans:
        wanted = [condition for condition in conditions if not found[condition].is_cleared]
        if not wanted:
            break
        size = 0
        with open_span(span, reader, progress, keep, verify=False) as cursor:
            for rows in cursor.rows():
                for condition in list(wanted) if len(rows.batch) else ():
                    values = rows.fields.values(condition.field)
                    _weigh(found[condition], condition, values, rows)
                    if found[condition].is_cleared or values.absent_from_file:
                        wanted.remove(condition)
                size += int(rows.sizes.sum())
                if not wanted or size >= max_bytes:
                    break
    return found


def _weigh(evidence: _Evidence, condition: Condition, values: FieldValues, rows: RowBlock) -> None:
    """Add what a block's `values` show about a condition to `evidence`."""
    if not condition.values:  # any row that has the field will do, but an empty list may only lie on its path
        empty_lists = sum(value == [] for group, _, _ in values.distinct(~values.absent) for value in group)
        evidence.is_cleared = int((~values.absent).sum()) > empty_lists
        return
    for distinct, at, indices in values.distinct(~values.absent):
        counts = np.bincount(indices)
        for index, value in enumerate(distinct):
            suits = condition.suits(value)
            if suits:
                evidence.is_cleared = True
                return
            if suits is None:
                continue
            if condition.operator in ORDERS or outcome(condition, value) == WRONG_TYPE:
                evidence.mismatches += int(counts[index])
            if not evidence.error:
                problem, fix = condition.mismatch(value)
                evidence.error = f"{rows.where(int(at[np.argmax(indices == index)]))}: {problem}\n{fix}."


def _error(
    files: Sequence[File], reader: Reader, condition: Condition, evidence: _Evidence, flag: str
) -> DsirError:
    if evidence.error:
        return DsirError(evidence.error)
    for file in files:
        with open_span(Span(file), reader, keep=None, verify=False) as cursor:
            for rows in cursor.rows():
                if len(rows.batch):
                    return rows.no_such_field(condition.field, flag)
    return DsirError(f"The pool has no rows for {flag} to choose from. Check its path and {reader.flag}.")
