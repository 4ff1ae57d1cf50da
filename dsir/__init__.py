"""Choose what a language model is pretrained on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsir.errors import DsirError, UsageError
from dsir.version import VERSION

__version__ = VERSION
__all__ = [
    "BlendResult",
    "CompareResult",
    "DsirError",
    "ExplainResult",
    "FitResult",
    "MixResult",
    "Model",
    "ReportResult",
    "SampleResult",
    "ScoreResult",
    "SelectResult",
    "SweepResult",
    "Texts",
    "TokenizeResult",
    "UsageError",
    "blend",
    "compare",
    "explain",
    "export",
    "fit",
    "mix",
    "report",
    "sample",
    "score",
    "select",
    "sweep",
    "tokenize",
]

if TYPE_CHECKING:
    from dsir.commands.blend import BlendResult, blend
    from dsir.commands.compare import CompareResult, compare
    from dsir.commands.explain import ExplainResult, explain
    from dsir.commands.export import export
    from dsir.commands.fit import FitResult, fit
    from dsir.commands.mix import MixResult, mix
    from dsir.commands.report import ReportResult, report
    from dsir.commands.sample import SampleResult, sample
    from dsir.commands.score import ScoreResult, score
    from dsir.commands.select import SelectResult, select
    from dsir.commands.sweep import SweepResult, sweep
    from dsir.commands.tokenize import TokenizeResult, tokenize
    from dsir.io.in_memory import Texts
    from dsir.model import Model
else:

    def __getattr__(name: str) -> Any:
        # These modules import Numba, which `dsir --help` should not wait for.
        if name == "Texts":
            return import_module("dsir.io.in_memory").Texts
        if name == "Model":
            return import_module("dsir.model").Model
        if name in __all__:
            return getattr(import_module(f"dsir.commands.{name.removesuffix('Result').lower()}"), name)
        raise AttributeError(f"module 'dsir' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
