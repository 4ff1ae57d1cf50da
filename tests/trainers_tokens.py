"""Token files, loaded through the exported configs by the trainers' own readers: `make trainers`."""

import shlex
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from datatrove.utils.dataset import DatatroveFolderDataset
from helpers import POOL, texts_in, write
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import get_blend_from_list
from olmo_core.data import NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.data.source_mixture import SourceMixtureDatasetConfig, SourceMixtureList
from olmo_core.data.utils import iter_document_indices
from token_helpers import END, byte_pair_definition, reference, write_tokenizer

import dsir

SHARES = {"code": 0.3, "forum": 0.7}
LENGTH = 128


@pytest.fixture(params=[1_000, 70_000], ids=["two bytes", "four bytes"])
def corpus(request, tmp_path):
    """A blend with repeats and validation rows, and a function that tokenizes it and exports the config."""
    tokenizer = write_tokenizer(tmp_path / "tokenizer", byte_pair_definition(request.param))
    loaded, _ = reference(tokenizer)
    weights = write(tmp_path / "weights.json", [SHARES])
    options = {"by_domain": True, "validation": 10, "tokenizer": tokenizer, "quiet": True}
    blended = dsir.blend(POOL, weights=weights, tokens="300K", out=tmp_path / "blended", **options).out
    end = loaded.token_to_id(END)

    def export(to, trainer):
        dsir.tokenize(blended, to=to, shard_size="150KB", out=tmp_path / "tokens", quiet=True)
        return dsir.export(tmp_path / "tokens", to=trainer)

    def decode(ids):
        """Return the texts that end in some ids."""
        ids = list(map(int, ids))
        ends = [at + 1 for at, token in enumerate(ids) if token == end]
        return [loaded.decode(ids[start : stop - 1]) for start, stop in pairwise([0, *ends])]

    def domains_of(ids, top="data"):
        """Return the domains that have the text of a training sequence."""
        text = max(decode([*ids, end]), key=len).strip("\ufffd")
        return [name for name in SHARES if text in joined[top, name]]

    rows = {(top, name): texts_in(blended / top / name) for top in ("data", "validation") for name in SHARES}
    joined = {key: "\0".join(texts) for key, texts in rows.items()}
    return SimpleNamespace(
        export=export, decode=decode, domains_of=domains_of, rows=rows, end=end, size=request.param
    )


def test_megatron_reads_the_rows_and_draws_the_shares(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # no process group is started
    words = shlex.split(corpus.export("megatron", "megatron"))
    split = words.index("--valid-data-path")
    blends = {
        "data": get_blend_from_list(words[1:split]),
        "validation": get_blend_from_list(words[split + 1 :]),
    }
    for top, (prefixes, _) in blends.items():
        datasets = list(map(IndexedDataset, prefixes))  # each unmaps its file when it is deleted
        found = [corpus.decode(document) for dataset in datasets for document in dataset[:]]
        assert found == [[text] for name in SHARES for text in corpus.rows[top, name]]

    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend_per_split=[*blends.values(), None],
        path_to_cache=str(tmp_path / "cache"),
        tokenizer=SimpleNamespace(vocab_size=corpus.size, eod=corpus.end, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    training, validation, _ = BlendedMegatronDatasetBuilder(
        GPTDataset, [500, 50, 0], lambda: True, config
    ).build()
    for top, dataset in (("data", training), ("validation", validation)):
        drawn = Counter(name for sample in dataset for name in corpus.domains_of(sample["tokens"], top))
        assert {name: count / len(dataset) for name, count in drawn.items()} == pytest.approx(
            SHARES, abs=0.03
        )


def test_datatrove_reads_the_rows_with_their_positions(corpus):
    """nanotron's dataset is a subclass of this one, and is given these arguments."""
    dataset = yaml.safe_load(corpus.export("nanotron", "nanotron"))["data_stages"][0]["data"]["dataset"]
    assert dataset["dataset_weights"] == list(SHARES.values())
    for name, folder in zip(SHARES, dataset["dataset_folder"], strict=True):
        options = {
            "filename_pattern": "*.ds",
            "recursive": False,
            "token_size": dataset["token_size_in_bytes"],
        }
        reader = DatatroveFolderDataset(folder, LENGTH, return_positions=True, **options)
        rows = corpus.rows["data", name]
        for file in reader.files:
            samples = [file[k] for k in range(len(file))]
            texts = corpus.decode(np.concatenate([sample["input_ids"] for sample in samples]))
            assert texts == rows[: len(texts)]
            rows = rows[file.fs.size(f"{file.file_path}.index") // 8 :]
            for sample in samples:
                assert ((sample["positions"][1:] == 0) == (sample["input_ids"][:-1] == corpus.end)).all()
        assert len(reader.files) > 1
        assert not rows


def test_olmo_reads_the_rows_and_draws_the_shares(corpus, tmp_path):
    text = corpus.export("npy", "olmo")
    sources = SourceMixtureList.from_yaml(write(tmp_path / "sources.yaml", text.encode()))
    mixture = SourceMixtureDatasetConfig(sources, 300_000, global_batch_size=LENGTH, render_tables=False)
    tokenizer = TokenizerConfig(vocab_size=corpus.size, eos_token_id=corpus.end, pad_token_id=corpus.end)
    config = NumpyFSLDatasetConfig.from_src_mix(
        mixture, tokenizer=tokenizer, sequence_length=LENGTH, work_dir=str(tmp_path / "work")
    )
    for source in sources.sources:
        found = []
        for path in source.paths:
            ids = np.memmap(path, config.get_dtype(), "r")
            found += [corpus.decode(ids[start:end]) for start, end in iter_document_indices(path)]
        assert found == [[text] for text in corpus.rows["data", source.source_name]]

    dataset = config.build()
    dataset.prepare()
    drawn = Counter(name for k in range(len(dataset)) for name in corpus.domains_of(dataset[k]["input_ids"]))
    assert {name: count / len(dataset) for name, count in drawn.items()} == pytest.approx(SHARES, abs=0.03)
