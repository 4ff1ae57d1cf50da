"""The commands of `dsir trees`, as functions of files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.trees.attachment import Evaluation, evaluation
from dsir.trees.model import Model, PathLike, batches, is_model
from dsir.trees.progress import progress
from dsir.trees.sentence import Sentence
from dsir.trees.treebank import Treebank


@dataclass(frozen=True)
class TrainResult:
    out: Path
    solver: str
    sentences: int
    words: int
    skipped: int
    steps: int
    objective: float
    duality_gap: float | None
    dev_uas: float | None


@plain_os_errors()
def train(
    train: PathLike,
    *,
    out: PathLike,
    solver: str = "marginal",
    dev: PathLike | None = None,
    l2: float | None = None,
    smoothing: float = 0.0,
    single_root: bool = True,
    encoder: PathLike | None = None,
    layer: int | None = None,
    templates: bool = True,
    steps: int | None = None,
    tolerance: float = 0.05,
    seed: int = 0,
    on_error: str = "fail",
    quiet: bool = False,
) -> TrainResult:
    """Train a parser on a CoNLL-U file, and store it. The settings are `Parser`'s."""
    given = locals()
    # Parsing need not wait for the optimisers.
    from dsir.trees.settings import Settings
    from dsir.trees.training import fit

    settings = Settings.checked(given, "--")
    if train == dev == "-":
        raise UsageError("Standard input can be read only once. Give --dev a file.")
    _check_out(out)
    treebank = Treebank(train, on_error, "needed", settings.single_root)
    sentences = list(treebank.sentences())
    held_out = [] if dev is None else list(Treebank(dev, on_error, "needed").sentences())
    model = fit(sentences, held_out, settings, not quiet)
    model.save(out)
    return TrainResult(Path(out), solver, skipped=treebank.skipped, **model.results)


def _check_out(out: PathLike) -> None:
    """Now, and not once the training is done."""
    path = Path(out)
    if "://" in (name := os.fspath(out)) or name == "-" or name.endswith(os.sep) or path.is_dir():
        raise UsageError(f"--out must name a file on this machine, such as parser.npz, not {out}.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_model(path))):
        raise DsirError(
            f"{out} is not a parser, so it will not be replaced. Give another --out, or remove it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        error.filename = out
        raise


def parse(
    model: PathLike,
    input: PathLike,
    *,
    encoder: PathLike | None = None,
    on_error: str = "fail",
    quiet: bool = False,
) -> Iterator[str]:
    """Each sentence of a CoNLL-U file as text, with the parser's HEAD and DEPREL and all else as it was."""
    treebank = Treebank(input, on_error, "ignored")
    with plain_os_errors():
        parser = Model.load(model, encoder)

    def texts() -> Iterator[str]:
        with progress("Parsing", None, "sentences", not quiet) as bar:
            for blocks in batches(treebank):
                sentences = [block.sentence for block in blocks if block.sentence]
                parsed = iter(parser.parse(sentences) if sentences else ())
                yield from (block.text(block.sentence and next(parsed)) for block in blocks)
                bar.update(len(sentences))

    return texts()


@plain_os_errors()
def evaluate(
    model: PathLike,
    gold: PathLike,
    *,
    encoder: PathLike | None = None,
    on_error: str = "fail",
    quiet: bool = False,
) -> Evaluation:
    """Parse the sentences of a CoNLL-U file, and compare with its trees."""
    treebank, parser = Treebank(gold, on_error, "needed"), Model.load(model, encoder)

    def pairs() -> Iterator[tuple[Sentence, Sentence]]:
        with progress("Parsing", None, "sentences", not quiet) as bar:
            for sentences in batches(treebank.sentences()):
                yield from zip(sentences, parser.parse(sentences), strict=True)
                bar.update(len(sentences))

    return replace(evaluation(pairs()), skipped=treebank.skipped)
