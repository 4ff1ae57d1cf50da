"""The base class: any features and estimator, with data-selection's caching and resampling around them."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsir.compat import saving
from dsir.compat.cache import Array
from dsir.compat.drawing import Mask
from dsir.compat.driver import Driver, register_builtin
from dsir.compat.examples import LoadFn, ParseFn, default_load_dataset_fn, default_parse_example_fn, split
from dsir.errors import UsageError, plain_os_errors
from dsir.io.sources import PathLike
from dsir.options import number_up_to, whole_number
from dsir.runtime.resources import visible_cores
from dsir.scorers.dsir import shares_of
from dsir.simd.jit import Floats
from dsir.stores.url import to_path

__all__ = ["DSIR", "default_load_dataset_fn", "default_parse_example_fn"]


@register_builtin
class DSIR:
    """Importance resampling. A subclass gives `featurizer`, `importance_estimator` and the latter's fit.

    Args:
        raw_datasets: The pool: paths of JSON Lines files, or anything that `raw_load_dataset_fn` takes.
        target_datasets: The text that the selection should resemble, given in the same way.
        cache_dir: The folder for the examples' log-weights and metadata.
        raw_load_dataset_fn: Turns an item of `raw_datasets` into its examples.
        raw_parse_example_fn: Returns a raw example's text. None means that the example is the text.
        target_load_dataset_fn: As `raw_load_dataset_fn`, for the targets.
        target_parse_example_fn: As `raw_parse_example_fn`, for the targets.
        num_proc: The number of workers and of virtual shards. By default, one for each core.
        separate_targets: Whether each target dataset gets its own estimator and part of the selection.
        target_proportions: With `separate_targets`, the relative sizes of those parts.
    """

    _dsir_driver = Driver

    def __init__(
        self,
        raw_datasets: Sequence[Any],
        target_datasets: Sequence[Any],
        cache_dir: PathLike,
        raw_load_dataset_fn: LoadFn = default_load_dataset_fn,
        raw_parse_example_fn: ParseFn | None = default_parse_example_fn,
        target_load_dataset_fn: LoadFn = default_load_dataset_fn,
        target_parse_example_fn: ParseFn | None = default_parse_example_fn,
        num_proc: int | None = None,
        separate_targets: bool = False,
        target_proportions: Sequence[float] | Floats | None = None,
    ) -> None:
        if num_proc is not None and not (isinstance(num_proc, int | np.integer) and num_proc):
            raise UsageError(f"num_proc must be a whole number other than 0, not {num_proc!r}.")
        self.raw_datasets = raw_datasets
        self.target_datasets = target_datasets
        self.raw_load_dataset_fn = raw_load_dataset_fn
        self.raw_parse_example_fn = raw_parse_example_fn
        self.target_load_dataset_fn = target_load_dataset_fn
        self.target_parse_example_fn = target_parse_example_fn
        # data-selection's default, since it decides the files and rows. A container limits only the workers.
        self.num_proc = int(num_proc or visible_cores())
        self.separate_targets = separate_targets
        self.target_proportions = None if target_proportions is None else _normalised(target_proportions)
        self.cache_dir = Path(cache_dir)
        self.log_importance_weights_dir = self.cache_dir / "log_importance_weights"
        self.perexample_metadata_dir = self.cache_dir / "perexample_metadata"
        with plain_os_errors():
            self.log_importance_weights_dir.mkdir(parents=True, exist_ok=True)

    def featurizer(self, text: str) -> Array:
        """Return the feature vector of an example's `text`."""
        raise NotImplementedError

    def importance_estimator(self, features: Array) -> float | Array:
        """Return the log-weight of an example's `features`; with `separate_targets`, one for each target."""
        raise NotImplementedError

    def fit_importance_estimator(self) -> None:
        """Learn what `importance_estimator` needs."""
        raise NotImplementedError

    def get_perexample_metadata(self, ex: Any, features: Array) -> Any:
        """Optional: return a number or an array to filter by, for the example `ex` and its `features`."""
        raise NotImplementedError

    def perexample_metadata_filter(self, concat_metadata: Array) -> Mask:
        """Optional: return whether each example may be drawn, given all their metadata in one array."""
        raise NotImplementedError

    @plain_os_errors()
    def compute_importance_weights(self) -> None:
        """Write every raw example's log-weight and metadata to the cache folder."""
        self._dsir_driver(self).compute_weights()

    @plain_os_errors()
    def resample(
        self, out_dir: PathLike, num_to_sample: int, cache_dir: PathLike | None = None, top_k: bool = False
    ) -> None:
        """Draw raw examples by their weights, without replacement, and write them.

        Args:
            out_dir: The folder for 0.jsonl, 1.jsonl and so on, one file for each virtual shard.
            num_to_sample: How many examples to draw.
            cache_dir: A folder to write the files in first, before they are moved to `out_dir`.
            top_k: Whether to take the highest weights, and not draw at random.
        """
        count = whole_number("num_to_sample", num_to_sample, 1)
        self._dsir_driver(self).resample(Path(out_dir), Path(cache_dir or out_dir), count, top_k)

    @plain_os_errors()
    def save(self, path: PathLike) -> None:
        """Write a dsir model file at `path`, with every attribute that is plain data or an array."""
        saving.save(to_path(path), self, self._dsir_driver(self).to_model())

    @plain_os_errors()
    def load(self, path: PathLike, exclude_keys: Collection[str] | None = None) -> None:
        """Set this object's attributes from a file. Its callbacks stay, since a file holds no code.

        Args:
            path: A file that `save` wrote.
            exclude_keys: The names of attributes to leave as they are.
        """
        saving.load(to_path(path), self, exclude_keys or (), self._dsir_driver(self).attributes_from_model)

    def _get_virtually_sharded_datasets(self, datasets: Sequence[Any]) -> list[dict[str, Any]]:
        """Return how the cache's files are numbered, for a subclass that writes them itself."""
        return [
            {"path": path, "shard_idx": first, "num_shards": step, "overall_idx": number}
            for number, (path, first, step) in enumerate(split(datasets, self.num_proc))
        ]


def _normalised(proportions: Sequence[float] | Floats) -> Floats:
    if not np.iterable(proportions):
        raise UsageError(
            f"target_proportions must be a list with a number for each target, not {proportions!r}."
        )
    numbers = np.array([number_up_to("Each of target_proportions", share) for share in proportions])
    if not numbers.any():
        raise UsageError("target_proportions must have one above 0.")
    return shares_of(numbers)
