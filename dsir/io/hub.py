"""Hugging Face datasets. `datasets` says which files make up a split, and dsir reads them in place."""

import copy
import glob
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

from dsir.errors import DsirError, UsageError
from dsir.io.files import File, format_named
from dsir.io.splits import TRAIN
from dsir.stores.client import is_url

PREFIX = "hf:"
# Without options, these loaders of `datasets` give the same rows as dsir's own readers, which are used.
_NATIVE_LOADERS = ("parquet", "arrow", "json")
_NOT_LOADER_OPTIONS = ("name", "version", "data_dir", "data_files", "description", "features")


def is_dataset(name: str) -> bool:
    """Return whether `name` is of the form hf:NAME, rather than a path or an hf:// URL."""
    return name.startswith(PREFIX) and not is_url(name)


@dataclass(frozen=True)
class Dataset:
    """A dataset named as hf:NAME[@REVISION][:CONFIG[:SPLIT]]."""

    given: str  # the whole name, as the user wrote it
    name: str  # a repository on the Hub, or a local folder
    revision: str | None
    config: str | None
    split: str | None

    @classmethod
    def parse(cls, given: str) -> "Dataset":
        name, config, split, *extra = [*given.removeprefix(PREFIX).split(":"), "", ""]
        if not name or any(extra):
            raise UsageError(
                f"{given} must be hf:NAME, hf:NAME:CONFIG, hf:NAME:CONFIG:SPLIT or hf:NAME::SPLIT."
            )
        revision = ""
        if not os.path.isdir(name):
            name, _, revision = name.partition("@")
        return cls(given, name, revision or None, config or None, split or None)

    def files(self, every_split: bool = False) -> list[File]:
        """Return the current files of the chosen split, or of every split."""
        with self._explaining_errors():
            Dataset._builder.cache_clear()
            builder = self._builder()
            config = builder.config
            if config.data_files is None:  # `datasets` has fallen back on its cache
                return self._cached_files(builder, every_split)
            urls = {str(split): urls for split, urls in config.data_files.items()}
            splits = list(urls) if every_split else [self.choose_split(list(urls))]
            options = {
                option.name: getattr(config, option.name)
                for option in fields(config)
                if option.name not in _NOT_LOADER_OPTIONS and getattr(config, option.name) != option.default
            }
            is_native = builder.info.builder_name in _NATIVE_LOADERS and not options
            loader = repr([builder.info.builder_name, options, builder.info.features])
            return [
                self._file(url, builder.base_path, is_native, loader)
                for split in splits
                for url in urls[split]
            ]

    def choose_split(self, splits: list[str]) -> str:
        """Return the split that was named, else the only one, else "train". It must be among `splits`."""
        split = self.split or (splits[0] if len(splits) == 1 else TRAIN)
        if split not in splits:
            raise DsirError(
                f'{self.given} has no split "{split}". It has: {", ".join(splits)}.\n'
                f"Name one, as in {PREFIX}{self.name}:{self.config or ''}:{splits[0]}."
            )
        return split

    def stream_file(self, file: File) -> Iterator[Any]:
        """Yield the rows of `file` as Arrow tables, read by the dataset's own loader and options."""
        from datasets.data_files import DataFilesDict, DataFilesList

        with self._explaining_errors(file):
            builder = copy.deepcopy(self._builder())
            builder.config.data_files = DataFilesDict({TRAIN: DataFilesList([file.path], [()])})
            yield from builder.as_streaming_dataset(TRAIN).with_format("arrow").iter(batch_size=256)

    @cache  # noqa: B019
    def _builder(self) -> Any:
        from datasets import load_dataset_builder

        if not os.path.isdir(self.name):
            return load_dataset_builder(self.name, self.config, revision=self.revision)
        folder = os.path.realpath(self.name)
        if glob.escape(folder) == folder:
            return load_dataset_builder(folder, self.config)
        # `datasets` would take this path for a pattern, so it is shown links to the files under a plain one.
        with TemporaryDirectory(prefix="dsir-") as scratch:
            links = shutil.copytree(folder, os.path.join(scratch, "dataset"), copy_function=os.symlink)
            return load_dataset_builder(links, self.config)

    def _file(self, url: str, base: str, is_native: bool, loader: str) -> File:
        """`base` is the folder or the repository, as `datasets` saw it."""
        relative = url.removeprefix(base).lstrip("/")
        if os.path.isdir(self.name) and url.startswith(base):
            url = os.path.join(os.path.realpath(self.name), relative)
        # On the Hub, the file's version is its blob's id, which a commit to another file does not change.
        file = replace(File.at(url), name=f"{self.given}/{relative}", dataset=self.given)
        if is_native and format_named(url):
            return file
        return replace(file, kind="dataset", loader=hashlib.sha256(loader.encode()).hexdigest()[:16])

    def _cached_files(self, builder: Any, every_split: bool) -> list[File]:
        """The Arrow files that an earlier `load_dataset` left on this machine."""
        if not _is_offline():
            raise DsirError(
                f"{self.given}: the Hub could not be reached.\n"
                "Check the connection, or set HF_HUB_OFFLINE=1 to read the copy in the cache of `datasets`."
            )
        if self.revision:
            raise DsirError(
                f"{self.given}: HF_HUB_OFFLINE is set, and the cached copy may be of another revision.\n"
                f"Unset it, or leave out @{self.revision}."
            )
        splits = list(builder.info.splits)
        dataset = builder.as_dataset("+".join(splits) if every_split else self.choose_split(splits))
        files = [File.at(cached["filename"]) for cached in dataset.cache_files]
        return [replace(file, name=f"{self.given}/{os.path.basename(file.name)}") for file in files]

    @contextmanager
    def _explaining_errors(self, file: File | None = None) -> Iterator[None]:
        try:
            yield
        except (DsirError, MemoryError):
            raise
        except Exception as error:  # datasets, the Hub's client and each loader have errors of their own
            reason = str(error).partition("Example of usage")[0].strip()
            if _is_offline() and not os.path.isdir(self.name):
                raise DsirError(
                    f"{self.given}: {reason}\nHF_HUB_OFFLINE is set, and `datasets` has no cached copy. "
                    f"Unset it, or name the folder of a download, as in {PREFIX}FOLDER."
                ) from error
            if file:
                raise DsirError(f"{file.name}: {reason}\nCheck that file, and the connection.") from error
            raise DsirError(
                f"{self.given}: {reason}\nCheck the name, which is hf:NAME[:CONFIG[:SPLIT]], and the "
                "connection. A gated dataset needs `hf auth login`."
            ) from error


def _is_offline() -> bool:
    return bool(getattr(sys.modules.get("datasets.config"), "HF_HUB_OFFLINE", False))
