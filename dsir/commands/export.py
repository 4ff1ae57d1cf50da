"""`dsir export`: weights in a trainer's own format and unit."""

import os
from pathlib import Path

from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.io.sources import NamedPaths, PathLike, named_paths
from dsir.logs import Log
from dsir.mixture.constraints import refuse_unknown_domains
from dsir.mixture.exports import TRAINERS
from dsir.mixture.token_folder import TokenFolder
from dsir.mixture.trainer_entries import TrainerFormat, TrainerInput, config_entries, validation_entries
from dsir.mixture.weights import WEIGHTS_FILE, WeightsFile
from dsir.options import one_of, whole_number
from dsir.reporting.text import has_repeats
from dsir.runtime.atomic import read_json
from dsir.runtime.output_folder import MANIFEST, RUN_FILE
from dsir.stores.url import AnyPath, to_path

log = Log(__name__)

_SEQUENCE_LENGTH = 2048  # of llm-foundry's example configs


@plain_os_errors()
def export(
    weights: PathLike,
    *,
    to: str,
    tokenized: PathLike | None = None,
    path: NamedPaths | None = None,
    unit: str | None = None,
    sequence_length: int | None = None,
    split: str | None = None,
    quiet: bool = False,
) -> str:
    """Turn domain weights into a piece of a trainer's config.

    Args:
        weights: The folder or the weights.json of `tokenize` or `mix`, a DoReMi config, or a JSON object of
            shares by name.
        to: "megatron", "neox", "nanotron", "olmo", "levanter", "mosaic", "hf" or "doremi".
        tokenized: The folder of `tokenize` that has the domains' tokens, if `weights` is not in it.
        path: Where the trainer finds each domain's data, as {name: paths} or as "NAME=PATH" strings.
        unit: Whether the trainer's shares count "tokens" or "documents". The default is "documents" for "hf",
            and otherwise "tokens".
        sequence_length: For "mosaic" with unit="documents", the length at which documents are cut (2,048).
        split: For "mosaic", the subfolder of each path that has the shards, or "." for the path itself.
        quiet: Accepted as in the other commands. An export shows no progress.

    Returns:
        The text to paste into the config.
    """
    trainer = TRAINERS[one_of("--to", to, TRAINERS)]
    if unit not in (None, *trainer.units):
        raise UsageError(f"--unit must be {' or '.join(trainer.units)} for --to {to}, not {unit!r}.")
    by_document = (unit or trainer.units[0]) == "documents"
    cut = _cut_length(sequence_length, by_document and trainer.cuts_documents)
    if split is not None and not trainer.has_splits:
        raise UsageError(f"--split is for --to mosaic, not {to}.")
    file = _weights_path(to_path(weights))
    tokens = _token_folder(to, trainer, file, tokenized)
    mixture = WeightsFile.load(file)
    given_paths = named_paths("--path", path, mixture.weights)
    refuse_unknown_domains("--path", given_paths, list(mixture.weights))

    shares = {name: share for name, share in mixture.weights.items() if share or trainer.keeps_zeros}
    if zeros := [name for name in mixture.weights if name not in shares]:
        log.info("Left out, with a weight of 0: %s.", some_of(zeros))
    if tokens:
        tokens.check_files()
        mixture = tokens.with_true_counts(mixture)
        _check_tokens(tokens, mixture, [name for name in shares if name not in given_paths])
    if by_document:
        shares = mixture.document_shares(shares, cut, weights)
    entries = config_entries(trainer, mixture, shares, given_paths, split, tokens)
    if len(entries) > trainer.max_datasets:
        raise DsirError(
            f"{to} takes {trainer.max_datasets:,} datasets at most, not {len(entries):,}. "
            "Write one with `dsir blend`, or larger ones with `dsir tokenize --shard-size`."
        )
    inputs = TrainerInput(
        text_fields=mixture.text_fields,
        sequence_length=cut,
        train_tokens=mixture.train_tokens,
        tokens=tokens,
        validation=validation_entries(trainer, tokens, shares) if tokens else (),
        has_repeats=tokens.has_repeats if tokens else has_repeats(read_json(file.with_name(MANIFEST)) or {}),
    )
    return trainer.write(entries, inputs)


def _weights_path(given: AnyPath) -> AnyPath:
    """Return the file that is `given`, or the weights.json of a folder."""
    is_folder = (
        given.is_dir() if isinstance(given, Path) else not given.is_file() and (given / RUN_FILE).is_file()
    )
    if not is_folder:
        return given
    if not (TokenFolder.at(given) or (given / WEIGHTS_FILE).is_file()):
        raise DsirError(
            f"{given} has no {WEIGHTS_FILE}. Name the folder of `dsir tokenize` or of `dsir mix`."
        )
    return given / WEIGHTS_FILE


def _token_folder(
    to: str, trainer: TrainerFormat, file: AnyPath, given: PathLike | None
) -> TokenFolder | None:
    """Return the folder of --tokenized, or else the one that the weights' `file` is in, if any."""
    if trainer.token_format is None:
        if given is not None:
            raise UsageError(f"--tokenized is not for --to {to}, which reads no files of `dsir tokenize`.")
        return None
    folder = to_path(given if given is not None else os.path.dirname(file) or os.curdir)
    tokens = TokenFolder.at(folder)
    if tokens is None and given is not None:
        raise DsirError(f"--tokenized {folder} is not a folder that `dsir tokenize` wrote. Check the path.")
    if tokens and tokens.format != trainer.token_format:
        raise DsirError(
            f"{folder} was tokenized with --to {tokens.format}, which {to} cannot read.\n"
            f"Tokenize with --to {trainer.token_format}."
        )
    return tokens


def _check_tokens(tokens: TokenFolder, mixture: WeightsFile, names: list[str]) -> None:
    """Raise unless `tokens` has the domains `names`. Log their size, and warn of a broken cap."""
    rows = tokens.manifest["domains"]
    if missing := [name for name in names if name not in rows]:
        raise DsirError(
            f"{tokens.path} has no tokens of {some_of(missing)}. It has: {some_of(list(rows))}.\n"
            "Tokenize with these weights as --weights, which gives the same domains."
        )
    total = sum(rows[name]["tokens"] for name in names)
    log.info("The files hold %s tokens of %s.", f"{total:,}", tokens.manifest["token_unit"])
    if mixture.train_tokens and mixture.max_epochs:
        epochs = {name: mixture.weights[name] * mixture.train_tokens / rows[name]["tokens"] for name in names}
        if over := [f"{name} {n:,.1f} times" for name, n in epochs.items() if n > 1.01 * mixture.max_epochs]:
            log.warning(
                f"By the true counts, the run would see {some_of(over)}, above --max-epochs "
                f"{mixture.max_epochs:g}. Run `dsir mix` again with this --tokenizer."
            )


def _cut_length(sequence_length: int | None, cuts: bool) -> int | None:
    """Return the length at which the trainer cuts documents, or None unless it `cuts` them."""
    if not cuts:
        if sequence_length is not None:
            raise UsageError("--sequence-length is for --to mosaic with --unit documents.")
        return None
    if sequence_length is None:
        log.info(
            "These shares are for a max_seq_len of %d; give yours with --sequence-length.", _SEQUENCE_LENGTH
        )
        return _SEQUENCE_LENGTH
    return whole_number("--sequence-length", sequence_length, 1)
