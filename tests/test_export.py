"""`dsir export`, read back as its trainers read it. See also trainers.py and real_levanter.py."""

import json
import shlex
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import yaml
from helpers import AWKWARD, ROOT, cli, mix, write, write_domains, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import store

import dsir
from dsir import DsirError
from dsir.mixture.weights import WeightsFile, folder_names, length_histograms, mean_cut_length

KEPT = {name: share for name, share in AWKWARD.items() if share}
PATHS = {"no": "no", "Wikipedia (en)": "1e3", "rare": "a:#[b]"}


@pytest.fixture
def weights(tmp_path):
    return write(tmp_path / "weights.json", [AWKWARD])


def megatron(text):
    flag, *words, split, _ = shlex.split(text)
    assert (flag, split) == ("--data-path", "--split")
    return dict(zip(words[1::2], map(float, words[::2]), strict=True))


def neox(text):
    config = yaml.safe_load(text)
    assert {"valid_data_paths", "test_data_paths"} < set(config)
    return dict(zip(config["train_data_paths"], config["train_data_weights"], strict=True))


def levanter(text):
    data = yaml.safe_load(text)["data"]
    urls = {name: component["source"]["train_urls"] for name, component in data["components"].items()}
    return {urls[name][0]: share for name, share in data["train_weights"].items()}


def mosaic(text):
    streams = yaml.safe_load(text)["train_loader"]["dataset"]["streams"]
    return {stream["local"]: stream["proportion"] for stream in streams.values()}


def nanotron(text):
    dataset = yaml.safe_load(text)["data_stages"][0]["data"]["dataset"]
    return dict(zip(dataset["dataset_folder"], dataset["dataset_weights"], strict=True))


@pytest.mark.parametrize("read", [megatron, neox, levanter, mosaic, nanotron], ids=lambda read: read.__name__)
def test_paths_and_weights_come_back_and_a_zero_is_left_out(weights, read):
    result = cli("export", weights, "--to", read.__name__, *(f"--path={n}={p}" for n, p in PATHS.items()))
    assert read(result.stdout) == {PATHS[name]: share for name, share in KEPT.items()}
    assert "weight of 0: off" in result.stderr


def test_doremi_keeps_every_domain_and_its_file_can_be_read_again(tmp_path, weights):
    config = dsir.export(weights, to="doremi")
    assert json.loads(config) == {"train_domain_weights": AWKWARD, "eval_domain_weights": AWKWARD}
    assert WeightsFile.load(write(tmp_path / "doremi.json", config.encode())).weights == AWKWARD


@pytest.mark.parametrize("name", ["weights", "train_domain_weights", "format_version", "unit"])
@pytest.mark.parametrize("within", [None, "weights", "train_domain_weights"])
def test_a_domain_may_be_named_like_a_key_of_the_file(tmp_path, name, within):
    shares = {name: 0.25, "web": 0.75}
    assert (
        WeightsFile.load(write(tmp_path / "w.json", [{within: shares} if within else shares])).weights
        == shares
    )


@given(st.dictionaries(st.text(max_size=200), st.floats(1e-12, 1), min_size=1, max_size=4))
def test_any_name_and_share_survive_yaml(tmp_path, shares):
    printed = cli("export", write(tmp_path / "w.json", [shares]), "--to", "levanter").stdout
    wanted = {name: share / sum(shares.values()) for name, share in shares.items()}
    assert yaml.safe_load(printed)["data"]["train_weights"] == pytest.approx(wanted, rel=1e-8)


@given(st.sets(st.text("aA /._2\0é", max_size=4)))
def test_folder_names_are_distinct_and_stay_in_their_folder(names):
    folders = folder_names(names).values()
    assert len({folder.casefold() for folder in folders}) == len(names)
    assert not any(folder.startswith(".") or {*"/ \0"} & {*folder} for folder in folders)


def test_levanters_block_grows_to_hold_a_small_weight(tmp_path, weights, caplog):
    small = write(tmp_path / "small.json", [{"a": 0.9996, "b": 0.0004}])
    assert yaml.safe_load(dsir.export(small, to="levanter"))["data"]["mixture_block_size"] * 0.0004 >= 10
    assert "never samples" not in caplog.text
    dsir.export(weights, to="levanter")
    assert "never samples a weight below 1/65535, as of rare" in caplog.text


def drawn_by_levanter(config):
    """Each domain's share of a block, by Levanter's rule. real_levanter.py asks Levanter itself."""
    data = yaml.safe_load(config)["data"]
    size = data["mixture_block_size"]
    assert size < 2**16
    total = sum(data["train_weights"].values())
    counts = np.array([int(weight / total * size) for weight in data["train_weights"].values()])
    counts[counts.argmax()] += size - counts.sum()
    return counts / size


@given(st.sampled_from([2, 22, 64, 150, 300, 1000]), st.sampled_from([0, 0.1, 1]), st.integers(0, 99))
@settings(max_examples=20)
def test_levanter_gives_no_domain_the_remainder_of_a_block(tmp_path, domains, spread, seed):
    shares = np.random.default_rng(seed).lognormal(0, spread, domains)
    shares /= shares.sum()
    weights = write(tmp_path / "w.json", [{f"d{k}": share for k, share in enumerate(shares.tolist())}])
    drawn = drawn_by_levanter(dsir.export(weights, to="levanter"))
    assert drawn == pytest.approx(shares, rel=0.01, abs=1 / 65535)


def test_a_share_that_levanter_can_only_approach_gets_a_warning(tmp_path, caplog):
    dsir.export(write(tmp_path / "w.json", [{"a": 1 - 2.5 / 65535, "b": 2.5 / 65535}]), to="levanter")
    assert "b at 0.80 times its weight" in caplog.text


def mosaic_dataset(weights, **options):
    return yaml.safe_load(dsir.export(weights, to="mosaic", **options))["train_loader"]["dataset"]


@pytest.mark.parametrize("url", ["s3://bucket/web", "gs://bucket/web", "dbfs:/Volumes/web"])
def test_mosaic_downloads_a_url_to_a_folder_for_each_stream(weights, url):
    streams = mosaic_dataset(weights, path={"no": url, "rare": f"{url}2/train"})["streams"]
    assert streams["no"] == {"remote": url, "local": "mds-cache/no", "split": "train", "proportion": 0.7}
    assert streams["rare"] == {"remote": f"{url}2/train", "local": "mds-cache/rare", "proportion": 0.00001}


@pytest.mark.parametrize(
    ("folders", "given", "split"),
    [
        (["."], None, None),
        (["train", "train_small", "val"], None, "train"),
        (["train_small", "val"], None, "train_small"),
        ([".", "0", "1"], None, None),
        (["train", "val"], "val", "val"),
        ([], ".", None),
    ],
)
def test_mosaics_split_is_where_the_shards_are(tmp_path, weights, folders, given, split):
    for folder in folders:
        write(tmp_path / "mds" / folder / "index.json", b"{}")
    stream = mosaic_dataset(weights, path={"no": tmp_path / "mds"}, split=given)["streams"]["no"]
    assert stream.get("split") == split


def test_mosaic_is_known_not_to_download_over_http(weights, caplog):
    mosaic_dataset(weights, path={"no": "http://127.0.0.1/web"})
    assert "Mosaic cannot download over HTTP" in caplog.text


def test_mosaic_is_not_given_a_split_that_is_not_for_training(tmp_path, weights):
    write(tmp_path / "mds/val/index.json", b"{}")
    with pytest.raises(DsirError, match=r"has no train/, but has val.*--split"):
        mosaic_dataset(weights, path={"no": tmp_path / "mds"})


@given(st.lists(st.integers(0, 10**6), min_size=1).filter(any), st.integers(1, 10**5), st.floats(0.5, 3))
def test_the_histogram_gives_the_mean_of_the_cut_lengths(lengths, cut, rate):
    lengths = np.array(lengths)
    bins = length_histograms(lengths, np.zeros_like(lengths), 1)[0].tolist()
    wanted = np.minimum(rate * lengths, cut).mean()
    assert mean_cut_length(bins, rate * lengths.mean(), cut) == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize(("given", "cut"), [(None, 2048), (64, 64)])
def test_mosaic_draws_documents_so_that_their_cut_tokens_have_the_shares(tmp_path, caplog, given, cut):
    lengths = {"even": [100] * 50, "uneven": [10] * 45 + [5000] * 5}
    for name, sizes in lengths.items():
        texts = [" ".join([f"{name}{k}"] * size) for k, size in enumerate(sizes)]
        write_texts(tmp_path / f"pool/{name}.jsonl", texts)
    pins = {"even": 0.2, "uneven": 0.8}
    mixed = mix(tmp_path / "out", tmp_path / "pool", steps=1, pin=pins, train_tokens=40_000, max_epochs=2)
    dataset = mosaic_dataset(mixed.out / "weights.json", unit="documents", sequence_length=given)
    tokens = {
        name: stream["proportion"] * np.minimum(lengths[name], cut).mean()
        for name, stream in dataset["streams"].items()
    }
    assert tokens["even"] / sum(tokens.values()) == pytest.approx(0.2)
    assert dataset["max_seq_len"] == cut
    assert "above --max-epochs 2" in caplog.text


def test_without_a_histogram_the_mean_length_is_cut(caplog):
    stored = ROOT / "tests/stored/mix-format-1/weights.json"
    streams = mosaic_dataset(stored, unit="documents", sequence_length=1)["streams"]
    shares = {name: stream["proportion"] for name, stream in streams.items()}
    assert shares == pytest.approx(WeightsFile.load(stored).weights)
    assert "has only the mean length" in caplog.text


def test_several_paths_share_a_weight_by_size(tmp_path):
    files = [write(tmp_path / "a.bin", bytes(100)), write(tmp_path / "b.bin", bytes(300))]
    weights = write(tmp_path / "w.json", [{"web": 0.8, "code": 0.2}])
    assert megatron(dsir.export(weights, to="megatron", path={"web": files})) == {
        str(tmp_path / "a"): 0.2,
        str(tmp_path / "b"): 0.6,
        "code_text_document": 0.2,
    }


def test_a_partition_folder_can_be_given_a_path(tmp_path):
    weights = write(tmp_path / "w.json", [{"lang": 0.5, "lang=en": 0.5}])
    config = dsir.export(weights, to="megatron", path=["lang=en=t/lang=en", "lang=x=y"])
    assert megatron(config) == {"x=y": 0.5, "t/lang=en": 0.5}


@pytest.fixture
def hf(tmp_path):
    """Runs the export of these weights, and gives its variables."""

    def run(weights):
        exec(dsir.export(write(tmp_path / "w.json", [weights]), to="hf"), names := {})
        return names

    return run


def test_datasets_reads_shards_whose_other_fields_differ(tmp_path, hf):
    write(tmp_path / "a/1.jsonl", [{"doc": {"body": "x\u2028", "n": 1}}, {"doc": {"body": None}}])
    write(tmp_path / "a/2.jsonl", '\ufeff{"doc": {"body": "y\u2028", "n": "1"}, "url": 1}\r\n\r\n'.encode())
    write(tmp_path / "b/1.jsonl.zst", [{"doc.body": "z"}])
    domains = {name: {"paths": [f"{tmp_path}/{name}/*"]} for name in "ab"}
    names = hf({"weights": {"a": 0.5, "b": 0.5}, "domains": domains, "text_field": "doc.body"})
    assert {row["text"] for row in names["mixture"]} == {"x\u2028", "y\u2028", "z"}


def test_datasets_reads_tables_messages_and_joined_fields(tmp_path, hf):
    store(tmp_path / "a.parquet", [{"title": "t", "turns": [{"from": "me", "value": "x"}, {"value": "y"}]}])
    store(tmp_path / "b.jsonl", [{"title": "u", "turns": ["z"]}])
    domains = {name: {"paths": [f"{tmp_path}/{name}.*"]} for name in "ab"}
    names = hf({"weights": {"a": 0.5, "b": 0.5}, "domains": domains, "text_field": ["title", "turns"]})
    assert {row["text"] for row in names["mixture"]} == {"t\nx\n\ny", "u\nz"}


def test_a_format_that_the_trainer_would_misread_gets_a_warning(tmp_path, caplog):
    path = {"a": store(tmp_path / "a.csv", [{"text": "x"}])}
    dsir.export(write(tmp_path / "w.json", [{"a": 1}]), to="levanter", path=path)
    assert "a is stored as csv, which this config would misread" in caplog.text


def test_what_lies_beside_a_domains_shards_is_not_exported(tmp_path, caplog):
    for name in ("0.jsonl", "1.jsonl", "0.parquet"):
        store(tmp_path / "a" / name, [{"body": "x"}])
    store(tmp_path / "a/stats.csv", [{"file": "0.jsonl", "rows": 1}])
    weights = write(tmp_path / "w.json", [{"weights": {"a": 1}, "text_field": "body"}])
    config = yaml.safe_load(dsir.export(weights, to="levanter", path={"a": tmp_path / "a"}))
    assert config["data"]["components"]["a"]["source"]["train_urls"] == [f"{tmp_path}/a/**/*.jsonl"]
    assert "would misread" not in caplog.text


def test_datasets_draws_documents_so_that_tokens_have_their_shares(tmp_path, hf):
    domains = {}
    for k, (name, length) in enumerate(zip(AWKWARD, (1, 10, 1, 1), strict=True)):
        file = write_texts(tmp_path / f"{k}.jsonl.gz", [f"{k} " * length] * 500)
        domains[name] = {"documents": 500, "tokens": 500 * length, "paths": [str(file)]}
    names = hf({"weights": AWKWARD, "domains": domains})
    tokens = Counter(word for row in islice(names["mixture"], 10_000) for word in row["text"].split())
    assert tokens["0"] / tokens.total() == pytest.approx(0.7, abs=0.03)
    assert list(names["data_files"]) == list(KEPT)


@pytest.mark.parametrize("cap", [2, 1.5, 0.5])
def test_datasets_repeats_no_domain_past_the_cap(tmp_path, cap):
    pool = write_domains(tmp_path / "pool", rows=40, words=50, small=500)
    write_domains(pool, rows=200, words=100, large=500)
    run = int(4000 * cap)  # so the half of it that is pinned to the small domain just reaches the cap
    mixed = mix(tmp_path / "out", pool, steps=1, pin={"small": 0.5}, train_tokens=run, max_epochs=cap)
    names = {}
    exec(dsir.export(mixed.out / "weights.json", to="hf"), names)
    seen = Counter(row["text"] for row in names["mixture"])
    small = [times for text, times in seen.items() if "small" in text]
    assert max(small) == np.ceil(cap)
    assert sum(small) == 40 * cap
    assert sum(len(text.split()) * times for text, times in seen.items()) == pytest.approx(run, abs=100)


def test_datasets_takes_a_capped_domain_whose_share_is_under_one_row(tmp_path, hf):
    domains = {}
    for name in "ab":
        file = write_texts(tmp_path / f"{name}.jsonl", [f"{name}{k}" for k in range(10)])
        domains[name] = {"documents": 10, "tokens": 10, "paths": [str(file)]}
    names = hf({"weights": {"a": 0.001, "b": 0.999}, "domains": domains, "train_tokens": 50, "max_epochs": 2})
    assert Counter(row["text"] for row in names["mixture"]) == {f"b{k}": 2 for k in range(10)}


def test_weights_of_format_1_open():
    stored = ROOT / "tests/stored/mix-format-1/weights.json"
    assert WeightsFile.load(stored).to_json() == json.loads(stored.read_text("utf-8"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1,\n"b": }', "line 2: not valid JSON"),
        (b"[0.5, 0.5]", "holds no weights"),
        (b'{"a": -1, "b": 2}', "'a' must be a number that is 0 or more"),
        (b'{"a": NaN}', "'a' must be a number"),
        (b'{"a": "0.5"}', "'a' must be a number"),
        (b'{"a": 0}', "no weight above 0"),
        (b'{"format_version": 2, "weights": {"a": 1}}', "later version"),
        (b'{"format_version": 1, "outputs": []}', "holds no weights"),
        (b'{"weights": {"a": 1}, "domains": {"a": {"tokens": "x"}}}', "damaged"),
        (b'{"weights": {"a": 1}, "text_field": 5}', "damaged"),
        (b'{"weights": {"a": 1}, "domains": {"a": {"lengths": [[1]]}}}', "damaged"),
        (b'{"weights": {"a": 1}, "max_epochs": 2}', "damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(DsirError, match=rf"w\.json.*{message}"):
        dsir.export(write(tmp_path / "w.json", content), to="hf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "megatron", "path": {"no": "a b"}}, "without spaces"),
        ({"to": "megatron", "unit": "documents"}, "--unit must be tokens"),
        ({"to": "mosaic", "sequence_length": 8}, "with --unit documents"),
        ({"to": "mosaic", "unit": "documents", "sequence_length": 0}, "--sequence-length must be"),
        ({"to": "hf", "split": "train"}, "--split is for --to mosaic"),
        ({"to": "neox", "path": {"rar": "x"}}, "Did you mean 'rare'"),
        ({"to": "nanotron", "path": {"no": ["gone", "lost"]}}, "nothing at gone"),
    ],
)
def test_what_a_trainer_cannot_take_is_refused(weights, options, message):
    with pytest.raises(DsirError, match=message):
        dsir.export(weights, **options)
