"""The dataset card, and parts as their readers need them."""

import subprocess

import datasets
import pyarrow.parquet as pq
import pytest
from helpers import CONTRACTS, POOL, records_in, run, snapshot, table_in, texts_in, write, write_domains
from huggingface_hub import DatasetCard

import dsir
from dsir.reporting.card import _public_name, _size_category


def load(out, *config):
    return datasets.load_dataset(str(out), *config, cache_dir=out.parent / "cache")


@pytest.mark.parametrize("options", [{"compress": "zstd"}, {"format": "parquet"}])
def test_a_selections_folder_loads_as_its_rows(tmp_path, model, options):
    out = run(tmp_path / "out", model=model, docs=50, shard_size="20KB", **options).out
    rows = table_in(out / "data") if "format" in options else records_in(out / "data")
    assert {split: loaded.to_list() for split, loaded in load(out).items()} == {"train": rows}


@pytest.mark.parametrize("by_domain", [False, True])
def test_a_blends_folder_has_its_splits_and_a_config_for_each_domain(tmp_path, by_domain):
    pool = write_domains(tmp_path / "pool", rows=30, words=20, web=300, test=900)
    domain = {"a|`b`\n<script>": pool / "web.jsonl", "test": pool / "test.jsonl"}
    weights = write(tmp_path / "weights.json", [dict.fromkeys(domain, 1)])
    options = {"domain": domain, "by_domain": by_domain, "validation": 3, "quiet": True}
    out = dsir.blend(weights=weights, tokens=4000, out=tmp_path / "out", **options).out
    assert load(out).num_rows == {"train": 200, "validation": 6}
    if by_domain:
        assert list(load(out, "test")["validation"]["text"]) == texts_in(out / "validation/test")
    card = DatasetCard.load(out / "README.md").text
    assert "| `` a\\|`b`\\n<script> `` | 0.5000 | 100 | 2,000 | 3.70 | 3 |" in card
    assert "Do not split `train`" in card


def test_the_card_says_what_was_done_and_an_upload_has_nothing_private(tmp_path, model):
    examples = write(
        tmp_path / "evals/secret.jsonl", records_in(CONTRACTS)[:1] + records_in(POOL / "contracts.jsonl")[:30]
    )
    result = run(tmp_path / "out", model=model, docs=50, exclude=examples, where="meta.domain != code")
    card = (result.out / "README.md").read_text()
    excluded = result.manifest["filtered"]["excluded"]
    for line in (
        "| Documents | 50 | 1,240 |",
        "| Pool | `pool/` | 6 |",
        "| Excluded | `evals/secret.jsonl` | 1 |",
        f"140 failing --where, {excluded} matching --exclude",
        '| `--where` | `meta.domain != "code"` |',
    ):
        assert line in card
    assert str(tmp_path) not in card
    subprocess.run(["git", "init", "--quiet"], cwd=result.out, check=True)
    (result.out / "tokens").mkdir()
    (result.out / "tokens/run.json").write_text("{}")
    listed = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=result.out, text=True
    )
    assert listed.split() == [".gitignore", "README.md", "data/part-00000.jsonl"]


def test_a_url_is_shown_without_its_secrets():
    assert _public_name("https://me:word@example.org/a/b.jsonl?token=x") == "https://example.org/a/b.jsonl"


def test_sizes_are_in_the_hubs_categories():
    sizes = {999: "n<1K", 1000: "1K<n<10K", 999_999: "100K<n<1M", 10**12: "n>1T"}
    assert {rows: _size_category(rows) for rows in sizes} == sizes


def test_an_edited_card_is_kept_and_an_unedited_one_follows_the_run(tmp_path, model, caplog):
    card = tmp_path / "README.md"
    run(tmp_path, model=model, docs=5)
    run(tmp_path, model=model, docs=6, overwrite=True)
    assert "6 documents" in card.read_text()
    card.write_text(edited := card.read_text().replace("tags:", "license: mit\ntags:"))
    before = snapshot(tmp_path)
    run(tmp_path, model=model, docs=6)
    assert snapshot(tmp_path) == before
    run(tmp_path, model=model, docs=7, overwrite=True)
    assert (card.read_text(), "is kept" in caplog.text) == (edited, True)
    card.unlink()
    run(tmp_path, model=model, docs=7)
    assert "7 documents" in card.read_text()
    dsir.score(POOL, model=model, out=tmp_path, overwrite=True, quiet=True)
    assert not card.exists()


def jobs(tmp_path, model):
    weights = write(tmp_path / "weights.json", [{"forum": 1, "recipes": 1}])
    return {
        "select": lambda **options: run(model=model, fraction=0.5, **options),
        "shuffle": lambda **options: run(model=model, fraction=0.5, shuffle=True, **options),
        "sample": lambda **options: dsir.sample(POOL, docs=700, quiet=True, **options),
        "blend": lambda **options: dsir.blend(POOL, weights=weights, tokens="110K", quiet=True, **options),
    }


@pytest.mark.parametrize("job", ["select", "shuffle", "sample", "blend"])
def test_shard_size_sets_the_size_of_the_parts(tmp_path, model, job):
    out = jobs(tmp_path, model)[job](out=tmp_path / "out", shard_size="150KB").out
    sizes = [path.stat().st_size for path in (out / "data").iterdir()]
    assert len(sizes) >= 4
    assert 75_000 < min(sizes) <= max(sizes) < 180_000


@pytest.mark.parametrize("job", ["shuffle", "blend"])
def test_shuffled_parquet_gives_each_of_eight_gpus_its_part_of_every_file(tmp_path, model, job):
    """nanochat validates on the last file by name. A GPU reads every eighth row group's column `text`."""
    out = jobs(tmp_path, model)[job](out=tmp_path / "out", shard_size="300KB", format="parquet").out
    files = [pq.ParquetFile(path) for path in sorted((out / "data").glob("*.parquet"))]
    assert len(files) >= 2
    for file in files:
        for rank in range(8):
            texts = file.read_row_groups(range(rank, file.num_row_groups, 8))["text"].to_pylist()
            assert all(texts)
            assert 0.5 < 8 * len(texts) / file.metadata.num_rows < 1.6
