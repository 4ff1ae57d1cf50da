"""What a script's object does with its cache. Being here, it leaves subclasses free to use any name."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dsir.compat import freshness, output, weighing
from dsir.compat.cache import Array, Cache, Folders, Stamp
from dsir.compat.drawing import Mask, draw, quotas_of
from dsir.compat.examples import Input, Strand, is_path, strands_of
from dsir.errors import DsirError, UsageError
from dsir.runtime.ledger import digest
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Floats
from dsir.stores.url import AnyPath

if TYPE_CHECKING:
    from dsir.compat.base import DSIR

log = logging.getLogger(__name__)

C = TypeVar("C", bound=type)

_STOCK: list[object] = []


def stock(cls: C) -> C:
    """Note a class's methods, to tell them from any that a subclass, an instance or a patch puts in."""
    _STOCK.extend(vars(cls).values())
    return cls


def is_stock(*methods: Callable[..., Any]) -> bool:
    return all(any(getattr(method, "__func__", method) is its for its in _STOCK) for method in methods)


class Driver:
    """Made for each call, since a script may change any attribute between two."""

    def __init__(self, script: "DSIR") -> None:
        self.script = script

    @property
    def cache(self) -> Cache:
        return Cache(Path(self.script.log_importance_weights_dir), Path(self.script.perexample_metadata_dir))

    def raw(self) -> list[Input]:
        script = self.script
        return Input.each(script.raw_datasets, "raw", script.raw_load_dataset_fn, script.raw_parse_example_fn)

    def compute(self) -> None:
        strands, cache = strands_of(self.raw(), self.script.num_proc), self.cache
        with cache.lock:
            with cache.refilling() as out:
                self.weigh_all(strands, out)
            cache.stamp(freshness.with_probe(cache, self.stamp(strands), self.weigh, strands))

    def resample(self, out: Path, via: Path, count: int, top_k: bool) -> None:
        script, cache = self.script, self.cache
        strands = strands_of(self.raw(), script.num_proc)
        output.check_out_dir(out, [*script.raw_datasets, *script.target_datasets])
        with cache.lock:
            self._refresh(strands)
            sizes = [len(cache.get(its.number)[0]) for its in strands]
            if count > (total := sum(sizes)):
                raise UsageError(f"num_to_sample is {count:,}, but there are only {total:,} raw examples.")
            quotas, filled = quotas_of(count, self.proportions()), np.flatnonzero(sizes).tolist()
            chosen = draw(
                partial(self._weights, filled, len(quotas)), self._eligible(filled, total), quotas, top_k
            )
        output.write(strands, np.split(chosen, np.cumsum(sizes)[:-1]), out, via, script.num_proc)

    def weigh(self, example: Any, text: Any) -> tuple[Any, ...]:
        features = self.script.featurizer(text)
        weight = self.script.importance_estimator(features)
        try:
            return weight, self.script.get_perexample_metadata(example, features)
        except NotImplementedError:
            return (weight,)

    def weigh_all(self, strands: Sequence[Strand], out: Folders) -> None:
        weighing.by_example(self.weigh, strands, out, self.script.num_proc)

    def stamp(self, strands: Sequence[Strand]) -> Stamp:
        targets = [
            [os.path.realpath(name), os.path.getmtime(name)] if os.path.isfile(name) else str(name)
            for name in filter(is_path, self.script.target_datasets)
        ]
        recipe = digest(type(self.script).__qualname__, targets, bool(self.script.separate_targets))
        return Stamp(digest([[its.input.identity, its.step] for its in strands]), "", recipe, False, ())

    def proportions(self) -> list[float]:
        if not self.script.separate_targets:
            return [1.0]
        if self.script.target_proportions is None:
            raise UsageError("With separate_targets, give target_proportions or fit the estimator.")
        return list(map(float, self.script.target_proportions))

    def filtered(self, metadata: Iterator[Array]) -> Mask:
        return np.asarray(self.script.perexample_metadata_filter(np.concatenate(list(metadata))), bool)

    def model(self) -> SelectionModel | None:
        """The estimator in dsir's terms, if it has any for it."""
        return None

    def attributes_of(self, model: SelectionModel, path: AnyPath) -> dict[str, Any]:
        raise DsirError(f"{path} is a model of `dsir fit`, which only HashedNgramDSIR can load.")

    @freshness.seeds_kept()
    def _refresh(self, strands: Sequence[Strand]) -> None:
        cache, compute = self.cache, self.script.compute_importance_weights
        if not cache.used:
            raise DsirError(f"There are no weights in {cache.weights}. Call compute_importance_weights().")
        if not (is_stock(compute) or cache.as_stamped):
            return  # the script fills the cache itself
        if why := freshness.why_stale(cache, self.stamp(strands), self.weigh, strands):
            log.warning("The weights in %s are stale, and are computed again: %s.", cache.weights, why)
            compute()

    def _weights(self, strands: Sequence[int], targets: int) -> Iterator[Floats]:
        for strand in strands:
            weights = self.cache.get(strand)[0]
            if weights.size != len(weights) * targets:
                raise DsirError(
                    f"Each example has {weights[0].size} weights, where {targets} are wanted: one, or with "
                    "separate_targets one for each of target_proportions."
                )
            yield weights.reshape(-1, targets)

    def _eligible(self, strands: Sequence[int], total: int) -> Mask:
        eligible = np.ones(total, bool)
        if len(self.cache.get(strands[0])) > 1:
            with suppress(NotImplementedError):  # copies, since a process may map only so many files
                eligible = self.filtered(np.array(its) for k in strands for its in self.cache.get(k)[1:])
        if eligible.shape != (total,):
            raise DsirError(f"perexample_metadata_filter must give {total:,} booleans, not {eligible.shape}.")
        return eligible
