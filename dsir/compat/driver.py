"""The work behind a selector's methods: filling its cache and resampling from it.

A selector is an instance of `DSIR`. The work is kept out of that class so that a user's subclass is free to
give its own attributes any name.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from dsir.compat import freshness, output, weighing
from dsir.compat.cache import Array, Cache, Stamp
from dsir.compat.drawing import Mask, draw, target_quotas
from dsir.compat.examples import InputDataset, LoadFn, ParseFn, VirtualShard, is_path, virtual_shards
from dsir.errors import DsirError, UsageError
from dsir.runtime.ledger import digest
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

C = TypeVar("C", bound=type)

_BUILTIN_METHODS: list[object] = []


def register_builtin(cls: C) -> C:
    """Note a class's methods, to tell them from any that a subclass, an instance or a patch puts in."""
    _BUILTIN_METHODS.extend(vars(cls).values())
    return cls


def is_builtin(*methods: Callable[..., Any]) -> bool:
    """Return whether all the methods are dsir's own, and none is the user's."""
    functions = [getattr(method, "__func__", method) for method in methods]
    return all(any(function is builtin for builtin in _BUILTIN_METHODS) for function in functions)


class Selector(Protocol):
    """What a driver uses of a `DSIR`."""

    raw_datasets: Sequence[Any]
    target_datasets: Sequence[Any]
    raw_load_dataset_fn: LoadFn
    raw_parse_example_fn: ParseFn | None
    num_proc: int
    separate_targets: bool
    target_proportions: Floats | None
    log_importance_weights_dir: Path
    perexample_metadata_dir: Path

    def featurizer(self, text: str) -> Array: ...
    def importance_estimator(self, features: Array) -> float | Array: ...
    def get_perexample_metadata(self, ex: Any, features: Array) -> Any: ...
    def perexample_metadata_filter(self, concat_metadata: Array) -> Mask: ...
    def compute_importance_weights(self) -> None: ...


class Driver:
    """Made anew for each call, since a script may change any of the selector's attributes between calls."""

    def __init__(self, selector: Selector) -> None:
        self.selector = selector

    @property
    def cache(self) -> Cache:
        selector = self.selector
        return Cache(Path(selector.log_importance_weights_dir), Path(selector.perexample_metadata_dir))

    def raw_datasets(self) -> list[InputDataset]:
        selector = self.selector
        return InputDataset.list_of(
            selector.raw_datasets, "raw", selector.raw_load_dataset_fn, selector.raw_parse_example_fn
        )

    def compute_weights(self) -> None:
        """Replace the cache's contents with every raw example's weights, and stamp it."""
        shards = virtual_shards(self.raw_datasets(), self.selector.num_proc)
        cache = self.cache
        with cache.lock:
            with cache.refilling() as staged:
                self.weigh_all(shards, staged)
            cache.write_stamp(freshness.with_probe(cache, self.stamp(shards), self.weigh, shards))

    def resample(self, out_dir: Path, scratch_dir: Path, count: int, top_k: bool) -> None:
        """Draw `count` examples by the cached weights, and write them to `out_dir` through `scratch_dir`."""
        selector = self.selector
        shards = virtual_shards(self.raw_datasets(), selector.num_proc)
        output.check_out_dir(out_dir, [*selector.raw_datasets, *selector.target_datasets])
        with self.cache.lock:
            self._recompute_if_stale(shards)
            sizes = [len(self.cache.read(shard.number)[0]) for shard in shards]
            total = sum(sizes)
            if count > total:
                raise UsageError(f"num_to_sample is {count:,}, but there are only {total:,} raw examples.")
            quotas = target_quotas(count, self.proportions())
            nonempty = np.flatnonzero(sizes).tolist()
            read_weights = partial(self._read_weights, nonempty, len(quotas))
            chosen = draw(read_weights, self._eligible(nonempty, total), quotas, top_k)
        output.write(shards, np.split(chosen, np.cumsum(sizes)[:-1]), out_dir, scratch_dir, selector.num_proc)

    def weigh(self, example: Any, text: Any) -> tuple[Any, ...]:
        """Return an example's log-weight, followed by its metadata if the selector defines any."""
        features = self.selector.featurizer(text)
        weight = self.selector.importance_estimator(features)
        try:
            return weight, self.selector.get_perexample_metadata(example, features)
        except NotImplementedError:
            return (weight,)

    def weigh_all(self, shards: Sequence[VirtualShard], out: Cache) -> None:
        weighing.by_example(self.weigh, shards, out, self.selector.num_proc)

    def stamp(self, shards: Sequence[VirtualShard]) -> Stamp:
        """Return the stamp, without a probe, of the weights that the selector would compute as it stands."""
        selector = self.selector
        targets = [
            [os.path.realpath(name), os.path.getmtime(name)] if os.path.isfile(name) else str(name)
            for name in filter(is_path, selector.target_datasets)
        ]
        return Stamp(
            pool=digest([[shard.dataset.identity, shard.step] for shard in shards]),
            settings=digest(type(selector).__qualname__, targets, bool(selector.separate_targets)),
        )

    def proportions(self) -> list[float]:
        """Return each target's share of the selection."""
        if not self.selector.separate_targets:
            return [1.0]
        if self.selector.target_proportions is None:
            raise UsageError("With separate_targets, give target_proportions or fit the estimator.")
        return list(map(float, self.selector.target_proportions))

    def apply_filter(self, metadata: Iterator[Array]) -> Mask:
        """Return which examples pass the selector's filter, given each shard's metadata."""
        return np.asarray(self.selector.perexample_metadata_filter(np.concatenate(list(metadata))), bool)

    def to_model(self) -> SelectionModel | None:
        """Return the estimator as a dsir model, or None if no model can express it."""
        return None

    def attributes_from_model(self, model: SelectionModel, path: AnyPath) -> dict[str, Any]:
        """Return the selector's attributes for a model that `dsir fit` wrote at `path`."""
        raise DsirError(f"{path} is a model of `dsir fit`, which only HashedNgramDSIR can load.")

    @freshness.random_state_restored()
    def _recompute_if_stale(self, shards: Sequence[VirtualShard]) -> None:
        cache = self.cache
        if not cache.has_weights():
            raise DsirError(f"There are no weights in {cache.weights}. Call compute_importance_weights().")
        if not (is_builtin(self.selector.compute_importance_weights) or cache.unchanged_since_stamp()):
            return  # The user's code fills the cache itself.
        reason = freshness.why_stale(cache, self.stamp(shards), self.weigh, shards)
        if reason:
            log.warning("The weights in %s are stale, and are computed again: %s.", cache.weights, reason)
            self.selector.compute_importance_weights()

    def _read_weights(self, shard_numbers: Sequence[int], targets: int) -> Iterator[Floats]:
        for number in shard_numbers:
            weights = self.cache.read(number)[0]
            if weights.size != len(weights) * targets:
                raise DsirError(
                    f"Each example has {weights[0].size} weights, where {targets} are wanted: one, or with "
                    "separate_targets one for each of target_proportions."
                )
            yield weights.reshape(-1, targets)

    def _eligible(self, shard_numbers: Sequence[int], total: int) -> Mask:
        eligible = np.ones(total, bool)
        if len(self.cache.read(shard_numbers[0])) > 1:
            mapped = (metadata for number in shard_numbers for metadata in self.cache.read(number)[1:])
            with suppress(NotImplementedError):
                # The arrays are copied, since a process may map only so many files.
                eligible = self.apply_filter(map(np.array, mapped))
        if eligible.shape != (total,):
            raise DsirError(f"perexample_metadata_filter must give {total:,} booleans, not {eligible.shape}.")
        return eligible
