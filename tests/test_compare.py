"""`dsir compare`, from selections to verdicts."""

import json
import math

import numpy as np
import pytest
from helpers import cli, prose, snapshot, topic_text, write, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st

import dsir
from dsir.batch import Batch
from dsir.pipeline.selection_text import LowestHashes
from dsir.proxies.ngram import NgramProxy
from dsir.proxies.pieces import pieces_within, shuffled_text

WORDS = 60  # in a row


def rows(topic, count, seed):
    rng = np.random.default_rng(seed)
    return [topic_text(rng, topic, WORDS, 30) for _ in range(count)]


WANTED = rows("good", 200, 0)
OTHER = rows("other", 600, 1)
HELDOUT = rows("good", 40, 2)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    texts = {"pool": WANTED + OTHER, "heldout": HELDOUT, "good": WANTED, "half": WANTED[:50] + OTHER[:150]}
    texts["elsewhere"] = rows("other", 40, 3)
    return {name: str(write_texts(folder / f"{name}.jsonl", of_name)) for name, of_name in texts.items()}


def compare(out, files, selections, **options):
    usual = {"pool": files["pool"], "heldout": files["heldout"], "steps": 2, "quiet": True}
    return dsir.compare(selections, out=out, **usual | options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, files):
    selections = [files["good"], files["half"]]
    heldout = [files["heldout"], files["elsewhere"]]
    return compare(tmp_path_factory.mktemp("plain"), files, selections, heldout=heldout)


def verdicts(result):
    return {
        (row["selection"], row["other"], row["heldout"]): row["verdict"]
        for row in result.report["differences"]
    }


def test_each_held_out_set_prefers_the_selection_with_more_of_its_topic(plain, files):
    assert list(plain.bits_per_byte) == [files["good"], files["half"], "random"]
    assert verdicts(plain)[files["good"], "random", files["heldout"]] == "better"
    assert verdicts(plain)[files["good"], "random", files["elsewhere"]] == "worse"
    assert verdicts(plain)[files["half"], "random", files["heldout"]] == "no difference"
    assert plain.report["findings"][0] == f"On {files['heldout']}, {files['good']} is best."
    stored = json.loads((plain.out / "report.json").read_text())
    assert (stored["format_version"], stored["bits_per_byte"]) == (1, plain.bits_per_byte)


def test_a_curve_falls_to_the_loss_of_the_longest_run(plain, files):
    curves = plain.report["curves"]
    curve = curves["bits_per_byte"][files["good"]][files["heldout"]]
    assert curves["tokens"] == sorted(set(curves["tokens"]))
    assert curves["tokens"][-1] == plain.report["proxy"]["tokens"]
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] == pytest.approx(plain.bits_per_byte[files["good"]][files["heldout"]])


def test_overlap_is_the_share_of_one_selection_that_the_other_has(plain, files):
    assert plain.report["overlap"][files["good"]][files["half"]] == pytest.approx(
        {"documents": 0.25, "text": 0.25}, abs=0.05
    )
    assert plain.report["overlap"][files["half"]][files["good"]]["documents"] == 0.25


def test_the_loss_approaches_the_entropy_of_the_source(tmp_path):
    """Each letter is one of four, and so has two bits."""

    def letters(count, seed):
        codes = np.random.default_rng(seed).choice(list(b"acgt"), (count, 1000)).astype(np.uint8)
        return dsir.Texts([row.tobytes().decode() for row in codes])

    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: k for k, letter in enumerate("\nacgt")}, [])
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    inputs = {"pool": letters(100, 0), "heldout": letters(10, 1), "tokenizer": tmp_path / "tokenizer.json"}
    result = dsir.compare({"one": letters(100, 2)}, **inputs, repeats=2, out=tmp_path / "out", quiet=True)
    line_breaks = math.log2(1000 * math.e) / 1000
    assert list(result.report["mean"].values()) == pytest.approx([2 + line_breaks] * 2, abs=0.01)


def test_every_model_trains_on_equal_tokens_and_no_two_seeds_share_any(tmp_path, files, monkeypatch):
    seen = {}
    real = NgramProxy.step

    def step(proxy, windows, *arguments):
        seen.setdefault(proxy, []).extend(map(bytes, windows))
        real(proxy, windows, *arguments)

    monkeypatch.setattr(NgramProxy, "step", step)
    report = compare(tmp_path, files, files["good"], steps=None, workers=1).report
    longest = list(seen.values())[-10:]
    assert {64 * len(set(windows)) for windows in longest} == {report["proxy"]["tokens"]}
    for of_seeds in (longest[:5], longest[5:]):
        assert len(set().union(*of_seeds)) == sum(map(len, of_seeds))


def test_leaks_are_counted_and_teach_nothing(tmp_path, files):
    whole = [f"{OTHER[k]}\n{text.upper()}" for k, text in enumerate(HELDOUT[:20])]
    chunks = [" ".join(text.split()[10:35]) for text in HELDOUT[20:]]
    leaky = write_texts(tmp_path / "leaky.jsonl", [*whole, *OTHER[100:], *chunks])
    clean = write_texts(tmp_path / "clean.jsonl", OTHER[100:])
    result = compare(tmp_path / "out", files, {"leaky": leaky, "clean": clean})
    counts = result.report["selections"]
    assert [counts[name]["leaked_documents"] for name in counts] == [40, 0, 0]
    assert counts["leaky"]["leaked_bytes"] == len("".join(whole + chunks))
    assert result.bits_per_byte["leaky"] == result.bits_per_byte["clean"]


def test_a_long_quotation_is_a_leak_whether_it_is_scored_or_not_but_boilerplate_is_none(
    tmp_path, files, monkeypatch
):
    monkeypatch.setattr("dsir.pipeline.heldout_text._MAX_BYTES", 8000)
    rng = np.random.default_rng(0)
    licence = prose(rng, 150)
    books = [prose(rng, 3000).split() for _ in range(4)]
    heldout = write_texts(tmp_path / "books.jsonl", [f"{licence} {' '.join(book)}" for book in books])
    quotations = [" ".join(book[at : at + 150]) for book in books for at in range(0, 3000, 600)]
    selections = {
        "quoting": dsir.Texts(OTHER[:100] + [f"{prose(rng, 300)} {text}" for text in quotations]),
        "licensed": dsir.Texts([f"{licence} {prose(rng, 600)}" for _ in range(10)]),
    }
    counts = compare(tmp_path / "out", files, selections, heldout=heldout, repeats=2).report["selections"]
    assert [counts[name]["leaked_documents"] for name in counts] == [20, 0, 0]


def test_a_small_sample_of_a_pool_with_copies_has_as_few_as_any_random_sample(tmp_path, files, monkeypatch):
    sampled = []
    monkeypatch.setattr(
        "dsir.commands.compare.shuffled_text",
        lambda pieces, seed: sampled.append(pieces["row_hash"]) or shuffled_text(pieces, seed),
    )
    compare(tmp_path, files, files["good"], pool=dsir.Texts(5 * OTHER), steps=1, repeats=2)
    rows = sampled[-1]
    distinct = len(OTHER) * (1 - (1 - len(rows) / (5 * len(OTHER))) ** 5)
    assert len(set(rows.tolist())) == pytest.approx(distinct, rel=0.1)


def test_the_result_does_not_depend_on_the_workers_or_on_how_a_selection_is_stored(
    tmp_path, files, tiny_units
):
    one, many = (compare(tmp_path / str(n), files, files["good"], workers=n, repeats=2) for n in (1, 4))
    assert snapshot(one.out) == snapshot(many.out)
    write(tmp_path / "parts/a.jsonl.gz", [{"body": text} for text in WANTED[:120:-1]])
    write(tmp_path / "parts/b.jsonl", [{"body": text} for text in WANTED[:121]])
    other = compare(tmp_path / "other", files, tmp_path / "parts", selected_field="body", repeats=2)
    assert list(other.bits_per_byte.values()) == list(one.bits_per_byte.values())


def test_a_folder_of_select_is_a_selection_and_names_stay_text(tmp_path, files):
    name = tmp_path / "<script>\x1b[31m"
    dsir.select(files["pool"], target=files["heldout"], fraction=0.2, out=name, quiet=True)
    inputs = "--pool", files["pool"], "--heldout", files["heldout"]
    result = cli("compare", name, *inputs, "--steps=2", "--out", tmp_path / "out")
    assert (result.exit_code, "\x1b" in result.output) == (0, False)
    assert "better" in result.stdout
    assert "as its target, so the comparison favours it" in result.stderr
    assert "<script" not in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.slow
def test_the_transformer_agrees_with_the_count_model(tmp_path, files):
    pytest.importorskip("torch")
    options = {"proxy": "transformer", "device": "cpu", "repeats": 2}
    report = compare(tmp_path, files, files["good"], heldout=files["elsewhere"], **options, steps=20).report
    assert report["mean"][files["good"]] > report["mean"]["random"] + 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{good} {good}", "is given twice"),
        ("{good} --heldout {heldout}", "is given twice"),
        ("random", "./random"),
        ("{heldout}", "nothing is left to train on"),
        ("{elsewhere} --repeats 50", "too little text in the selection"),
        ("{good} --repeats 1", "--repeats must be"),
        ("{good} --size tiny", "--size is for --proxy transformer"),
        ("{good} --selected-field body", "--selected-field"),
        ("{good} --heldout-field body", "--heldout-field"),
    ],
)
def test_bad_input_gets_a_clear_message(tmp_path, files, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path / "random/a.jsonl", WANTED)
    command = f"compare {arguments} --pool {{good}} --heldout {{heldout}} --out out".format(**files)
    result = cli(*command.split())
    assert result.exit_code in (1, 2)
    assert message in result.stderr


hashes = st.sets(st.integers(0, 600), min_size=1)


@given(hashes, hashes)
def test_the_overlap_of_small_sets_is_exact(first, second):
    samples = LowestHashes(), LowestHashes()
    for sample, values in zip(samples, (first, second), strict=True):
        sample.add(np.array(list(values), np.uint64))
    assert samples[0].share_in(samples[1]) == len(first & second) / len(first)


def test_the_overlap_of_large_sets_is_estimated_or_unknown():
    values = np.random.default_rng(0).integers(0, 1 << 64, 600_000, np.uint64)
    small, middle, large = LowestHashes(), LowestHashes(), LowestHashes()
    small.add(values[:200])
    middle.add(values[:200_000])
    large.add(values[140_000:])
    assert middle.share_in(large) == pytest.approx(0.3, abs=0.01)
    assert small.share_in(large) is None


@given(
    st.lists(st.text("aé数", min_size=1, max_size=30), min_size=1, max_size=8, unique=True), st.integers(4, 9)
)
@settings(max_examples=50)
def test_a_whole_sample_joins_into_its_rows(texts, piece_bytes):
    pieces, _ = pieces_within(Batch.of(texts + texts[:1]), 1.0, piece_bytes)
    assert sorted(shuffled_text(pieces, 0).split("\n")[1:]) == sorted(texts + texts[:1])
