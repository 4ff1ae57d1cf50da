"""A mixture as each trainer's config spells it: the text of the config, given its entries."""

import json
import logging
import math
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
import yaml

from dsir.errors import DsirError, some_of
from dsir.mixture.trainer_entries import ConfigEntry, TrainerFormat, TrainerInput
from dsir.mixture.weights import folder_names
from dsir.simd.jit import Floats
from dsir.tokens.files import pretrained_name

log = logging.getLogger(__name__)

_MAX_BLOCK_SIZE = 65535  # Levanter keeps a position within a block in 16 bits
_BLOCK_SIZES = (2048, 4096, 8192, 16384, 32768, _MAX_BLOCK_SIZE)  # the first is Levanter's default
# Errors of a share that Levanter draws, relative to the weight: the one to aim for, and the one to warn of.
_TOLERANCE = 0.01
_NOTABLE_ERROR = 0.05
_REMOTE = re.compile(r"[a-z][a-z0-9+]+://|dbfs:/")  # what Mosaic downloads from
_MEGATRON_SPLIT = "98,1,1"
_MIN_SPLIT_DOCUMENTS = 100  # in a part, or Megatron's 1% of it may be empty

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


def _megatron(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    training = _megatron_blend(entries)
    if inputs.validation:
        return f"--train-data-path {training} --valid-data-path {_megatron_blend(inputs.validation)}\n"
    is_small = any(entry.documents and entry.documents < _MIN_SPLIT_DOCUMENTS for entry in entries)
    if not (inputs.has_repeats or is_small):
        return f"--data-path {training} --split {_MEGATRON_SPLIT}\n"
    log.warning(
        "This config has no validation data, since %s. `dsir blend --validation N` sets rows aside.",
        "--split would put repeated rows on both sides"
        if inputs.has_repeats
        else "a part is too small to split",
    )
    return f"--data-path {training} --split 100,0,0\n"


def _megatron_blend(entries: Sequence[ConfigEntry]) -> str:
    words = []
    for entry in entries:
        prefix = entry.paths[0]
        if re.search(r"^-|[\s'\"]", prefix) or not prefix.isprintable():
            raise DsirError(
                f"Megatron cannot take the path {prefix!r}. "
                "Give one without spaces, quotes or a leading dash."
            )
        words += [_decimal(entry.share), prefix]
    return shlex.join(words)


def _neox(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    """NeoX demands test data too, and gets the validation data for it."""
    config: dict[str, object] = {}
    for split, of_split in (("train", entries), ("valid", inputs.validation), ("test", inputs.validation)):
        if of_split:
            config[f"{split}_data_paths"] = _quoted([entry.paths[0] for entry in of_split])
            config[f"{split}_data_weights"] = [entry.share for entry in of_split]
        else:
            config[f"{split}_data_paths"] = _quoted([f"{split}_text_document"])
    if not inputs.validation:
        log.info(
            "NeoX also needs validation and test data. Replace valid_text_document and test_text_document, "
            "or tokenize a `dsir blend --validation N`."
        )
    return _yaml(config)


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


def _nanotron(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    dataset: dict[str, object] = {
        "dataset_folder": _quoted([entry.paths[0] for entry in entries]),
        "dataset_weights": [entry.share for entry in entries],
    }
    if inputs.tokens:  # nanotron finds these itself only in a local folder
        manifest = inputs.tokens.manifest
        dataset["tokenizer_name"] = _Quoted(pretrained_name(manifest["tokenizer"]["name"]))
        dataset["vocab_size"] = manifest["tokenizer"]["vocabulary_size"]
        dataset["token_size_in_bytes"] = np.dtype(manifest["dtype"]).itemsize
    return _yaml(
        {"data_stages": [{"name": "main", "start_training_step": 1, "data": {"seed": 1, "dataset": dataset}}]}
    )


def _olmo(entries: Sequence[ConfigEntry], inputs: TrainerInput) -> str:
    """OLMo stops at a source with too few tokens, unless that may be repeated.

    If the length of the run is not known, it is taken to have as many tokens as all sources together.
    """
    run_tokens = inputs.train_tokens or sum(entry.tokens for entry in entries)
    sources = []
    for entry in entries:
        source = {
            "source_name": _Quoted(entry.name),
            "target_ratio": entry.share,
            "paths": _quoted(entry.paths),
        }
        epochs = round(entry.share * run_tokens / entry.tokens, 9) if entry.tokens else 1
        if epochs > 1:
            source["max_repetition_ratio"] = (math.floor(100 * epochs) + 1) / 100
        sources.append(source)
    text = _yaml({"sources": sources})
    if inputs.tokens is None:
        return text
    manifest = inputs.tokens.manifest
    return (
        f"# For SourceMixtureList.from_yaml, with requested_tokens of at most {run_tokens}.\n"
        f"# dtype {manifest['dtype']}, vocab_size {manifest['tokenizer']['vocabulary_size']}, "
        f"eos_token_id {manifest['tokenizer']['eos_id']}\n{text}"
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
    "megatron": TrainerFormat(
        _megatron, "{}_text_document", "{}.bin", token_format="megatron", max_datasets=32766
    ),
    "neox": TrainerFormat(_neox, "{}_text_document", "{}.bin", token_format="megatron", max_datasets=254),
    "levanter": TrainerFormat(_levanter, text_formats=("jsonl", "parquet")),
    "mosaic": TrainerFormat(
        _mosaic, "mds/{}", "{}/*.mds*", units=("tokens", "documents"), has_splits=True, cuts_documents=True
    ),
    "nanotron": TrainerFormat(_nanotron, "tokenized/{}", "{}/*.ds", token_format="nanotron"),
    "olmo": TrainerFormat(_olmo, "tokenized/{}/*.npy", token_format="npy", lists_files=True),
    "hf": TrainerFormat(_hf, text_formats=("jsonl", "parquet", "arrow"), units=("documents", "tokens")),
    "doremi": TrainerFormat(_doremi, "{}", "{}/**", keeps_zeros=True, names_by_folder=True),
}
