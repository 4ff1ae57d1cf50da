"""The sample data and the packaging are what the code says they are."""

import runpy
import tomllib

from helpers import ROOT, snapshot


def test_the_sample_data_comes_from_its_generator(tmp_path):
    runpy.run_path(ROOT / "sample_data/generate.py")["main"](tmp_path)
    runpy.run_path(ROOT / "sample_data/generate_trees.py")["main"](tmp_path)
    stored = snapshot(ROOT / "sample_data")
    stored = {name: data for name, data in stored.items() if name.endswith((".jsonl", ".conllu"))}
    assert snapshot(tmp_path) == stored
    assert sum(map(len, stored.values())) < 2_000_000


def test_a_wheel_would_hold_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("dsir/**/__init__.py")}
    assert set(listed) == found | {"dsir_cli"}
