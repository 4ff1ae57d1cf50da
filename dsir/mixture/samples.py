"""What `dsir mix` has to work with: the domains' sizes and samples, and the targets'."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.features.ngrams import Features
from dsir.features.subwords import Tokenizer
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Source
from dsir.mixture.alike import alike_groups
from dsir.mixture.clusters import telling_words
from dsir.mixture.counts import DomainCounts, count_domains
from dsir.mixture.domains import WAYS, Domains
from dsir.mixture.options import Bounds, Limits, refuse_unknown
from dsir.mixture.weights import Domain
from dsir.proxies.windows import Text
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.simd.jit import Floats, Integers

FEWEST_BYTES = 2_000  # of distinct text, to learn a weight from
_MANY = 20  # domains; if most of these have a single row, the field is an id
_TARGET_BYTES = 32 << 20
# In a sample of under this many rows, but of at least this many pieces, each piece counts as a document.
_FEW_ROWS = 3
_MANY_PIECES = 16


@dataclass(frozen=True)
class Target:
    text: Text
    part: float  # of all targets, up to a factor


@dataclass(frozen=True)
class DomainSample:
    domains: dict[str, Domain]
    tokens: Floats
    limits: Limits
    tiny: list[str]
    trained: NDArray[np.bool_]  # neither tiny nor pinned to 0
    texts: list[Text]  # of those
    groups: Integers  # of those; domains that are alike have the same number
    losses: SkippedRecords

    @property
    def names(self) -> list[str]:
        return list(self.domains)

    @property
    def totals(self) -> JsonObject:
        totals = {
            unit: {"read": sum(getattr(its, unit) for its in self.domains.values())}
            for unit in ("documents", "tokens", "bytes")
        }
        totals["documents"]["skipped"] = self.losses.count
        return totals | self.losses.facts()


def sample_domains(
    domains: Domains,
    bounds: Bounds,
    tokenizer: Tokenizer | None,
    room: int,
    ledger: Ledger,
    executor: Executor,
) -> DomainSample:
    """Count the pool, and refuse it if it cannot be mixed as asked."""
    if domains.of_files:  # known before any row is read
        _refuse_one(domains.names)
        refuse_unknown("--pin", bounds.pins, domains.names)
    census = count_domains(domains, room, ledger, executor)
    _refuse_unfit(domains, census, bounds.pins)
    names, places = sorted(census.sizes), domains.places()
    samples = [census.sample(name) for name in names]
    words = telling_words(samples) if domains.clusters else [[]] * len(names)
    facts: dict[str, Domain] = {}
    tiny: dict[str, float] = {}  # the part of each that is distinct
    for name, sample, its_words in zip(names, samples, words, strict=True):
        size = census.sizes[name]
        rate = tokenizer.ratio(sample, Features()) if tokenizer and len(sample) else 1.0
        lengths = [pair for pair in census.lengths[name].tolist() if any(pair)]
        facts[name] = Domain(
            size.documents,
            round(size.tokens * rate),
            size.bytes,
            rate,
            places.get(name, []),
            its_words,
            lengths,
        )
        if len(sample.joined) < FEWEST_BYTES:
            tiny[name] = len(sample.joined) / max(size.bytes, 1)
    trained = np.array([name not in tiny and bounds.pins.get(name) != 0 for name in names])
    if trained.sum() < 2:
        small = f"under {FEWEST_BYTES:,} bytes of distinct text in {some_of(list(tiny))}"
        raise DsirError(
            f"Fewer than two domains are left to weigh, with {small if tiny else 'the rest pinned to 0'}.\n"
            "Add text or domains, or join small ones."
        )
    tokens = np.array([its.tokens for its in facts.values()], float)
    limits = bounds.limits(names, tokens, tiny)
    if not limits.apply(tokens)[trained].any():
        raise DsirError("The pins leave nothing for the domains that are large enough to weigh. Lower them.")
    texts = [_split(samples[k]) for k in np.flatnonzero(trained).tolist()]
    excerpts = [
        _excerpts(samples[k], census.sample_rows(names[k]), len(text.heldout))
        for k, text in zip(np.flatnonzero(trained).tolist(), texts, strict=True)
    ]
    return DomainSample(
        facts, tokens, limits, list(tiny), trained, texts, alike_groups(excerpts), census.losses
    )


def read_targets(sources: Sequence[Source], ledger: Ledger, executor: Executor) -> list[Target]:
    targets = []
    for source in sources:
        whole, room = Domains.named({"target": source}), _TARGET_BYTES // len(sources)
        census = count_domains(whole, room, ledger, executor, "Reading the target")
        if not (tokens := census.sizes["target"].tokens):
            raise source.no_text("target", census.losses)
        if len((sample := census.sample("target")).joined) < FEWEST_BYTES:
            raise DsirError(
                f"The target {source.name} has under {FEWEST_BYTES:,} bytes of distinct text. Add some."
            )
        targets.append(Target(_split(sample), source.share or tokens))
    return targets


def _split(sample: Batch) -> Text:
    return Text.split("\n".join(sample[piece] for piece in range(len(sample))))


def _excerpts(sample: Batch, rows: Integers, heldout: int) -> Batch:
    """Independent texts of a domain: one piece of each row in its sample, in the sample's order.

    `rows` tells the pieces' rows apart. Pieces within the first `heldout` characters are left out.
    """
    ends = np.cumsum([len(sample[piece]) + 1 for piece in range(len(sample))])
    pieces = np.flatnonzero(ends > heldout)
    firsts = np.unique(rows[pieces], return_index=True)[1]
    if len(firsts) < _FEW_ROWS and len(pieces) >= _MANY_PIECES:
        return sample.take(pieces)
    return sample.take(pieces[firsts])


def _refuse_unfit(domains: Domains, census: DomainCounts, pins: Mapping[str, float]) -> None:
    names, sizes = sorted(census.sizes), census.sizes.values()
    if domains.label and not names and census.losses.count:
        raise DsirError(
            f'No row of {domains.pool.name} has both text and the field "{domains.label}".\n'
            "Check --text-field and --domain-field."
        )
    if not any(size.tokens for size in sizes):
        raise domains.pool.no_text("pool", census.losses)
    _refuse_one(names)
    if domains.label and len(names) > _MANY and statistics.median(size.documents for size in sizes) == 1:
        raise domains.too_many(f"{len(names):,} domains, most of a single row", names)
    for name in names:
        # An empty cluster is not the user's mistake, unless it is pinned.
        if not census.sizes[name].tokens and pins.get(name, not domains.clusters):
            raise _empty(name, domains)


def _refuse_one(names: Sequence[str]) -> None:
    if len(names) == 1:
        raise DsirError(
            f"The pool has only one domain, {names[0]!r}, and a mixture needs at least two.\n{WAYS}"
        )


def _empty(name: str, domains: Domains) -> DsirError:
    files = [file.name for file in domains.pool.files if domains.of_files.get(file.real) == name]
    where = f" of {some_of(files)}" if files else ""
    field = domains.pool.reader.fields[0]
    return DsirError(
        f'The domain {name!r} is empty: there is no text in the field "{field}"{where}.\n'
        f"Check the path and --text-field, or leave it out with --pin {name}=0."
    )
