"""What a release stored still opens, and what it offered is still there.

The runs were made in fsspec's store in memory, so that they name no machine's paths. Its open files
are shared, so they need one worker.
"""

import importlib
import inspect
import json
import pkgutil
import re
import shutil
from datetime import UTC, datetime

import click
import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from dsir_cli.main import main
from helpers import ROOT, cli, snapshot, table_in, texts_in, write

import dsir
from dsir.batch import Batch
from dsir.compat import HashedNgramDSIR
from dsir.features.words import Words
from dsir.filters.base import reason_code
from dsir.pipeline.blend_examples import load_examples
from dsir.scorers.model import SelectionModel

STORED = ROOT / "tests/stored"
RUNS, URL = STORED / "runs-format-1", "memory://runs"
MODEL, TARGETS = (
    f"{URL}/select/model.npz",
    f"--target {URL}/contracts.jsonl=2 --target {URL}/astronomy.jsonl=1",
)
FILTERS = f"--dedupe --no-decontaminate --exclude {URL}/evals.jsonl"
COMMANDS = {
    "select": f"{URL}/pool {TARGETS} --buckets 512 --docs 6 {FILTERS}",
    "score": f"{URL}/pool --model {MODEL} {FILTERS}",
    "report": f"{URL}/select/data --pool {URL}/pool {TARGETS}",
    "mix": f"--domain law={URL}/pool/contracts.jsonl --domain talk={URL}/pool/forum.jsonl --steps 30",
    "blend": f"--weights {URL}/mix/weights.json --tokens 1000 --no-dedupe --no-decontaminate",
}
MODULES = {"dsir": "", "dsir.compat": "", "dsir.shift": "", "dsir.trees": "", "dsir.datatrove": "datatrove"}
MODULES |= {"dsir.shift.torch": "torch", "dsir.trees.torch": "torch"}
USER_DOCS = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md")]
CODE = [
    code
    for page in USER_DOCS
    for code in re.findall(r"```.*?```|`[^`]*`", page.read_text("utf-8"), re.DOTALL)
]
SHOWN = set(re.findall(r"--[\w-]+|\w+", " ".join(CODE)))


@pytest.fixture
def store():
    system = fsspec.filesystem("memory")
    for path in filter(lambda path: path.is_file(), RUNS.rglob("*")):
        system.pipe_file(name := f"/runs/{path.relative_to(RUNS).as_posix()}", path.read_bytes())
        system.store[name].created = datetime(2000, 1, 1, tzinfo=UTC)  # which serves as its version
    yield system
    system.rm("/runs", recursive=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_finished_run_is_known_and_summed_up(store, command, monkeypatch):
    monkeypatch.setattr("dsir.runtime.output_folder.RESULTS_VERSION", 1)  # as when the runs were stored
    result = cli(command, *COMMANDS[command].split(), "--out", f"{URL}/{command}", "--workers", 1)
    assert (result.exit_code, "already holds this run" in result.stderr) == (0, True)
    assert f"{URL}/{command}/" in result.stdout
    assert store.cat_file(f"/runs/{command}/manifest.json") == (RUNS / command / "manifest.json").read_bytes()


def test_stored_scores_are_made_again_with_the_stored_log_weights(store, tmp_path):
    """Their ledger is a cache under other keys, so the pool is scored again, and the user is told."""
    flags = f"{URL}/pool --model {MODEL} --scores {URL}/score --docs 6 {FILTERS} --no-dedupe"
    result = cli("select", *flags.split(), "--out", tmp_path, "--workers", 1)
    assert result.exit_code == 0
    assert f"{URL}/score/.work has no entry that this version of dsir can use" in result.stderr
    stored = {(entry["source"], entry["row"]): entry for entry in table_in(RUNS / "score/scores")}
    index = table_in(tmp_path / "index")
    assert len(index) == 6
    for entry in index:
        assert entry["log_weight"] == stored[entry["source"], entry["row"]][f"log_weight_{entry['target']}"]


def test_stored_tokens_are_exported_and_their_config_writes_them_again(store, tmp_path):
    pytest.importorskip("tokenizers")
    flags = dsir.export(f"{URL}/tokenize", to="megatron").split()
    assert flags[:3] == ["--train-data-path", "1.0", f"{URL}/tokenize/data/counted/part-00000"]
    result = cli("tokenize", "--config", f"{URL}/tokenize/config.yaml", "--out", tmp_path, "--workers", 1)
    assert result.exit_code == 0
    for top in ("data", "validation"):
        assert snapshot(tmp_path / top) == snapshot(RUNS / "tokenize" / top) != {}


def test_a_model_is_known_again_by_its_inputs_and_settings(store):
    """`fitted_on` is stored, so how it is derived must not change."""
    result = cli("fit", *COMMANDS["select"].split(), "--out", MODEL, "--workers", 1)
    assert (result.exit_code, "is already this model" in result.stderr) == (0, True)


def test_a_model_is_written_again_as_it_was_stored(tmp_path):
    with open(tmp_path / "again.npz", "wb") as file:
        SelectionModel.load(RUNS / "select/model.npz").save(file)
    with np.load(RUNS / "select/model.npz") as stored, np.load(tmp_path / "again.npz") as again:
        header = json.loads(str(stored["header"])) | {"examples": [], "sampled": None}
        assert json.loads(str(again["header"])) == header
        np.testing.assert_equal(dict(again) | {"format_version": 2, "header": stored["header"]}, dict(stored))


def test_a_model_of_format_2_scores_as_it_did():
    (scores,) = (RUNS / "score/scores").iterdir()
    assert pq.read_metadata(scores).metadata[b"format_version"] == b"1"
    wanted = [[row["log_weight_0"], row["log_weight_1"]] for row in table_in(scores)]
    assert dsir.Model(RUNS / "select/model.npz").score(texts_in(RUNS / "pool")).tolist() == wanted
    assert all(target["raising"] for target in dsir.explain(RUNS / "select/model.npz").targets)


EXAMPLES = [
    "Why doesn't the café's naïve thermostat stop at twenty degrees? Its sensor's wire is loose.",
    "哪一种器官负责过滤哺乳动物血液中的废物? 肾脏",
    "भारत की सबसे लंबी नदी किस पर्वत श्रृंखला से निकलती है? हिमालय",
    " ".join(f"long{k}" for k in range(200)),
]
EXCLUDED = " ".join(f"kept{k}" for k in range(100))


def test_stored_hashes_find_their_examples():
    """Both targets began with EXAMPLES, and the model's `exclude` was EXCLUDED."""
    pages = [f"A page. {text} The end." for text in [*EXAMPLES, EXCLUDED[:120], "Nothing of note."]]
    contamination = SelectionModel.load(STORED / "model-format-3.npz").contamination(decontaminate=True)
    reasons = [reason_code("contaminated")] * 4 + [reason_code("excluded"), 0]
    assert contamination.drop_reasons(Batch.of(pages)).tolist() == reasons
    index = load_examples(STORED / "examples-format-1.npz")
    assert index.find(Words.of(Batch.of(pages))).examples.tolist() == [0, 1, 2, 3, -1, -1]


@pytest.mark.parametrize("name", ["labels", "classes", "fasttext", "column"])
def test_a_stored_model_of_a_quality_signal_scores_as_it_did(tmp_path, name):
    folder = STORED / "quality-format-3"
    recorded = json.loads((folder / "scores.json").read_text("utf-8"))
    rows = write(tmp_path / "rows.jsonl", recorded["rows"])
    result = dsir.select(rows, model=folder / f"{name}.npz", min_score=-9, out=tmp_path / "out", quiet=True)
    scores = [row["log_weight"] for row in table_in(result.out / "index")]
    assert scores == pytest.approx(recorded[name], rel=1e-9)
    assert bool(result.report["validation"]) == (name in ("labels", "classes"))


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


def is_shown(name):
    """Whether the code or the code spans of the user docs have this name, or its flag."""
    return name in SHOWN or "--" + name.replace("_", "-") in SHOWN


def parameters(name, function):
    """Yield a line for a function, and for each parameter that the docs show, with position and default."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        required = parameter.default is parameter.empty
        # The docs say that `dsir.compat` has all the parameters of the package that it stands in for.
        shown = required or is_shown(parameter.name) or name.startswith("dsir.compat.")
        if shown and parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD:
            plain = parameter.default is None or isinstance(parameter.default, str | int | float | tuple)
            default = f"={parameter.default!r}" if plain else "=..."
            prefix = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
            yield f"{name}({prefix}{parameter.name}{'' if required else default})"


def documented(module):
    """Yield a line for each name of a module that the docs show."""
    loaded = importlib.import_module(module)
    for short_name in filter(is_shown, loaded.__all__):
        value = getattr(loaded, short_name)
        name = f"{module}.{short_name}"
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            yield name
        elif name.endswith("Result"):  # which users get, and never make
            yield from (f"{name}.{field}" for field in inspect.signature(value).parameters if is_shown(field))
        else:
            yield from parameters(name, value)
            for method, member in inspect.getmembers(value):
                function = getattr(member, "fget", member)
                is_ours = inspect.isroutine(function) and "dsir." in str(getattr(function, "__module__", ""))
                if is_ours and method[0] != "_" and is_shown(method):
                    yield from parameters(f"{name}.{method}", function)


def flags(name, command):
    for parameter in command.params:
        choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else [""]
        yield from (
            f"{name} {flag} {choice}".rstrip()
            for flag in (*parameter.opts, *parameter.secondary_opts)
            for choice in choices
        )
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", subcommand)


def owner_of(line):
    """The module that a line of api.txt is about, or "flags"."""
    return max((module for module in MODULES if line.startswith(f"{module}.")), key=len, default="flags")


@pytest.mark.parametrize("owner", ["flags", *MODULES])
def test_api_txt_lists_what_the_user_docs_show(owner):
    if MODULES.get(owner):
        pytest.importorskip(MODULES[owner])
    shown = set(flags("dsir", main) if owner == "flags" else documented(owner))
    promised = {line for line in (STORED / "api.txt").read_text().splitlines() if owner_of(line) == owner}
    assert promised
    assert sorted(promised - shown) == [], "these are gone from the code or from the docs"
    assert sorted(shown - promised) == [], "the docs show these, so add them to api.txt"


@pytest.mark.parametrize("module", MODULES)
def test_the_public_functions_document_their_parameters(module):
    if MODULES[module]:
        pytest.importorskip(MODULES[module])
    undocumented = []
    for name, parameter in re.findall(r"^(.*)\((?:\d+: )?(\w+)", "\n".join(documented(module)), re.MULTILINE):
        doc = inspect.getdoc(pkgutil.resolve_name(name)) or ""
        for other in re.findall(r"are those of `(\w+)`", doc):
            doc += inspect.getdoc(pkgutil.resolve_name(f"{module}.{other}"))
        if not re.search(rf"\b{parameter}\b", doc):
            undocumented.append(f"{name}({parameter})")
    assert undocumented == []
