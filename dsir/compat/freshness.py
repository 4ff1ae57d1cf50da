"""Whether the weights in a cache are those that a selector would compute as it stands.

Files and dsir's own estimator are compared by digest. The user's code is compared by a probe: its results on
the first few examples of a few datasets.
"""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from dsir.compat.cache import Array, Cache, Stamp
from dsir.compat.examples import VirtualShard, by_dataset
from dsir.compat.weighing import WeighFn, to_columns
from dsir.errors import DsirError

log = logging.getLogger(__name__)

_PROBE_DATASETS = 4
_PROBE_ROWS = 8
_TOLERANCE = 1e-4  # A model on a GPU does not repeat its last digits.


@contextmanager
def random_state_restored() -> Iterator[None]:
    """Undo any seeding or drawing by callbacks, in calls that the script did not ask for."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def with_probe(cache: Cache, stamp: Stamp, weigh: WeighFn, shards: Sequence[VirtualShard]) -> Stamp:
    """Add a probe from the newly filled cache to its stamp, unless `weigh` does not reproduce the probe."""
    columns = (column for shard in _probed_shards(shards) for column in cache.read(shard.number))
    probe = [np.array(column[:_PROBE_ROWS]) for column in columns if len(column)]
    return replace(stamp, probe=probe) if stamp.builtin or _is_repeatable(probe, weigh, shards) else stamp


def why_stale(cache: Cache, current: Stamp, weigh: WeighFn, shards: Sequence[VirtualShard]) -> str | None:
    """Return why the cached weights must be computed again, or None if they suit the `current` stamp.

    Raises an error if they are stale and the selector cannot compute others, or if dsir did not write them.
    """
    stored = cache.read_stamp()
    if stored is None:
        raise DsirError(
            f"dsir did not write or did not finish the weights in {cache.weights}, so they may be stale.\n"
            "Call compute_importance_weights(). To use weights of your own, write them in an override of it."
        )
    reason = None
    if stored.pool != current.pool:
        reason = "the raw datasets or num_proc have changed"
    elif current.estimator and stored.estimator != current.estimator:
        reason = "they are from another fit"
    if current.builtin:
        return reason or (None if stored.builtin else "they are from other callbacks or methods")
    stamps_agree = not reason and (current.estimator or stored.settings == current.settings)
    if stamps_agree and not stored.probe:
        return None
    try:
        probe = _compute_probe(weigh, shards)
    except Exception as error:  # A user's estimator that is not fitted may raise anything.
        if not stamps_agree:
            raise DsirError(
                f"The weights in {cache.weights} are stale: {reason or 'the targets or settings differ'}.\n"
                "Call fit_importance_estimator() and compute_importance_weights()."
            ) from error
        log.warning(
            f"The weights in {cache.weights} are for the same files and settings, and are used unchecked, "
            f"since this object cannot weigh an example: {error}"
        )
        return None
    if reason is None and not _probes_agree(probe, stored.probe):
        return "the estimator or the callbacks now weigh the same examples differently"
    return reason


def _probed_shards(shards: Sequence[VirtualShard]) -> list[VirtualShard]:
    first_shards = [group[0] for group in by_dataset(shards)]
    return first_shards[:: math.ceil(len(first_shards) / _PROBE_DATASETS)]


def _compute_probe(weigh: WeighFn, shards: Sequence[VirtualShard]) -> list[Array]:
    first_results = (islice(shard.map(weigh), _PROBE_ROWS) for shard in _probed_shards(shards))
    return [column for results in first_results for column in to_columns(results)]


@random_state_restored()
def _is_repeatable(probe: Sequence[Array], weigh: WeighFn, shards: Sequence[VirtualShard]) -> bool:
    """Code that is random, or remembers what it saw, cannot be checked by a probe.

    The code is run twice, since the first run may be the first time that this process sees the examples.
    """
    with suppress(Exception):
        return all(_probes_agree(probe, _compute_probe(weigh, shards)) for _ in range(2))
    return False


def _probes_agree(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return [a.shape for a in first] == [b.shape for b in second] and all(
        np.allclose(a, b, _TOLERANCE, equal_nan=True)
        if a.dtype.kind == b.dtype.kind == "f"
        else np.array_equal(a, b)
        for a, b in zip(first, second, strict=True)
    )
