"""Whether the weights in a cache are those that an object would compute now."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from dsir.compat.cache import Array, Cache, Stamp
from dsir.compat.examples import Strand, by_input
from dsir.compat.weighing import Weigh, columns_of
from dsir.errors import DsirError

log = logging.getLogger(__name__)

_STRANDS, _ROWS = 4, 8
_TOLERANCE = 1e-4  # a model on a GPU does not repeat its last digits


@contextmanager
def seeds_kept() -> Iterator[None]:
    """For calls that the script did not ask for, of callbacks that may seed or draw."""
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


def with_probe(cache: Cache, stamp: Stamp, weigh: Weigh, strands: Sequence[Strand]) -> Stamp:
    """For a cache that has just been filled."""
    cached = _cached_probe(cache, strands)
    return replace(stamp, probe=cached) if stamp.stock or _repeats(cached, weigh, strands) else stamp


def why_stale(cache: Cache, now: Stamp, weigh: Weigh, strands: Sequence[Strand]) -> str | None:
    """Raises if they are stale and the object cannot compute others, or if they may be someone's own work."""
    if (then := cache.stamped()) is None:
        raise DsirError(
            f"dsir did not write or did not finish the weights in {cache.weights}, so they may be stale.\n"
            "Call compute_importance_weights(). To use weights of your own, write them in an override of it."
        )
    if then.pool != now.pool:
        why = "the raw datasets or num_proc have changed"
    elif now.estimator and then.estimator != now.estimator:
        why = "they are from another fit"
    else:
        why = None
    if now.stock:
        return why or (None if then.stock else "they are from other callbacks or methods")
    same_fit = bool(now.estimator) or then.recipe == now.recipe
    if same_fit and not (why or then.probe):
        return None
    try:
        found = _fresh_probe(weigh, strands)
    except Exception as error:  # a script's estimator that is not fitted may raise anything
        if why or not same_fit:
            raise DsirError(
                f"The weights in {cache.weights} are stale: {why or 'the targets or settings differ'}.\n"
                "Call fit_importance_estimator() and compute_importance_weights()."
            ) from error
        log.warning(
            f"The weights in {cache.weights} are for the same files and settings, and are used unchecked, "
            f"since this object cannot weigh an example: {error}"
        )
        return None
    if why is None and not _agree(found, then.probe):
        return "the estimator or the callbacks now weigh the same examples differently"
    return why


def _cached_probe(cache: Cache, strands: Sequence[Strand]) -> list[Array]:
    return [
        np.array(column[:_ROWS])
        for its in _probed(strands)
        for column in cache.get(its.number)
        if len(column)
    ]


def _fresh_probe(weigh: Weigh, strands: Sequence[Strand]) -> list[Array]:
    return [column for its in _probed(strands) for column in columns_of(islice(its.map(weigh), _ROWS))]


@seeds_kept()
def _repeats(cached: Sequence[Array], weigh: Weigh, strands: Sequence[Strand]) -> bool:
    """Code that is random, or remembers what it saw, cannot be checked by a probe.

    It is tried twice, since the first may be all that this process has seen.
    """
    with suppress(Exception):
        return all(_agree(cached, _fresh_probe(weigh, strands)) for _ in range(2))
    return False


def _probed(strands: Sequence[Strand]) -> list[Strand]:
    firsts = [its[0] for its in by_input(strands)]
    return firsts[:: -(-len(firsts) // _STRANDS)]


def _agree(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    return [its.shape for its in ours] == [its.shape for its in theirs] and all(
        np.allclose(a, b, _TOLERANCE, equal_nan=True)
        if a.dtype.kind == b.dtype.kind == "f"
        else np.array_equal(a, b)
        for a, b in zip(ours, theirs, strict=True)
    )
