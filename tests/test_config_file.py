"""--config, and the config.yaml that every run writes."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from dsir_cli.main import main
from helpers import ASTRONOMY, CONTRACTS, POOL, ROOT, cli, lines_in, snapshot, write
from hypothesis import given, settings
from hypothesis import strategies as st

import dsir
from dsir.runtime.config_file import config_note, read_config

BRIEF = "--steps 3 --repeats 2"
COMMANDS = {
    "select": "pool --target law.jsonl=2 --target stars.jsonl=1 --method dsir --docs 9 --no-dedupe --shuffle",
    "score": "pool --model model.npz --part 1/2 --where meta.domain!=no",
    "sample": "pool/*.jsonl --docs 5 --seed 3 --compress zstd",
    "report": "pool/code.jsonl --pool pool --target law.jsonl",
    "compare": f"pool/code.jsonl --pool pool --heldout law.jsonl {BRIEF}",
    "mix": f"--domain no=pool/code.jsonl --domain b=pool/forum.jsonl --pin no=0.2 --paper {BRIEF}",
    "blend": "pool --weights weights.json --tokens 2K --validation 1 --tokenizer tokenizer",
    "tokenize": "pool --tokenizer tokenizer --to npy",
}


@pytest.fixture
def project(tmp_path, monkeypatch, model):
    folder = tmp_path / "project"
    for path in POOL.iterdir():
        write(folder / "pool" / path.name, b"".join(lines_in(path)[:40]))
    for name, path in (("law.jsonl", CONTRACTS), ("stars.jsonl", ASTRONOMY), ("model.npz", model)):
        shutil.copy(path, folder / name)
    write(folder / "weights.json", [{"code": 1, "forum": 1}])
    monkeypatch.chdir(folder)
    return folder


def parsed(command, config, *flags):
    """The parameters that are set once a file and some flags have been read."""
    write(Path("c.yaml"), config if isinstance(config, bytes) else config.encode())
    parent = main.make_context("dsir", [command])
    context = main.commands[command].make_context(command, ["--config", "c.yaml", *flags], parent)
    return {
        name: value
        for name, value in context.params.items()
        if value not in (None, ()) and value is not False
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_runs_config_repeats_it(project, byte_pairs, command):
    shutil.copytree(byte_pairs.parent, "tokenizer")
    assert cli(command, *COMMANDS[command].split(), "--out", "first", "--workers", 1).exit_code == 0
    (config,) = Path("first").rglob("config.yaml")
    assert cli(command, "--config", config, "--out", "again").exit_code == 0
    assert snapshot(Path("again", *config.parts[1:-1])) == snapshot(config.parent)
    assert "already holds this run" in cli(command, "--config", config).stderr
    for name in ("manifest.json", "run.json", "config.yaml"):
        assert yaml.safe_load(config.with_name(name).read_text())["dsir_version"] == dsir.__version__


@pytest.mark.parametrize("command", ["select", "mix", "blend"])
def test_it_does_so_from_another_folder(project, byte_pairs, monkeypatch, command):
    shutil.copytree(byte_pairs.parent, "tokenizer")
    cli(command, *COMMANDS[command].split(), "--out", "first")
    monkeypatch.chdir(project.parent)
    assert "already holds this run" in cli(command, "--config", "project/first/config.yaml").stderr


def test_a_call_from_python_is_repeated_by_the_command(project):
    options = {
        "target": {Path("law.jsonl"): 0.7, "stars.jsonl": 0.3},
        "min_score": [-1e-05, 2],
        "method": "dsir",
    }
    dsir.select([Path("pool")], out="first", text_field=["text", "id"], quiet=True, **options)
    assert "already holds this run" in cli("select", "--config", "first/config.yaml").stderr
    dsir.compare(
        {"mine": ["pool/code.jsonl"]},
        pool="pool",
        heldout="law.jsonl",
        steps=3,
        repeats=2,
        out="c",
        quiet=True,
    )
    assert "already holds this run" in cli("compare", "--config", "c/config.yaml").stderr


def test_data_in_memory_is_never_silently_left_out_of_a_repeat(project):
    dsir.select(
        "pool", model="model.npz", exclude=dsir.Texts(["a secret question"]), docs=3, out="first", quiet=True
    )
    result = cli("select", "--config", "first/config.yaml", "--out", "again")
    assert (result.exit_code, "(data in memory)" in result.stderr) == (1, True)


def test_a_model_and_a_parser_have_their_configs_beside_them(project):
    pytest.importorskip("conllu")
    cli("fit", "pool", "--target", "law.jsonl", "--method", "dsir", "--buckets", 99, "--out", "m.npz")
    cli(
        "trees",
        "train",
        ROOT / "sample_data/trees/dev.conllu",
        "--multi-root",
        "--steps",
        2,
        "--out",
        "p.npz",
    )
    for command, name in ((["fit"], "m"), (["trees", "train"], "p")):
        stored = Path(f"{name}.npz").read_bytes()
        Path(f"{name}.npz").unlink()
        assert cli(*command, "--config", f"{name}.config.yaml").exit_code == 0
        assert Path(f"{name}.npz").read_bytes() == stored


def test_flags_override_the_file_and_a_budget_or_a_signal_overrides_any_other(project):
    config = "pool: [a, b]\nlabels: l\nlabel-field: f\nfraction: 0.1\nseed: 4\nexclude: [x, y]\nout: o\n"
    assert parsed("select", config, "c", "--model", "m", "--docs", "5", "--exclude", "z") == {
        "pool": ("c",),
        "model": "m",
        "docs": "5",
        "seed": 4,
        "exclude": ("z",),
        "out": "o",
    }
    assert parsed("select", config, "--labels", "other")["label_field"] == "f"
    assert parsed("select", f"{config}dedupe: no", "--dedupe")["dedupe"] is True


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_the_text_that_was_typed(project, encoding):
    config = "pool: 010\nlabel: no\nmin_score: [1e-05, 2]\nout: é\nshuffle: yes\nchunk:\njson: true\n"
    assert parsed("select", config.replace("\n", "\r\n").encode(encoding)) == {
        "pool": ("010",),
        "label": "no",
        "min_score": "1e-05,2",
        "out": "é",
        "shuffle": True,
        "as_json": True,
    }


@settings(max_examples=60)
@given(
    st.lists(
        st.text() | st.sampled_from(["no", "~", "1e3", "010", "1.50", "-0", "nan", "!a", "1_0"]), min_size=2
    )
)
def test_any_text_survives_being_written_and_read(tmp_path_factory, texts):
    path = write(
        tmp_path_factory.getbasetemp() / "round.yaml", config_note("select", {"where": texts}).text.encode()
    )
    assert read_config(str(path), "select")["where"].value == texts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fractoin: 0.1", "has no option fractoin. Did you mean fraction?"),
        ("no-dedupe: true", "Did you mean dedupe: false?"),
        ("--seed: 1", "Did you mean seed?"),
        ("zzz: 1", "It has: address,"),
        ("pool: b", "pool is given twice"),
        ("seed: one", "seed: 'one' is not a valid integer"),
        ("format: csv", "'csv' is not one of"),
        ("model: [a, b]", "model takes one value"),
        ("where: {a: b}", "takes no mapping"),
        ("target: [[a]]", "a plain value is needed"),
        ("target: *.jsonl", "single quotes"),
        ("target: !!python/object/apply:os.getcwd [[]]", "a plain value is needed"),
        ("command: blend", "is for `dsir blend`"),
    ],
)
def test_a_wrong_line_is_named_with_its_fix(project, line, message):
    result = cli("select", "--config", write(Path("c.yaml"), f"pool: a\n{line}\n".encode()))
    assert result.exit_code == 2
    assert "c.yaml, line 2: " in result.stderr
    assert message in result.stderr


def test_a_missing_or_later_file_is_refused_and_another_release_is_noted(project):
    assert "Check the path" in cli("export", "--config", "gone.yaml").stderr
    assert "later version" in cli("export", "--config", write(Path("c.yaml"), b"format_version: 2")).stderr
    result = cli(
        "export", "--config", write(Path("c.yaml"), b"dsir_version: 0.0.1\nweights: weights.json\nto: doremi")
    )
    assert "written by dsir 0.0.1" in result.stderr
    assert json.loads(result.stdout)["train_domain_weights"] == {"code": 0.5, "forum": 0.5}


def test_a_config_that_dsir_did_not_write_is_left_alone(project):
    mine = write(Path("out/config.yaml"), b"pool: pool  # mine\ndocs: 3\n")
    result = cli("sample", "--config", mine, "--out", "out", "--overwrite")
    assert (result.exit_code, mine.read_bytes()) == (0, b"pool: pool  # mine\ndocs: 3\n")
    assert "is kept" in result.stderr


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    file = write(tmp_path / "a.yaml", b"directory: ~/a\nout: ~/b\npool: c\ndomain: [d=~/e]\nwhere: ~ = f")
    assert {key: entry.value for key, entry in read_config(str(file), "mix").items()} == {
        "out": "/home/me/b",
        "pool": "/home/me/a/c",
        "domain": ["d=/home/me/e"],
        "where": "~ = f",
    }


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("https://me:word@example.org/a", "https://REDACTED@example.org/a"),
        ("sftp://me:word@example.org/a", "sftp://me:REDACTED@example.org/a"),
        ("https://example.org/a?token=x=0.5", "https://example.org/a?token=REDACTED=0.5"),
        (
            "https://example.org/a?id=1&X-Amz-Signature=x",
            "https://example.org/a?id=1&X-Amz-Signature=REDACTED",
        ),
        ("abfs://container@account/a", "abfs://container@account/a"),
    ],
)
def test_a_config_has_no_secret_of_a_url(given, written):
    options = {"pool": [given, "b"], "target": {given: 1}, "where": f"url = {given}"}
    found = yaml.safe_load(config_note("select", options).text)
    assert [found[key] for key in options] == [[written, "b"], {written: 1}, f"url = {given}"]
