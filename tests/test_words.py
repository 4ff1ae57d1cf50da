"""Normalised words and their runs, against a regular expression."""

import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsir.batch import Batch
from dsir.features.words import Words, quote

HAN = "天地"
OTHER_UNSPACED = "あがกน"
PIECES = [
    "a",
    "B",
    "7",
    " ",
    "\n",
    "_",
    "-",
    "'",
    "’",
    "é",
    "e\u0301",
    "ß",
    "İ",
    "Σ",
    "ﬁ",
    "Ａ",
    "½",
    "한",
    "😀",
]
PIECES += ["\u00ad", "ั", "x" * 61, " " * 63, *HAN, *OTHER_UNSPACED]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), max_size=4)


def plain_words(text):
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    kept = "".join(c for c in folded if c not in "'’" and unicodedata.category(c) not in ("Mn", "Cf"))
    return re.findall(r"[天地あかกน]|[^\W_天地あかกน]+", kept)


def width_of(word):
    return 2 if word in HAN else 1 if word in "あかกน" else 4


def plain_runs(words, length):
    runs = []
    for first in range(len(words)):
        stops = range(first + 1, len(words) + 1)
        stop = next((k for k in stops if sum(map(width_of, words[first:k])) >= 4 * length), None)
        runs.append(tuple(words[first:stop]) if stop else None)
    return runs


def assert_one_to_one(values, hashes):
    assert len(set(zip(values, hashes, strict=True))) == len(set(values)) == len(set(hashes))


@given(TEXTS, st.sampled_from([1, 3, 5]))
def test_words_and_runs_have_equal_hashes_just_when_they_are_equal(texts, length):
    texts = [*texts, *(unicodedata.normalize("NFD", f"so {text}").upper() for text in texts)]
    words = Words.of(Batch.of(texts))
    expected = list(map(plain_words, texts))
    flat = [word for of_text in expected for word in of_text]
    assert words.counts.tolist() == list(map(len, expected))
    assert words.widths.tolist() == list(map(width_of, flat))
    assert_one_to_one(flat, words.codes.tolist())
    assert_one_to_one(list(map(tuple, expected)), words.whole_hashes.tolist())
    runs = [run for of_text in expected for run in plain_runs(of_text, length)]
    assert (words.runs(length) == 0).tolist() == [run is None for run in runs]
    assert_one_to_one(runs, words.runs(length).tolist())


def test_no_character_gives_more_words_than_it_has_bytes():
    """The kernel's buffers rely on it."""
    texts = Batch.of(chr(point) for point in range(0x30000) if not 0xD800 <= point < 0xE000)
    assert (Words.of(texts).counts <= texts.sizes).all()


@pytest.mark.parametrize(
    ("text", "first", "stop", "quoted"),
    [
        ("It's the CAFÉ, isn't it?", 2, 4, "CAFÉ, isn't"),
        ("It's the", 0, 1, "It's"),
        ("ab天地あcd ef", 2, 5, "地あcd"),
        ("ｆｕｌｌ　ｗｉｄｔｈ！", 1, 2, "ｗｉｄｔｈ"),
    ],
)
def test_words_are_quoted_as_they_were_written(text, first, stop, quoted):
    assert quote(Batch.of([text]), np.array([first]), np.array([stop]))[0].strip() == quoted
