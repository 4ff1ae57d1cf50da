"""`dsir export`: weights in a trainer's own format and unit."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dsir.corpus import hub, paths
from dsir.corpus.files import File
from dsir.corpus.glance import Glance
from dsir.corpus.reader import Reader
from dsir.errors import DsirError, UsageError, plain_os_errors, some_of
from dsir.jobs.inputs import Named, PathLike, named_paths
from dsir.jobs.mixing.bounds import refuse_unknown
from dsir.mixture.exports import TRAINERS, Entry, Trainer
from dsir.mixture.weights import Weights, folder_names
from dsir.options import one_of
from dsir.stores.systems import is_url
from dsir.stores.url import place_of

log = logging.getLogger(__name__)


@plain_os_errors()
def export(
    weights: PathLike, *, to: str, path: Named | None = None, unit: str | None = None, quiet: bool = False
) -> str:
    """The piece of config that `dsir export` prints. The keywords are its options."""
    trainer = TRAINERS[one_of("--to", to, TRAINERS)]
    if unit not in (None, *trainer.units):
        raise UsageError(f"--unit must be {' or '.join(trainer.units)} for --to {to}, not {unit!r}.")
    found = Weights.load(place_of(weights))
    given = named_paths("--path", path, found.weights)
    refuse_unknown("--path", given, list(found.weights))
    shares = {name: share for name, share in found.weights.items() if share or trainer.keeps_zeros}
    if zeros := [name for name in found.weights if name not in shares]:
        log.info("Left out, with a weight of 0: %s.", some_of(zeros))
    if (unit or trainer.units[0]) == "documents":
        shares = _of_documents(shares, found, weights)
    folders, entries, guessed = folder_names(found.weights), list[Entry](), []
    for name, share in shares.items():
        its = given.get(name) or ([] if trainer.placeholder else found.domain(name).paths)
        if not its:
            # DoReMi knows a domain by its folder's name, which `dsir blend` may have made plainer.
            parted = any(folders[name] in Path(place).parts for place in found.domain(name).paths)
            folder = name if to == "doremi" and not parted and "/" not in name else folders[name]
            its = [(trainer.placeholder or "{}/*.jsonl*").format(folder)]
            guessed += its
        entries += _entries(trainer, name, share, its, found.fields)
    if len(entries) > trainer.most:
        raise DsirError(
            f"{to} takes {trainer.most:,} datasets at most, not {len(entries):,}. "
            "Write one with `dsir blend`."
        )
    if guessed and to != "doremi":
        log.info("Paths such as %s are placeholders; give yours with --path NAME=PATH.", guessed[0])
        if found.split_by in ("field", "clusters"):
            log.info("`dsir blend --by-domain` writes a folder for each domain.")
    return trainer.write(entries, found.fields)


def _of_documents(shares: dict[str, float], found: Weights, file: PathLike) -> dict[str, float]:
    if unknown := [
        name for name in shares if not (found.domain(name).tokens and found.domain(name).documents)
    ]:
        log.warning(
            "%s does not say how long the documents of %s are, so these stay shares of tokens. "
            "Pack the rows first.",
            file,
            some_of(unknown),
        )
        return shares
    rates = {
        name: share * found.domain(name).documents / found.domain(name).tokens
        for name, share in shares.items()
    }
    return {name: rate / sum(rates.values()) for name, rate in rates.items()}


def _entries(
    trainer: Trainer, name: str, share: float, places: list[str], fields: list[str]
) -> Iterator[Entry]:
    if trainer.tokens_at is None:
        yield _text_entry(trainer, name, share, places, Glance(Reader(tuple(fields))))
        return
    if trainer.tokens_at.endswith(".bin"):
        places = [re.sub(r"\.(bin|idx)$", "", place) for place in places]
    places = list(dict.fromkeys(places))
    if len(places) == 1:
        yield Entry(name, share, places)
        return
    sizes = []
    for place in places:
        files = glob.glob(trainer.tokens_at.format(glob.escape(place)), recursive=True)
        sizes.append(sum(map(os.path.getsize, filter(os.path.isfile, files))))
        if not sizes[-1]:
            raise DsirError(
                f"{name} has several paths, which share its weight by their size, but there is nothing at "
                f"{trainer.tokens_at.format(place)}.\nRun this where the data is, or give one path."
            )
    for k, (place, size) in enumerate(zip(places, sizes, strict=True)):
        yield Entry(f"{name}/{k}", share * size / sum(sizes), [place])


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
