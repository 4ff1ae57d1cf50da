"""The Numba decorators for kernels, and the disk cache of their machine code.

Kernels allocate nothing: their callers pass in every buffer. That lets them run without Numba's
reference counting, whose atomic operations would otherwise surround each call of a helper.

Machines may share the cache, and a crash may damage it. Numba's own has one index for each function, which
maps signatures and processors to numbered data files. It takes no lock and has no checksum. Two processes
that compile at once can pick the same number, so that one's index leads to the other's machine code, and a
damaged file fails every later run. Here there is no index. Each entry is one file, named after all that its
code depends on, with a checksum.
"""

import hashlib
import logging
import os
import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching, config, event, serialize
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
UInt32s = NDArray[np.uint32]
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

P = ParamSpec("P")
R = TypeVar("R")

_SHARED_FOLDERS = (Path(__file__).parent, Path(__file__).parents[1] / "features")
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_njit: Any = numba.njit


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk.

    It may use helpers and constants from simd/, features/ and its own folder only, since only a change in
    those folders makes it compile again.
    """
    # Numba names a cache file after the function and watches that function's own file alone, so it
    # would serve stale code after a change to a helper, or unchecked code to NUMBA_BOUNDSCHECK=1.
    function.__qualname__ += "_" + _fingerprint(Path(function.__code__.co_filename).parent)
    compiled = _njit(nogil=True, **_OPTIONS)(function)
    if compiled is not function:  # it is plain Python with NUMBA_DISABLE_JIT=1
        with suppress(RuntimeError):  # neither the install folder nor the user's cache folder is writable
            compiled._cache = _KernelCache(function)
    return cast(Callable[P, R], compiled)


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only kernels call. It is inlined into them."""
    return cast(Callable[P, R], _njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def _fingerprint(own_folder: Path) -> str:
    """Hash the sources that a kernel in `own_folder` may depend on, and whether bounds are checked."""
    digests = [_folder_digest(folder) for folder in (*_SHARED_FOLDERS, own_folder)]
    return hashlib.sha256(repr([getattr(config, "BOUNDSCHECK", None), digests]).encode()).hexdigest()[:8]


@cache
def _folder_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(source.read_bytes() for source in sorted(folder.glob("*.py")))).digest()


class _KernelCache(caching.FunctionCache):
    """Numba's cache with other files. Numba still picks the folder, makes the keys and serializes the code.

    Numba has public settings for the folder, but none for the files, so this sets private attributes.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call]
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file: Any = _CacheFiles(Path(self.cache_path), self._impl.filename_base, source_stamp)

    def save_overload(self, sig: Any, data: Any) -> None:
        """On a full disk the code is not cached, and the run goes on."""
        with suppress(OSError):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


class _CacheFiles:
    """One function's files, with the methods of Numba's `IndexDataCacheFile`.

    `stem` names the function and the Python version, and `source_stamp` changes with the source file.
    A `key` holds the argument types and the processor.
    """

    def __init__(self, folder: Path, stem: str, source_stamp: object) -> None:
        self._folder = folder
        self._stem = stem
        self._source_stamp = source_stamp

    def load(self, key: Any) -> Any:
        """Return the saved code, or None if it is missing or damaged. Numba then compiles it again."""
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        payload = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(path, payload):
            return None
        return pickle.loads(payload)

    def save(self, key: Any, code: Any) -> None:
        """Replace the key's file in one step, so that a reader sees the old file or the new one."""
        path = self._path(key)
        payload = serialize.dumps(code)
        temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            temporary.write_bytes(_checksum(path, payload) + payload)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    def flush(self) -> None:
        """Remove every entry of the function."""
        for path in self._folder.glob(f"{self._stem}.*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        identity = (key, self._source_stamp, numba.__version__, llvmlite.__version__, np.__version__)
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()
        return self._folder / f"{self._stem}.{digest[:24]}.nbc"


def _checksum(path: Path, payload: bytes) -> bytes:
    """Hash the payload and the file's name, so that one entry's bytes are never taken for another's."""
    return hashlib.sha256(path.name.encode() + payload).digest()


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
