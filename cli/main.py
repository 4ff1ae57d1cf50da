"""The entry point."""

import click

import dsir

from .fit import fit
from .score import score
from .select import select


@click.group(commands=[select, fit, score], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(dsir.__version__, prog_name="dsir")
def main() -> None:
    """Choose what a language model is pretrained on."""
