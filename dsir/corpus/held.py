"""A `datasets.Dataset` that a program holds, as an input. It is read where it lies, and never copied."""

import os
import sys
from typing import Any, Protocol, TypeGuard

from dsir.corpus.files import HELD, File
from dsir.errors import UsageError


class Dataset(Protocol):
    """`datasets` has no types of its own."""

    @property
    def num_rows(self) -> int: ...

    @property
    def cache_files(self) -> list[Any]: ...


def is_dataset(given: object) -> TypeGuard[Dataset]:
    return _is(given, "Dataset", "IterableDataset", "Column")


def refuse_splits(given: Any) -> None:
    if _is(given, "DatasetDict", "IterableDatasetDict"):
        raise UsageError(
            f"Name one split of the {type(given).__name__}. It has: {', '.join(map(str, given))}."
        )


def as_file(given: Any) -> File:
    """Its rows lie evenly over its `size`. It is known by its table, its order and its cache files' times."""
    refuse_splits(given)
    if _is(given, "IterableDataset"):
        raise UsageError(
            "An IterableDataset cannot be read twice alike. Name it as hf:NAME, which streams too, or "
            "hold it with Dataset.from_list."
        )
    if not _is(given, "Dataset"):
        raise UsageError(
            f"An input must be a path, a datasets.Dataset or a list of those, not {type(given).__name__}.\n"
            'Texts become a Dataset with Dataset.from_dict({"text": texts}).'
        )
    if given.format["type"] == "custom":
        raise UsageError("The Dataset has a transform, which dsir would not see. Apply it with map instead.")
    from datasets.fingerprint import Hasher

    dataset = given.with_format("arrow")
    stored = [os.stat(its["filename"]) for its in dataset.cache_files]
    name = f"dataset:{Hasher.hash([dataset, [(its.st_size, its.st_mtime_ns) for its in stored]])}"
    width = dataset.data.nbytes // max(dataset.data.num_rows, 1) + 1
    return File(name, name, name, width * len(dataset), 0, HELD, copy=dataset)


def _is(given: object, *kinds: str) -> bool:
    """A program that has one has imported `datasets`, and no other should wait for that."""
    return any(isinstance(given, getattr(sys.modules.get("datasets"), kind, ())) for kind in kinds)
