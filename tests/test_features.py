"""The kernels, held to the twin; and the twin, to published values and to Python's own Unicode data."""

import re
import threading
import unicodedata
from collections import Counter
from itertools import compress, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsir.batch import PAD, Batch
from dsir.features import tokenizer, twin
from dsir.features.ngrams import KINDS, Features
from dsir.features.tally import FAR, window_for

# Every kind and width of character, and those whose lower case is longer, shorter or depends on context.
AWKWARD = "aZ9_ .'\n\x00\x1cÉéΣσςАяİIȺ\u212aẞ\u2126雨のกั\u0301\u0345\u200d\u200b\u00a0\u3000—😀𐐀𠮷Ⓐ"
RUNS = st.lists(
    st.tuples(st.sampled_from(AWKWARD), st.sampled_from([1, 1, 1, 2, 7, 16, 55, 64])), max_size=25
)
TEXTS = (
    st.text(max_size=80)
    | st.text(AWKWARD, max_size=120)
    | RUNS.map(lambda runs: "".join(c * n for c, n in runs))
)
EVERYTHING = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]


def buckets_of(text, features):
    counts = features.zeros()
    features.count(Batch.of([text]), counts)
    return np.repeat(np.arange(features.buckets), counts).tolist()


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(TEXTS, max_size=4),
    st.integers(1, 4),
    st.sampled_from([1, 7, 10_000, 1 << 16]),
    st.integers(0, 2),
)
def test_kernels_equal_the_twin(kind, texts, ngrams, buckets, seed):
    features = Features(kind, ngrams, buckets, seed)
    batch = Batch.of(texts)
    wanted = [twin.buckets(text, features) for text in texts]
    counts = features.zeros()
    tables = np.random.default_rng(0).normal(size=(2, buckets))
    tokens = features.count(batch, counts)
    result = features.extract(batch, tables=tables, listing=True)
    assert [result.listed[a:b].tolist() for a, b in pairwise(result.bounds)] == wanted
    assert {bucket: counts[bucket] for bucket in np.flatnonzero(counts)} == Counter(
        b for row in wanted for b in row
    )
    assert tokens.tolist() == result.tokens.tolist() == [len(twin.tokens(text, kind)) for text in texts]
    assert features.ngram_count(tokens).tolist() == list(map(len, wanted))
    np.testing.assert_allclose(
        result.sums, [[table[row].sum() for row in wanted] for table in tables], atol=1e-9
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_point_is_treated_as_the_twin_does(kind):
    rare = ("Cn", "Co", "Lo")  # long uniform ranges, which are thinned
    chars = [
        char for k, char in enumerate(EVERYTHING) if unicodedata.category(char) not in rare or k % 61 == 0
    ]
    text = "".join(f"A{char}Σ {char}Σ{char} " for char in chars)
    features = Features(kind, 1, 1 << 20)
    assert buckets_of(text, features) == sorted(twin.buckets(text, features))


@pytest.mark.parametrize("kind", KINDS)
def test_awkward_characters_at_every_offset_in_a_vector(kind):
    features = Features(kind)
    for char in AWKWARD:
        for offset in range(56, 67):
            for text in ("a" * offset + char, "." * offset + char + "\u0301b" + char):
                assert buckets_of(text, features) == sorted(twin.buckets(text, features)), text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["a.", "Ⱥ", "İ", "İ.", "Ⱥ.", "雨"])
def test_the_densest_texts_fit_the_scratch_space(kind, text):
    features = Features(kind, 3)
    assert buckets_of(text * 3000, features) == sorted(twin.buckets(text * 3000, features))


@pytest.mark.parametrize("kind", KINDS)
@given(st.binary(max_size=300) | st.lists(st.sampled_from(b"\xc8\xba\xce\xa3\xc4\xb0\xf7\xe2a. ")).map(bytes))
def test_bytes_that_are_not_utf8_stay_in_bounds(kind, data):
    batch = Batch(np.frombuffer(bytearray(data + b"\xff" * PAD), np.uint8), np.array([0, len(data)]))
    features = Features(kind)
    counts = features.zeros()
    tokens = features.count(batch, counts)
    assert counts.sum() == features.ngram_count(tokens).sum() <= 4 * len(data)


@pytest.mark.parametrize(
    ("buckets", "last_time"),
    [(100, None), (1 << 16, None), (1 << 16, 5200), (1 << 19, None), (1 << 19, 5200)],
)
def test_the_windows_hold_when_their_clock_is_wound_back(monkeypatch, buckets, last_time):
    if last_time:
        monkeypatch.setattr(
            "dsir.features.ngrams.window_for", lambda size: window_for(size)._replace(max_time=last_time)
        )
    rng = np.random.default_rng(0)
    features = Features(buckets=buckets)
    sizes = [*rng.integers(0, 900, 30), 40_000, *range(40)]
    texts = [" ".join(map(str, rng.zipf(1.2, size) % 3000)) for size in sizes]
    result = features.extract(Batch.of(texts), fresh=True, listing=True)
    for text, (start, stop), novel in zip(texts, pairwise(result.bounds), result.novel, strict=True):
        row = twin.buckets(text, features)
        assert result.listed[start:stop].tolist() == list(compress(row, twin.is_fresh(row, features)))
        assert novel == sum(twin.is_fresh(row, features, FAR))


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_of_every_length_in_every_lane(kind):
    features = Features(kind, 1, 1 << 20)
    texts = ["a " * offset + "x" * size + " é" for offset in (*range(9), 63, 64) for size in range(1, 50)]
    wanted = [bucket for text in texts for bucket in twin.buckets(text, features)]
    assert features.extract(Batch.of(texts), listing=True).listed.tolist() == wanted


def test_sha256_at_every_message_length():
    features = Features("reference", 1, (1 << 24) - 3)
    text = " ".join("x" * size for size in range(1, 200))
    assert buckets_of(text, features) == sorted(twin.buckets(text, features))


@pytest.mark.parametrize("slots", [1, 1 << 18])
def test_ngrams_that_differ_in_one_byte_are_not_taken_for_each_other(monkeypatch, slots):
    """At every offset, either side of the memo's longest. With one slot, each is compared with the last."""
    monkeypatch.setattr("dsir.features.reference._SLOTS", slots)
    monkeypatch.setattr("dsir.features.reference._THREAD", threading.local())
    texts = ["\0" * size for size in range(25, 0, -1)]
    texts += [
        "x" * at + char + "x" * (size - at) for size in range(25) for at in range(size + 1) for char in "xxy"
    ]
    for buckets in (1 << 24, 1000, 7, 1 << 24):
        features = Features("reference", 1, buckets)
        wanted = [bucket for text in texts for bucket in twin.buckets(text, features)]
        assert features.extract(Batch.of(texts), listing=True).listed.tolist() == wanted


def test_reference_buckets_are_the_papers():
    assert buckets_of("Alice", Features("reference")) == [6720]
    assert 114 in buckets_of("Alice went", Features("reference"))


def test_fast_buckets_never_change():
    """Stored models depend on them."""
    pinned = [1450, 1955, 2297, 3108, 3164, 3276, 5609, 6593, 6688, 7484, 8859, 8928, 9169]
    assert buckets_of("Rain fell, 雨; Übergrößenträgerinnen!", Features()) == pinned


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't STOP...x_1", ["don", "'", "t", "stop", "...", "x_1"]),
        ("ΟΔΟΣ οδος İzmir ẞ", ["οδοσ", "οδοσ", "izmir", "ß"]),
        ("Cafe\u0301 मौसम है।", ["cafe\u0301", "मौसम", "है", "।"]),
        ("GPU显存24のラ。", ["gpu", "显", "存", "24", "の", "ラ", "。"]),
        ("วันนี้ 날씨가", ["วั", "น", "นี้", "날씨가"]),
        ("می\u200cروم a\u200bb ❤\ufe0fx", ["می\u200cروم", "a", "b", "❤\ufe0f", "x"]),
    ],
)
def test_fast_tokens(text, tokens):
    assert twin.tokens(text, "fast") == tokens


def test_the_frozen_table_agrees_with_this_python():
    table = tokenizer.frozen_table()[0].tolist()
    for char in EVERYTHING:
        category = unicodedata.category(char)
        if category == "Cn" or char in "ςİ\u200b\ufeff":
            continue
        shift, kind = divmod(table[ord(char)], 8)
        if unicodedata.category(lower := chr(ord(char) + shift)) != "Cn":
            assert lower == char.lower()
        assert (kind == tokenizer.SPACE) == char.isspace()
        assert (kind == tokenizer.MARK) == (category in ("Mn", "Mc", "Me", "Cf"))
        assert (kind in (tokenizer.WORD, tokenizer.SINGLE)) == bool(re.match(r"\w", char))


@pytest.mark.parametrize(
    "pattern", ["{:d}", "word{:x}", "a_long_shared_prefix_{:d}", "{:d}_and_a_long_shared_suffix"]
)
def test_similar_tokens_spread_evenly_over_the_buckets(pattern):
    features = Features()
    counts = features.zeros()
    features.count(Batch.of([" ".join(map(pattern.format, range(200_000)))]), counts)
    chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert chi_squared < 10_000 + 5 * np.sqrt(2 * 10_000)


def test_a_batch_without_padding_is_refused():
    with pytest.raises(ValueError, match="before the buffer"):
        Batch(np.zeros(10, np.uint8), np.array([0, 10]))


@given(st.lists(st.tuples(TEXTS, st.booleans())))
def test_take_keeps_the_wanted_items(items):
    taken = Batch.of(text for text, _ in items).take(np.array([wanted for _, wanted in items], bool))
    kept = [text.encode() for text, wanted in items if wanted]
    assert (bytes(taken.joined), taken.sizes.tolist()) == (b"".join(kept), list(map(len, kept)))
