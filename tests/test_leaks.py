"""No selected row contains an example, and rows that only resemble one stay."""

import pickle
import re
import unicodedata

import numpy as np
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    ROOT,
    cli,
    prose,
    records_in,
    run,
    table_in,
    texts_in,
    write,
    write_texts,
)
from hypothesis import given
from hypothesis import strategies as st

import dsir
from dsir.batch import Batch
from dsir.features.words import Words
from dsir.filters.contamination import CONTAMINATED, EXCLUDED, Contamination, matching_words
from dsir.filters.indexing import read_examples
from dsir.filters.rarity import PoolCounts
from dsir.io.records import Reader
from dsir.io.sources import Source
from dsir.runtime.executor import Threads

RNG = np.random.default_rng(0)
PAGES = [prose(RNG, 150) for _ in range(60)]
QUESTION = "Why doesn't the café's naïve thermostat stop at twenty degrees?"
ANSWER = "Its sensor's wire is loose."
LONG_QUESTION = (
    "Mara buys seven crates of plums, sells two, and splits the rest among her cousins. How many each?"
)
STEM = "The organ that filters waste out of a mammal's blood is"
LICENCE = prose(RNG, 120)
THAI = "แม่น้ำสายใดไหลผ่านกรุงเทพมหานครและปริมณฑลก่อนออกสู่ทะเลที่อ่าวไทย"
JAPANESE = "次のうち、植物が光合成によって作り出す気体として正しいものはどれですか"


def indexes_of(examples, reason=CONTAMINATED, pool=PAGES):
    source = Source.find(dsir.Texts(examples), Reader())
    counts = PoolCounts.of(Batch.of(pool), np.arange(len(pool), dtype=float))
    return read_examples([source], reason, counts, Threads(1, quiet=True))


def in_a_page(text, k=0):
    return f"{PAGES[k][:300]}\n{text}\n{PAGES[k][300:]}"


def are_dropped(examples, texts, reason=CONTAMINATED, pool=PAGES):
    contamination = Contamination(indexes_of(examples, reason, pool), decontaminate=True)
    return (contamination.drop_reasons(Batch.of(map(in_a_page, texts))) > 0).tolist()


def full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)


SPELLINGS = {
    "as it is": str,
    "upper case": str.upper,
    "no apostrophes": lambda text: text.replace("'", ""),
    "curly apostrophes": lambda text: text.replace("'", "\u2019"),
    "no punctuation": lambda text: re.sub(r"[^\w\s]", "", text),
    "emphasis": lambda text: re.sub(r"(\w{6,})", r"_\1_", text),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "full width": full_width,
    "wrapped": lambda text: text.replace(" ", " \r\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_example_is_found_however_it_is_spelled(spelling):
    examples = [
        f"{QUESTION} {ANSWER}",
        "Which x-ray tube emits gamma photons?",
        THAI,
        JAPANESE,
        prose(RNG, 400),
    ]
    assert all(are_dropped(examples, list(map(SPELLINGS[spelling], examples))))


@pytest.mark.parametrize(
    ("example", "text"),
    [
        (f"{QUESTION} {ANSWER}", QUESTION),
        (f"Question: {QUESTION}\nAnswer: {ANSWER}", QUESTION),
        (f"{LONG_QUESTION}\n{prose(RNG, 150)}", LONG_QUESTION),
        (
            f"{LONG_QUESTION[:-15]} Find each share.\n{prose(RNG, 40)}",
            f"{LONG_QUESTION[:-15]} Find each share.",
        ),
        (
            "Which resource is nonrenewable? petroleum",
            "Question: Which resource is nonrenewable?\nAnswer: petroleum",
        ),
        (f"{STEM} the kidney", f"{STEM}\n(A) the spleen\n(B) the thymus gland\n(C) the kidney\n(D) neither"),
        (f"{prose(RNG, 300)}\n{QUESTION} {ANSWER}", QUESTION),
        (
            "哪一种器官负责过滤哺乳动物血液中的废物?肾脏负责这项工作并且产生尿液排出体外",
            "哪一种器官负责过滤哺乳动物血液中的废物?",
        ),
        (LONG_QUESTION, LONG_QUESTION.replace("seven", "eight")),
        (LICENCE, " ".join("other" if k % 25 == 0 else word for k, word in enumerate(LICENCE.split()))),
    ],
)
def test_a_question_or_most_of_an_example_is_enough(example, text):
    assert are_dropped([example], [text]) == [True]


@pytest.mark.parametrize(
    ("example", "text"),
    [
        ("Which of the following statements is true?", "Which of the following statements is true?"),
        ("Which of the following is correct? All of the above.", "Which of the following is correct?"),
        (
            "Welche der folgenden Aussagen ist richtig? Eis schwimmt.",
            "Welche der folgenden Aussagen ist richtig?",
        ),
        ("下列说法正确的是? 冰比水轻", "下列说法正确的是?"),
        ("Thank you very much.", "Thank you very much."),
        ("What is a Dutch oven? A kettle.", "Bake it in a Dutch oven."),
        (LICENCE, " ".join(LICENCE.split()[:30])),
        (LONG_QUESTION, " ".join(reversed(LONG_QUESTION.split()))),
        (THAI, "กรุงเทพมหานครและปริมณฑลมีร้านอาหารอร่อยมากมาย"),
        (JAPANESE, "この図として正しいものはどれですか"),
    ],
)
def test_a_generic_phrase_or_a_small_part_is_not(example, text):
    assert are_dropped([example], [text]) == [False]


@pytest.mark.parametrize("own_words", [8, 30])
@pytest.mark.parametrize("header", [LICENCE, LICENCE[:300]], ids=["long", "short"])
@pytest.mark.parametrize("common_in", ["the examples", "the pool"])
def test_boilerplate_counts_for_nothing(header, own_words, common_in):
    files = [f"{header}\n{prose(RNG, own_words)}" for _ in range(20)]
    examples = [*files[:5], header] if common_in == "the examples" else files[:1]
    pool = PAGES if common_in == "the examples" else [f"{header}\n{prose(RNG, 300)}" for _ in range(15)]
    assert are_dropped(examples, [files[0], files[10], header], pool=pool) == [True, False, False]


@pytest.mark.parametrize("example", [QUESTION, LONG_QUESTION, LICENCE])
def test_a_leak_with_many_copies_is_no_boilerplate(example):
    pool = [in_a_page(example, k) for k in range(50)]
    assert are_dropped([example], [example], pool=pool) == [True]


PROBLEM = "Find all integers whose square exceeds seven times the integer itself by exactly eighteen."


def test_a_problem_that_has_several_rows_or_is_on_several_pages_is_no_boilerplate(tmp_path):
    others = [{"problem": prose(RNG, 20), "solution": prose(RNG, 60)} for _ in range(60)]
    rows = [{"problem": f"Let n be whole.\n{PROBLEM}", "solution": prose(RNG, 60)} for _ in range(4)]
    pages = [prose(RNG, 60) for _ in range(400)]
    leaks = [f"{prose(RNG, 80)} Let n be whole. {PROBLEM} {prose(RNG, 40)}" for _ in range(10)]
    pool = write_texts(tmp_path / "pool.jsonl", [*pages, *leaks, *leaks * 5])
    options = {"target": write(tmp_path / "t.jsonl", others + rows), "target_field": ["problem", "solution"]}
    assert ids_in(run(tmp_path / "out", pool, fraction=1, dedupe=False, **options)) == list(range(400))
    assert (
        dsir.report(pool, pool=pool, out=tmp_path / "r", quiet=True, **options).report["leaks"]["remaining"]
        == 60
    )


def test_a_small_targets_boilerplate_is_seen_beside_a_large_target(tmp_path):
    files = [f"{LICENCE}\n{prose(RNG, 20)}" for _ in range(7)]
    targets = [dsir.Texts(prose(RNG, 10) for _ in range(300)), dsir.Texts(files[:6])]
    pool = write_texts(tmp_path / "pool.jsonl", [*PAGES, files[6], files[0]])
    assert ids_in(run(tmp_path / "out", pool, target=targets, fraction=1)) == list(range(61))


def test_a_target_that_is_the_whole_pool_gets_an_error_with_the_fix(tmp_path):
    with pytest.raises(dsir.DsirError, match="add --no-decontaminate"):
        run(tmp_path, CONTRACTS, docs=5)


def runs_in(text):
    words = re.findall(r"\w+", text.lower().replace("'", ""))
    return {tuple(words[at : at + 13]) for at in range(max(len(words) - 12, 1)) if words}


WORDY = st.lists(st.sampled_from(["a"] * 8 + ["A,", "(a)\n", "—", "b", "a'c"]), max_size=40).map(" ".join)


@given(st.lists(WORDY.filter(runs_in), min_size=1, max_size=3), st.lists(WORDY, max_size=4))
def test_the_rule_of_13_words_is_that_of_sets(examples, texts):
    strict = [index for index in indexes_of(examples, EXCLUDED, []) if index.by_shared_run]
    batch = Batch.of(texts)
    found = Contamination(tuple(strict), decontaminate=False).check(batch, Words.of(batch))
    everything = set().union(*map(runs_in, examples))
    assert found["text_index"].tolist() == [
        row for row, text in enumerate(texts) if runs_in(text) & everything
    ]
    for example, words in zip(found["example"], matching_words(batch, found), strict=True):
        assert runs_in(words) <= runs_in(examples[example])


def test_examples_in_many_groups_keep_their_numbers(monkeypatch):
    monkeypatch.setattr("dsir.filters.indexing.GROUP_BYTES", 500)
    examples = [prose(RNG, size) for size in (10, 40, 200) * 10]
    texts = Batch.of(map(in_a_page, examples))
    for index in indexes_of(examples, EXCLUDED):
        expected = [-1 if index.by_shared_run and k % 3 == 0 else k for k in range(30)]
        assert index.find(Words.of(texts)).examples.tolist() == expected


@pytest.fixture
def inputs(tmp_path):
    """A pool whose rows 60 to 62 hold an example of --target, of --heldout and of --exclude."""
    examples = [f"{QUESTION} {ANSWER}", LONG_QUESTION, f"{STEM} the kidney"]
    pool = write_texts(
        tmp_path / "pool.jsonl.zst", [*PAGES, *(f"{text}\n{prose(RNG, 50)}" for text in examples)]
    )
    names = ["target", "heldout", "exclude"]
    files = [
        write_texts(tmp_path / f"{name}.jsonl", [prose(RNG, 30), text])
        for name, text in zip(names, examples, strict=True)
    ]
    return pool, dict(zip(names, files, strict=True))


def ids_in(result):
    return sorted({record["id"] for record in records_in(result.out / "data")})


@pytest.mark.parametrize("options", [{}, {"chunk": 6}, {"method": "dsir", "min_tokens": 0}])
def test_leaks_are_dropped_logged_and_counted(tmp_path, tiny_units, inputs, options):
    pool, examples = inputs
    result = run(tmp_path / "out", pool, fraction=1, **examples, **options)
    assert ids_in(result) == list(range(60))
    entries = records_in(result.out / "excluded.log")
    assert {(e["source"], e["row"], e["reason"], *e["shared_with"].values()) for e in entries} == {
        (str(pool), 60, "contaminated", str(examples["target"]), 1),
        (str(pool), 61, "contaminated", str(examples["heldout"]), 1),
        (str(pool), 62, "excluded", str(examples["exclude"]), 1),
    }
    assert entries[0]["words"].startswith(QUESTION[:-1])
    filtered = result.manifest["filtered"]
    assert (
        filtered["contaminated"] + filtered["excluded"] == result.report["leaks"]["removed"] == len(entries)
    )
    page = " ".join(re.sub("<[^>]+>", " ", (result.out / "report.html").read_text()).split())
    assert f"Leaks 0 in the selection {len(entries)} removed" in page


def test_the_budget_is_filled_however_many_of_the_best_rows_leak(tmp_path):
    examples = [prose(RNG, 30).replace("w", "q") for _ in range(40)]
    quizzes = [f"{examples[k % 40]} {examples[k // 40]} {k}" for k in range(600)]
    pool = write_texts(tmp_path / "pool.jsonl", [*PAGES, *quizzes])
    target = write_texts(tmp_path / "target.jsonl", examples)
    result = run(tmp_path / "out", pool, target=target, docs=50, method="dsir", min_tokens=0)
    assert len(ids_in(result)) == 50
    assert max(ids_in(result)) < 60
    assert result.manifest["filtered"]["contaminated"] == 600


@pytest.mark.parametrize("options", [{"decontaminate": False}, {"features": "reference", "min_tokens": 0}])
def test_without_decontamination_leaks_are_selected_and_reported(tmp_path, inputs, options):
    pool, examples = inputs
    exclude = write_texts(tmp_path / "run.jsonl", [" ".join(PAGES[0].split()[:13]) + " " + prose(RNG, 40)])
    result = run(
        tmp_path / "out",
        pool,
        fraction=1,
        **examples | {"exclude": [examples["exclude"], exclude]},
        **options,
    )
    assert ids_in(result) == list(range(1, 62))  # row 62 shares 13 words too
    assert (result.report["leaks"]["removed"], result.report["leaks"]["remaining"]) == (2, 2)
    assert [row["row"] for row in result.report["leaks"]["remaining_rows"]] == [60, 61]


@pytest.mark.parametrize("fitted_with", [{}, {"decontaminate": False}])
def test_a_model_protects_as_its_inputs_do_and_stores_no_text(tmp_path, inputs, fitted_with):
    pool, examples = inputs
    model = dsir.fit(pool, out=tmp_path / "m.npz", quiet=True, **examples, **fitted_with).out
    for path in examples.values():
        path.unlink()
    assert ids_in(run(tmp_path / "out", pool, model=model, fraction=1)) == list(range(60))
    assert len(ids_in(run(tmp_path / "off", pool, model=model, fraction=1, decontaminate=False))) == 63
    scores = table_in(dsir.score(pool, model=model, out=tmp_path / "scores", quiet=True).out / "scores")
    assert [row["filtered"] for row in scores] == [None] * 60 + ["contaminated", "contaminated", "excluded"]
    with np.load(model) as stored:
        contents = b"".join(array.tobytes() for array in stored.values()) + str(stored["header"]).encode()
    assert b"crates of plums" not in contents.lower()


def test_a_run_adds_its_own_examples_to_a_models(tmp_path, inputs):
    pool, examples = inputs
    model = dsir.fit(pool, target=examples.pop("target"), out=tmp_path / "m.npz", quiet=True).out
    dsir.score(pool, model=model, out=tmp_path / "scores", quiet=True)
    result = run(tmp_path / "out", pool, model=model, scores=tmp_path / "scores", fraction=1, **examples)
    assert ids_in(result) == list(range(60))
    assert ids_in(run(tmp_path / "again", pool, model=result.out / "model.npz", fraction=1)) == list(
        range(60)
    )


def test_scores_are_marked_again_for_other_examples(tmp_path, inputs):
    pool, examples = inputs
    model = dsir.fit(pool, target=examples["target"], out=tmp_path / "m.npz", quiet=True).out
    for exclude, last in (None, None), (examples["exclude"], "excluded"), (examples["heldout"], None):
        dsir.score(pool, model=model, exclude=exclude, out=tmp_path / "s", overwrite=True, quiet=True)
        assert table_in(tmp_path / "s/scores")[-1]["filtered"] == last


def test_a_model_without_examples_drops_exact_copies_and_says_so(tmp_path):
    stored = ROOT / "tests/stored/runs-format-1"
    pool = write_texts(tmp_path / "pool.jsonl", [*PAGES, texts_in(stored / "contracts.jsonl")[0]])
    result = run(tmp_path / "out", pool, model=stored / "select/model.npz", fraction=1)
    assert ids_in(result) == list(range(60))
    assert any("Fit it again" in warning for warning in result.report["warnings"])


def test_a_damaged_index_is_refused(tmp_path, model):
    with np.load(model) as stored:
        np.savez(tmp_path / "m.npz", **dict(stored) | {"examples_0_codes": np.zeros(3, np.uint16)})
    with pytest.raises(dsir.DsirError, match="is damaged"):
        dsir.Model(tmp_path / "m.npz")


def test_the_datatrove_step_drops_leaks(tmp_path, inputs):
    pytest.importorskip("datatrove")
    from datatrove.data import Document

    from dsir.datatrove import DsirFilter

    pool, examples = inputs
    model = pickle.loads(
        pickle.dumps(dsir.Model(dsir.fit(pool, out=tmp_path / "m.npz", quiet=True, **examples).out))
    )
    documents = [Document(text, str(k)) for k, text in enumerate(texts_in(pool)[59:])]
    reasons = [(False, "contaminated"), (False, "contaminated"), (False, "excluded")]
    assert DsirFilter(model, -np.inf).filter_batch(documents) == [True, *reasons]
    assert DsirFilter(model, -np.inf, decontaminate=False).filter_batch(documents) == [True] * 4


@pytest.mark.parametrize("flag", ["--exclude", "--heldout"])
def test_each_line_of_a_text_file_of_questions_is_an_example(tmp_path, inputs, flag):
    lines = write(tmp_path / "evals.txt", f"{prose(RNG, 40)}?\r\n\r\n{QUESTION}\r\n{LONG_QUESTION}".encode())
    assert (
        cli(
            "select", inputs[0], "--target", CONTRACTS, flag, lines, "--fraction", 1, "--out", tmp_path / "o"
        ).exit_code
        == 0
    )
    assert [(e["row"], e["shared_with"]["row"]) for e in records_in(tmp_path / "o/excluded.log")] == [
        (60, 1),
        (61, 2),
    ]


def test_each_string_of_a_benchmark_without_a_text_field_is_looked_for(tmp_path, inputs):
    item = {
        "id": "Q-17",
        "subject": "human anatomy",
        "stem": STEM,
        "choices": ["the spleen", "the kidney"],
        "key": 1,
    }
    evals = write(tmp_path / "evals.jsonl", [item])
    assert ids_in(run(tmp_path / "out", inputs[0], exclude=evals, fraction=1)) == list(range(62))


def test_formulaic_targets_keep_their_domains(tmp_path):
    result = run(tmp_path, target=[CONTRACTS, ASTRONOMY], fraction=1, dedupe=False)
    assert result.manifest["documents"]["filtered"] == 0
