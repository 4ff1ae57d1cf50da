"""A mixture as each trainer's config spells it: first the datasets' paths, then the text of the config."""

import glob
import json
import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from dsir.errors import DsirError, some_of
from dsir.io import hub, paths
from dsir.io.files import File
from dsir.io.records import Reader
from dsir.io.sidecars import FileInspector
from dsir.mixture.weights import WeightsFile, folder_names
from dsir.simd.jit import Floats
from dsir.stores.client import is_url

log = logging.getLogger(__name__)

_MAX_BLOCK_SIZE = 65535  # Levanter keeps a position within a block in 16 bits
_BLOCK_SIZES = (2048, 4096, 8192, 16384, 32768, _MAX_BLOCK_SIZE)  # the first is Levanter's default
# Errors of a share that Levanter draws, relative to the weight: the one to aim for, and the one to warn of.
_TOLERANCE = 0.01
_NOTABLE_ERROR = 0.05
_REMOTE = re.compile(r"[a-z][a-z0-9+]+://|dbfs:/")  # what Mosaic downloads from
_TRAINING_SPLIT = re.compile(r"train(ing)?([_-].*)?")

_HF_UNCAPPED = """\
mixture = interleave_datasets(domains, probabilities=probabilities, seed=1, stopping_strategy="all_exhausted")
"""
# "all_exhausted" would restart a domain until the slowest has been seen, whatever the cap.
_HF_CAPPED = """\
epochs = [{epochs}]  # how often the run sees each domain


def repeated(domain, times):
    domain = domain.cast(Features(text=Value("string")))
    whole, part = divmod(times, 1)
    passes = [domain.repeat(int(whole))] if whole else []
    if part:  # evenly spaced rows
        passes.append(domain.filter(lambda _, k: int((k + 1) * part) > int(k * part), with_indices=True))
    return concatenate_datasets(passes)


mixture = interleave_datasets(
    list(map(repeated, domains, epochs)),
    probabilities=probabilities,
    seed=1,
    stopping_strategy="all_exhausted_without_replacement",
)
"""


@dataclass(frozen=True)
class ConfigEntry:
    """An entry in a trainer's list of datasets: a domain, or one of the paths of a domain."""

    name: str
    share: float
    paths: list[str]
    format: str = "jsonl"
    split: str | None = None  # the subfolder that has the shards
    epochs: float | None = None  # how often the run may see the domain, if repetition is capped


@dataclass(frozen=True)
class TrainerInput:
    """How the trainer is to read every dataset."""

    text_fields: Sequence[str]
    sequence_length: int | None = None  # at which the trainer cuts each document, if it does


@dataclass(frozen=True)
class TrainerFormat:
    write: Callable[[Sequence[ConfigEntry], TrainerInput], str]
    placeholder: str = "{}/*.jsonl*"  # a domain's path, if none is known
    # The files that hold a path's tokens. Their sizes divide a domain's weight among its paths.
    token_files: str = ""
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
) -> list[ConfigEntry]:
    """List the entries that give the domains their `shares`. A path that is not known gets a placeholder."""
    folders = folder_names(weights.weights)
    entries = []
    placeholders = []
    for name, share in shares.items():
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
        else:
            entries += _token_entries(trainer, domain, split)
    if placeholders and not trainer.names_by_folder:
        log.info("Paths such as %s are placeholders; give yours with --path NAME=PATH.", placeholders[0])
        if weights.split_by in ("field", "clusters"):
            log.info("`dsir blend --by-domain` writes a folder for each domain.")
    return entries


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


class _Quoted(str):
    """A user's string, such as `no`, which YAML would otherwise read as something else."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _decimal(share: float) -> str:
    """Write a number with no exponent, since YAML 1.1 reads 1e-05 as a string."""
    return np.format_float_positional(share, precision=12, fractional=False, trim="0")


_Dumper.add_representer(_Quoted, lambda to, text: to.represent_scalar("tag:yaml.org,2002:str", text, '"'))
_Dumper.add_representer(
    float, lambda to, share: to.represent_scalar("tag:yaml.org,2002:float", _decimal(share))
)


def _yaml(config: object) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=math.inf)


def _quoted(texts: Sequence[str]) -> list[_Quoted]:
    return list(map(_Quoted, texts))


def _megatron(entries: Sequence[ConfigEntry], _: TrainerInput) -> str:
    words = []
    for entry in entries:
        prefix = entry.paths[0]
        if re.search(r"^-|[\s'\"]", prefix) or not prefix.isprintable():
            raise DsirError(
                f"Megatron cannot take the path {prefix!r}. "
                "Give one without spaces, quotes or a leading dash."
            )
        words += [_decimal(entry.share), prefix]
    return f"--data-path {shlex.join(words)} --split 98,1,1\n"


def _neox(entries: Sequence[ConfigEntry], _: TrainerInput) -> str:
    log.info("NeoX also needs validation and test data; replace valid_text_document and test_text_document.")
    config = {
        "train_data_paths": _quoted([entry.paths[0] for entry in entries]),
        "train_data_weights": [entry.share for entry in entries],
    }
    return _yaml(
        config | {f"{split}_data_paths": _quoted([f"{split}_text_document"]) for split in ("valid", "test")}
    )


def _levanter(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    text_field, *others = inputs.text_fields
    if others:
        raise DsirError(
            f"Levanter reads one field, and these weights are of {some_of(inputs.text_fields)}. "
            "Join them first."
        )
    text = {} if text_field == "text" else {"format": {"type": "text", "text_key": _Quoted(text_field)}}
    if "." in text_field:
        log.warning("Levanter does not look inside objects; %s must be a key of the row itself.", text_field)
    names = _quoted([entry.name for entry in entries])
    shares = np.array([entry.share for entry in entries])
    block_size, weights, drawn = _levanter_block(shares)
    if lost := [name for name, share in zip(names, drawn, strict=True) if not share]:
        log.warning(
            "Levanter never samples a weight below 1/%d, as of %s. "
            "Raise it with `dsir mix --pin`, or use `dsir blend`.",
            _MAX_BLOCK_SIZE,
            some_of(lost),
        )
    inexact = [
        f"{name} at {ratio:.2f} times its weight"
        for name, ratio in zip(names, drawn / shares, strict=True)
        if ratio and abs(ratio - 1) > _NOTABLE_ERROR
    ]
    if inexact:
        log.warning(
            "Levanter's shares are multiples of 1/%d, so it samples %s. For exact shares, use `dsir blend`.",
            _MAX_BLOCK_SIZE,
            some_of(inexact),
        )
    components = {
        name: {"source": {"type": "url", "train_urls": _quoted(entry.paths)}, **text}
        for name, entry in zip(names, entries, strict=True)
    }
    data = {
        "components": components,
        "train_weights": dict(zip(names, weights, strict=True)),
        "mixture_block_size": block_size,
    }
    return _yaml({"data": data})


def _levanter_block(shares: Floats) -> tuple[int, list[float], Floats]:
    """Return a block size and weights for Levanter's config, and the shares that Levanter then draws.

    Levanter fills each block of sequences with the same number from every domain: its weight times the block
    size, rounded down. What is left of the block goes to the domain with the highest number.

    This takes the smallest block that keeps each of the `shares` within 1%, or else the largest. If even
    there the remainder would inflate a domain, the weights become whole numbers that add up to the block
    size. Levanter scales them back to exactly those numbers, so nothing remains.
    """
    for size in _BLOCK_SIZES:
        # A product that is whole here may fall just short in Levanter, which reads the share from a decimal.
        counts = (shares * size * (1 - 1e-9)).astype(np.int64)
        counts[counts.argmax()] += size - counts.sum()
        errors = counts / size / shares - 1
        if np.abs(errors).max() <= _TOLERANCE:
            break
    if errors.max() <= _TOLERANCE:
        return size, shares.tolist(), counts / size
    counts = (shares * size).astype(np.int64)
    by_remainder = np.argsort(counts - shares * size, kind="stable")
    counts[by_remainder[: size - counts.sum()]] += 1
    return size, counts.tolist(), counts / size


def _mosaic(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    folders = folder_names(entry.name for entry in entries)
    streams = {}
    for entry in entries:
        path = _Quoted(entry.paths[0].removeprefix("file://"))
        if path.startswith(("http://", "https://")):
            log.warning("Mosaic cannot download over HTTP. Give %s as a bucket's URL, or a folder.", path)
        stream: dict[str, object] = {"local": path}
        if _REMOTE.match(path):
            # Without a folder to download to, Mosaic makes a temporary one, and a second run fails on it.
            stream = {"remote": path, "local": _Quoted(f"mds-cache/{folders[entry.name]}")}
        if entry.split:
            stream["split"] = _Quoted(entry.split)
        stream["proportion"] = entry.share
        streams[_Quoted(entry.name)] = stream
    dataset: dict[str, object] = {"streams": streams}
    if inputs.sequence_length:
        dataset["max_seq_len"] = inputs.sequence_length
    return _yaml({"train_loader": {"dataset": dataset}})


def _nanotron(entries: Sequence[ConfigEntry], _: TrainerInput) -> str:
    dataset = {
        "dataset_folder": _quoted([entry.paths[0] for entry in entries]),
        "dataset_weights": [entry.share for entry in entries],
    }
    return _yaml(
        {"data_stages": [{"name": "main", "start_training_step": 1, "data": {"seed": 1, "dataset": dataset}}]}
    )


def _hf(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    files = "".join(f"    {entry.name!r}: {entry.paths!r},\n" for entry in entries)
    tables = {entry.name: entry.format for entry in entries if entry.format != "jsonl"}
    imports = "interleave_datasets, load_dataset"
    ending = _HF_UNCAPPED
    if any(entry.epochs is not None for entry in entries):
        imports = "Features, Value, concatenate_datasets, " + imports
        epochs = ", ".join(_decimal(entry.epochs or 0.0) for entry in entries)
        ending = _HF_CAPPED.format(epochs=epochs)
    return f"""import json

from datasets import {imports}

data_files = {{
{files}}}
probabilities = [{", ".join(_decimal(entry.share) for entry in entries)}]
tables = {tables!r}  # the domains that are not JSON Lines


def text_at(value, path):
    if isinstance(value, list):
        return "\\n\\n".join(filter(None, (text_at(item, path) for item in value)))
    if isinstance(value, dict):
        key, _, rest = (path, "", "") if path in value else path.partition(".")
        said = value.get("content") or value.get("value") or value.get("text")
        return text_at(value.get(key) if key else said, rest)
    return value.decode() if isinstance(value, bytes) else value or ""


def text_of(row):
    return {{"text": "\\n".join(text_at(row, field) for field in {list(inputs.text_fields)!r})}}


def load(name):
    options = {{"data_files": data_files[name], "split": "train", "streaming": True}}
    if name in tables:
        return load_dataset(tables[name], **options).map(text_of).select_columns("text")
    # Read as lines, since the "json" loader fails on shards whose other fields differ.
    lines = load_dataset("text", encoding="utf-8-sig", **options)
    return lines.map(lambda line: text_of(json.loads(line["text"].strip() or "{{}}")))


domains = [load(name).filter(lambda row: row["text"].strip()) for name in data_files]
{ending}"""


def _doremi(entries: Sequence[ConfigEntry], _: TrainerInput) -> str:
    shares = {os.path.basename(os.path.normpath(entry.paths[0])): entry.share for entry in entries}
    if len(shares) < len(entries):
        raise DsirError("DoReMi knows a domain by its folder's name, and two have the same. Rename one.")
    config = {"train_domain_weights": shares, "eval_domain_weights": shares}
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


TRAINERS = {
    "megatron": TrainerFormat(_megatron, "{}_text_document", "{}.bin", max_datasets=32766),
    "neox": TrainerFormat(_neox, "{}_text_document", "{}.bin", max_datasets=254),
    "levanter": TrainerFormat(_levanter, text_formats=("jsonl", "parquet")),
    "mosaic": TrainerFormat(
        _mosaic, "mds/{}", "{}/*.mds*", units=("tokens", "documents"), has_splits=True, cuts_documents=True
    ),
    "nanotron": TrainerFormat(_nanotron, "tokenized/{}", "{}/*.ds"),
    "hf": TrainerFormat(_hf, text_formats=("jsonl", "parquet", "arrow"), units=("documents", "tokens")),
    "doremi": TrainerFormat(_doremi, "{}", "{}/**", keeps_zeros=True, names_by_folder=True),
}
