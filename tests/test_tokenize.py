"""`dsir tokenize`, and the configs that `dsir export` makes of its folder."""

import json
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from helpers import POOL, cli, records_in, snapshot, texts_in, write, write_domains, write_texts
from token_helpers import END, byte_pair_definition, documents_in, documents_of, reference, write_tokenizer

import dsir
from dsir import DsirError, UsageError
from dsir.mixture.tokenizing import TokenizeJob

FORMATS = ["megatron", "nanotron", "npy"]


@pytest.fixture
def tokenize(tmp_path, byte_pairs):
    def tokenize(paths, out="out", **options):
        usual = {"tokenizer": byte_pairs, "to": "megatron", "quiet": True}
        return dsir.tokenize(paths, out=tmp_path / out, **usual | options)

    return tokenize


@pytest.fixture
def pool(tmp_path):
    return write_domains(tmp_path / "pool", rows=150, words=20, web=300, code=900)


@pytest.mark.parametrize("to", FORMATS)
def test_each_domain_has_its_rows_ids_in_order(tokenize, byte_pairs, tiny_units, to):
    result = tokenize(POOL, to=to, shard_size="40KB")
    for file in POOL.iterdir():
        expected = documents_of(byte_pairs, texts_in(file))
        assert documents_in(result.out / "data" / file.stem) == expected
        row = result.manifest["domains"][file.stem]
        assert (row["documents"], row["tokens"]) == (len(expected), sum(map(len, expected)))
        sizes = [2 * part["tokens"] for part in row["parts"]]
        assert max(sizes) < 43_000
        assert len(sizes) == -(-sum(sizes) // 40_000)


@pytest.mark.parametrize(("to", "wide"), [("megatron", "int32"), ("nanotron", "uint32"), ("npy", "uint32")])
def test_ids_take_four_bytes_only_above_65536_tokens(tmp_path, tokenize, to, wide):
    file = write_texts(tmp_path / "a.jsonl", ["the end", "é"])
    for size, dtype in ((65_536, "uint16"), (65_537, wide))[to != "megatron" :]:
        path = write_tokenizer(tmp_path / str(size), byte_pair_definition(size))
        result = tokenize(file, f"out{size}", tokenizer=path, to=to)
        assert result.manifest["dtype"] == dtype
        documents = documents_in(result.out / "data/a")
        assert documents == documents_of(path, ["the end", "é"])
        assert documents[0][-1] == size - 1


def test_a_row_that_spells_the_end_of_text_stays_one_document(tmp_path, tokenize, byte_pairs):
    texts = [f"before{END}after", "", END, " \n"]
    result = tokenize(write_texts(tmp_path / "a.jsonl", texts))
    loaded, _ = reference(byte_pairs)
    documents = documents_in(result.out / "data/a")
    assert [loaded.decode(ids[:-1]) for ids in documents] == [text for text in texts if text]
    assert [ids.count(loaded.token_to_id(END)) for ids in documents] == [1, 1, 1]
    assert result.manifest["documents"] == {"written": 3, "read": 4, "filtered": 1, "skipped": 0}


def test_domains_by_a_field_are_kept_apart_under_safe_names(
    tmp_path, tokenize, byte_pairs, tiny_units, monkeypatch
):
    monkeypatch.setattr("dsir.mixture.tokenizing._BUFFER_BYTES", 12_000)
    folders = {"../up": "up", "Wikipedia (en)": "Wikipedia_en", "test": "test"}
    rows = [{"text": text, "from": list(folders)[k % 3]} for k, text in enumerate(texts_in(POOL)[:300])]
    file = write(tmp_path / "all.jsonl.zst", [*rows, {"text": "no domain"}])
    with pytest.raises(DsirError, match="line 301"):
        tokenize(file, domain_field="from")
    result = tokenize(file, domain_field="from", on_error="skip")
    for name, folder in folders.items():
        texts = [row["text"] for row in rows if row["from"] == name]
        assert documents_in(result.out / "data" / folder) == documents_of(byte_pairs, texts)
    assert result.manifest["documents"] == {"written": 300, "read": 300, "filtered": 0, "skipped": 1}


@pytest.mark.parametrize(
    ("names", "domains"),
    [
        (["00.jsonl", "01.jsonl"], ["crawl"]),
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], ["crawl"]),
        (
            ["web-00.jsonl", "web-01.jsonl", "code-00.jsonl", "code-01.jsonl", "c4.jsonl"],
            ["c4", "code", "web"],
        ),
        (["2023-06/00.jsonl", "2024-10/00.jsonl"], ["2023-06", "2024-10"]),
    ],
)
def test_numbered_files_are_shards_of_one_domain(tmp_path, tokenize, names, domains):
    for name in names:
        write_texts(tmp_path / "crawl" / name, [name])
    assert list(tokenize(tmp_path / "crawl").manifest["domains"]) == domains


def test_a_table_in_memory_is_one_domain(tokenize, byte_pairs):
    out = tokenize(pa.table({"text": ["a b", "c"]})).out
    assert documents_in(out / "data/text") == documents_of(byte_pairs, ["a b", "c"])


def test_a_selection_gives_its_text_field_and_its_tokenizer(tmp_path, byte_pairs, model):
    pool = write(tmp_path / "pool.jsonl", [{"body": text, "text": "no"} for text in texts_in(POOL)[::9]])
    options = {"text_field": "body", "tokenizer": byte_pairs, "shard_size": "2KB", "quiet": True}
    selected = dsir.select(pool, model=model, docs=20, out=tmp_path / "best", **options).out
    expected = documents_of(byte_pairs, [row["body"] for row in records_in(selected / "data")])
    for given in (selected, selected / "data"):
        result = cli("tokenize", given, "--to", "npy", "--out", tmp_path / f"of-{given.name}")
        assert f"dsir export {tmp_path}/of-{given.name} --to olmo" in result.stdout
        assert documents_in(tmp_path / f"of-{given.name}/data/best") == expected
    (selected / "manifest.json").unlink()
    assert "has not finished" in cli("tokenize", selected, "--to", "npy", "--out", tmp_path / "x").stderr


def test_a_stopped_run_resumes_and_no_byte_depends_on_the_workers(
    tmp_path, tokenize, tiny_units, monkeypatch
):
    whole = snapshot(tokenize(POOL, "whole", shard_size="50KB", workers=3).out)
    segments = []
    real = TokenizeJob._tokenize_segment

    def stop_once(job, domains, key, segment):
        segments.append(key)
        if len(segments) == 9:
            raise KeyboardInterrupt
        return real(job, domains, key, segment)

    monkeypatch.setattr(TokenizeJob, "_tokenize_segment", stop_once)
    with pytest.raises(KeyboardInterrupt):
        tokenize(POOL, shard_size="50KB", workers=1)
    with pytest.raises(DsirError, match="has not finished"):
        dsir.export(tmp_path / "out", to="megatron")
    assert snapshot(tokenize(POOL, shard_size="50KB", workers=1).out) == whole
    assert all(segments.count(key) == 1 for key in segments[:8])


def test_another_format_leaves_nothing_of_the_last(tmp_path, tokenize, pool):
    tokenize(pool)
    tokenize(pool / "web.jsonl", to="nanotron", overwrite=True)
    assert sorted(snapshot(tmp_path / "out/data")) == [
        f"web/part-00000.ds{end}" for end in ("", ".index", ".metadata")
    ]


def test_wrong_options_fail_before_anything_is_written(tmp_path, tokenize, pool, letters):
    for options, message in [
        ({"tokenizer": None}, "Give --tokenizer"),
        ({"tokenizer": letters}, "names no end-of-text token"),
        ({"to": "olmo"}, "megatron, nanotron, npy"),
        ({"shard_size": 500}, "in bytes"),
    ]:
        with pytest.raises(UsageError, match=message):
            tokenize(pool, **options)
    assert not (tmp_path / "out").exists()


def megatron_flags(config):
    words = shlex.split(config)
    starts = [k for k, word in enumerate(words) if word.startswith("--")]
    return {words[k]: words[k + 1 : stop] for k, stop in zip(starts, [*starts[1:], None], strict=True)}


def shares_by_folder(words):
    """Add up a Megatron blend by each prefix's folder, once sure that its parts count by their size."""
    parts = {}
    for share, prefix in zip(words[::2], words[1::2], strict=True):
        parts.setdefault(Path(prefix).parent.name, []).append(
            (float(share), Path(f"{prefix}.bin").stat().st_size)
        )
    for pairs in parts.values():
        assert [share / size for share, size in pairs] == pytest.approx(
            [pairs[0][0] / pairs[0][1]] * len(pairs)
        )
    return {name: sum(share for share, _ in pairs) for name, pairs in parts.items()}


def test_an_export_has_the_true_shares_or_any_other_weights_and_follows_a_moved_folder(
    tmp_path, tokenize, pool
):
    tokenize(pool, "first", shard_size="15KB")
    out = shutil.move(tmp_path / "first", tmp_path / "moved")
    tokens = {name: sum(map(len, documents_in(out / "data" / name))) for name in ("code", "web")}
    natural = {name: count / sum(tokens.values()) for name, count in tokens.items()}
    for given in (out, out / "weights.json"):
        assert shares_by_folder(
            megatron_flags(dsir.export(given, to="megatron"))["--data-path"]
        ) == pytest.approx(natural)
    weights = write(tmp_path / "weights.json", [{"web": 0.9, "code": 0.1}])
    flags = megatron_flags(dsir.export(weights, to="megatron", tokenized=out))
    assert shares_by_folder(flags["--data-path"]) == pytest.approx({"web": 0.9, "code": 0.1})
    assert flags["--split"] == ["100,0,0"]  # a part has under 100 documents
    with pytest.raises(DsirError, match="Tokenize with --to nanotron"):
        dsir.export(out, to="nanotron")
    with pytest.raises(DsirError, match=r"no tokens of law\. It has: code, web"):
        dsir.export(write(weights, [{"web": 1, "law": 1}]), to="megatron", tokenized=out)
    with pytest.raises(DsirError, match="not a folder that `dsir tokenize` wrote"):
        dsir.export(weights, to="megatron", tokenized=pool)


def test_olmo_may_repeat_each_source_as_often_as_the_run_needs(tmp_path, tokenize, pool, caplog):
    out = tokenize(pool, to="npy").out
    stored = {"weights": {"web": 0.8, "code": 0.2}, "train_tokens": 60_000, "max_epochs": 2}
    config = dsir.export(write(tmp_path / "weights.json", [stored]), to="olmo", tokenized=out)
    sources = {source["source_name"]: source for source in yaml.safe_load(config)["sources"]}
    tokens = {
        name: sum(Path(path).stat().st_size // 2 for path in sources[name]["paths"]) for name in sources
    }
    assert 48_000 <= tokens["web"] * sources["web"]["max_repetition_ratio"] <= 48_000 + 0.01 * tokens["web"]
    assert tokens["code"] > 12_000
    assert sources["code"] == {
        "source_name": "code",
        "target_ratio": 0.2,
        "paths": [f"{out}/data/code/part-00000.npy"],
    }
    assert f"web {48_000 / tokens['web']:.1f} times, above --max-epochs 2" in caplog.text


def test_nanotron_gets_folders_and_the_tokenizer_that_their_metadata_names(tokenize, pool, byte_pairs):
    out = tokenize(pool, to="nanotron").out
    dataset = yaml.safe_load(dsir.export(out, to="nanotron"))["data_stages"][0]["data"]["dataset"]
    assert dataset["dataset_folder"] == [f"{out}/data/code", f"{out}/data/web"]
    first_line = (out / "data/web/part-00000.ds.metadata").read_text().splitlines()[0]
    assert (
        first_line
        == f"{dataset['tokenizer_name']}|{dataset['token_size_in_bytes']}"
        == f"{byte_pairs.parent}|2"
    )
    assert dataset["vocab_size"] == len(json.loads(byte_pairs.read_text())["model"]["vocab"])


@pytest.mark.parametrize("by_domain", [False, True])
def test_a_blends_validation_rows_are_megatrons_and_neoxs(tmp_path, tokenize, pool, byte_pairs, by_domain):
    weights = write(tmp_path / "weights.json", [{"web": 0.75, "code": 0.25}])
    options = {"by_domain": by_domain, "validation": 5, "tokenizer": byte_pairs, "quiet": True}
    blended = dsir.blend(pool, weights=weights, tokens="80K", out=tmp_path / "blended", **options).out
    out = tokenize(blended, tokenizer=None).out
    for name in ("web", "code"):
        assert documents_in(out / "validation" / name) == documents_of(
            byte_pairs, texts_in(blended / "validation" / name)
        )
    flags = megatron_flags(dsir.export(out, to="megatron"))
    assert list(flags) == ["--train-data-path", "--valid-data-path"]
    shares = {"web": 0.75, "code": 0.25}
    assert shares_by_folder(flags["--train-data-path"]) == (shares if by_domain else {"blended": 1})
    assert shares_by_folder(flags["--valid-data-path"]) == shares
    neox = yaml.safe_load(dsir.export(out, to="neox"))
    assert neox["valid_data_paths"] == neox["test_data_paths"] == flags["--valid-data-path"][1::2]


@pytest.mark.parametrize(("tokens", "split"), [(4_500, "98,1,1"), (20_000, "100,0,0")])
def test_megatron_does_not_split_a_blend_that_repeats_rows(tmp_path, tokenize, pool, tokens, split):
    weights = write(tmp_path / "weights.json", [{"web": 1, "code": 1}])
    blended = dsir.blend(
        pool, weights=weights, tokens=tokens, by_domain=True, out=tmp_path / "b", quiet=True
    ).out
    for folder in (blended, tokenize(blended).out):
        assert megatron_flags(dsir.export(folder, to="megatron"))["--split"] == [split]


def blend_of(pool, out, **options):
    weights = write(out.with_name("shares.json"), [{"web": 0.75, "code": 0.25}])
    return dsir.blend(pool, weights=weights, out=out, quiet=True, **{"tokens": "20K"} | options).out


def test_a_blends_repeats_are_known_however_its_parts_are_named(tmp_path, tokenize, pool):
    whole = blend_of(pool, tmp_path / "whole")
    apart = blend_of(pool, tmp_path / "apart", by_domain=True)
    for paths, domain in [
        (None, {"a": whole, "b": pool / "web.jsonl"}),
        (f"{whole}/data/*.jsonl", None),
        ([apart / "data/web", apart / "data/code"], None),
    ]:
        out = tokenize(paths, domain=domain, overwrite=True).out
        assert megatron_flags(dsir.export(out, to="megatron"))["--split"] == ["100,0,0"]


def test_two_runs_on_one_pool_give_no_validation_data(tmp_path, tokenize, pool, caplog):
    options = {"tokens": "3K", "validation": 5}
    runs = [blend_of(pool, tmp_path / f"blend-{seed}", seed=seed, **options) for seed in range(2)]
    assert "--valid-data-path" in dsir.export(tokenize(runs[0], "one").out, to="megatron")
    both = tokenize(runs, "both").out
    assert "The validation rows are left out" in caplog.text
    assert megatron_flags(dsir.export(both, to="megatron"))["--split"] == ["100,0,0"]
    assert "repeated rows on both sides" in caplog.text


def test_a_blend_that_is_named_like_a_domain_validates_on_all(tmp_path, tokenize, pool, caplog):
    out = tokenize(blend_of(pool, tmp_path / "code", validation=5)).out
    flags = megatron_flags(dsir.export(out, to="megatron"))
    assert shares_by_folder(flags["--valid-data-path"]) == {"web": 0.75, "code": 0.25}
    assert "counted in tokens of dsir" in caplog.text


@pytest.mark.parametrize("options", [{}, {"clusters": 2}])
def test_weights_give_the_domains_of_their_mix(tmp_path, tokenize, pool, byte_pairs, options):
    (pool / "web.jsonl").rename(pool / "part-0.jsonl")
    (pool / "code.jsonl").rename(pool / "part-1.jsonl")
    quick = {"steps": 3, "repeats": 2, "train_tokens": "20K", "tokenizer": byte_pairs, "quiet": True}
    weights = dsir.mix(pool, out=tmp_path / "mix", **quick | options).out / "weights.json"
    mixture = json.loads(weights.read_text())
    result = tokenize(pool, weights=weights, tokenizer=None)
    flags = megatron_flags(dsir.export(result.out, to="megatron"))
    assert shares_by_folder(flags["--data-path"]) == pytest.approx(mixture["weights"], abs=1e-5)
    for name, domain in mixture["domains"].items():
        assert len(documents_in(result.out / "data" / name)) == domain["documents"]
    assert json.loads((result.out / "weights.json").read_text())["train_tokens"] == 20_000


@pytest.mark.parametrize("domain_field", [None, "meta.domain"])
def test_weights_must_be_of_the_inputs_domains(tmp_path, tokenize, pool, domain_field):
    weights = write(tmp_path / "weights.json", [{"web": 1, "law": 1}])
    with pytest.raises(DsirError, match="--weights has law, but the input has only"):
        tokenize(pool, weights=weights, domain_field=domain_field)
    rows = tokenize(pool, weights=write(weights, [{"web": 1}]), domain_field=domain_field).manifest["domains"]
    assert {name: row["weight"] for name, row in rows.items()} == {"code": 0, "web": 1}


def test_an_export_names_a_lost_file_and_the_command_that_writes_it(tokenize, pool):
    out = tokenize(pool).out
    before = dsir.export(out, to="megatron")
    (out / "data/web/part-00000.bin").unlink()
    with pytest.raises(DsirError, match=r"web/part-00000\.bin is gone") as error:
        dsir.export(out, to="megatron")
    assert cli(*str(error.value).split()[-3:]).exit_code == 0
    assert dsir.export(out, to="megatron") == before
