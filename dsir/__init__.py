"""Choose what a language model is pretrained on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsir.errors import DsirError, UsageError

__version__ = "0.1.0"
__all__ = [
    "BlendResult",
    "DsirError",
    "ExplainResult",
    "FitResult",
    "MixResult",
    "Model",
    "ReportResult",
    "ScoreResult",
    "SelectResult",
    "Texts",
    "UsageError",
    "blend",
    "explain",
    "export",
    "fit",
    "mix",
    "report",
    "score",
    "select",
]

if TYPE_CHECKING:
    from dsir.corpus.held import Texts
    from dsir.jobs.blend import BlendResult, blend
    from dsir.jobs.explain import ExplainResult, explain
    from dsir.jobs.export import export
    from dsir.jobs.fit import FitResult, fit
    from dsir.jobs.mix import MixResult, mix
    from dsir.jobs.model import Model
    from dsir.jobs.report import ReportResult, report
    from dsir.jobs.score import ScoreResult, score
    from dsir.jobs.select import SelectResult, select
else:

    def __getattr__(name: str) -> Any:
        # The jobs import Numba, which `dsir --help` should not wait for.
        if name == "Texts":
            return import_module("dsir.corpus.held").Texts
        if name in __all__:
            return getattr(import_module(f"dsir.jobs.{name.removesuffix('Result').lower()}"), name)
        raise AttributeError(f"module 'dsir' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
