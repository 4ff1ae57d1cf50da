"""Numba decorators for kernels.

Kernels allocate nothing: their callers pass in every buffer. That lets them run without Numba's
reference counting, whose atomic operations would otherwise surround each call of a helper.
"""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba.core import config, event
from numpy.typing import NDArray

from dsir.compiled.cache import enable_cache

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

P = ParamSpec("P")
R = TypeVar("R")

_njit: Any = numba.njit
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only kernels call."""
    return cast(Callable[P, R], _njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    # Numba names a cache file after the function and watches that function's own file alone, so it
    # would serve stale code after a change to a helper, or unchecked code to NUMBA_BOUNDSCHECK=1.
    function.__qualname__ += "_" + _fingerprint(Path(function.__code__.co_filename).parent)
    compiled = _njit(nogil=True, **_OPTIONS)(function)
    if compiled is not function:  # it is plain Python with NUMBA_DISABLE_JIT=1
        enable_cache(compiled)
    return cast(Callable[P, R], compiled)


@cache
def _fingerprint(package: Path) -> str:
    digest = hashlib.sha256(repr(getattr(config, "BOUNDSCHECK", None)).encode())
    for folder in (Path(__file__).parent, package):
        for source in sorted(folder.glob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:8]


class _CompileNotice(event.Listener):
    """Says once why the first run waits."""

    said = False

    def on_start(self, event: Any) -> None:
        if not self.said and event.data["dispatcher"].py_func.__module__.startswith("dsir."):
            self.said = True
            logging.getLogger(__name__).info("Compiling for this processor; later runs reuse the result.")

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
