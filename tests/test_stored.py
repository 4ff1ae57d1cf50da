"""What a release stored still opens, and what it offered is still there.

The runs were made in fsspec's store in memory, so that they name no machine's paths. Its open files
are shared, so they need one worker.
"""

import importlib
import inspect
import json
import shutil
from datetime import UTC, datetime
from importlib.util import find_spec

import click
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from dsir_cli.main import main
from helpers import ROOT, cli, lines_in, table_in, texts_in

import dsir
from dsir.compat import HashedNgramDSIR

STORED = ROOT / "tests/stored"
RUNS, URL = STORED / "runs-format-1", "memory://runs"
MODEL, TARGETS = (
    f"{URL}/select/model.npz",
    f"--target {URL}/contracts.jsonl=2 --target {URL}/astronomy.jsonl=1",
)
FILTERS = f"--dedupe --exclude {URL}/evals.jsonl"
COMMANDS = {
    "select": f"{URL}/pool {TARGETS} --buckets 512 --docs 6 {FILTERS}",
    "score": f"{URL}/pool --model {MODEL} {FILTERS}",
    "report": f"{URL}/select/data --pool {URL}/pool {TARGETS}",
    "mix": f"--domain law={URL}/pool/contracts.jsonl --domain talk={URL}/pool/forum.jsonl --steps 30",
    "blend": f"--weights {URL}/mix/weights.json --tokens 1000",
}
MODULES = {"dsir": "", "dsir.compat": "", "dsir.shift": "", "dsir.trees": "", "dsir.datatrove": "datatrove"}
MODULES |= {"dsir.shift.torch": "torch", "dsir.trees.torch": "torch"}


@pytest.fixture
def store():
    system = fsspec.filesystem("memory")
    for path in filter(lambda path: path.is_file(), RUNS.rglob("*")):
        system.pipe_file(name := f"/runs/{path.relative_to(RUNS).as_posix()}", path.read_bytes())
        system.store[name].created = datetime(2000, 1, 1, tzinfo=UTC)  # which serves as its version
    yield system
    system.rm("/runs", recursive=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_finished_run_is_known_and_summed_up(store, command):
    result = cli(command, *COMMANDS[command].split(), "--out", f"{URL}/{command}", "--workers", 1)
    assert (result.exit_code, "already holds this run" in result.stderr) == (0, True)
    assert f"{URL}/{command}/" in result.stdout
    assert store.cat_file(f"/runs/{command}/manifest.json") == (RUNS / command / "manifest.json").read_bytes()


def test_stored_scores_give_the_stored_selection(store, tmp_path):
    """Their ledger is a cache under other keys, so the pool is scored again, and the user is told."""
    flags = f"{URL}/pool --model {MODEL} --scores {URL}/score --docs 6 {FILTERS}"
    result = cli("select", *flags.split(), "--out", tmp_path, "--workers", 1)
    assert result.exit_code == 0
    assert f"{URL}/score/.work has no entry that this version of dsir can use" in result.stderr
    assert lines_in(tmp_path / "data") == lines_in(RUNS / "select/data")
    assert table_in(tmp_path / "index") == table_in(RUNS / "select/index")
    assert lines_in(tmp_path / "excluded.log") == lines_in(RUNS / "select/excluded.log") != []
    ours, theirs = (json.loads((its / "report.json").read_text()) for its in (tmp_path, RUNS / "select"))
    assert ours["kl_reduction"] == pytest.approx(theirs["kl_reduction"])


def test_a_model_of_format_2_scores_as_it_did():
    (scores,) = (RUNS / "score/scores").iterdir()
    assert pq.read_metadata(scores).metadata[b"format_version"] == b"1"
    wanted = [[row["log_weight_0"], row["log_weight_1"]] for row in table_in(scores)]
    assert dsir.Model(RUNS / "select/model.npz").score(texts_in(RUNS / "pool")).tolist() == wanted
    assert all(target["raising"] for target in dsir.explain(RUNS / "select/model.npz").targets)


def test_a_saved_selector_weighs_as_its_cache_says(tmp_path, monkeypatch, no_processes, caplog):
    shutil.copytree(STORED / "compat-format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(RUNS / "pool", tmp_path / "pool")
    monkeypatch.chdir(tmp_path)
    selector = HashedNgramDSIR([], [], "cache")
    selector.load("selector.npz")
    weights = [
        selector.importance_estimator(selector.featurizer(text))
        for text in texts_in(tmp_path / "pool/forum.jsonl")
    ]
    np.testing.assert_allclose(weights, np.load("cache/log_importance_weights/0.npy"))
    selector.resample("chosen", 2, top_k=True)  # the stamp opens, and tells that the files have moved
    assert "again" in caplog.text
    best = [texts_in(tmp_path / "pool/forum.jsonl")[row] for row in sorted(np.argsort(weights)[-2:])]
    assert texts_in(tmp_path / "chosen") == best


def test_the_state_of_a_loss_is_taken_up():
    torch = pytest.importorskip("torch")
    from dsir.shift.torch import GroupDROLoss

    state, loss = json.loads((STORED / "loss-format-1.json").read_text()), GroupDROLoss([10, 20, 30])
    loss.load_state_dict(
        {"_extra_state": state | {"state": torch.tensor(state["state"], dtype=torch.float64)}}
    )
    assert loss.group_weights.tolist() == pytest.approx(state["state"][0])
    assert state["state"][0] != pytest.approx(GroupDROLoss([10, 20, 30]).group_weights.tolist())


def parameters(name, function):
    """With the place of those that have one, and any plain default."""
    yield name
    for place, its in enumerate(inspect.signature(function).parameters.values()):
        plain = its.default is None or isinstance(its.default, str | int | float | tuple)
        default = f"={its.default!r}" if plain else "" if its.default is its.empty else "=..."
        yield f"{name}({'' if its.kind is its.KEYWORD_ONLY else f'{place}: '}{its.name}{default})"


def offered(module):
    for name in (loaded := importlib.import_module(module)).__all__:
        value, name = getattr(loaded, name), f"{module}.{name}"
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            yield name
        elif name.endswith("Result"):  # which users get, and never make
            yield from (f"{name}.{field}" for field in inspect.signature(value).parameters)
        else:
            yield from parameters(name, value)
            for method, function in inspect.getmembers(value):
                function = getattr(function, "fget", function)
                if (
                    inspect.isroutine(function)
                    and method[0] != "_"
                    and "dsir." in f"{getattr(function, '__module__', '')}"
                ):
                    yield from parameters(f"{name}.{method}", function)


def flags(name, command):
    for its in command.params:
        choices = its.type.choices if isinstance(its.type, click.Choice) else [""]
        yield from (f"{name} {flag} {choice}".rstrip() for flag in its.opts for choice in choices)
    for inner, its in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", its)


@pytest.mark.skipif(not all(find_spec(its) for its in MODULES.values() if its), reason="needs the extras")
def test_the_public_names_and_flags_are_those_that_were_promised():
    found = {*flags("dsir", main), *(line for module in MODULES for line in offered(module))}
    promised = set((STORED / "api.txt").read_text().splitlines())
    assert sorted(promised - found) == [], "a program written against a release would break"
    assert sorted(found - promised) == [], "add these to api.txt, if they are to be kept for good"
