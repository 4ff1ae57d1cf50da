"""The cache of compiled kernels, under edited sources, damage, and processes that write to it at once."""

import ast
import errno
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import cache

import numba
import numpy as np
import pytest
from helpers import CONTRACTS, POOL, ROOT, cli, write
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir.simd import jit

SOURCE = b"""
from dsir.simd.jit import kernel

@kernel
def total(values):
    result = 0.0
    for value in values:
        result += value
    return result
"""
INTEGERS = np.array([1, 2, 3])
FLOATS = np.array([0.5, 0.25])


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A module with one kernel, which is cached beside it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return write(tmp_path / "summing.py", SOURCE)


def load(source):
    """The kernel as a new process would have it, with nothing compiled yet."""
    return runpy.run_path(str(source), run_name=__name__)["total"]


def cache_files(source):
    return sorted(source.parent.glob("__pycache__/*.nb?"))


def comes_from_the_cache(source, values):
    total = load(source)
    assert total(values) == values.sum()
    return sum(total.stats.cache_hits.values()) == 1


@settings(max_examples=12)
@given(st.sampled_from(["empty", "truncate", "flip a bit", "zero the end"]), st.floats(0, 0.99))
def test_a_damaged_entry_is_compiled_again_and_mended(source, damage, share):
    load(source)(INTEGERS)
    for path in cache_files(source):
        stored = bytearray(path.read_bytes())
        offset = int(share * len(stored))
        if damage == "empty":
            stored.clear()
        elif damage == "truncate":
            del stored[offset:]
        elif damage == "flip a bit":
            stored[offset] ^= 1
        else:
            stored[offset:] = bytes(len(stored) - offset)
        path.write_bytes(stored)
    assert not comes_from_the_cache(source, INTEGERS)
    assert comes_from_the_cache(source, INTEGERS)


def test_one_signatures_code_is_never_loaded_for_another(source):
    total = load(source)
    total(INTEGERS)
    total(FLOATS)
    first, second = [path for path in cache_files(source) if path.suffix == ".nbc"]
    first_bytes = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(first_bytes)
    assert not comes_from_the_cache(source, INTEGERS)
    assert not comes_from_the_cache(source, FLOATS)


def test_two_signatures_that_are_saved_at_once_are_both_kept(source, monkeypatch):
    real_replace = os.replace

    def replace(temporary, path):
        """The second is compiled and saved just before the first's file is put in place."""
        monkeypatch.setattr(os, "replace", real_replace)
        load(source)(FLOATS)
        real_replace(temporary, path)

    monkeypatch.setattr(os, "replace", replace)
    load(source)(INTEGERS)
    assert comes_from_the_cache(source, INTEGERS)
    assert comes_from_the_cache(source, FLOATS)


def test_versions_of_numba_keep_their_own_entries(source, monkeypatch):
    load(source)(INTEGERS)
    with monkeypatch.context() as patch:
        patch.setattr(numba, "__version__", "0.99.0")
        assert not comes_from_the_cache(source, INTEGERS)
    assert comes_from_the_cache(source, INTEGERS)


# With "pause", this waits for a line of input before it puts its first file in the cache.
PROCESS = """
import os, sys, numpy
from summing import total

def replace(*paths, real=os.replace):
    os.replace = real
    print("saving", flush=True)
    input()
    real(*paths)

if "pause" in sys.argv:
    os.replace = replace
print(total(numpy.array([1, 2, 3])))
"""


def test_two_processors_that_compile_at_once_keep_their_own_code(source):
    host = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    generic = host | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-c", PROCESS]
    options = {"cwd": source.parent, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "pause"], env=host, stdin=subprocess.PIPE, **options) as paused:
        assert paused.stdout.readline() == "saving\n"
        assert subprocess.run(command, env=generic, **options).stdout == "6.0\n"
        generic_files = {path: path.read_bytes() for path in cache_files(source)}
        assert paused.communicate("\n")[0] == "6.0\n"
    assert {path: path.read_bytes() for path in generic_files} == generic_files
    assert len(cache_files(source)) == 2


def test_a_full_disk_under_the_cache_does_not_stop_a_kernel(source, monkeypatch):
    def replace(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", replace)
    assert load(source)(INTEGERS) == 6
    assert os.listdir(source.parent / "__pycache__") == []


def test_no_function_of_the_package_uses_numbas_own_cache_files():
    caches = set()
    for path in (ROOT / "dsir").rglob("*.py"):
        if re.search(r"@kernel|import numba|from numba", path.read_text()):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            functions = filter(numba.extending.is_jitted, vars(module).values())
            caches |= {type(kernel._cache).__module__ for kernel in functions if kernel.stats.cache_path}
    assert caches == {"dsir.simd.jit"}


@pytest.mark.parametrize("edited", ["dsir/features/tokenizer.py", "dsir/simd/vectors.py", "neighbour.py"])
def test_editing_a_helper_compiles_a_kernel_of_another_folder_again(source, tmp_path, monkeypatch, edited):
    copies = [tmp_path / folder.relative_to(folder.parents[1]) for folder in jit._SHARED_FOLDERS]
    for folder, copy in zip(jit._SHARED_FOLDERS, copies, strict=True):
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(jit, "_SHARED_FOLDERS", copies)
    monkeypatch.setattr(jit, "_folder_digest", jit._folder_digest.__wrapped__)  # as in a new process
    load(source)(INTEGERS)
    assert comes_from_the_cache(source, INTEGERS)
    with open(tmp_path / edited, "a") as file:
        file.write("# edited\n")
    assert not comes_from_the_cache(source, INTEGERS)


@cache
def definitions(path):
    """A module's top-level statements, by the names that they define."""
    statements = {}
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom):
            statements |= {alias.asname or alias.name: (statement, alias.name) for alias in statement.names}
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            statements[statement.name] = (statement, None)
        else:
            statements |= dict.fromkeys(names_in(statement, ast.Store), (statement, None))
    return statements


def names_in(tree, context):
    return {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    }


def add_dependencies(path, name, seen):
    """Add to `seen` the file and name of a definition, and of all in the package that it refers to."""
    if (path, name) in seen:
        return
    seen.add((path, name))
    statement, imported = definitions(path).get(name, (None, None))
    if imported and statement.module.startswith("dsir"):
        module = ROOT / statement.module.replace(".", "/")
        if module.is_dir():
            add_dependencies(module / f"{imported}.py", None, seen)
        else:
            add_dependencies(module.with_suffix(".py"), imported, seen)
    elif statement:
        for part in statement.body if isinstance(statement, ast.FunctionDef) else [statement]:
            for used in names_in(part, ast.Load) - names_in(statement, ast.Store):
                add_dependencies(path, used, seen)


def test_every_kernel_uses_only_sources_that_its_fingerprint_covers():
    shared = {ROOT / "dsir" / folder.name for folder in jit._SHARED_FOLDERS}
    uses_features = False
    for path in (ROOT / "dsir").rglob("*.py"):
        for name in re.findall(r"@kernel\ndef (\w+)", path.read_text()):
            seen = set()
            add_dependencies(path, name, seen)
            assert not {(file, used) for file, used in seen if file.parent not in {*shared, path.parent}}, (
                name
            )
            uses_features |= path.parent not in shared and any(
                file.parent.name == "features" for file, _ in seen
            )
    assert uses_features  # or imports are not being followed


def test_an_unexplained_end_of_file_gets_a_message(tmp_path, monkeypatch):
    empty = write(tmp_path / "empty.npy", b"")
    monkeypatch.setattr("dsir.fit", lambda **_: np.load(empty))
    done = cli("fit", POOL, "--target", CONTRACTS, "--out", tmp_path / "model.npz")
    assert done.exit_code == 1
    assert re.search(r"ended early while numpy\S* was reading it: No data left.*\nReplace any", done.stderr)
