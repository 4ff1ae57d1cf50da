"""The entry point."""

import atexit
import gc
import os

import click

import dsir

from .blend import blend
from .compare import compare
from .explain import explain
from .export import export
from .fit import fit
from .mix import mix
from .report import report
from .sample import sample
from .score import score
from .select import select
from .sweep import sweep
from .tokenize import tokenize
from .trees import trees


@click.group(
    commands=[
        select,
        report,
        compare,
        sweep,
        explain,
        fit,
        score,
        sample,
        mix,
        export,
        blend,
        tokenize,
        trees,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(dsir.__version__, prog_name="dsir")
def main() -> None:
    """Choose what a language model is pretrained on."""
    # Numba's imports make a million lasting objects, which collections would walk as they come, and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Arrow then reuses the memory that NumPy has freed, and NumPy Arrow's.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
