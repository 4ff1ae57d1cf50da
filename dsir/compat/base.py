"""The base class: any features and estimator, with the package's caching and resampling around them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat import saving
from dsir.compat.cache import Array
from dsir.compat.drawing import Mask
from dsir.compat.driver import Driver, stock
from dsir.compat.examples import Load, Parse, default_load_dataset_fn, default_parse_example_fn, steps_of
from dsir.errors import UsageError, plain_os_errors
from dsir.io.sources import PathLike
from dsir.options import number_up_to, whole_number
from dsir.runtime.resources import visible_cores
from dsir.scorers.dsir import shares_of
from dsir.simd.jit import Floats
from dsir.stores.url import to_path

__all__ = ["DSIR", "default_load_dataset_fn", "default_parse_example_fn"]


@stock
class DSIR:
    """A subclass gives `featurizer`, `importance_estimator` and `fit_importance_estimator`."""

    _dsir_driver = Driver

    def __init__(
        self,
        raw_datasets: Sequence[Any],
        target_datasets: Sequence[Any],
        cache_dir: PathLike,
        raw_load_dataset_fn: Load = default_load_dataset_fn,
        raw_parse_example_fn: Parse | None = default_parse_example_fn,
        target_load_dataset_fn: Load = default_load_dataset_fn,
        target_parse_example_fn: Parse | None = default_parse_example_fn,
        num_proc: int | None = None,
        separate_targets: bool = False,
        target_proportions: Sequence[float] | Floats | None = None,
    ) -> None:
        """A load callback turns an item of its list into examples. A parse callback gives one's text."""
        if num_proc is not None and not (isinstance(num_proc, int | np.integer) and num_proc):
            raise UsageError(f"num_proc must be a whole number other than 0, not {num_proc!r}.")
        self.raw_datasets, self.target_datasets = raw_datasets, target_datasets
        self.raw_load_dataset_fn, self.raw_parse_example_fn = raw_load_dataset_fn, raw_parse_example_fn
        self.target_load_dataset_fn = target_load_dataset_fn
        self.target_parse_example_fn = target_parse_example_fn
        # The package's default, since it decides the files and the rows. A container limits only the workers.
        self.num_proc = int(num_proc or visible_cores())
        self.separate_targets = separate_targets
        self.target_proportions = None if target_proportions is None else _normalised(target_proportions)
        self.cache_dir = Path(cache_dir)
        self.log_importance_weights_dir = self.cache_dir / "log_importance_weights"
        self.perexample_metadata_dir = self.cache_dir / "perexample_metadata"
        with plain_os_errors():
            self.log_importance_weights_dir.mkdir(parents=True, exist_ok=True)

    def featurizer(self, text: str) -> Array:
        """A text's feature vector."""
        raise NotImplementedError

    def importance_estimator(self, features: Array) -> float | Array:
        """The log-weight of those features; with `separate_targets`, one for each target."""
        raise NotImplementedError

    def fit_importance_estimator(self) -> None:
        """Learn what `importance_estimator` needs."""
        raise NotImplementedError

    def get_perexample_metadata(self, ex: Any, features: Array) -> Any:
        """Optional: a number or an array for `perexample_metadata_filter`."""
        raise NotImplementedError

    def perexample_metadata_filter(self, concat_metadata: Array) -> Mask:
        """Optional: which examples may be drawn, given the metadata of all."""
        raise NotImplementedError

    @plain_os_errors()
    def compute_importance_weights(self) -> None:
        """Put every raw example's log-weight and metadata in the cache folder."""
        self._dsir_driver(self).compute()

    @plain_os_errors()
    def resample(
        self, out_dir: PathLike, num_to_sample: int, cache_dir: PathLike | None = None, top_k: bool = False
    ) -> None:
        """Write `num_to_sample` examples, drawn without replacement, as 0.jsonl, 1.jsonl and so on.

        They are first written in `cache_dir`, if that is given. `top_k` takes the highest weights instead.
        """
        count, via = whole_number("num_to_sample", num_to_sample, 1), Path(cache_dir or out_dir)
        self._dsir_driver(self).resample(Path(out_dir), via, count, top_k)

    @plain_os_errors()
    def save(self, path: PathLike) -> None:
        """Write a dsir model file, with every attribute that is plain data or an array."""
        saving.save(to_path(path), self, self._dsir_driver(self).model())

    @plain_os_errors()
    def load(self, path: PathLike, exclude_keys: Collection[str] | None = None) -> None:
        """Take the attributes that `save` wrote, but for `exclude_keys`. Callbacks stay this object's own."""
        saving.load(to_path(path), self, exclude_keys or (), self._dsir_driver(self).attributes_of)

    def _get_virtually_sharded_datasets(self, datasets: Sequence[Any]) -> list[dict[str, Any]]:
        """How the cache's files are numbered, for a subclass that writes them itself."""
        steps = zip(datasets, steps_of(len(datasets), self.num_proc), strict=True)
        cuts = (
            {"path": path, "shard_idx": k, "num_shards": step} for path, step in steps for k in range(step)
        )
        return [cut | {"overall_idx": number} for number, cut in enumerate(cuts)]


def _normalised(given: Sequence[float] | Floats) -> Floats:
    if not np.iterable(given):
        raise UsageError(f"target_proportions must be a list with a number for each target, not {given!r}.")
    proportions = np.array([number_up_to("Each of target_proportions", share) for share in given])
    if not proportions.any():
        raise UsageError("target_proportions must have one above 0.")
    return shares_of(proportions)
