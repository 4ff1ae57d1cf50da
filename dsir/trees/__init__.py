"""Distributionally robust dependency parsing (Li et al. 2022), and the tree algorithms behind it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Evaluation",
    "Parser",
    "Sentence",
    "TrainResult",
    "best_labelled_tree",
    "best_spanning_tree",
    "best_tree",
    "evaluate",
    "parse",
    "project",
    "read_conllu",
    "solve_game",
    "train",
    "tree_marginals",
]

if TYPE_CHECKING:
    from dsir.trees.arrays import (
        best_labelled_tree,
        best_spanning_tree,
        best_tree,
        project,
        solve_game,
        tree_marginals,
    )
    from dsir.trees.attachment import Evaluation
    from dsir.trees.jobs import TrainResult, evaluate, parse, train
    from dsir.trees.parser import Parser
    from dsir.trees.sentence import Sentence
    from dsir.trees.treebank import read_conllu
else:

    def __getattr__(name: str) -> Any:
        # Imports are lazy, so that `dsir --help` does not wait for Numba, nor parsing for scikit-learn.
        if name in __all__:
            for module_name in ("sentence", "arrays", "treebank", "jobs", "parser"):
                module = import_module(f"{__name__}.{module_name}")
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
