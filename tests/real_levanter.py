"""The Levanter export, read by Levanter, which needs an environment of its own: `make trainers`."""

import io
from collections import Counter
from dataclasses import dataclass

import draccus
import numpy as np
import pytest
from helpers import AWKWARD, write
from levanter.data.dataset import ListAsyncDataset
from levanter.data.mixture import MixtureDataset
from levanter.data.text.datasets import LmDataConfig
from storing import store

import dsir


def loaded(weights, **options):
    """The export's `data` section, decoded as Levanter's training script decodes it."""

    @dataclass
    class Run:
        data: LmDataConfig

    return draccus.load(Run, io.StringIO(dsir.export(weights, to="levanter", **options))).data


def test_levanter_takes_the_names_and_the_weights(tmp_path):
    config = loaded(write(tmp_path / "w.json", [AWKWARD]))
    assert config.train_weights == {name: share for name, share in AWKWARD.items() if share}
    assert list(config.components) == list(config.train_weights)


def test_levanter_finds_each_domains_shards_and_text(tmp_path):
    store(tmp_path / "a/0.jsonl.zst", [{"body": "a0"}])
    store(tmp_path / "a/deep/1.jsonl.zst", [{"body": "a1"}])
    store(tmp_path / "b/0.parquet", [{"body": "b0"}])
    weights = write(tmp_path / "w.json", [{"weights": {"a": 0.5, "b": 0.5}, "text_field": "body"}])
    config = loaded(weights, path={name: tmp_path / name for name in "ab"})
    texts = {}
    for name, component in config.components.items():
        rows = component.source.get_shard_source("train")
        texts[name] = sorted(row[component.format.text_key] for row in rows)
    assert texts == {"a": ["a0", "a1"], "b": ["b0"]}


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize("domains", [2, 22, 64, 150, 1000])
def test_levanter_draws_each_domain_in_its_share(tmp_path, domains, spread):
    sizes = np.random.default_rng(0).lognormal(0, spread, domains)
    shares = {f"d{k}": share for k, share in enumerate((sizes / sizes.sum()).tolist())}
    config = loaded(write(tmp_path / "w.json", [shares]))
    block = config.mixture_block_size
    datasets = {name: ListAsyncDataset([name]) for name in config.components}
    mixture = MixtureDataset(datasets, config.train_weights, block, key=0).as_sync_dataset()
    drawn = Counter(mixture.get_batch(range(block)))
    wanted = {name: share * block for name, share in shares.items()}
    assert drawn == pytest.approx(wanted, rel=0.01, abs=1)
