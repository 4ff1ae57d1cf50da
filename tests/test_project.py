"""The docs and the sample data are what the code says they are."""

import re
import runpy
import shlex
import shutil
import tomllib

import pytest
from helpers import ROOT, cli, snapshot


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_documented_help_is_current():
    script = runpy.run_path(ROOT / "scripts/cli_docs.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/cli_docs.py"


@pytest.mark.full_report
def test_the_readme_shows_what_its_command_prints(checkout):
    command, _, printed = blocks("README.md", "console")[0].partition("\n")
    assert cli(*shlex.split(command.removeprefix("$ dsir"))).stdout == printed


def test_the_python_example_runs(checkout):
    exec(blocks("docs/python.md", "python")[0], {})
    assert (checkout / "out/10K/manifest.json").exists()


def test_the_sample_data_comes_from_its_generator(tmp_path):
    runpy.run_path(ROOT / "sample_data/generate.py")["main"](tmp_path)
    stored = {name: data for name, data in snapshot(ROOT / "sample_data").items() if name.endswith(".jsonl")}
    assert snapshot(tmp_path) == stored
    assert sum(map(len, stored.values())) < 2_000_000


def test_a_wheel_would_hold_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("dsir/**/__init__.py")}
    assert set(listed) == found | {"dsir_cli"}
