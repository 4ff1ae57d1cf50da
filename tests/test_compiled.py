"""The kernels under other compiler settings, which take a process of their own."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT
from numba.core.codegen import get_host_cpu_features

OVERRUN = """
import numba, numpy
from dsir.simd.vectors import copy64
copy = numba.njit(lambda data, at: copy64(data, at, data, 0))
copy(numpy.zeros(100, numpy.uint8), 36)
print("fits")
copy(numpy.zeros(100, numpy.uint8), 37)
"""


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)


def test_bounds_checks_cover_the_whole_width_of_a_vector():
    done = python("-c", OVERRUN, NUMBA_BOUNDSCHECK="1")
    assert "fits" in done.stdout
    assert "IndexError" in done.stderr


CHECKED = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "1"}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2"}
HAS_AVX2 = pytest.mark.skipif("+avx2" not in get_host_cpu_features(), reason="needs AVX2")
QUICK = "fast and (equal or every_offset or every_lane) or escapes_at or wound_back"


@pytest.mark.parametrize(
    ("environment", "which"),
    [
        pytest.param(CHECKED, "not frozen_table", id="bounds checks"),
        pytest.param(AVX2, QUICK, marks=HAS_AVX2, id="AVX2"),
        pytest.param({"NUMBA_CPU_NAME": "generic"}, QUICK, id="generic"),
        pytest.param(CHECKED | AVX2, "", marks=[HAS_AVX2, pytest.mark.slow], id="AVX2, checked"),
        pytest.param(
            CHECKED | {"NUMBA_CPU_NAME": "generic"}, "", marks=pytest.mark.slow, id="generic, checked"
        ),
    ],
)
def test_the_kernels_pass_their_tests_with(environment, which):
    done = python(
        "-m", "pytest", "-qx", "tests/test_scanner.py", "tests/test_features.py", "-k", which, **environment
    )
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.slow
def test_the_tree_kernels_pass_their_tests_with_bounds_checks():
    files = "tests/test_tree_algorithms.py", "tests/test_tree_solvers.py"
    done = python("-m", "pytest", "-qx", *files, NUMBA_BOUNDSCHECK="1")
    assert done.returncode == 0, done.stdout[-3000:]


def test_help_does_not_wait_for_heavy_imports():
    done = python("-X", "importtime", "-m", "dsir_cli", "select", "--help")
    assert "--target" in done.stdout
    assert not {"numpy", "numba", "pyarrow"} & set(done.stderr.split())


@pytest.mark.slow
@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["this", "generic"])
def test_the_kernels_of_leaks_copies_and_formats_pass_their_tests_with_bounds_checks(processor):
    files = "tests/test_words.py", "tests/test_leaks.py", "tests/test_copies.py", "tests/test_converting.py"
    done = python("-m", "pytest", "-qx", *files, **CHECKED, **processor)
    assert done.returncode == 0, done.stdout[-3000:]
