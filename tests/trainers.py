"""Exports, read by trainers that need an environment of their own: `make trainers`."""

import shlex
from collections import Counter

import numpy as np
import pytest
import yaml
from helpers import AWKWARD, write
from megatron.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron.core.datasets.utils import get_blend_from_list
from streaming import MDSWriter, Stream, StreamingDataset

import dsir


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "weights.json", [AWKWARD])


def test_megatron_takes_the_blend_and_the_split(weights):
    _, *words, _, split = shlex.split(dsir.export(weights, to="megatron"))
    config = BlendedMegatronDatasetConfig(
        random_seed=1, sequence_length=8, blend=get_blend_from_list(words), split=split
    )
    prefixes = [f"{name}_text_document" for name in ("no", "Wikipedia_en", "rare")]
    assert config.blend == (prefixes, [0.7, 0.29999, 0.00001])
    assert np.array(config.split_matrix) == pytest.approx(np.array([[0, 0.98], [0.98, 0.99], [0.99, 1]]))


def test_mosaic_streams_each_domain_in_its_proportion(weights):
    streams = yaml.safe_load(dsir.export(weights, to="mosaic"))["train_loader"]["dataset"]["streams"]
    for name, stream in streams.items():
        with MDSWriter(out=f"{stream['local']}/train", columns={"text": "str"}) as writer:
            for _ in range(100):
                writer.write({"text": name})
    dataset = StreamingDataset(
        streams=[Stream(**stream) for stream in streams.values()], epoch_size=100_000, batch_size=1
    )
    drawn = Counter(sample["text"] for sample in dataset)
    assert drawn == pytest.approx({"no": 70_000, "Wikipedia (en)": 29_999, "rare": 1}, abs=1)


def test_mosaic_shards_share_a_domains_weight_by_size(weights):
    for folder, rows in (("a", 1000), ("b", 3000)):
        with MDSWriter(out=f"{folder}/train", columns={"text": "str"}) as writer:
            for _ in range(rows):
                writer.write({"text": "word " * 20})
    config = yaml.safe_load(dsir.export(weights, to="mosaic", path={"no": ["a", "b"]}))
    streams = list(config["train_loader"]["dataset"]["streams"].values())
    assert [stream["proportion"] for stream in streams[:2]] == pytest.approx([0.175, 0.525], rel=0.01)
