"""The commands of `dsir trees` as functions: train, parse and evaluate."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile

from dsir.errors import DsirError, UsageError, plain_os_errors
from dsir.trees.attachment import Evaluation, attachment_scores
from dsir.trees.model import ParserModel, PathLike, batches, is_parser_file
from dsir.trees.progress import progress_bar
from dsir.trees.sentence import Sentence
from dsir.trees.treebank import Treebank


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        out: The parser's file.
        solver: The solver's name.
        sentences: The number of training sentences.
        words: The number of words in those sentences.
        skipped: The number of bad training sentences left out.
        steps: The step at which the stored weights were reached.
        objective: An upper bound on the objective at the stored weights.
        duality_gap: The most that any weights improve on `objective`. None for "stochastic" and "game".
        dev_uas: UAS on `dev` in percent, or None without `dev`.
    """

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
    """Train a parser on a treebank, and store it.

    Args:
        train: A CoNLL-U file, plain or compressed, or "-" for standard input.
        out: The local file to write. It may replace a parser, but no other kind of file.
        solver: "marginal", "stochastic" or "game" for the robust objective, or the baseline, "likelihood".
        dev: A CoNLL-U file. The weights that parse it best during training are the ones stored.
        l2: The penalty on the weights. The default is 0.2, or 0.03 for "likelihood".
        smoothing: The paper's μ, for "marginal" and "stochastic".
        single_root: Whether exactly one word of a sentence has the head 0.
        encoder: A Hugging Face model or folder, whose word vectors give bilinear features.
        layer: The encoder's layer. The default is two thirds of the way up.
        templates: Whether to use the hashed feature templates. False needs an encoder.
        steps: The most steps. The default is 1,000, or 500 for "game".
        tolerance: "marginal" and "likelihood" stop at a duality gap of this fraction of the objective.
        seed: Sets the order of the sentences.
        on_error: "fail" stops at a bad sentence, and "skip" leaves it out with a warning.
        quiet: Whether to hide the progress bars.

    Returns:
        The parser's file, and the figures of the training.
    """
    arguments = dict(locals())
    # Imported here, so that parsing does not wait for the optimisers.
    from dsir.runtime.config_file import write_config_beside
    from dsir.trees.settings import ParserSettings
    from dsir.trees.training import fit

    settings = ParserSettings.checked(arguments, "--")
    if train == dev == "-":
        raise UsageError("Standard input can be read only once. Give --dev a file.")
    _check_out(out)
    treebank = Treebank(train, on_error, "needed", settings.single_root)
    sentences = list(treebank.sentences())
    dev_sentences = [] if dev is None else list(Treebank(dev, on_error, "needed").sentences())
    model = fit(sentences, dev_sentences, settings, verbose=not quiet)
    model.save(out)
    # The command line has switches for the opposites of these two.
    switches = {
        "single_root": None,
        "multi_root": not single_root,
        "templates": None,
        "no_templates": not templates,
    }
    write_config_beside(Path(out), "trees train", arguments | switches)
    return TrainResult(Path(out), solver, skipped=treebank.skipped, **model.results)


def parse(
    model: PathLike,
    input: PathLike,
    *,
    encoder: PathLike | None = None,
    on_error: str = "fail",
    quiet: bool = False,
) -> Iterator[str]:
    """Parse the sentences of a CoNLL-U file.

    Args:
        model: The file that `train` or `Parser.save` wrote.
        input: A CoNLL-U file, plain or compressed, or "-" for standard input.
        encoder: The location of the parser's encoder, if it has moved since training.
        on_error: "fail" stops at a bad sentence, and "skip" leaves it out with a warning.
        quiet: Whether to hide the progress bar.

    Returns:
        An iterator over each sentence's CoNLL-U text, with only HEAD and DEPREL changed.
    """
    treebank = Treebank(input, on_error, "ignored")
    with plain_os_errors():
        parser = ParserModel.load(model, encoder)

    def texts() -> Iterator[str]:
        with progress_bar("Parsing", None, "sentences", not quiet) as bar:
            for blocks in batches(treebank):
                sentences = [block.sentence for block in blocks if block.sentence]
                parses = iter(parser.parse(sentences) if sentences else ())
                for block in blocks:
                    yield block.text(next(parses) if block.sentence else None)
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
    """Parse the sentences of a treebank, and compare the parses with its trees.

    Args:
        model: The file that `train` or `Parser.save` wrote.
        gold: A CoNLL-U file with heads, plain or compressed, or "-" for standard input.
        encoder: The location of the parser's encoder, if it has moved since training.
        on_error: "fail" stops at a bad sentence, and "skip" leaves it out with a warning.
        quiet: Whether to hide the progress bar.

    Returns:
        UAS and LAS, with and without punctuation.
    """
    treebank = Treebank(gold, on_error, "needed")
    parser = ParserModel.load(model, encoder)

    def pairs() -> Iterator[tuple[Sentence, Sentence]]:
        with progress_bar("Parsing", None, "sentences", not quiet) as bar:
            for sentences in batches(treebank.sentences()):
                yield from zip(sentences, parser.parse(sentences), strict=True)
                bar.update(len(sentences))

    return replace(attachment_scores(pairs()), skipped=treebank.skipped)


def _check_out(out: PathLike) -> None:
    """Raise before training starts if the parser could not be written to `out`."""
    path = Path(out)
    name = os.fspath(out)
    if "://" in name or name == "-" or name.endswith(os.sep) or path.is_dir():
        raise UsageError(f"--out must name a file on this machine, such as parser.npz, not {out}.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_parser_file(path))):
        raise DsirError(
            f"{out} is not a parser, so it will not be replaced. Give another --out, or remove it."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        error.filename = out
        raise
