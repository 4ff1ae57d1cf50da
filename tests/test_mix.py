"""`dsir mix`, from shards to weights."""

import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import (
    CONTRACTS,
    POOL,
    cli,
    letters_in,
    mix,
    prose,
    records_in,
    snapshot,
    texts_in,
    topic_text,
    write,
    write_domains,
    write_texts,
)

from dsir import DsirError
from dsir.features.twin import tokens as tokens_of
from dsir.proxies.ngram import NgramProxy
from dsir.proxies.training import Checkpointer
from dsir.proxies.windows import SplitText

NAMES = sorted(path.stem for path in POOL.iterdir())


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """`easy` is learned at once, and there is always more to learn of `hard`."""
    return write_domains(tmp_path_factory.mktemp("pool"), rows=400, easy=5, fair=100, hard=5000)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, pool):
    return mix(tmp_path_factory.mktemp("plain"), pool)


def rows_of(result):
    return {row["name"]: row for row in result.report["domains"]}


def checks_of(result):
    return {row["name"]: row for row in result.report["check"]}


def test_the_domain_with_most_to_learn_gains_weight_and_its_loss_falls(plain):
    assert sum(plain.weights.values()) == pytest.approx(1)
    assert plain.weights["hard"] > 1 / 3 > plain.weights["easy"]
    losses = {name: row["bits_per_byte"]["hard"] for name, row in checks_of(plain).items()}
    assert list(losses) == ["found", "natural", "square-root", "uniform"]
    assert losses["found"] < losses["uniform"]
    assert json.loads((plain.out / "weights.json").read_text())["weights"] == plain.weights


def test_a_weight_is_the_mean_of_its_seeds_and_of_its_path(plain):
    path = plain.report["paths"][0]["weights"]
    for name, row in rows_of(plain).items():
        assert len(set(row["repeats"])) == 2
        assert [np.mean(row["repeats"]), np.mean(path[name])] == pytest.approx([row["weight"]] * 2, abs=1e-5)


def test_one_seed_gives_the_same_files_for_any_number_of_workers(tmp_path, tiny_units, monkeypatch):
    monkeypatch.setattr("dsir.mixture.methods._MAX_SAMPLE_BYTES", 200_000)
    one, many = (mix(tmp_path / str(workers), workers=workers) for workers in (1, 5))
    assert snapshot(one.out) == snapshot(many.out)
    assert mix(tmp_path / "other", seed=1).weights != one.weights


def test_the_length_of_rows_has_no_say(tmp_path):
    rng = np.random.default_rng(0)
    texts = [topic_text(rng, "t", 40) for _ in range(1000)]
    write_texts(tmp_path / "pool/short.jsonl", texts)
    write_texts(tmp_path / "pool/long.jsonl", [" ".join(texts[at : at + 10]) for at in range(0, 1000, 10)])
    write_domains(tmp_path / "pool", rows=400, other=2000)
    weights = mix(tmp_path / "out", tmp_path / "pool", steps=None, repeats=None).weights
    assert weights["short"] == pytest.approx(weights["long"], abs=0.02)


def test_random_characters_fool_group_dro_but_not_the_default(tmp_path):
    pool = shutil.copytree(POOL, tmp_path / "pool")
    rng = np.random.default_rng(0)
    write_texts(
        pool / "noise.jsonl", [rng.integers(32, 127, 900, np.uint8).tobytes().decode() for _ in range(200)]
    )
    default = mix(tmp_path / "default", pool, steps=None, repeats=None)
    assert default.weights["noise"] < 1 / 7
    assert (default.report["unlearned"], default.report["written"]) == (["noise"], "found")
    chased = mix(tmp_path / "dro", pool, method="group-dro")
    assert chased.weights["noise"] > 0.8
    assert chased.report["collapsed_onto"] == "noise"
    assert "collapsed onto one domain: noise" in (chased.out / "report.html").read_text("utf-8")


def test_domains_that_are_alike_give_no_signal(tmp_path, caplog):
    rng = np.random.default_rng(0)
    for name in "ab":
        write_texts(tmp_path / f"pool/{name}.jsonl", [topic_text(rng, "t", 100) for _ in range(300)])
    report = mix(tmp_path / "out", tmp_path / "pool").report
    assert (report["signal"], report["verdict"]) == (False, "no better")
    assert "There was no signal" in caplog.text


def test_every_way_to_name_domains_counts_them_alike(tmp_path):
    folders = tmp_path / "folders"
    for name in NAMES:
        records = records_in(POOL / f"{name}.jsonl")
        write(folders / name / "a.jsonl.gz", records[:50])
        write(folders / name / "deep/b.jsonl", records[50:])
    mixed = write(tmp_path / "all.jsonl.zst", sorted(records_in(POOL), key=lambda record: record["text"]))
    wanted = {}
    for name in NAMES:
        texts = texts_in(POOL / f"{name}.jsonl")
        wanted[name] = (
            len(texts),
            sum(len(tokens_of(text, "fast")) for text in texts),
            len("".join(texts).encode()),
        )
    for k, way in enumerate(
        [
            {"pool": folders},
            {"pool": f"{folders}/**/*.jsonl*"},
            {"pool": sorted(POOL.iterdir())},
            {"pool": None, "domain": {name: folders / name for name in NAMES}},
            {"pool": mixed, "domain_field": "meta.domain"},
        ]
    ):
        rows = rows_of(mix(tmp_path / f"out{k}", steps=1, repeats=1, **way))
        assert {name: (row["documents"], row["tokens"], row["bytes"]) for name, row in rows.items()} == wanted
        assert rows["code"]["natural"] == pytest.approx(
            wanted["code"][1] / sum(counts[1] for counts in wanted.values())
        )


def test_clusters_find_the_topics_and_name_their_words(tmp_path):
    pool = write_domains(tmp_path / "pool", red=50, green=50, blue=50)
    rows = mix(tmp_path / "out", pool, clusters=3).report["domains"]
    assert [row["documents"] for row in rows] == [100] * 3
    assert sorted("".join({word.rstrip("0123456789") for word in row["words"]}) for row in rows) == [
        "blue",
        "green",
        "red",
    ]


@pytest.mark.parametrize("method", [None, "target"])
def test_a_target_gets_the_mixture_that_it_was_made_of(tmp_path, method):
    pool = write_domains(tmp_path / "pool", rows=300, a=50, b=50, c=50)
    rng = np.random.default_rng(9)
    target = write_texts(tmp_path / "t.jsonl", [topic_text(rng, topic, 100, 50) for topic in "aaab" * 100])
    result = mix(tmp_path / "out", pool, target=target, method=method)
    assert result.report["method"] == (method or "search")
    assert result.weights == pytest.approx({"a": 0.75, "b": 0.25, "c": 0}, abs=0.03 if method else 0.06)
    assert checks_of(result)["uniform"]["found_is"] == {"target": "better"}


def test_the_search_never_sees_the_text_that_the_check_scores(tmp_path, pool, monkeypatch):
    def with_heldout(replacement):
        def of(text):
            cut = len(text) // 10
            return SplitText(text[cut:], replacement(text[:cut]))

        monkeypatch.setattr(SplitText, "of", of)
        return mix(tmp_path / replacement.__name__, pool, method="search", keep_found=True)

    usual = with_heldout(str)
    other = with_heldout(str.upper)
    assert other.weights == usual.weights
    assert checks_of(other)["found"]["mean"] > checks_of(usual)["found"]["mean"] + 1
    assert usual.weights["hard"] > usual.weights["easy"]


def test_a_domain_gains_nothing_by_holding_the_targets_examples(tmp_path):
    rng = np.random.default_rng(0)
    examples = [prose(rng, 60) for _ in range(100)]
    target = write_texts(tmp_path / "t.jsonl", examples)
    write_texts(tmp_path / "pool/like.jsonl", [prose(rng, 60) for _ in range(200)])
    write_texts(tmp_path / "pool/leaky.jsonl", examples + [topic_text(rng, "x", 60) for _ in range(200)])
    result = mix(tmp_path / "out", tmp_path / "pool", target=target)
    assert result.weights["leaky"] < 0.05
    assert (result.report["leaks"], result.report["kept_leaks"]) == ({"leaky": 100}, [])

    write_texts(tmp_path / "pool/leaky.jsonl", examples)
    report = mix(tmp_path / "all", tmp_path / "pool", target=target).report
    assert report["kept_leaks"] == ["leaky"]
    assert "the proxies trained on their test" in " ".join(report["warnings"])


def test_the_search_gives_random_characters_no_weight(tmp_path, pool):
    rng = np.random.default_rng(0)
    noise = [rng.integers(32, 127, 900, np.uint8).tobytes().decode() for _ in range(200)]
    write_texts(shutil.copytree(pool, tmp_path / "pool") / "noise.jsonl", noise)
    assert mix(tmp_path / "out", tmp_path / "pool", method="search").weights["noise"] < 0.02


def test_a_runs_length_caps_every_domain_at_four_epochs(tmp_path, pool):
    target = write_domains(tmp_path / "target", hard=5000) / "hard.jsonl"
    target = write_texts(target, [" ".join(text.split()[::-1]) for text in texts_in(target)])
    short = mix(tmp_path / "short", pool, target=target, train_tokens="40K")
    long = mix(tmp_path / "long", pool, target=target, train_tokens="400K", keep_found=True)
    assert short.weights["hard"] > 0.9
    assert 0.2 <= long.weights["hard"] <= 4 * 40_000 / 400_000 + 1e-9
    assert json.loads((long.out / "weights.json").read_text())["max_epochs"] == 4


def test_cvar_raises_no_domain_past_its_share_over_alpha(tmp_path, pool):
    rows = mix(tmp_path / "half", pool, method="cvar", alpha=0.8, keep_found=True).report["domains"]
    assert 1.05 < max(row["weight"] / row["natural"] for row in rows) <= 1 / 0.8 + 1e-9
    rows = mix(tmp_path / "all", pool, method="cvar", alpha=1).report["domains"]
    assert [row["weight"] for row in rows] == pytest.approx([row["natural"] for row in rows])


def test_group_adjustment_favours_the_domain_with_few_documents(tmp_path):
    pool = write_domains(write_domains(tmp_path / "pool", rows=400, words=25, a=99), rows=25, words=400, b=99)
    weights = [
        mix(tmp_path / str(c), pool, method="group-dro", group_adjustment=c).weights["b"] for c in (0, 3)
    ]
    assert weights[1] > weights[0] + 0.1


def test_a_round_starts_from_the_one_before(tmp_path, pool, plain):
    result = mix(tmp_path, pool, rounds=2)
    first, second = result.report["paths"]
    assert first == plain.report["paths"][0] != second
    assert result.weights["hard"] == pytest.approx(np.mean(second["weights"]["hard"]), abs=1e-5)


def test_the_papers_settings_are_one_flag(tmp_path, pool):
    settings = mix(tmp_path, pool, paper=True).manifest["settings"]
    assert (settings["reference"], settings["clip"], settings["step_size"]) == ("natural", "token", 1)


def test_pins_and_caps_hold_for_the_weights_and_what_they_are_checked_against(tmp_path, caplog):
    result = mix(tmp_path, pin={"code": 0.2, "contracts": 0}, train_tokens="400K", max_epochs=4)
    rows = rows_of(result)
    for mixture in result.report["check"]:
        weights = mixture["weights"]
        assert (weights["code"], weights["contracts"], sum(weights.values())) == pytest.approx((0.2, 0, 1))
        assert max(weights[name] * 400_000 / rows[name]["tokens"] for name in NAMES) <= 4 + 1e-9
    assert {row["held"] for row in rows.values()} == {"pinned", "capped", None}
    assert "Heavy repetition" not in caplog.text


def test_without_a_runs_length_heavy_repetition_is_warned_of(tmp_path, pool, caplog):
    write_domains(shutil.copytree(pool, tmp_path / "pool"), rows=20, small=5000)
    row = rows_of(mix(tmp_path / "out", tmp_path / "pool", keep_found=True))["small"]
    assert row["epochs"] == pytest.approx(row["weight"] * 122_000 / 2000)
    assert f"small {row['epochs']:.1f} times" in caplog.text


def test_the_check_sees_the_harm_of_the_real_runs_repeats(tmp_path, pool):
    """Reading `hard` alone is best for it in a short run, but not once that takes 50 epochs."""
    own = write(tmp_path / "own.json", b'{"hard": 1}')

    def loss_of_hard(train_tokens):
        result = mix(tmp_path / train_tokens, pool, train_tokens=train_tokens, max_epochs=99, compare=own)
        return [checks_of(result)[name]["bits_per_byte"]["hard"] for name in (f"--compare {own}", "uniform")]

    alone, mixed = loss_of_hard("40K")
    assert alone < mixed
    alone, mixed = loss_of_hard("2M")
    assert alone > mixed


def test_the_users_own_mixture_is_checked_too(tmp_path, pool):
    own = write(tmp_path / "own.json", b'{"easy": 1, "fair": 1, "hard": 1}')
    checks = checks_of(mix(tmp_path / "out", pool, compare=own))
    assert checks[f"--compare {own}"]["bits_per_byte"] == checks["uniform"]["bits_per_byte"]


def test_what_cannot_be_checked_of_the_users_mixture_is_said(tmp_path, pool):
    own = write(tmp_path / "own.json", b'{"easy": 0.5, "fair": 0.5}')
    checks = checks_of(mix(tmp_path / "out", pool, compare=own, pin={"easy": 0}))
    assert checks[f"--compare {own}, without easy"]["weights"] == {"easy": 0, "fair": 1, "hard": 0}


def test_a_tiny_domain_has_the_share_of_its_distinct_text(tmp_path, pool, caplog):
    write_texts(shutil.copytree(pool, tmp_path / "pool") / "tiny.jsonl", ["the same few words"] * 50_000)
    row = rows_of(mix(tmp_path / "out", tmp_path / "pool"))["tiny"]
    assert (row["weight"], row["held"]) == (pytest.approx(4 / 120_004), "too small")
    assert "Too little distinct text" in caplog.text
    with pytest.raises(DsirError, match="The caps cannot be met"):
        mix(tmp_path / "caps", tmp_path / "pool", train_tokens="200K", max_epochs=1)
    with pytest.raises(DsirError, match="The pins leave nothing"):
        mix(tmp_path / "out", tmp_path / "pool", pin={"tiny": 1}, overwrite=True)


def test_a_run_is_no_longer_than_its_text(tmp_path, pool, caplog):
    assert 30 <= mix(tmp_path, pool, steps=5000).report["proxy"]["steps"] < 100
    assert "--steps is lowered" in caplog.text


def test_folders_with_the_same_name_stay_apart(tmp_path, pool):
    folders = {"en/web": "easy", "en/code": "fair", "de/web": "hard"}
    for folder, name in folders.items():
        write(tmp_path / folder / "0.jsonl", records_in(pool / f"{name}.jsonl"))
    result = mix(tmp_path / "out", [tmp_path / folder for folder in folders], steps=1)
    assert list(result.weights) == ["de", "en/code", "en/web"]


def test_edited_weights_are_not_replaced_unasked(tmp_path, pool, plain):
    file = mix(tmp_path, pool).out / "weights.json"
    file.write_text(edited := file.read_text().replace('"easy": 0.3', '"easy": 0.9', 1))
    with pytest.raises(DsirError, match="has been edited"):
        mix(tmp_path, pool)
    with pytest.raises(DsirError, match="overlaps the input"):
        mix(tmp_path, pool, compare=file, overwrite=True)
    assert file.read_text() == edited
    assert snapshot(mix(tmp_path, pool, overwrite=True).out) == snapshot(plain.out)


def test_with_a_tokenizer_the_counts_are_of_its_tokens(tmp_path, pool, letters):
    rows = rows_of(mix(tmp_path / "out", pool, tokenizer=letters))
    for name, row in rows.items():
        assert row["tokens"] == pytest.approx(letters_in(texts_in(pool / f"{name}.jsonl")), rel=0.01)


def test_only_data_is_said_to_be_in_no_domain(tmp_path, pool, caplog):
    shutil.copytree(pool, folder := tmp_path / "pool")
    write_texts(folder / "other.jsonl", ["left out"])
    write(folder / "stats.csv", b"file,rows\neasy.jsonl,1\n")
    named = {file.stem: folder / file.name for file in pool.iterdir()}
    mix(tmp_path / "out", folder, domain=named, steps=2)
    assert f"In no --domain, and left out: {folder}/other.jsonl." in caplog.messages


def test_a_domains_name_stays_text(tmp_path, pool):
    name = "<script>\x1b[31m&"
    result = cli(
        "mix",
        f"--domain={name}={pool}/easy.jsonl",
        f"--domain=b={pool}/hard.jsonl",
        "--steps=2",
        "--out",
        tmp_path,
    )
    assert (result.exit_code, "\x1b" in result.output) == (0, False)
    assert "<script" not in (tmp_path / "report.html").read_text("utf-8")
    assert name in json.loads((tmp_path / "weights.json").read_text("utf-8"))["weights"]


@pytest.mark.parametrize("crash", [20, 45, 200])
def test_a_crash_costs_no_step_that_was_kept(tmp_path, pool, plain, monkeypatch, crash):
    steps = []
    real = NgramProxy.step

    def step(*arguments):
        steps.append(1)
        if len(steps) == crash:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(NgramProxy, "step", step)
    monkeypatch.setattr(Checkpointer, "advance", lambda *_: len(steps) < crash and len(steps) % 5 in (0, 4))
    with pytest.raises(KeyboardInterrupt):
        mix(tmp_path, pool, workers=1)
    assert not (tmp_path / "weights.json").exists()
    mix(tmp_path, pool, workers=1)
    assert snapshot(tmp_path) == snapshot(plain.out)
    assert len(steps) == 2 * 30 * (2 + 2) + 1  # natural and square-root are uniform here


def test_other_settings_need_overwrite_and_reuse_nothing_stale(tmp_path, pool, plain):
    mix(tmp_path, pool, step_size=5)
    with pytest.raises(DsirError, match=r"(?s)holds another run.*--overwrite"):
        mix(tmp_path, pool)
    assert snapshot(mix(tmp_path, pool, overwrite=True).out) == snapshot(plain.out)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    done = subprocess.run([sys.executable, *launch.split(), *arguments], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done


@pytest.mark.slow
def test_under_torchrun_the_transformer_finds_the_same_weights(tmp_path, pool):
    pytest.importorskip("torch")
    alone = mix(
        tmp_path / "alone", pool, proxy="transformer", device="cpu", steps=10, repeats=1, keep_found=True
    )
    command = "-m dsir_cli mix --proxy transformer --device cpu --steps 10 --keep-found --json --quiet --out"
    done = torchrun(*command.split(), tmp_path / "torchrun", pool)
    assert json.loads(done.stdout)["weights"] == pytest.approx(alone.weights, abs=1e-4)
    assert abs(alone.weights["hard"] - 1 / 3) > 1e-3


@pytest.mark.slow
def test_a_torch_session_lets_go_of_its_process_group(tmp_path):
    """Or the group's threads run on while Python exits, and now and then abort it."""
    pytest.importorskip("torch")
    script = b"""
import weakref, torch
from dsir.proxies.transformer import TorchSession
with TorchSession("cpu") as session:
    group = weakref.ref(torch.distributed.group.WORLD)
    torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
    if not session.is_leader:
        session.follow()
print("held" if group() else "freed", end="")
"""
    assert torchrun(write(tmp_path / "script.py", script)).stdout == b"freedfreed"


def labelled(values):
    return [{"text": f"row {k}", "source": value} for k, value in enumerate(values)]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"a": CONTRACTS}, "", "only one domain, 'a'"),
        ({"a": labelled("xx")}, "--domain-field source", "only one domain, 'x'"),
        ({"a": CONTRACTS, "b": []}, "", "The domain 'b' is empty"),
        ({"a": CONTRACTS, "b": [{"text": " "}]}, "", "--pin b=0"),
        ({"a": CONTRACTS, "b": labelled("x")}, "", "under 2,000 bytes of distinct text in b"),
        (
            {"a": [*labelled("xy"), {"text": "z"}]},
            "--domain-field source",
            'a.jsonl, line 3: no field "source"',
        ),
        ({"a": labelled("xy")}, "--domain-field src --on-error skip", 'both text and the field "src"'),
        ({"a": labelled(map(str, range(3000)))}, "--domain-field source", "probably the wrong field"),
        ({"a": labelled(range(30))}, "--domain-field source", "30 domains, most of a single row"),
        ({"a": labelled("xy")}, "--clusters 5", "Lower --clusters"),
        (
            None,
            "--train-tokens 1M --max-epochs 2",
            "Raise --max-epochs to 8.34, or lower --train-tokens to 240,000",
        ),
        (None, "--train-tokens 200K --max-epochs 2 --pin easy=0.5", "would repeat that domain 2.5 times"),
        (None, "--train-tokens 1M", "4 epochs of them do not make 1,000,000"),
        (None, f"--method doremi --target {CONTRACTS}", "--target is for --method search or target"),
        (None, "--max-epochs 2", "needs --train-tokens"),
        (None, "--pin esy=0.5", "Did you mean 'easy'?"),
        (None, "--pin easy=0.6 --pin hard=0.6", "add up to 1.2"),
        (None, "--pin easy=nan", "--pin easy"),
        (None, "--alpha 0.5", "--alpha is for --method cvar"),
        (None, "--size base", "--size is for --proxy transformer"),
        (None, "--method target", "--target is needed"),
        (None, "--clusters 2 --domain-field x", "only one of"),
    ],
)
def test_bad_input_gets_a_clear_message(tmp_path, pool, files, flags, message):
    for name, rows in (files or {}).items():
        pool = write(
            tmp_path / f"pool/{name}.jsonl", rows if isinstance(rows, list) else rows.read_bytes()
        ).parent
    result = cli("mix", pool, "--out", tmp_path / "out", *flags.split())
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert not (tmp_path / "out/weights.json").exists()


def test_rows_without_a_domain_can_be_skipped_and_are_counted(tmp_path, pool):
    strays = [{"text": "a"}, {"text": "b", "meta": {"domain": None}}, {"meta": {"domain": "easy"}}]
    mixed = write(tmp_path / "all.jsonl", [*strays, *records_in(pool)])
    result = mix(tmp_path / "out", mixed, domain_field="meta.domain", on_error="skip", steps=1)
    assert result.manifest["documents"] == {"read": 1200, "skipped": 3}
