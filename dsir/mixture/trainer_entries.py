"""The datasets that a trainer's config lists for a mixture: their paths, and each one's share."""

import glob
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dsir.errors import DsirError, some_of
from dsir.io import hub, paths
from dsir.io.files import File
from dsir.io.records import Reader
from dsir.io.sidecars import FileInspector
from dsir.mixture.token_folder import TokenFolder
from dsir.mixture.weights import WeightsFile, folder_names
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import VALIDATION
from dsir.stores.client import is_url
from dsir.tokens.files import TOKEN_FORMATS

log = logging.getLogger(__name__)

_TRAINING_SPLIT = re.compile(r"train(ing)?([_-].*)?")


@dataclass(frozen=True)
class ConfigEntry:
    """An entry in a trainer's list of datasets: a domain, or one of the paths of a domain."""

    name: str
    share: float
    paths: list[str]
    format: str = "jsonl"
    split: str | None = None  # the subfolder that has the shards
    epochs: float | None = None  # how often the run may see the domain, if repetition is capped
    documents: int = 0  # this and the next are 0 if they are not known
    tokens: int = 0


@dataclass(frozen=True)
class TrainerInput:
    """How the trainer is to read every dataset."""

    text_fields: Sequence[str]
    sequence_length: int | None = None  # at which the trainer cuts each document, if it does
    train_tokens: int | None = None  # the length of the run, if it is known
    tokens: TokenFolder | None = None
    validation: Sequence[ConfigEntry] = ()
    has_repeats: bool = False  # whether the data has some rows more than once


@dataclass(frozen=True)
class TrainerFormat:
    write: Callable[[Sequence[ConfigEntry], TrainerInput], str]
    placeholder: str = "{}/*.jsonl*"  # a domain's path, if none is known
    # The files that hold a path's tokens. Their sizes divide a domain's weight among its paths.
    token_files: str = ""
    token_format: str | None = None  # the --to of `dsir tokenize` that writes them
    lists_files: bool = False  # whether one entry has all of a domain's token files
    text_formats: tuple[str, ...] = ()  # for a trainer that reads text, and so has no token files
    max_datasets: float = math.inf
    units: tuple[str, ...] = ("tokens",)  # the first is the default
    keeps_zeros: bool = False
    names_by_folder: bool = False  # whether it knows a domain by its folder's name, and takes no path
    has_splits: bool = False  # whether a path's shards may be in a subfolder
    cuts_documents: bool = False  # whether it drops what a document has beyond the sequence length


def config_entries(
    trainer: TrainerFormat,
    weights: WeightsFile,
    shares: Mapping[str, float],
    given_paths: Mapping[str, list[str]],
    split: str | None,
    tokens: TokenFolder | None,
) -> list[ConfigEntry]:
    """List the entries that give the domains their `shares`. A path that is not known gets a placeholder."""
    folders = folder_names(weights.weights)
    entries = []
    placeholders = []
    for name, share in shares.items():
        if tokens and name not in given_paths:
            entries += _tokenized_entries(trainer, tokens, name, share, tokens.manifest["domains"][name])
            continue
        stored_paths = weights.domain(name).paths
        domain_paths = given_paths.get(name) or (stored_paths if trainer.text_formats else [])
        if not domain_paths:
            # `dsir blend` may have put the domain in a folder with a plainer name.
            is_blended = any(folders[name] in Path(path).parts for path in stored_paths)
            keeps_name = trainer.names_by_folder and not is_blended and "/" not in name
            domain_paths = [trainer.placeholder.format(name if keeps_name else folders[name])]
            placeholders += domain_paths
        domain = ConfigEntry(name, share, domain_paths, epochs=weights.epochs(name))
        if trainer.text_formats:
            entries.append(_text_entry(trainer, domain, Reader(tuple(weights.text_fields))))
        elif trainer.lists_files:
            entries.append(replace(domain, tokens=weights.domain(name).tokens))
        else:
            entries += _token_entries(trainer, domain, split)
    if placeholders and not trainer.names_by_folder:
        log.info("Paths such as %s are placeholders; give yours with --path NAME=PATH.", placeholders[0])
        if trainer.token_format:
            log.info("`dsir tokenize --to %s` writes such files, for --tokenized.", trainer.token_format)
        if weights.split_by == "clusters" or (weights.split_by == "field" and not trainer.token_format):
            log.info("`dsir blend --by-domain` writes a folder for each domain.")
    return entries


def validation_entries(
    trainer: TrainerFormat, tokens: TokenFolder, shares: Mapping[str, float]
) -> list[ConfigEntry]:
    """List the validation data of a folder of `tokens`. Its domains count as they do in training."""
    rows = tokens.manifest[VALIDATION]
    weights = {name: shares[name] for name in rows if name in shares}
    if not weights or len(tokens.manifest["domains"]) == 1:  # the training data is one blend of them all
        weights = {name: row["weight"] for name, row in rows.items()}
    total = sum(weights.values())
    return [
        entry
        for name, weight in weights.items()
        for entry in _tokenized_entries(trainer, tokens, name, weight / total, rows[name])
    ]


def _tokenized_entries(
    trainer: TrainerFormat, tokens: TokenFolder, name: str, share: float, row: JsonObject
) -> list[ConfigEntry]:
    """Make the entries of a domain, given its `row` in the manifest of `dsir tokenize`."""
    prefixes = [str(tokens.path / part["path"]) for part in row["parts"]]
    domain = ConfigEntry(name, share, [], documents=row["documents"], tokens=row["tokens"])
    if trainer.lists_files:
        return [replace(domain, paths=[prefix + TOKEN_FORMATS[tokens.format].suffix for prefix in prefixes])]
    if tokens.format == "nanotron":
        return [replace(domain, paths=[os.path.dirname(prefixes[0])])]
    return [
        ConfigEntry(
            name,
            share * part["tokens"] / row["tokens"],
            [prefix],
            documents=part["documents"],
            tokens=part["tokens"],
        )
        for prefix, part in zip(prefixes, row["parts"], strict=True)
    ]


def _text_entry(trainer: TrainerFormat, domain: ConfigEntry, reader: Reader) -> ConfigEntry:
    """Turn a domain's folders into patterns of their shards, and find the shards' format."""
    probe = FileInspector(reader)
    patterns = []
    formats = set()
    for path in domain.paths:
        # What is not on this machine is known by its name alone.
        is_here = not is_url(path) and paths.matches_anything(path)
        files = paths.find([path], probe).files if is_here else [File(path, path, path, 0, 0)]
        if is_here and path.startswith(hub.PREFIX):
            patterns += [file.path for file in files]
        else:
            patterns += paths.patterns(files) if os.path.isdir(path) else [path]
        for file in files:
            # The large corpora's .json.gz is JSON Lines. Only a plain .json file has been looked into.
            is_unread = file.compression or file.remote or not file.size
            formats.add("jsonl" if file.format == "json" and is_unread else file.format)
    if len(formats) == 1 and formats <= set(trainer.text_formats):
        return replace(domain, paths=patterns, format=formats.pop())
    log.warning(
        f"{domain.name} is stored as {' and '.join(sorted(formats))}, which this config would misread. "
        "Write the domains with `dsir blend --by-domain`, and export the weights.json beside them."
    )
    return replace(domain, paths=patterns)


def _token_entries(trainer: TrainerFormat, domain: ConfigEntry, split: str | None) -> list[ConfigEntry]:
    """Make an entry for each of a domain's paths. They divide its share by the size of their token files."""
    given = domain.paths
    if trainer.token_files.endswith(".bin"):
        given = [re.sub(r"\.(bin|idx)$", "", path) for path in given]
    splits = {path: _mds_split(path, split) if trainer.has_splits else None for path in given}
    if len(splits) == 1:
        return [replace(domain, paths=given[:1], split=splits[given[0]])]
    sizes = {}
    for path, subfolder in splits.items():
        folder = os.path.join(path, subfolder) if subfolder else path
        files = glob.glob(trainer.token_files.format(glob.escape(folder)), recursive=True)
        sizes[path] = sum(map(os.path.getsize, filter(os.path.isfile, files)))
        if not sizes[path]:
            raise DsirError(
                f"{domain.name} has several paths, which share its weight by their size, but there is "
                f"nothing at {trainer.token_files.format(folder)}.\n"
                "Run this where the data is, or give one path."
            )
    total = sum(sizes.values())
    return [
        ConfigEntry(f"{domain.name}/{k}", domain.share * size / total, [path], split=splits[path])
        for k, (path, size) in enumerate(sizes.items())
    ]


def _mds_split(path: str, given: str | None) -> str | None:
    """Name the subfolder of an MDS folder that has the training shards, or None if the folder has them.

    That is the `given` one, where "." is the folder itself. Otherwise a folder on this machine is looked
    into, and any other is taken to have train/, unless it is itself named like a training split.
    """
    if given is not None:
        return None if given in ("", ".") else given
    folder = Path(path)
    if (folder / "train").is_dir():
        return "train"
    if (folder / "index.json").is_file():
        return None
    splits = sorted(index.parent.name for index in folder.glob("*/index.json"))
    if not splits:
        return None if _TRAINING_SPLIT.fullmatch(folder.name) else "train"
    training = list(filter(_TRAINING_SPLIT.fullmatch, splits))
    if len(training) != 1:
        raise DsirError(
            f"{path} has no train/, but has {some_of(splits)}. "
            "Name the one to train on with --split, or add it to the path."
        )
    return training[0]
