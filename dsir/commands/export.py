"""`dsir export`: weights in a trainer's own format and unit."""

import glob
import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.io import hub, paths
from dsir.io.files import File
from dsir.io.records import Reader
from dsir.io.sidecars import Glance
from dsir.io.sources import Named, PathLike, named_paths
from dsir.mixture.exports import TRAINERS, Entry, Reading, Trainer
from dsir.mixture.options import refuse_unknown
from dsir.mixture.weights import Weights, folder_names, mean_cut_length
from dsir.options import one_of, whole_number
from dsir.stores.client import is_url
from dsir.stores.url import to_path

log = logging.getLogger(__name__)

_SEQUENCE_LENGTH = 2048  # of llm-foundry's example configs
_TRAIN = "train"


@plain_os_errors()
def export(
    weights: PathLike,
    *,
    to: str,
    path: Named | None = None,
    unit: str | None = None,
    sequence_length: int | None = None,
    split: str | None = None,
    quiet: bool = False,
) -> str:
    """The piece of config that `dsir export` prints. The keywords are its options."""
    trainer = TRAINERS[one_of("--to", to, TRAINERS)]
    if unit not in (None, *trainer.units):
        raise UsageError(f"--unit must be {' or '.join(trainer.units)} for --to {to}, not {unit!r}.")
    by_document = (unit or trainer.units[0]) == "documents"
    cut = _cut(sequence_length, by_document and trainer.cuts_documents)
    if split is not None and not trainer.has_splits:
        raise UsageError(f"--split is for --to mosaic, not {to}.")
    found = Weights.load(to_path(weights))
    given = named_paths("--path", path, found.weights)
    refuse_unknown("--path", given, list(found.weights))
    shares = {name: share for name, share in found.weights.items() if share or trainer.keeps_zeros}
    if zeros := [name for name in found.weights if name not in shares]:
        log.info("Left out, with a weight of 0: %s.", some_of(zeros))
    if by_document:
        shares = _of_documents(shares, found, weights, cut)
    folders, entries, guessed = folder_names(found.weights), list[Entry](), []
    for name, share in shares.items():
        its = given.get(name) or ([] if trainer.placeholder else found.domain(name).paths)
        if not its:
            # DoReMi knows a domain by its folder's name, which `dsir blend` may have made plainer.
            parted = any(folders[name] in Path(place).parts for place in found.domain(name).paths)
            folder = name if to == "doremi" and not parted and "/" not in name else folders[name]
            its = [(trainer.placeholder or "{}/*.jsonl*").format(folder)]
            guessed += its
        for entry in _entries(trainer, name, share, its, found.fields, split):
            entries.append(replace(entry, epochs=_epochs(found, name)))
    if len(entries) > trainer.most:
        raise DsirError(
            f"{to} takes {trainer.most:,} datasets at most, not {len(entries):,}. "
            "Write one with `dsir blend`."
        )
    if guessed and to != "doremi":
        log.info("Paths such as %s are placeholders; give yours with --path NAME=PATH.", guessed[0])
        if found.split_by in ("field", "clusters"):
            log.info("`dsir blend --by-domain` writes a folder for each domain.")
    return trainer.write(entries, Reading(found.fields, cut))


def _cut(sequence_length: int | None, cuts: bool) -> int | None:
    """The length at which the trainer cuts documents, or None unless it `cuts` them."""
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


def _epochs(found: Weights, name: str) -> float | None:
    """How often the run that the weights are for sees a domain, within their cap. None without a cap."""
    if not (found.train_tokens and found.max_epochs):
        return None
    wanted = found.weights[name] * found.train_tokens / max(found.domain(name).tokens, 1)
    return min(wanted, found.max_epochs)


def _of_documents(
    shares: dict[str, float], found: Weights, file: PathLike, cut: int | None
) -> dict[str, float]:
    """The shares of documents that give these shares of tokens, if each document is cut at `cut` tokens."""
    domains = {name: found.domain(name) for name in shares}
    if unknown := [name for name, domain in domains.items() if not (domain.tokens and domain.documents)]:
        log.warning(
            "%s does not say how long the documents of %s are, so these stay shares of tokens. "
            "Pack the rows first.",
            file,
            some_of(unknown),
        )
        return shares
    if cut and (unmeasured := [name for name, domain in domains.items() if not domain.lengths]):
        log.warning(
            "%s has only the mean length of the documents of %s, so their shares are too low if only "
            "some are cut. Run `dsir mix` again with a new --out to count the lengths.",
            file,
            some_of(unmeasured),
        )
    rates = {}  # documents for each token of the run
    for name, domain in domains.items():
        length = mean_cut_length(domain.lengths, domain.tokens / domain.documents, cut or math.inf)
        rates[name] = shares[name] / length
    if cut:
        _warn_of_repetition(rates, found)
    total = sum(rates.values())
    return {name: rate / total for name, rate in rates.items()}


def _warn_of_repetition(rates: dict[str, float], found: Weights) -> None:
    """Warn of domains that pass the cap at these `rates` of documents for each token of the run."""
    if not (found.train_tokens and found.max_epochs):
        return
    repeated = []
    for name, rate in rates.items():
        epochs = rate * found.train_tokens / found.domain(name).documents
        if epochs > 1.01 * found.max_epochs:
            repeated.append(f"{name} {epochs:,.1f} times")
    if repeated:
        log.warning(
            "Cut documents have fewer tokens, so the run would see %s, above --max-epochs %g. "
            "Convert the data with --concat_tokens, and export it with --unit tokens.",
            some_of(repeated),
            found.max_epochs,
        )


def _entries(
    trainer: Trainer, name: str, share: float, places: list[str], fields: list[str], split: str | None
) -> Iterator[Entry]:
    if trainer.tokens_at is None:
        yield _text_entry(trainer, name, share, places, Glance(Reader(tuple(fields))))
        return
    if trainer.tokens_at.endswith(".bin"):
        places = [re.sub(r"\.(bin|idx)$", "", place) for place in places]
    splits = {place: _split_of(place, split) if trainer.has_splits else None for place in places}
    if len(splits) == 1:
        yield Entry(name, share, places[:1], split=splits[places[0]])
        return
    sizes = {}
    for place, subfolder in splits.items():
        folder = os.path.join(place, subfolder) if subfolder else place
        files = glob.glob(trainer.tokens_at.format(glob.escape(folder)), recursive=True)
        sizes[place] = sum(map(os.path.getsize, filter(os.path.isfile, files)))
        if not sizes[place]:
            raise DsirError(
                f"{name} has several paths, which share its weight by their size, but there is nothing at "
                f"{trainer.tokens_at.format(folder)}.\nRun this where the data is, or give one path."
            )
    total = sum(sizes.values())
    for k, (place, size) in enumerate(sizes.items()):
        yield Entry(f"{name}/{k}", share * size / total, [place], split=splits[place])


def _split_of(place: str, given: str | None) -> str | None:
    """The subfolder of an MDS folder that has the training shards, or None if the folder itself has them.

    That is the `given` one, where "." is the folder itself. Otherwise a folder on this machine is looked
    into, and any other is taken to have train/, unless it is itself named like a training split.
    """
    if given is not None:
        return None if given in ("", ".") else given
    folder = Path(place)
    if (folder / _TRAIN).is_dir():
        return _TRAIN
    if (folder / "index.json").is_file():
        return None
    found = sorted(index.parent.name for index in folder.glob("*/index.json"))
    if not found:
        return None if _is_training_split(folder.name) else _TRAIN
    training = list(filter(_is_training_split, found))
    if len(training) != 1:
        raise DsirError(
            f"{place} has no train/, but has {some_of(found)}. "
            "Name the one to train on with --split, or add it to the path."
        )
    return training[0]


def _is_training_split(name: str) -> bool:
    return re.fullmatch(r"train(ing)?([_-].*)?", name) is not None


def _text_entry(trainer: Trainer, name: str, share: float, places: list[str], glance: Glance) -> Entry:
    patterns, formats = [], set()
    for place in places:
        # What is not on this machine is known by its name alone.
        here = not is_url(place) and paths.matches_anything(place)
        files = paths.find([place], glance)[0] if here else [File(place, place, place, 0, 0)]
        if here and place.startswith(hub.PREFIX):
            patterns += [file.path for file in files]
        else:
            patterns += paths.patterns(files) if os.path.isdir(place) else [place]
        # The large corpora's .json.gz is JSON Lines; a plain .json file has been looked into.
        unseen = {file for file in files if file.compression or file.remote or not file.size}
        formats |= {"jsonl" if file.format == "json" and file in unseen else file.format for file in files}
    if len(formats) == 1 and formats <= set(trainer.formats):
        return Entry(name, share, patterns, formats.pop())
    log.warning(
        f"{name} is stored as {' and '.join(sorted(formats))}, which this config would misread. "
        "Write the domains with `dsir blend --by-domain`, and export the weights.json beside them."
    )
    return Entry(name, share, patterns)
