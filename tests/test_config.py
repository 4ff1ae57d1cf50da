"""Recorded settings and cache keys follow from the configs' fields."""

import inspect
from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, ROOT, write

import dsir
from dsir.runtime.config import cache_key, input_files, record_of, section, setting, unrecorded

# These say where and how a command runs, or only save work.
UNRECORDED = {
    "out",
    "workers",
    "executor",
    "address",
    "work_dir",
    "overwrite",
    "quiet",
    "scores",
    "dry_run",
    "update",
    "device",
}
BUDGETS = {"docs": 7, "tokens": 700, "bytes": 7000, "fraction": 0.07, "min_score": 2}
OTHER_VALUES = {
    **BUDGETS,
    "pool": POOL / "code.jsonl",
    "selected": POOL / "forum.jsonl",
    "selections": POOL / "forum.jsonl",
    "target": ASTRONOMY,
    "heldout": POOL / "weather.jsonl",
    "exclude": ASTRONOMY,
    "dedupe": False,
    "decontaminate": False,
    "features": "reference",
    "ngrams": 3,
    "buckets": 99,
    "temperature": 2,
    "chunk": 50,
    "min_tokens": 3,
    "seed": 1,
    "shard_size": "1MB",
    "validation": 3,
    "paths": POOL / "code.jsonl",
    "to": "npy",
    "eos_token": "a",
    "format": "parquet",
    "compress": "gzip",
    "on_error": "skip",
    "part": "1/1",
    "domain": {"all": POOL},
    "clusters": 3,
    "proxy": "transformer",
    "size": "small",
    "steps": 7,
    "repeats": 2,
    "rounds": 2,
    "reference": "natural",
    "clip": "token",
    "step_size": 0.5,
    "group_adjustment": 1,
    "alpha": 0.5,
    "train_tokens": "1M",
    "max_epochs": 3,
    "pin": {"code": 0.1},
    "avoid": ASTRONOMY,
    "labels": CONTRACTS,
    "label": "1",
    "per": "id",
    "where": "id != a",
}
LABELS = {"target": None, "labels": ASTRONOMY, "label_field": "meta.domain"}
# What an option needs beside it.
COMPANIONS = {
    "labels": LABELS,
    "label_field": LABELS,
    "label": {"target": None, "model": ROOT / "tests/stored/fasttext/words.bin", "label": "0"},
    "score_field": {"target": None, "score_field": "meta.score"},
    "exclude_field": {"exclude": ASTRONOMY},
    "target_field": {"target": CONTRACTS},
    "size": {"proxy": "transformer"},
    "group_adjustment": {"method": "group-dro"},
    "alpha": {"method": "cvar"},
    "max_epochs": {"train_tokens": "1M"},
}


class Recorded(Exception):
    pass


@pytest.mark.parametrize(
    "command",
    [dsir.select, dsir.score, dsir.report, dsir.compare, dsir.sweep, dsir.mix, dsir.blend, dsir.tokenize],
)
def test_every_option_that_can_change_a_result_is_recorded(
    command, tmp_path, model, letters, byte_pairs, monkeypatch
):
    def stop(out, work, record, *_):
        raise Recorded(record)

    def record(options):
        with pytest.raises(Recorded) as stopped:
            command(out=tmp_path / "out", quiet=True, **options)
        return stopped.value.args[0]

    pytest.importorskip("torch")
    monkeypatch.setattr("dsir.commands.run.OutputFolder", stop)
    weights = [write(tmp_path / f"{k}.json", b'{"code": %d, "forum": 1}' % k) for k in (1, 2)]
    usual = {
        dsir.select: {"pool": POOL, "target": CONTRACTS, "docs": 5},
        dsir.score: {"pool": POOL, "model": model},
        dsir.report: {"selected": POOL / "code.jsonl", "pool": POOL, "target": CONTRACTS},
        dsir.compare: {"selections": POOL / "code.jsonl", "pool": POOL, "heldout": CONTRACTS},
        dsir.sweep: {
            "pool": POOL,
            "target": CONTRACTS,
            "heldout": POOL / "recipes.jsonl",
            "train_tokens": 9000,
        },
        dsir.mix: {"pool": POOL},
        dsir.blend: {"pool": POOL, "weights": weights[0], "tokens": 500},
        dsir.tokenize: {"paths": POOL, "tokenizer": byte_pairs, "to": "megatron"},
    }[command]
    values = OTHER_VALUES | {"tokenizer": letters, "weights": weights[1], "compare": weights[1]}
    values["model"] = write(tmp_path / "other.npz", model.read_bytes())
    if command is dsir.tokenize:
        values["tokenizer"] = write(tmp_path / "tokenizer.json", byte_pairs.read_bytes())
    values["method"] = "cvar" if command is dsir.mix else "dsir"
    for name, parameter in inspect.signature(command).parameters.items():
        if name in UNRECORDED or parameter.kind is parameter.VAR_KEYWORD:
            continue
        before = usual | COMPANIONS.get(name, {})
        if command is dsir.score:
            before.pop("target", None)
        after = before | ({"docs": None} if command is dsir.select and name in BUDGETS else {})
        if command in (dsir.select, dsir.sweep) and name == "model":
            after["target"] = None
        if name.endswith("_field"):
            after[name] = "id"
        else:
            after[name] = True if parameter.default is False else values[name]
        assert record(after) != record(before), name


@dataclass(frozen=True)
class Inner:
    python_name: int = setting("stored_name", omit=0)
    files: list = input_files("data")


@dataclass(frozen=True)
class Outer:
    first: str = setting("first", encode=str.upper)
    inner: Inner = section()
    workers: int = unrecorded()


def test_fields_are_recorded_under_their_stored_names():
    record = record_of(Outer("a", Inner(3, ["x"]), 8))
    assert record == {"settings": {"first": "A", "stored_name": 3}, "inputs": {"data": ["x"]}}
    assert record_of(Outer("a", Inner(0, []), 8)) == {"settings": {"first": "A"}, "inputs": {}}


def test_a_field_that_does_not_say_how_it_is_recorded_is_refused():
    @dataclass(frozen=True)
    class Forgetful(Outer):
        extra: int = field(default=1)

    with pytest.raises(TypeError, match=r"Forgetful\.extra"):
        record_of(Forgetful("a", Inner(0, []), 8))


def test_a_cache_key_depends_on_every_value_and_on_no_python_name():
    @dataclass(frozen=True)
    class Before:
        name = "rule"
        limit: int
        table: np.ndarray

    @dataclass(frozen=True)
    class Renamed:
        name = "rule"
        most: int
        weights: np.ndarray

    class Another(Before):
        name = "another rule"

    table = np.arange(3.0)
    assert cache_key(Before(1, table)) == cache_key(Renamed(1, table.copy()))
    others = [Before(1, table), Before(2, table), Before(1, table + 1e-9), Another(1, table)]
    assert len({cache_key(rule) for rule in others}) == len(others)
    with pytest.raises(TypeError, match="cannot be part of a cache key"):
        cache_key(Before(1, object()))
