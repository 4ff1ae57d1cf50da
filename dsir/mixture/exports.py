"""A mixture as each trainer's config spells it.

Block sizes and weights under which Levanter draws the shares that were asked for.

Levanter fills each block of sequences with the same number from every domain: its weight times the block
size, rounded down. What is left of the block goes to the domain with the highest number.
"""

import json
import logging
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from dsir.errors import DsirError, some_of
from dsir.mixture.weights import folder_names
from dsir.simd.jit import Floats, Integers

LARGEST_BLOCK = 65535  # Levanter keeps a place within a block in 16 bits
_BLOCKS = (2048, 4096, 8192, 16384, 32768, LARGEST_BLOCK)  # the first is its default
_TOLERANCE = 0.01  # relative to a share


@dataclass(frozen=True)
class Block:
    size: int
    weights: list[float] | list[int]  # to put in the config
    drawn: Floats  # the shares that Levanter then draws


def block_for(shares: Floats) -> Block:
    """The smallest block that keeps each of the `shares`, which add up to 1, within 1%; or else the largest.

    If even there the remainder would inflate a domain, the weights become whole numbers that add up to the
    block size. Levanter scales them back to exactly those numbers, so nothing remains.
    """
    for size in _BLOCKS:
        drawn = _levanters_counts(shares, size) / size
        errors = drawn / shares - 1
        if np.abs(errors).max() <= _TOLERANCE:
            break
    if errors.max() <= _TOLERANCE:
        return Block(size, shares.tolist(), drawn)
    counts = _nearest_counts(shares, size)
    return Block(size, counts.tolist(), counts / size)


def _levanters_counts(shares: Floats, size: int) -> Integers:
    # A product that is whole here may fall just short in Levanter, which reads the share from a decimal.
    counts = (shares * size * (1 - 1e-9)).astype(np.int64)
    counts[counts.argmax()] += size - counts.sum()
    return counts


def _nearest_counts(shares: Floats, size: int) -> Integers:
    """Whole numbers that add up to `size`, each less than 1 from its share, by the largest remainders."""
    exact = shares * size
    counts = exact.astype(np.int64)
    order = np.argsort(counts - exact, kind="stable")
    counts[order[: size - counts.sum()]] += 1
    return counts


log = logging.getLogger(__name__)

_NOTABLE_ERROR = 0.05  # of a share that Levanter draws, relative to the weight
_REMOTE = re.compile(r"[a-z][a-z0-9+]+://|dbfs:/")  # what Mosaic downloads from


@dataclass(frozen=True)
class Entry:
    name: str
    share: float
    paths: list[str]
    format: str = "jsonl"
    split: str | None = None  # the subfolder that has the shards
    epochs: float | None = None  # how often the run may see it, if repetition is capped


@dataclass(frozen=True)
class Reading:
    """How the trainer reads every domain."""

    fields: Sequence[str]  # that hold the text
    sequence_length: int | None = None  # at which it cuts each document, if it does


@dataclass(frozen=True)
class Trainer:
    write: Callable[[Sequence[Entry], Reading], str]
    # What a domain's path is called if none is given. Without it, the trainer reads text, from patterns.
    placeholder: str | None = None
    # Where a path's tokens are, which weigh several paths of one domain. Without it, they stay together.
    tokens_at: str | None = None
    most: float = math.inf
    units: tuple[str, ...] = ("tokens",)  # the first is the default
    keeps_zeros: bool = False
    formats: tuple[str, ...] = ()  # of the text that it reads
    has_splits: bool = False  # whether a path's shards may be in a subfolder
    cuts_documents: bool = False  # whether it drops what a document has beyond the sequence length


class _Quoted(str):
    """A user's string, such as `no`, which YAML would otherwise read as something else."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _decimal(share: float) -> str:
    """With no exponent, since YAML 1.1 reads 1e-05 as a string."""
    return np.format_float_positional(share, precision=12, fractional=False, trim="0")


_Dumper.add_representer(_Quoted, lambda to, text: to.represent_scalar("tag:yaml.org,2002:str", text, '"'))
_Dumper.add_representer(
    float, lambda to, share: to.represent_scalar("tag:yaml.org,2002:float", _decimal(share))
)


def _yaml(config: object) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=math.inf)


def _quoted(texts: Sequence[str]) -> list[_Quoted]:
    return list(map(_Quoted, texts))


def _megatron(entries: Sequence[Entry], _: Reading) -> str:
    words = []
    for entry in entries:
        if re.search(r"^-|[\s'\"]", prefix := entry.paths[0]) or not prefix.isprintable():
            raise DsirError(
                f"Megatron cannot take the path {prefix!r}. "
                "Give one without spaces, quotes or a leading dash."
            )
        words += [_decimal(entry.share), prefix]
    return f"--data-path {shlex.join(words)} --split 98,1,1\n"


def _neox(entries: Sequence[Entry], _: Reading) -> str:
    log.info("NeoX also needs validation and test data; replace valid_text_document and test_text_document.")
    config = {
        "train_data_paths": _quoted([entry.paths[0] for entry in entries]),
        "train_data_weights": [entry.share for entry in entries],
    }
    return _yaml(
        config | {f"{split}_data_paths": _quoted([f"{split}_text_document"]) for split in ("valid", "test")}
    )


def _levanter(entries: Sequence[Entry], reading: Reading) -> str:
    text_field, *others = reading.fields
    if others:
        raise DsirError(
            f"Levanter reads one field, and these weights are of {some_of(reading.fields)}. Join them first."
        )
    text = {} if text_field == "text" else {"format": {"type": "text", "text_key": _Quoted(text_field)}}
    if "." in text_field:
        log.warning("Levanter does not look inside objects; %s must be a key of the row itself.", text_field)
    names = _quoted([entry.name for entry in entries])
    shares = np.array([entry.share for entry in entries])
    block = block_for(shares)
    if lost := [name for name, drawn in zip(names, block.drawn, strict=True) if not drawn]:
        log.warning(
            "Levanter never samples a weight below 1/%d, as of %s. "
            "Raise it with `dsir mix --pin`, or use `dsir blend`.",
            LARGEST_BLOCK,
            some_of(lost),
        )
    if inexact := [
        f"{name} at {ratio:.2f} times its weight"
        for name, ratio in zip(names, block.drawn / shares, strict=True)
        if ratio and abs(ratio - 1) > _NOTABLE_ERROR
    ]:
        log.warning(
            "Levanter's shares are multiples of 1/%d, so it samples %s. For exact shares, use `dsir blend`.",
            LARGEST_BLOCK,
            some_of(inexact),
        )
    components = {
        name: {"source": {"type": "url", "train_urls": _quoted(entry.paths)}, **text}
        for name, entry in zip(names, entries, strict=True)
    }
    data = {
        "components": components,
        "train_weights": dict(zip(names, block.weights, strict=True)),
        "mixture_block_size": block.size,
    }
    return _yaml({"data": data})


def _mosaic(entries: Sequence[Entry], reading: Reading) -> str:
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
    if reading.sequence_length:
        dataset["max_seq_len"] = reading.sequence_length
    return _yaml({"train_loader": {"dataset": dataset}})


def _nanotron(entries: Sequence[Entry], _: Reading) -> str:
    dataset = {
        "dataset_folder": _quoted([entry.paths[0] for entry in entries]),
        "dataset_weights": [entry.share for entry in entries],
    }
    return _yaml(
        {"data_stages": [{"name": "main", "start_training_step": 1, "data": {"seed": 1, "dataset": dataset}}]}
    )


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


def _hf(entries: Sequence[Entry], reading: Reading) -> str:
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
    return {{"text": "\\n".join(text_at(row, field) for field in {list(reading.fields)!r})}}


def load(name):
    options = {{"data_files": data_files[name], "split": "train", "streaming": True}}
    if name in tables:
        return load_dataset(tables[name], **options).map(text_of).select_columns("text")
    # Read as lines, since the "json" loader fails on shards whose other fields differ.
    lines = load_dataset("text", encoding="utf-8-sig", **options)
    return lines.map(lambda line: text_of(json.loads(line["text"].strip() or "{{}}")))


domains = [load(name).filter(lambda row: row["text"].strip()) for name in data_files]
{ending}"""


def _doremi(entries: Sequence[Entry], _: Reading) -> str:
    shares = {os.path.basename(os.path.normpath(entry.paths[0])): entry.share for entry in entries}
    if len(shares) < len(entries):
        raise DsirError("DoReMi knows a domain by its folder's name, and two have the same. Rename one.")
    return (
        json.dumps({"train_domain_weights": shares, "eval_domain_weights": shares}, indent=2, sort_keys=True)
        + "\n"
    )


TRAINERS = {
    "megatron": Trainer(_megatron, "{}_text_document", "{}.bin", 32766),
    "neox": Trainer(_neox, "{}_text_document", "{}.bin", 254),
    "levanter": Trainer(_levanter, formats=("jsonl", "parquet")),
    "mosaic": Trainer(
        _mosaic, "mds/{}", "{}/*.mds*", units=("tokens", "documents"), has_splits=True, cuts_documents=True
    ),
    "nanotron": Trainer(_nanotron, "tokenized/{}", "{}/*.ds"),
    "hf": Trainer(_hf, formats=("jsonl", "parquet", "arrow"), units=("documents", "tokens")),
    "doremi": Trainer(_doremi, "{}", "{}/**", keeps_zeros=True),
}
