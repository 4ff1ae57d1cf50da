"""Alike domains get like weights, others keep theirs, and weights that lose their check are not written."""

import json

import numpy as np
import pytest
from helpers import cli, mix, topic_text, write_domains, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir.batch import Batch
from dsir.mixture.alike import alike_groups
from dsir.proxies.training import ProxyObjective, ProxySpec, train
from dsir.proxies.windows import Windows
from dsir.reporting.mixture import check_rows, mixture_to_write
from dsir.robust.rules import Cvar, DoReMi, TiedGroups


def varied_texts(rng, count):
    """Documents of one corpus, whose topics, difficulty and lengths are as uneven as a crawl's."""
    texts = []
    for _ in range(count):
        topic = int(rng.zipf(1.5)) % 26
        words = 40 + int(rng.lognormal(3.5, 1))
        texts.append(topic_text(rng, chr(ord("a") + topic), words, 20 * (topic + 1) ** 2))
    return texts


def write_alike(folder, domains, rows=12):
    rng = np.random.default_rng(0)
    for number in range(domains):
        write_texts(folder / f"d{number:03}.jsonl", varied_texts(rng, rows))
    return folder


@pytest.mark.parametrize(("domains", "rows"), [(2, 200), (12, 30), (64, 10), (1000, 3)])
def test_a_random_split_of_one_corpus_is_one_group(domains, rows):
    rng = np.random.default_rng(0)
    assert not alike_groups([Batch.of(varied_texts(rng, rows)) for _ in range(domains)]).any()


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=12))
@settings(max_examples=15)
def test_domains_are_grouped_by_the_source_of_their_text(sources):
    rng = np.random.default_rng(0)
    domains = [
        Batch.of(topic_text(rng, source, 50) for _ in range(rng.integers(10, 40))) for source in sources
    ]
    order = list(dict.fromkeys(sources))
    assert alike_groups(domains).tolist() == [order.index(source) for source in sources]


def test_too_few_documents_to_tell_are_not_called_alike():
    assert alike_groups([Batch.of(["one text"]), Batch.of(["another"])]).tolist() == [0, 1]


def test_300_domains_of_one_corpus_get_equal_weights_in_every_repeat(tmp_path):
    report = mix(tmp_path / "out", write_alike(tmp_path / "pool", 300)).report
    for row in report["domains"]:
        assert [row["weight"], *row["repeats"]] == pytest.approx([1 / 300] * 3)
    assert report["alike"] == [[row["name"] for row in report["domains"]]]
    assert report["written"] == "found"


@pytest.mark.parametrize("way", ["paper", "rounds", "group-dro", "cvar", "target", "transformer"])
def test_every_method_leaves_alike_domains_at_its_start(tmp_path, way):
    if way == "transformer":
        pytest.importorskip("torch")
    options = {
        "paper": {"paper": True},
        "rounds": {"rounds": 2, "reference": "natural"},
        "target": {"target": write_texts(tmp_path / "t.jsonl", varied_texts(np.random.default_rng(1), 30))},
        "transformer": {"proxy": "transformer", "device": "cpu", "steps": 3, "repeats": 1},
    }.get(way, {"method": way})
    for row in mix(tmp_path / "out", write_alike(tmp_path / "pool", 12), **options).report["domains"]:
        assert row["weight"] == pytest.approx(row["natural"] if way == "cvar" else 1 / 12)


def test_one_domain_that_differs_keeps_its_weight_among_many_alike(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        write_texts(tmp_path / f"pool/d{number}.jsonl", [topic_text(rng, "t", 60, 20) for _ in range(20)])
    write_domains(tmp_path / "pool", rows=200, hard=2000)
    weights = mix(tmp_path / "out", tmp_path / "pool").weights
    assert weights.pop("hard") > 1.25 / 41
    assert len(set(weights.values())) == 1


def test_domains_of_one_long_row_each_are_told_apart(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(20):
        write_texts(tmp_path / f"pool/d{number:02}.jsonl", [topic_text(rng, "ab"[number % 2], 20_000)])
    groups = mix(tmp_path / "out", tmp_path / "pool", steps=1, repeats=1).report["alike"]
    assert groups == [[f"d{number:02}" for number in range(first, 20, 2)] for first in (0, 1)]


def test_a_gap_that_never_closes_raises_a_weight_only_until_its_text_is_used_up():
    class Behind:
        """A proxy, and its checkpointer, whose loss stays 2 nats too high in the first domain."""

        def losses(self, windows):
            return 2.0 * windows[:, 1:]

        def step(self, *_):
            pass

        def load(self):
            return None

        def advance(self, steps):
            return False

    domains = 300
    spec = ProxySpec(steps=100, batch=domains, context=1, epochs=1)
    tokens = np.zeros((domains * spec.steps, 2), np.int32)
    tokens[: spec.steps] = 1
    text = Windows(tokens, np.full(domains, spec.steps), np.ones(domains))
    rule = DoReMi(domains, unseen=0, step_size=5 / spec.steps)
    objective = ProxyObjective(np.full(domains, 1 / domains), rule, learnable=np.ones(domains, bool))
    trajectory = train(Behind(), objective, text, spec, (0,), Behind())
    # The weight is exp(10 t) equal shares at the part t of the run. Its integral reaches 1 where it is 11.
    assert trajectory[:, 0].max() * domains == pytest.approx(11, rel=0.1)


def test_tied_groups_have_the_mean_of_the_losses_that_are_present():
    tied = TiedGroups(DoReMi(4, unseen=3), np.array([0, 0, 0, 1])).update(np.array([1, np.nan, 2, np.nan]))
    assert tied == pytest.approx(DoReMi(4, unseen=3).update(np.array([1.5, 1.5, 1.5, 3])))


def test_under_cvar_tied_groups_share_their_weight_by_size():
    shares = np.array([0.2, 0.6, 0.2])
    weights = TiedGroups(Cvar(shares, 0.5), np.array([0, 0, 1]), shares).update(np.array([5.0, 1, 2]))
    assert weights == pytest.approx([0.25, 0.75, 0])


@pytest.mark.parametrize(
    ("found", "written"),
    [
        ([1.9, 2.9], "found"),
        ([2.5, 2.8], "found"),
        ([2.05, 3.0], "uniform"),
        ([2.5, 3.5], "uniform"),
    ],
    ids=["wins", "trades the mean for the worst", "loses on the mean alone", "loses to all"],
)
def test_the_best_usual_mixture_that_beats_the_found_one_is_written(found, written):
    losses = {"found": found, "natural": [2.2, 3.2], "uniform": [2.0, 3.0], "--compare own": [1.0, 1.0]}
    repeats = {name: np.array([values, values])[..., None] for name, values in losses.items()}
    rows = check_rows("ab", "ab", dict.fromkeys(losses, np.full(2, 0.5)), repeats, np.empty(0))
    assert mixture_to_write(rows, ["natural", "uniform"]) == written


def test_weights_that_lose_their_check_are_written_only_when_asked(tmp_path):
    pool = write_domains(tmp_path / "pool", rows=400, words=25, many=2000)
    write_domains(pool, rows=25, words=400, few=50)
    # The adjustment gives nearly everything to the easy domain, since it has few documents.
    flags = ["mix", pool, "--method=group-dro", "--group-adjustment=100", "--steps=30", "--repeats=3"]
    result = cli(*flags, "--out", tmp_path / "out")
    assert "which was written instead" in result.stdout
    assert "--keep-found" in result.stderr
    assert "which was written instead" in (tmp_path / "out/report.html").read_text("utf-8")
    assert written_weights(tmp_path / "out") == pytest.approx({"few": 0.5, "many": 0.5})
    cli(*flags, "--keep-found", "--out", tmp_path / "kept")
    assert written_weights(tmp_path / "kept")["few"] > 0.9


def written_weights(out):
    return json.loads((out / "weights.json").read_text("utf-8"))["weights"]
