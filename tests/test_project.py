"""The sample data, the packaging and the names of classes."""

import ast
import runpy
import tomllib
from collections import Counter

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


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.glob("dsir/**/*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
