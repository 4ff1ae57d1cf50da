"""The report's figures against their definitions, and its page against a parser."""

import json
import re
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import (
    ASTRONOMY,
    CONTRACTS,
    POOL,
    cli,
    prose,
    records_in,
    run,
    table_in,
    texts_in,
    write,
    write_texts,
)

import dsir
from dsir.batch import Batch
from dsir.features import twin
from dsir.features.ngrams import Features
from dsir.reporting import kl
from dsir.reporting.text import printable

pytestmark = pytest.mark.full_report

RECORDS, TEXTS = records_in(POOL), texts_in(POOL)


def report(out, selected, **options):
    return dsir.report(selected, out=out, quiet=True, **{"pool": POOL, "target": CONTRACTS} | options).report


def counts_of(texts, features):
    return np.bincount(
        [b for text in texts for b in twin.buckets(text, features)], minlength=features.buckets
    )


def test_kl_reduction_of_a_worked_example():
    p, random, selected = (np.tile(row, (kl.GROUPS, 1)) * 10**6 for row in ([5, 5], [9, 1], [6, 4]))
    comparison = kl.Comparison(selected, random)
    figures = comparison.figures(comparison.measure(p))
    assert [figures["kl_reduction"], *figures["interval"]] == pytest.approx([0.490415] * 3, abs=1e-6)
    assert kl.paper_reduction(p[0], random[0], selected[0]) == pytest.approx(0.490415, abs=1e-6)


@pytest.mark.parametrize("rows", [30, 300])
def test_a_random_subsets_interval_covers_zero_as_often_as_it_claims(rows):
    judge, rng, pool = Features(buckets=2048), np.random.default_rng(0), Batch.of(TEXTS)
    target, reductions, reaches = (
        kl.grouped_counts(Batch.of(texts_in(CONTRACTS) + texts_in(ASTRONOMY)), judge),
        [],
        [],
    )
    for _ in range(150):
        selected, random = (pool.take(rng.permutation(len(pool))[:size]) for size in (rows, 3 * rows))
        grams = int(judge.extract(selected).bounds[-1])
        comparison = kl.Comparison(*(kl.grouped_counts(batch, judge, grams) for batch in (selected, random)))
        figures = comparison.figures(comparison.measure(target))
        reductions.append(figures["kl_reduction"])
        reaches.append(figures["interval"][1] - figures["kl_reduction"])
    assert 0.88 <= np.mean(np.abs(reductions) < reaches) <= 0.995
    assert 0.8 < np.mean(reaches) / (2 * np.std(reductions)) < 1.3


def test_samples_are_cut_to_equal_ngrams():
    batch, judge = Batch.of(TEXTS[:40]), Features(buckets=99)
    assert [kl.grouped_counts(batch, judge, most).sum() for most in (1, 777, 5000)] == [1, 777, 5000]
    assert kl.grouped_counts(batch, judge).sum(0).tolist() == counts_of(TEXTS[:40], judge).tolist()


def test_the_figures_are_their_definitions(tmp_path):
    result = run(
        tmp_path, target=[CONTRACTS, ASTRONOMY], features="reference", docs=200, domain_field="meta.domain"
    )
    found, chosen = result.report, records_in(tmp_path / "data")
    texts = [record["text"] for record in chosen]
    q, s = (counts_of(rows, Features("reference")) for rows in (TEXTS, texts))
    judged = counts_of(texts, kl.KL_FEATURES) + 0.5
    papers = []
    for part, path in zip(found["parts"], (CONTRACTS, ASTRONOMY), strict=True):
        p = counts_of(texts_in(path), Features("reference"))
        before, after = (
            p / p.sum() @ (np.log(p / p.sum() + 1e-10) - np.log(x / x.sum() + 1e-10)) for x in (q, s)
        )
        papers.append(before - after)
        p = counts_of(texts_in(path), kl.KL_FEATURES)
        assert part["kl_selected"] == pytest.approx(kl.divergence(p / p.sum(), judged / judged.sum()))
    assert [found["paper"], *(part["paper"] for part in found["parts"])] == pytest.approx(
        [np.mean(papers), *papers]
    )
    assert found["in_sample"]
    for side, records in (("pool", RECORDS), ("selected", chosen)):
        lengths, tokens = [len(twin.tokens(record["text"], "fast")) for record in records], Counter()
        for record, length in zip(records, lengths, strict=True):
            tokens[record["meta"]["domain"]] += length / sum(lengths)
        assert {row["name"]: row[side] for row in found["domains"] if row[side]} == pytest.approx(tokens)
        assert found["lengths"][side]["median"] == np.median(lengths)
        assert sum(found["lengths"][side]["shares"]) == pytest.approx(1)


def test_the_cut_off_and_the_sample_rows_are_the_draws(tmp_path):
    target = run(tmp_path, docs=70, top_k=True).report["targets"][0]
    weights = sorted((entry["log_weight"] for entry in table_in(tmp_path / "index")), reverse=True)
    shown = {kind: [row["log_weight"] for row in rows] for kind, rows in target["examples"].items()}
    assert (shown["top"], shown["margin"]) == (weights[:5], weights[-5:])
    passed = [row["log_weight"] for row in target["examples"]["rejected"] if "left_out" not in row]
    assert weights[-1] == target["scores"]["cutoff"] > passed[0] > passed[-1]
    contracts = " ".join(twin.tokens(" ".join(texts_in(CONTRACTS)), "fast"))
    assert np.mean([row["ngram"] in contracts for row in target["ngrams"]["raising"]]) == 1
    assert np.mean([f" {row['ngram']} " in contracts for row in target["ngrams"]["lowering"]]) < 0.3


def test_report_agrees_with_select(tmp_path):
    ours = run(tmp_path / "selection", docs=80, domain_field="meta.domain", compress="zstd").report
    again = report(tmp_path / "report", tmp_path / "selection", domain_field="meta.domain")
    for key in ("kl_selected", "paper", "verdict", "judged_on"):
        assert again[key] == pytest.approx(ours[key])
    assert again["domains"] == ours["domains"]
    assert ours["interval"][0] < again["kl_reduction"] < ours["interval"][1]
    rejected = {row["text"][:300] for row in again["targets"][0]["examples"]["rejected"]}
    assert not rejected & {text[:300] for text in texts_in(tmp_path / "selection/data")}


def test_heldout_text_is_the_judge_and_all_the_target_is_fitted(tmp_path):
    found = run(tmp_path / "out", docs=80, heldout=ASTRONOMY, method="dsir", dedupe=False).report
    p, s = (
        counts_of(texts_in(ASTRONOMY), kl.KL_FEATURES),
        counts_of(texts_in(tmp_path / "out/data"), kl.KL_FEATURES) + 0.5,
    )
    assert found["kl_selected"] == pytest.approx(kl.divergence(p / p.sum(), s / s.sum()))
    assert (found["judged_on"], found["in_sample"], found["verdict"]) == ("heldout", False, "further")
    fitted = np.load(tmp_path / "out/model.npz")["target_counts"][0]
    assert fitted.tolist() == counts_of(texts_in(CONTRACTS), Features()).tolist()
    assert (
        run(
            tmp_path / "again", model=tmp_path / "out/model.npz", docs=80, heldout=ASTRONOMY, dedupe=False
        ).report
        == found
    )
    with pytest.raises(dsir.DsirError, match="both --target and --heldout"):
        run(tmp_path / "both", docs=80, heldout=CONTRACTS)


def test_a_random_selection_is_called_no_better_than_random(tmp_path):
    selected = write_texts(tmp_path / "random.jsonl", TEXTS[::5])
    result = cli("report", selected, "--pool", POOL, "--target", CONTRACTS, "--out", tmp_path / "out")
    assert "no better than random" in result.stdout
    assert "no better than random" in (tmp_path / "out/report.html").read_text("utf-8")
    assert (
        "no better"
        not in cli("select", POOL, "--target", CONTRACTS, "--docs", 80, "--out", tmp_path / "good").stdout
    )


def test_leaks_and_copies_of_any_selection_are_counted_and_named(tmp_path, tiny_units):
    rng = np.random.default_rng(0)
    pages = [prose(rng, 120) for _ in range(200)]
    examples = texts_in(CONTRACTS)[:3]
    evaluation = prose(rng, 20)
    leaks = [examples[0], f"{prose(rng, 400)}\n{examples[1].upper()}", f"{prose(rng, 99)} {evaluation}"]
    copies = [f"Home | News\n{page}\n" for page in pages[150:175]] * 2
    selected = write_texts(tmp_path / "selected.jsonl", [*pages, "", *leaks, *copies, ""])
    found = report(tmp_path / "out", selected, exclude=dsir.Texts([evaluation]))
    assert (found["leaks"]["remaining"], found["equal_to_target"]) == (3, 1)
    assert (found["duplicates"]["remaining"], found["duplicates"]["share"]) == (50, 50 / 255)

    def pairs(kind):
        return [(row["row"], row["shared_with"]["row"]) for row in found[kind]["remaining_rows"]]

    assert pairs("leaks") == [(201, 0), (202, 1), (203, 0)]
    assert pairs("duplicates") == [(204 + k, 150 + k) for k in range(10)]
    assert [warning.partition(".")[0] for warning in found["warnings"]] == [
        "Selected documents that contain an example: 3",
        "Selected documents that are copies of another: 50 of 255",
    ]
    page = re.sub("<[^>]+>", " ", (tmp_path / "out/report.html").read_text()).split()
    assert "Leaks 3 1.2% of the selection" in " ".join(page)
    assert "Duplicates 50 19.6% of the selection" in " ".join(page)


def test_a_domain_may_be_missing_or_any_value(tmp_path, caplog):
    metas = [
        {"meta": {"d": 7}},
        {"meta": {"d": "x"}},
        {"meta": {"d": ["a"]}},
        {"meta": {"d": None}},
        {"meta": 1},
        {},
    ]
    pool = write(tmp_path / "pool.jsonl", [{"text": "a b", **meta} for meta in metas])
    domains = run(tmp_path / "out", pool, fraction=1, domain_field="meta.d").report["domains"]
    assert {row["name"]: 6 * row["pool"] for row in domains} == {None: 3, "7": 1, "x": 1, '["a"]': 1}
    run(tmp_path / "typo", pool, fraction=1, domain_field="mtea")
    assert "No sampled row has a value in --domain-field" in caplog.text


@pytest.mark.parametrize("empty", ["selected", "pool"])
def test_a_report_on_nothing_names_what_is_empty(tmp_path, empty):
    files = {"selected": POOL, "pool": POOL, empty: write_texts(tmp_path / "empty.jsonl", [" "])}
    with pytest.raises(dsir.DsirError, match=r"empty\.jsonl is empty"):
        report(tmp_path / "out", files["selected"], pool=files["pool"])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_the_page_and_the_terminal(tmp_path):
    markup, controls = '</script></div><img src=x onerror=alert(1)>"{{7*7}}', "\x1b]0;x\x07\x9b2J\u202e"
    rows = [{"text": f"{markup}{controls} {text}", "domain": markup + controls} for text in TEXTS[::20]]
    pool, target = (
        write(tmp_path / "pool.jsonl", rows),
        write(tmp_path / '<img src=x>"\x1b[31m.jsonl', rows[:9]),
    )
    flags = [pool, "--target", target, "--target", CONTRACTS, "--domain-field", "domain", "--out"]
    results = [
        cli("select", *flags, tmp_path / "a", "--docs", 9),
        cli("select", *flags, tmp_path / "a", "--docs", 9, "--json"),
        cli("select", *flags, tmp_path / "b", "--docs", 9, "--dry-run"),
        cli("select", POOL / "weather.jsonl", *flags, tmp_path / "c", "--docs", 9, "--exclude", target),
        cli("report", tmp_path / "a/data", "--pool", *flags, tmp_path / "d"),
        cli("explain", tmp_path / "a/model.npz"),
        cli("explain", tmp_path / "a/model.npz", markup + controls),
    ]
    for result in results:
        assert result.exit_code == 0, result.stderr
        assert not set(result.output) & set("\x1b\x07\x9b\u202e")
    assert rf"{markup}\x1b]0;x\x07" in results[2].stdout
    assert json.loads(results[1].stdout)["domains"][0]["name"] == markup + controls
    for page in (Page(tmp_path / name / "report.html") for name in "ad"):
        assert rf"{markup}\x1b]0;x\x07\x9b2J\u202e" in page.text
        assert "svg" in page.tags
        assert not page.tags & {"script", "img", "link", "iframe"}
        assert not page.attributes & {"src", "href", "onerror"}


def test_one_book_in_the_pool_does_not_make_a_random_subset_look_close(tmp_path):
    book = " ".join(f"far{k % 5000}" for k in range(100_000))
    pool = write_texts(tmp_path / "pool.jsonl", [*(f"{book} {k}" for k in range(12)), *TEXTS[::4]])
    rng, verdicts = np.random.default_rng(0), []
    for k in range(3):
        subset = write_texts(tmp_path / f"{k}.jsonl", rng.choice(TEXTS[::4], 200, replace=False).tolist())
        verdicts.append(report(tmp_path / str(k), subset, pool=pool)["verdict"])
    assert "closer" not in verdicts


def test_long_rows_are_cut_to_their_middle_in_both_samples():
    texts = ["a" * 10_000 + "é" * 20_000 + "z" * 10_000, *["short"] * 56_000]
    for sample in kl.trim_long_rows([Batch.of(texts[:52_001]), Batch.of(texts)]):
        assert (sample[0], sample[1]) == ("é" * 20_000, "short")


def test_a_selection_may_have_its_own_field(tmp_path):
    theirs = write(tmp_path / "theirs.jsonl", [{"content": text} for text in TEXTS[:50]])
    found = report(tmp_path / "a", theirs, selected_field="content")
    assert found["kl_selected"] == pytest.approx(
        report(tmp_path / "b", write_texts(tmp_path / "ours.jsonl", TEXTS[:50]))["kl_selected"]
    )
    with pytest.raises(dsir.DsirError, match="Use --selected-field content"):
        report(tmp_path / "c", theirs)


def test_a_report_never_replaces_a_selection(tmp_path):
    run(tmp_path / "out", docs=5)
    with pytest.raises(dsir.DsirError, match="holds the results of `dsir select`"):
        report(tmp_path / "out", write_texts(tmp_path / "other.jsonl", TEXTS[:5]), overwrite=True)
    assert len(texts_in(tmp_path / "out/data")) == 5


def test_only_controls_are_spelled_out():
    ordinary = "می\u200cخواهم Bonjour\xa0! 日本\u3000語 👩\u200d🔬\tend\n"
    assert printable(ordinary) == ordinary
    assert printable("\x1b[2J\x9b\r\u202e\udc80") == r"\x1b[2J\x9b\r\u202e\udc80"


def test_a_files_name_cannot_add_a_line_to_the_summary(tmp_path):
    target = write_texts(tmp_path / "a\nForged.jsonl", texts_in(CONTRACTS))
    printed = cli("select", POOL, "--target", target, "--docs", 5, "--out", tmp_path / "out").stdout
    assert r"a\nForged.jsonl" in printed
