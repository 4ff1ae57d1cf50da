"""With --tokenizer, budgets and shares hold when `tokenizers` counts the written rows again."""

import json

import numpy as np
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, cli, prose, records_in, run, table_in, texts_in, write
from token_helpers import count_tokens

import dsir
from dsir import DsirError


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Two languages, of which one has several times the subwords for each word."""
    rng = np.random.default_rng(0)
    rows = []
    for k in range(600):
        text = prose(rng, rng.integers(10, 60))
        language = "en" if k % 3 else "el"
        rows.append(
            {"text": text.replace("w", "ωλφβ") if k % 3 == 0 else text, "language": language, "score": k}
        )
    return write(tmp_path_factory.mktemp("pool") / "pool.jsonl.zst", rows)


def select(out, pool, tokenizer, **options):
    return dsir.select(pool, score_field="score", tokenizer=tokenizer, out=out, quiet=True, **options)


@pytest.mark.parametrize(
    "options", [{"tokens": 20_000}, {"fraction": 0.3}, {"tokens": 9_000, "dedupe": False}]
)
def test_the_best_rows_are_taken_until_the_next_does_not_fit(tmp_path, pool, byte_pairs, tiny_units, options):
    best_first = texts_in(pool)[::-1]
    sizes = np.cumsum([count_tokens(byte_pairs, [text]) for text in best_first])
    budget = options.get("tokens") or int(0.3 * sizes[-1])
    fitting = np.searchsorted(sizes, budget, "right")
    result = select(tmp_path, pool, byte_pairs, **options)
    assert texts_in(tmp_path / "data")[::-1] == best_first[:fitting]
    assert result.manifest["tokenizer"]["selected"] == sizes[fitting - 1]
    assert (result.manifest["budget"]["unit"], result.manifest["budget"]["amount"]) == ("tokenizer", budget)


def test_the_budget_is_met_although_the_sample_misleads(tmp_path, pool, byte_pairs, monkeypatch):
    monkeypatch.setattr("dsir.pipeline.subword_sizes._factors_of_best", lambda *_: np.array([30.0]))
    select(tmp_path, pool, byte_pairs, tokens=90_000)
    longest = max(count_tokens(byte_pairs, [text]) for text in texts_in(pool))
    assert 90_000 - longest < count_tokens(byte_pairs, texts_in(tmp_path / "data")) <= 90_000


@pytest.mark.parametrize("is_large", [False, True])
def test_each_group_gets_the_fraction_of_its_own_tokens(tmp_path, pool, byte_pairs, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("dsir.pipeline.sample.WHOLE_BYTES", 1000)
    result = select(tmp_path, pool, byte_pairs, fraction=0.25, per="language")
    assert result.manifest["tokenizer"]["read_is_exact"] is not is_large
    for language in ("en", "el"):
        whole, selected = (
            [
                count_tokens(byte_pairs, [row["text"]])
                for row in records_in(path)
                if row["language"] == language
            ]
            for path in (pool, tmp_path / "data")
        )
        assert -2 <= 0.25 * sum(whole) - sum(selected) < max(whole)


def test_each_target_gets_its_share_of_the_tokenizers_tokens(tmp_path, byte_pairs):
    run(
        tmp_path,
        target={CONTRACTS: 3, ASTRONOMY: 1},
        tokens=40_000,
        tokenizer=byte_pairs,
        method="dsir",
        chunk=50,
    )
    texts = np.array(texts_in(tmp_path / "data"))
    targets = np.array([row["target"] for row in table_in(tmp_path / "index")])
    assert [count_tokens(byte_pairs, texts[targets == k]) for k in (0, 1)] == pytest.approx(
        [30_000, 10_000], abs=300
    )


def test_every_count_says_whose_tokens_it_is_of(tmp_path, pool, byte_pairs):
    printed = cli(
        "select", pool, "--score-field", "score", "--docs", 9, "--tokenizer", byte_pairs, "--out", tmp_path
    )
    assert (
        f"{count_tokens(byte_pairs, texts_in(tmp_path / 'data')):,} tokens of {byte_pairs}" in printed.stdout
    )
    assert printed.stdout.count("tokens") == 1 + printed.stdout.count("dsir tokens")
    assert json.loads((tmp_path / "manifest.json").read_text())["token_unit"] == "dsir"


@pytest.mark.parametrize("options", [{}, {"dedupe": False, "by_domain": True}])
@pytest.mark.parametrize("tokens", [30_000, 400_000])
def test_a_blends_shares_are_of_its_weights_tokenizer(
    tmp_path, pool, byte_pairs, tiny_units, tokens, options
):
    stored = {"weights": {"en": 0.5, "el": 0.5}, "tokenizer": str(byte_pairs), "domain_field": "language"}
    weights = write(tmp_path / "weights.json", [stored])
    result = dsir.blend(pool, weights=weights, tokens=tokens, out=tmp_path / "out", quiet=True, **options)
    rows = [row for file in (result.out / "data").rglob("*.jsonl") for row in records_in(file)]
    for language, counts in result.manifest["domains"].items():
        found = count_tokens(byte_pairs, [row["text"] for row in rows if row["language"] == language])
        assert found == counts["tokens"] == pytest.approx(tokens / 2, abs=100)
        if tokens == 400_000:
            whole = count_tokens(
                byte_pairs, [row["text"] for row in records_in(pool) if row["language"] == language]
            )
            assert counts["epochs"] == pytest.approx(found / whole)
    assert result.manifest["token_unit"] == str(byte_pairs)


def test_a_blend_can_be_told_to_count_otherwise(tmp_path, byte_pairs):
    weights = write(tmp_path / "weights.json", [{"weights": {"code": 1}, "tokenizer": "gone/tokenizer.json"}])
    options = {"weights": weights, "tokens": 5000, "quiet": True}
    with pytest.raises(DsirError, match=r"(?s)gone/tokenizer\.json.*weights\.json.*--tokenizer dsir"):
        dsir.blend(POOL, out=tmp_path / "a", **options)
    assert dsir.blend(POOL, tokenizer="dsir", out=tmp_path / "a", **options).manifest["token_unit"] == "dsir"
    dsir.blend(POOL, tokenizer=byte_pairs, out=tmp_path / "b", **options)
    assert count_tokens(byte_pairs, texts_in(tmp_path / "b/data")) == pytest.approx(5000, abs=200)


def test_a_bad_tokenizer_or_too_many_of_its_tokens_is_refused(tmp_path, letters):
    for name in (write(tmp_path / "broken.json", b"{"), tmp_path / "missing.json", POOL):
        with pytest.raises(dsir.DsirError, match=r"--tokenizer .* could not be loaded"):
            run(tmp_path / "out", tokens=100, tokenizer=name)
    with pytest.raises(dsir.DsirError, match="larger than the pool"):
        run(tmp_path / "out", tokens="1B", tokenizer=letters)
