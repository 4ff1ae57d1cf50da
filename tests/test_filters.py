"""Chunks and filters, each against a few lines of plain Python."""

import json
import string
from collections import Counter

import numpy as np
import pytest
from helpers import (
    CONTRACTS,
    POOL,
    cli,
    records_in,
    run,
    table_in,
    texts_in,
    without_sources,
    write,
    write_texts,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import dsir
from dsir.batch import Batch
from dsir.features import twin
from dsir.features.documents import Documents
from dsir.features.hashing import digests
from dsir.filters.quality import QualityFilter
from dsir.io.json_lines import with_pieces

TEXTS = texts_in(POOL)


def pieces_of(texts, words):
    pieces = Documents.of(Batch.of(texts), words)
    return pieces, [
        [pieces.texts[k] for k in np.flatnonzero(pieces.rows == row)] for row in range(len(texts))
    ]


@given(st.lists(st.text("aé. \n\t\xa0", max_size=40), max_size=4), st.integers(1, 5))
def test_chunks_have_their_words_and_add_up_to_the_row(texts, words):
    pieces, by_row = pieces_of(texts, words)
    for text, chunks in zip(texts, by_row, strict=True):
        split = text.split()
        assert "".join(chunks) == text
        assert [p.split() for p in chunks] == [
            split[at : at + words] for at in range(0, len(split) or 1, words)
        ]
    ranges = zip(pieces.rows, pieces.char_ranges["start"], pieces.char_ranges["end"], strict=True)
    assert [texts[row][start:end] for row, start, end in ranges] == list(pieces.texts)


def test_chunks_keep_indentation_and_cut_scripts_without_spaces():
    assert pieces_of(["if a:\n\n    b = 1"], 2)[1] == [["if a:\n\n", "    b = ", "1"]]
    assert pieces_of(["天地玄黄。宇宙abc洪"], 2)[1] == [["天地", "玄黄。", "宇宙", "abc洪"]]


@pytest.mark.parametrize(
    ("field", "line"),
    [
        ("text", '{"n": 1.10e400, "text": "old", "a": {"text": "x"}, "te\\u0078t" :\t@ , "z": "}\\""}\r\n'),
        ("a.b", ' {"a": {"b": "old"}, "b": [1, {"a": 2}], "a": {"é": null, "b": @}}\n'),
        ("a.b", '{"a": 1, "a.b": @}\n'),
    ],
)
def test_a_piece_changes_its_text_and_no_other_byte(field, line):
    pieces = with_pieces(line.replace("@", '"é\\ud800 \\"b\\"\\n"'), [field], [(0, 3), (3, 7)])
    assert list(pieces) == [line.replace("@", text).encode() for text in ('"é\\ud800 "', '"\\"b\\"\\n"')]


@pytest.mark.parametrize("method", ["match", "dsir"])
def test_selecting_chunks_is_selecting_from_a_chunked_pool(tmp_path, tiny_units, method):
    def chunked(path):
        records = records_in(path)
        by_row = pieces_of([record["text"] for record in records], 40)[1]
        return [
            record | {"text": piece} for record, its in zip(records, by_row, strict=True) for piece in its
        ]

    model = dsir.fit(POOL, target=CONTRACTS, chunk=40, method=method, out=tmp_path / "m.npz", quiet=True).out
    ours = run(tmp_path / "ours", model=model, fraction=0.2, domain_field="meta.domain")
    pool = write(tmp_path / "pool.jsonl", chunked(POOL))
    wanted = run(tmp_path / "wanted", pool, model=model, fraction=0.2, chunk=1000, domain_field="meta.domain")
    assert records_in(ours.out / "data") == records_in(wanted.out / "data")
    assert without_sources(ours.report) == without_sources(wanted.report)
    assert ours.manifest["documents"] == wanted.manifest["documents"]
    sources = {str(path.resolve()): texts_in(path) for path in POOL.iterdir()}
    dsir.score(POOL, model=model, out=tmp_path / "scored", quiet=True)
    for table, texts in ((ours.out / "index", ours.out / "data"), (tmp_path / "scored/scores", pool)):
        assert [sources[e["source"]][e["row"]][e["start"] : e["end"]] for e in table_in(table)] == texts_in(
            texts
        )


def passes_quality(text):
    tokens = twin.tokens(text, "fast")
    if not 40 < (size := len(tokens)) < 500:
        return False
    informative = sum(t not in ENGLISH_STOP_WORDS and t not in list(string.punctuation) for t in tokens)
    wordy = sum(token not in list(string.digits) for token in tokens)
    return (
        0.02 < max(Counter(tokens).values()) / size < 0.2
        and 0.3 < informative / size < 0.7
        and wordy / size > 0.8
    )


def test_the_quality_filter_is_the_papers():
    rng, texts = np.random.default_rng(0), list(TEXTS)
    kinds = [
        sorted(ENGLISH_STOP_WORDS),
        [f"Word{k}" for k in range(999)],
        list("0123456789"),
        ["2023", "...", ","],
    ]
    kinds = list(map(np.array, kinds))
    for size in (40, 41, 50, 100, 499, 500) * 300:
        counts = rng.multinomial(size, rng.dirichlet([4, 4, 2, 1]))
        texts.append(" ".join(w for kind, n in zip(kinds, counts, strict=True) for w in rng.choice(kind, n)))
    wanted = list(map(passes_quality, texts))
    assert (~QualityFilter().drops(Documents.of(Batch.of(texts)))).tolist() == wanted
    assert 100 < sum(wanted[len(TEXTS) :]) < 1000


def test_every_dropped_row_is_counted_once_by_reason(tmp_path, tiny_units):
    banned = " ".join(f"banned{k}" for k in range(13))
    good = sorted({text for text in TEXTS if passes_quality(text) and len(text) > 500})[:50]
    rows = [
        *good,
        *good[:7],
        "",
        " ",
        banned,
        f"{good[0]} {banned}",
        "few words",
        "7 " * 99,
        "8 " * 99,
        "9 " * 99,
    ]
    flags = [
        "--quality-filter",
        "--min-tokens",
        50,
        "--exclude",
        write_texts(tmp_path / "x.jsonl", [banned]),
    ]
    pool = write_texts(tmp_path / "pool.jsonl", rows)
    result = cli("select", pool, "--target", CONTRACTS, "--docs", 60, "--out", tmp_path / "out", *flags)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["filtered"] == {
        "empty": 2,
        "excluded": 1,
        "contaminated": 0,
        "min_tokens": 2,
        "quality_filter": 3,
        "duplicate": 7,
    }
    assert manifest["documents"] == {"read": 65, "selected": 50, "filtered": 15, "skipped": 0}
    assert sorted(texts_in(tmp_path / "out/data")) == good
    assert (
        "1 matching --exclude, 2 under 50 dsir tokens, 3 failing --quality-filter, 7 copies" in result.stdout
    )


def test_filters_that_pass_nothing_end_in_an_error(tmp_path):
    with pytest.raises(dsir.DsirError, match="no document passes the filters"):
        run(tmp_path, docs=5, min_tokens=10**6, dedupe=True)
    assert run(tmp_path, docs=5, min_tokens=10**6, dry_run=True).forecast["selected"]["documents"] == 0


@given(st.lists(st.text("a\0é", max_size=40), max_size=30))
def test_digests_are_equal_for_equal_texts_only(texts):
    found = digests(Batch.of(texts))
    for half in found.T:
        assert len(set(zip(texts, half, strict=True))) == len(set(texts)) == len(set(half))


@pytest.mark.parametrize("chunk", [None, 7])
def test_exclude_drops_13_shared_words_and_logs_them(tmp_path, tiny_units, chunk):
    words = [f"word{k}" for k in range(60)]
    han = "".join(map(chr, range(0x4E00, 0x4E60)))
    items = [
        {"q": "short", "a": ""},
        {"q": " ".join(words[:8]), "a": " ".join(words[8:])},
        {"q": han, "a": None},
    ]
    planted = [
        " ".join(["so", *words[20:32]]),
        "Well: " + ",\n".join(words[2:15]).upper(),
        han[:25],
        f"x{han[9:35]}y",
    ]
    pool = write_texts(tmp_path / "pool.jsonl", [*TEXTS[:100], *planted])
    options = {"exclude": write(tmp_path / "test.jsonl", items), "exclude_field": ["q", "a"], "chunk": chunk}
    run(tmp_path / "out", pool, fraction=1, dedupe=False, **options)
    assert {record["id"] for record in records_in(tmp_path / "out/data")} == {*range(101), 102}
    logged = {
        (e["row"], e["words"], e["shared_with"]["row"]) for e in records_in(tmp_path / "out/excluded.log")
    }
    assert logged == {(101, ", ".join(words[2:15]).upper(), 1), (103, han[9:35], 2)}


def test_repeated_target_fields_are_joined(tmp_path):
    halves = [text.partition(" ") for text in texts_in(CONTRACTS)]
    split = write(
        tmp_path / "split.jsonl",
        b"\n" + b"".join(json.dumps({"q": q, "m": {"a": a}}).encode() + b"\n\n" for q, _, a in halves),
    )
    joined = write_texts(tmp_path / "joined.jsonl", [f"{q}\n{a}" for q, _, a in halves])
    run(tmp_path / "a", target=split, target_field=["q", "m.a"], docs=50)
    run(tmp_path / "b", target=joined, docs=50)
    assert table_in(tmp_path / "a/index") == table_in(tmp_path / "b/index")
    with pytest.raises(dsir.DsirError, match=r'split\.jsonl, line 2: no field "answer"'):
        run(tmp_path / "c", target=split, target_field=["q", "answer"], docs=50)


def test_short_chunks_lower_the_default_min_tokens_with_a_model_too(tmp_path):
    model = dsir.fit(POOL, target=CONTRACTS, method="dsir", out=tmp_path / "m.npz", quiet=True).out
    stored = run(tmp_path / "stored", model=model, chunk=32, docs=50).manifest
    fitted = run(tmp_path / "fitted", method="dsir", chunk=32, docs=50).manifest
    assert stored["settings"]["min_tokens"] == fitted["settings"]["min_tokens"] == 25
    assert stored["documents"]["selected"] == 50


def test_a_chunk_longer_than_any_row_is_the_row(tmp_path):
    assert run(tmp_path, chunk=10**30, docs=5).manifest["documents"]["read"] == len(TEXTS)


def test_a_budget_left_empty_by_a_long_row_is_warned_of(tmp_path, caplog):
    pool = write_texts(tmp_path / "pool.jsonl", [texts_in(POOL / "contracts.jsonl")[0], "other " * 5000])
    run(tmp_path / "out", pool, tokens=4000)
    assert "of the budget is filled, because the next best document does not fit" in caplog.text


@pytest.mark.parametrize("temperature", [0, -1, 1e-320, float("nan")])
def test_a_temperature_near_zero_is_refused(tmp_path, temperature):
    with pytest.raises(dsir.UsageError, match="use --top-k"):
        run(tmp_path, docs=5, temperature=temperature)
