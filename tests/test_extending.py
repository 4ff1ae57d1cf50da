"""The scorer, the filter and the format of docs/architecture.md, each added as that page says."""

import errno
import importlib
import os
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import CONTRACTS, POOL, ROOT, records_in, snapshot, table_in, texts_in, write

import dsir
from dsir import DsirError
from dsir.features import twin
from dsir.scorers.base import scorer_class

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
# For each example: its module's path, its code, the table and package that list it, and its line there.
EXAMPLES = re.findall(
    r"```python\n# (\S+)\.py\n(.*?)```\n\nAdd it to `(\w+)` in `(\w+)/__init__.py`.*?```text\n(.*?)\n```",
    PAGE,
    re.DOTALL,
)
TEXTS = [f"{text.strip()} {'7' * (k % 30)}" for k, text in enumerate(texts_in(POOL)[::3])]


def installer(folder):
    """Write the three files into `folder`, and return code that adds them to dsir."""
    code = ""
    for path, source, table, package, line in EXAMPLES:
        file = write(folder / f"{path}.py", source.encode())
        parent = path.rpartition("/")[0].replace("/", ".")
        code += f"import {parent}\n{parent}.__path__.append({str(file.parent)!r})\n"
        code += f"from dsir.{package} import *\n{table}.update({{{line}}})\n"
    return code


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """dsir with the three examples, which are taken out again afterwards."""
    assert [table for _, _, table, _, _ in EXAMPLES] == ["SCORERS", "FILTERS", "FORMATS"]
    for path, _, table, package, line in EXAMPLES:
        parent = importlib.import_module(path.rpartition("/")[0].replace("/", "."))
        monkeypatch.setattr(parent, "__path__", list(parent.__path__))
        monkeypatch.setitem(
            getattr(importlib.import_module(f"dsir.{package}"), table), line.split('"')[1], None
        )
    monkeypatch.setattr(
        "dsir.reporting.top_ngrams.NAMING_BYTES", 1 << 20
    )  # so that `fit` sees all of the target
    exec(installer(tmp_path / "source"), {})
    yield
    for path, *_ in EXAMPLES:
        sys.modules.pop(path.replace("/", "."), None)


@pytest.fixture
def pool(tmp_path):
    write(tmp_path / "pool/a.fortune", "\n%\n".join(TEXTS[:200]).encode())
    write(tmp_path / "pool/b.fortune.gz", "\n%\n".join(TEXTS[200:]).encode())
    return tmp_path / "pool"


def select(pool, out, **options):
    signal = {} if "model" in options else {"target": CONTRACTS, "method": "length"}
    options = {"max_digits": 20, "docs": 40, "top_k": True, **signal} | options
    return dsir.select(pool, out=out, quiet=True, workers=1, **options)


def token_count(text):
    return len(twin.tokens(text, "fast"))


def expected(max_digits, target=CONTRACTS):
    """The 40 texts that sorting selects, in the pool's order; and how many have too many digits."""
    # A tenth of the target is held out, and a scorer is not given that.
    median = np.median([token_count(text) for text in texts_in(target) if zlib.crc32(text.encode()) % 10])
    allowed = [k for k, text in enumerate(TEXTS) if len(re.findall(r"\d", text)) <= max_digits]
    best = sorted(allowed, key=lambda k: abs(token_count(TEXTS[k]) - median))[:40]
    return [TEXTS[k] for k in sorted(best)], len(TEXTS) - len(allowed)


def scored_now(caplog):
    """How many documents the last run said that it had to score."""
    return int(re.findall(r"Scored now: ([\d,]+)", caplog.text)[-1].replace(",", ""))


def test_the_examples_select_what_sorting_does(extended, pool, tmp_path):
    result = select(pool, tmp_path / "out")
    texts, dropped = expected(20)
    assert texts_in(result.out / "data") == texts
    assert result.manifest["filtered"]["max_digits"] == dropped > 0
    assert result.manifest["settings"].items() >= {"method": "length", "max_digits": 20}.items()
    assert "--max-digits 20" in (result.out / "report.html").read_text("utf-8")


def test_the_examples_fields_are_in_the_cache_key(extended, pool, tmp_path, caplog):
    caplog.set_level("INFO", "dsir")
    out = tmp_path / "out"
    select(pool, out)
    with pytest.raises(DsirError, match="--max-digits was 20"):
        select(pool, out, max_digits=10)
    select(pool, out, docs=41, overwrite=True)
    assert scored_now(caplog) == 0
    select(pool, out, max_digits=10, overwrite=True)
    assert (scored_now(caplog), texts_in(out / "data")) == (len(TEXTS), expected(10)[0])
    short = write(
        tmp_path / "short.jsonl", [{"text": record["text"][:300]} for record in records_in(CONTRACTS)]
    )
    select(pool, out, max_digits=10, target=short, overwrite=True)
    assert (scored_now(caplog), texts_in(out / "data")) == (len(TEXTS), expected(10, short)[0])
    assert expected(10, short)[0] != expected(10)[0] != expected(20)[0]


def test_a_run_with_the_examples_resumes(extended, pool, tmp_path, tiny_units, monkeypatch, caplog):
    caplog.set_level("INFO", "dsir")
    scorer = scorer_class("length")
    score = scorer.score
    scored = []

    def fails_half_way(self, documents):
        if sum(scored) > len(TEXTS) / 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        scored.append(len(documents))
        return score(self, documents)

    with monkeypatch.context() as patch:
        patch.setattr(scorer, "score", fails_half_way)
        with pytest.raises(DsirError, match="No space left"):
            select(pool, tmp_path / "out")
    select(pool, tmp_path / "out")
    assert 0 < scored_now(caplog) < 0.75 * len(TEXTS)
    assert snapshot(tmp_path / "out") == snapshot(select(pool, tmp_path / "unbroken").out)


def test_the_examples_work_in_fit_score_and_a_stored_model(extended, pool, tmp_path, caplog):
    caplog.set_level("INFO", "dsir")
    model = dsir.fit(pool, target=CONTRACTS, method="length", out=tmp_path / "model.npz", quiet=True).out
    scores = dsir.score(pool, model=model, max_digits=20, out=tmp_path / "scores", quiet=True).out
    rows = table_in(scores / "scores")
    assert [row["log_weight"] for row in rows] == dsir.Model(model).score(TEXTS).tolist()
    assert [row["filtered"] for row in rows].count("max_digits") == expected(20)[1]
    assert dsir.explain(model, TEXTS[0]).targets[0]["log_weight"] == rows[0]["log_weight"]
    select(pool, tmp_path / "same", model=model, scores=scores)
    assert (scored_now(caplog), texts_in(tmp_path / "same/data")) == (0, expected(20)[0])
    select(pool, tmp_path / "other", model=model, scores=scores, max_digits=10)
    assert "were made with another --max-digits" in caplog.text
    assert texts_in(tmp_path / "other/data") == expected(10)[0]


def test_the_examples_get_their_flags(pool, tmp_path):
    code = installer(tmp_path / "source") + "from dsir_cli.main import main\nmain()"
    flags = ["--method", "length", "--max-digits", "20", "--docs", "40", "--top-k", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", code, "select", pool, "--target", CONTRACTS, *flags], check=True)
    assert texts_in(tmp_path / "out/data") == expected(20)[0]


@pytest.mark.parametrize(("command", "signal"), [("select", "target"), ("fit", "target"), ("score", "model")])
def test_an_unknown_keyword_is_refused_before_anything_else(tmp_path, command, signal):
    with pytest.raises(TypeError, match=rf"{command}\(\) got an unexpected keyword argument 'max_digits'"):
        getattr(dsir, command)("missing", out=tmp_path, max_digits=20, **{signal: "missing"})


def test_a_model_of_an_unknown_method_is_refused(extended, pool, tmp_path, monkeypatch):
    model = dsir.fit(pool, target=CONTRACTS, method="length", out=tmp_path / "model.npz", quiet=True).out
    monkeypatch.delitem(dsir.scorers.SCORERS, "length")
    with pytest.raises(DsirError, match="uses --method length, which this dsir lacks"):
        dsir.Model(model)


def test_a_scorer_may_not_overwrite_the_models_own_values(extended, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer_class("length"), "stored", lambda self: {"temperature": 5})
    with pytest.raises(ValueError, match="stores 'temperature'"):
        select(pool, tmp_path / "out")
