"""Exports, read by trainers that need an environment of their own: `make trainers`."""

import shlex
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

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


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """Serves the subfolders of this test's folder as buckets, as far as a download needs."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


def test_mosaic_reads_a_url_and_folders_without_a_train_split(weights, s3):
    for folder in ("far/train", "flat", "near/train_small"):
        with MDSWriter(out=folder, columns={"text": "str"}) as writer:
            writer.write({"text": folder})
    write(weights, [{"a": 0.5, "b": 0.3, "c": 0.2}])
    config = dsir.export(weights, to="mosaic", path={"a": "s3://far", "b": "flat", "c": "near"})
    streams = yaml.safe_load(config)["train_loader"]["dataset"]["streams"]
    dataset = StreamingDataset(
        streams=[Stream(**stream) for stream in streams.values()], epoch_size=100, batch_size=1
    )
    assert Counter(sample["text"] for sample in dataset) == {
        "far/train": 50,
        "flat": 30,
        "near/train_small": 20,
    }


def test_mosaic_shards_share_a_domains_weight_by_size(weights):
    for folder, rows in (("a", 1000), ("b", 3000)):
        with MDSWriter(out=f"{folder}/train", columns={"text": "str"}) as writer:
            for _ in range(rows):
                writer.write({"text": "word " * 20})
    config = yaml.safe_load(dsir.export(weights, to="mosaic", path={"no": ["a", "b"]}))
    streams = list(config["train_loader"]["dataset"]["streams"].values())
    assert [stream["proportion"] for stream in streams[:2]] == pytest.approx([0.175, 0.525], rel=0.01)
