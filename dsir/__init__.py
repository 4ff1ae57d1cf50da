"""Choose what a language model is pretrained on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsir.errors import DsirError, UsageError

if TYPE_CHECKING:
    from dsir.jobs.blend import blend
    from dsir.jobs.explain import explain
    from dsir.jobs.export import export
    from dsir.jobs.fit import fit
    from dsir.jobs.mix import mix
    from dsir.jobs.report import report
    from dsir.jobs.score import score
    from dsir.jobs.select import select

__version__ = "0.1.0"
__all__ = ["DsirError", "UsageError", "blend", "explain", "export", "fit", "mix", "report", "score", "select"]


def __getattr__(name: str) -> Any:
    # The jobs import Numba, which `dsir --help` should not wait for.
    if name in __all__:
        return getattr(import_module(f"dsir.jobs.{name}"), name)
    raise AttributeError(f"module 'dsir' has no attribute {name!r}")
