"""What `dsir mix` has to work with: the domains' sizes and samples, and the targets' samples."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.features.ngrams import Features
from dsir.io.rows import SkippedRecords
from dsir.io.sources import Source
from dsir.mixture.alike import alike_groups
from dsir.mixture.clusters import distinctive_words
from dsir.mixture.constraints import MixConstraints, WeightLimits, refuse_unknown_domains
from dsir.mixture.counts import DomainCounts, count_domains
from dsir.mixture.domains import NAMING_ADVICE, Domains
from dsir.mixture.weights import DomainInfo, totals_of
from dsir.proxies.windows import SplitText
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.simd.jit import Floats, Integers
from dsir.tokens.tokenizer import Tokenizer

_MIN_BYTES = 2_000  # of distinct text, to learn a weight from
_MANY_DOMAINS = 20  # with more than this, and most of a single row, the domain field is an id
_TARGET_SAMPLE_BYTES = 32 << 20
_VALIDATION_CHARACTERS = 1 << 19
# In a sample of under this many rows, but of at least this many pieces, each piece counts as a document.
_FEW_ROWS = 3
_MANY_PIECES = 16


@dataclass(frozen=True)
class DomainSample:
    domains: dict[str, DomainInfo]
    tokens: Floats  # of each domain
    limits: WeightLimits
    too_small: list[str]  # the domains with too little text to learn a weight from
    trained: NDArray[np.bool_]  # which domains the proxies train on: neither too small nor pinned to 0
    texts: list[SplitText]  # of the trained domains
    groups: Integers  # of the trained domains; those that are alike have the same number
    skipped: SkippedRecords
    leaks: dict[str, int]  # by domain, the pieces of its sample that have a target's text
    kept_leaks: list[str]  # the domains that have too little else, so that those pieces stay

    @property
    def names(self) -> list[str]:
        return list(self.domains)

    @property
    def natural(self) -> Floats:
        """Each domain's share of the pool's tokens."""
        return normalized(self.tokens)

    def manifest_counts(self) -> JsonObject:
        counts = {unit: {"read": total} for unit, total in totals_of(self.domains).items()}
        counts["documents"]["skipped"] = self.skipped.count
        return counts | self.skipped.for_manifest()


@dataclass(frozen=True)
class MixTarget:
    text: SplitText
    share: float  # among the targets, up to a common factor

    @property
    def validation(self) -> str:
        """The text that a search may score its proxies on."""
        return self.text.training[:_VALIDATION_CHARACTERS]


def count_pool(
    domains: Domains, constraints: MixConstraints, max_bytes: int, ledger: Ledger, executor: Executor
) -> DomainCounts:
    """Count the pool and sample `max_bytes` of it. Fail if it has no domains to mix."""
    if domains.by_file:  # then the names are known before any row is read
        _refuse_single_domain(domains.names)
        refuse_unknown_domains("--pin", constraints.pins, domains.names)
    counts = count_domains(domains, max_bytes, ledger, executor)
    _refuse_unusable(domains, counts, constraints.pins)
    return counts


def sample_domains(
    domains: Domains,
    counts: DomainCounts,
    constraints: MixConstraints,
    tokenizer: Tokenizer | None,
    find_leaks: Callable[[Batch], NDArray[np.bool_]] | None,
) -> DomainSample:
    """Return the domains' sizes and their texts, less leaks. Fail if the `constraints` cannot be met."""
    names = sorted(counts.sizes)
    samples = {name: counts.sample(name) for name in names}
    infos = _describe(domains, counts, samples, tokenizer)
    too_small = {
        name: len(sample.joined) / max(infos[name].bytes, 1)
        for name, sample in samples.items()
        if len(sample.joined) < _MIN_BYTES
    }
    trained = np.array([name not in too_small and constraints.pins.get(name) != 0 for name in names])
    if trained.sum() < 2:
        small = f"under {_MIN_BYTES:,} bytes of distinct text in {some_of(list(too_small))}"
        reason = small if too_small else "the rest pinned to 0"
        raise DsirError(
            f"Fewer than two domains are left to weigh, with {reason}.\n"
            "Add text or domains, or join small ones."
        )
    tokens = np.array([info.tokens for info in infos.values()], float)
    limits = constraints.limits(names, tokens, too_small)
    if not limits.apply(tokens)[trained].any():
        raise DsirError("The pins leave nothing for the domains that are large enough to weigh. Lower them.")
    texts = []
    excerpts = []
    leaks = {}
    kept_leaks = []
    for name in compress(names, trained):
        pieces = samples[name]
        row_hashes = counts.sample_row_hashes(name)
        if find_leaks and (is_leak := find_leaks(pieces)).any():
            leaks[name] = int(is_leak.sum())
            if pieces.sizes[~is_leak].sum() < _MIN_BYTES:
                kept_leaks.append(name)
            else:
                pieces = pieces.take(~is_leak)
                row_hashes = row_hashes[~is_leak]
        texts.append(_split_text(pieces))
        excerpts.append(_excerpts(pieces, row_hashes, len(texts[-1].heldout)))
    groups = alike_groups(excerpts)
    return DomainSample(
        infos, tokens, limits, list(too_small), trained, texts, groups, counts.skipped, leaks, kept_leaks
    )


def sample_targets(sources: Sequence[Source], ledger: Ledger, executor: Executor) -> list[MixTarget]:
    """Sample each target in the way that a domain is sampled."""
    targets = []
    for source in sources:
        domains = Domains.of_sources({"target": source})
        max_bytes = _TARGET_SAMPLE_BYTES // len(sources)
        counts = count_domains(domains, max_bytes, ledger, executor, "Reading the target")
        tokens = counts.sizes["target"].tokens
        if not tokens:
            raise source.empty_error("target", counts.skipped)
        sample = counts.sample("target")
        if len(sample.joined) < _MIN_BYTES:
            raise DsirError(
                f"The target {source.name} has under {_MIN_BYTES:,} bytes of distinct text. Add some."
            )
        targets.append(MixTarget(_split_text(sample), source.share or tokens))
    return targets


def normalized(amounts: Floats) -> Floats:
    """Scale `amounts` to add up to 1."""
    shares: Floats = amounts / amounts.sum()
    return shares


def _describe(
    domains: Domains, counts: DomainCounts, samples: Mapping[str, Batch], tokenizer: Tokenizer | None
) -> dict[str, DomainInfo]:
    patterns = domains.patterns()
    words = distinctive_words(list(samples.values())) if domains.clusters else [[]] * len(samples)
    infos = {}
    for k, (name, sample) in enumerate(samples.items()):
        size = counts.sizes[name]
        ratio = tokenizer.ratio(sample, Features()) if tokenizer else 1.0
        tokens = round(size.tokens * ratio)
        lengths = [pair for pair in counts.lengths[name].tolist() if any(pair)]
        paths = patterns.get(name, [])
        infos[name] = DomainInfo(size.documents, tokens, size.bytes, ratio, paths, words[k], lengths)
    return infos


def _split_text(sample: Batch) -> SplitText:
    return SplitText.of("\n".join(sample[piece] for piece in range(len(sample))))


def _excerpts(sample: Batch, row_hashes: Integers, heldout: int) -> Batch:
    """Return independent texts of a domain: one piece of each row in its sample, in the sample's order.

    Pieces within the first `heldout` characters are left out.
    """
    ends = np.cumsum([len(sample[piece]) + 1 for piece in range(len(sample))])
    pieces = np.flatnonzero(ends > heldout)
    first_of_row = np.unique(row_hashes[pieces], return_index=True)[1]
    if len(first_of_row) < _FEW_ROWS and len(pieces) >= _MANY_PIECES:
        return sample.take(pieces)
    return sample.take(pieces[first_of_row])


def _refuse_unusable(domains: Domains, counts: DomainCounts, pins: Mapping[str, float]) -> None:
    names = sorted(counts.sizes)
    if domains.domain_field and not names and counts.skipped.count:
        raise DsirError(
            f'No row of {domains.pool.name} has both text and the field "{domains.domain_field}".\n'
            "Check --text-field and --domain-field."
        )
    if not any(size.tokens for size in counts.sizes.values()):
        raise domains.pool.empty_error("pool", counts.skipped)
    _refuse_single_domain(names)
    median_rows = statistics.median(size.documents for size in counts.sizes.values())
    if domains.domain_field and len(names) > _MANY_DOMAINS and median_rows == 1:
        raise domains.too_many_error(f"{len(names):,} domains, most of a single row", names)
    for name in names:
        # An empty cluster is not the user's mistake, unless it is pinned above 0.
        needs_text = pins[name] > 0 if name in pins else not domains.clusters
        if needs_text and not counts.sizes[name].tokens:
            files = [file.name for file in domains.pool.files if domains.by_file.get(file.real) == name]
            where = f" of {some_of(files)}" if files else ""
            field = domains.pool.reader.fields[0]
            raise DsirError(
                f'The domain {name!r} is empty: there is no text in the field "{field}"{where}.\n'
                f"Check the path and --text-field, or leave it out with --pin {name}=0."
            )


def _refuse_single_domain(names: Sequence[str]) -> None:
    if len(names) == 1:
        raise DsirError(
            f"The pool has only one domain, {names[0]!r}, and a mixture needs at least two.\n{NAMING_ADVICE}"
        )
