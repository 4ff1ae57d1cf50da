"""Hugging Face datasets. `datasets` says which files make up a split, and dsir reads them where they lie."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from dsir.corpus.files import FORMATS, File, format_suffix
from dsir.errors import DsirError, UsageError

PREFIX = "hf:"
USUAL_SPLIT = "train"
# The loaders whose files, without options, mean to them what they do to us.
_OURS = ("parquet", "arrow", "json")
_NOT_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


@dataclass(frozen=True)
class Dataset:
    given: str
    name: str  # on the Hub, or a folder
    revision: str | None
    config: str | None
    split: str | None

    @classmethod
    def parse(cls, given: str) -> "Dataset":
        name, config, split, *more = [*given.removeprefix(PREFIX).split(":"), "", ""]
        if not name or any(more):
            raise UsageError(
                f"{given} must be hf:NAME, hf:NAME:CONFIG, hf:NAME:CONFIG:SPLIT or hf:NAME::SPLIT."
            )
        name, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
        return cls(given, name, revision or None, config or None, split or None)

    def files(self) -> list[File]:
        with self._asking():
            builder = self._builder(self.revision)
            splits = {str(name): urls for name, urls in builder.config.data_files.items()}
            urls = splits[self.split_among(list(splits))]
            options = [its for its in fields(builder.config) if its.name not in _NOT_OPTIONS]
            plain = builder.info.builder_name in _OURS and all(
                getattr(builder.config, option.name) == option.default for option in options
            )
            return [self._file(url, builder.base_path, plain) for url in urls]

    def split_among(self, splits: list[str]) -> str:
        split = self.split or (splits[0] if len(splits) == 1 else USUAL_SPLIT)
        if split not in splits:
            raise DsirError(
                f'{self.given} has no split "{split}". It has: {", ".join(splits)}.\n'
                f"Name one, as in {PREFIX}{self.name}:{self.config or ''}:{splits[0]}."
            )
        return split

    def streamed(self, file: File) -> Iterator[Any]:
        """One file's rows as Arrow tables, by the dataset's own loader and options."""
        import copy

        from datasets.data_files import DataFilesDict, DataFilesList

        with self._asking(file):
            builder = copy.deepcopy(self._builder(self.revision))
            builder.config.data_files = DataFilesDict({USUAL_SPLIT: DataFilesList([file.path], [()])})
            yield from builder.as_streaming_dataset(USUAL_SPLIT).with_format("arrow").iter(batch_size=256)

    @cache  # noqa: B019
    def _builder(self, revision: str | None) -> Any:
        from datasets import load_dataset_builder

        return load_dataset_builder(self.name, self.config, revision=revision)

    def _file(self, url: str, base: str, plain: bool) -> File:
        if os.path.exists(url):
            file, inside = File.at(url), os.path.relpath(url, base)
        else:  # the URL names a commit, so it stands for the same bytes for good
            import fsspec

            system, path = fsspec.url_to_fs(url)
            file, inside = File(url, url, url, system.size(path), 0), url.rpartition("@")[2].partition("/")[2]
        kind = None if plain and format_suffix(url) in FORMATS else "dataset"
        return replace(file, name=f"{self.given}/{inside}", dataset=self.given, kind=kind)

    @contextmanager
    def _asking(self, file: File | None = None) -> Iterator[None]:
        try:
            yield
        except (DsirError, MemoryError):
            raise
        except Exception as error:  # datasets, the Hub's client and each loader have errors of their own
            reason = str(error).partition("Example of usage")[0].strip()
            if file:
                raise DsirError(f"{file.name}: {reason}\nCheck that file, and the connection.") from error
            raise DsirError(
                f"{self.given}: {reason}\nCheck the name, which is hf:NAME[:CONFIG[:SPLIT]], and the "
                "connection. A gated dataset needs `hf auth login`."
            ) from error
