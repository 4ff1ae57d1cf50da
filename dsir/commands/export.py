"""`dsir export`: weights in a trainer's own format and unit."""

from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.io.sources import NamedPaths, PathLike, named_paths
from dsir.logs import Log
from dsir.mixture.constraints import refuse_unknown_domains
from dsir.mixture.exports import TRAINERS, TrainerInput, config_entries
from dsir.mixture.weights import WeightsFile
from dsir.options import one_of, whole_number
from dsir.stores.url import to_path

log = Log(__name__)

_SEQUENCE_LENGTH = 2048  # of llm-foundry's example configs


@plain_os_errors()
def export(
    weights: PathLike,
    *,
    to: str,
    path: NamedPaths | None = None,
    unit: str | None = None,
    sequence_length: int | None = None,
    split: str | None = None,
    quiet: bool = False,
) -> str:
    """Turn domain weights into a piece of a trainer's config.

    Args:
        weights: The weights.json of `mix`, a DoReMi config, or a JSON object of shares by name.
        to: "megatron", "neox", "levanter", "mosaic", "nanotron", "hf" or "doremi".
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
    mixture = WeightsFile.load(to_path(weights))
    given_paths = named_paths("--path", path, mixture.weights)
    refuse_unknown_domains("--path", given_paths, list(mixture.weights))

    shares = {name: share for name, share in mixture.weights.items() if share or trainer.keeps_zeros}
    if zeros := [name for name in mixture.weights if name not in shares]:
        log.info("Left out, with a weight of 0: %s.", some_of(zeros))
    if by_document:
        shares = mixture.document_shares(shares, cut, weights)
    entries = config_entries(trainer, mixture, shares, given_paths, split)
    if len(entries) > trainer.max_datasets:
        raise DsirError(
            f"{to} takes {trainer.max_datasets:,} datasets at most, not {len(entries):,}. "
            "Write one with `dsir blend`."
        )
    return trainer.write(entries, TrainerInput(mixture.text_fields, cut))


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
