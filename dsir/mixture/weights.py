"""weights.json, the plainer files that may stand in for it, and its weights as shares of documents."""

import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dsir.errors import DsirError, some_of
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS_FILE = "weights.json"
CLUSTERS_FILE = "clusters.npz"
# Each bin of lengths ends at 1.19 times its start. Only the bin that a cut falls in is inexact, by under 5%.
_BINS_PER_DOUBLING = 4
LENGTH_BINS = 1 + 32 * _BINS_PER_DOUBLING
_EXAMPLE = 'Give the weights.json of `dsir mix`, or shares by name, such as {"web": 0.7, "code": 0.3}.'


@dataclass(frozen=True)
class DomainInfo:
    """What weights.json says of a domain. A hand-written file says nothing."""

    documents: int
    tokens: int  # of the weights' tokenizer, if they have one
    bytes: int
    token_ratio: float  # such tokens for each of dsir's own
    paths: list[str]  # patterns, if the domain has files of its own
    words: list[str]  # the distinctive ones, if the domain is a cluster
    lengths: list[list[int]]  # documents and dsir's own tokens, in bins by length

    def __post_init__(self) -> None:
        counts = (self.documents, self.tokens, self.bytes, self.token_ratio)
        if not (all(map(_is_amount, counts)) and self.token_ratio):
            raise TypeError("a count has the wrong type")
        if not (isinstance(self.paths, list) and all(isinstance(path, str) for path in self.paths)):
            raise TypeError("a path is no string")
        if not all(len(pair) == 2 and all(map(_is_amount, pair)) for pair in self.lengths):
            raise TypeError("the lengths are not pairs of counts")

    @classmethod
    def from_json(cls, stored: JsonObject) -> "DomainInfo":
        return cls(
            documents=stored.get("documents", 0),
            tokens=stored.get("tokens", 0),
            bytes=stored.get("bytes", 0),
            token_ratio=stored.get("rate", 1.0),
            paths=stored.get("paths", []),
            words=stored.get("words", []),
            lengths=stored.get("lengths", []),
        )

    def to_json(self) -> JsonObject:
        stored: JsonObject = {"documents": self.documents, "tokens": self.tokens, "bytes": self.bytes}
        stored |= {"rate": self.token_ratio, "paths": self.paths, "words": self.words}
        return stored | ({"lengths": self.lengths} if self.lengths else {})


@dataclass(frozen=True)
class WeightsFile:
    """The contents of weights.json."""

    weights: dict[str, float]  # shares of tokens
    natural: dict[str, float] = field(default_factory=dict)  # the domains' shares of the pool
    domains: dict[str, DomainInfo] = field(default_factory=dict)
    tokenizer: str | None = None
    text_field: str | list[str] = "text"
    split_by: str | None = None  # "top level", "paths", "field" or "clusters"
    domain_field: str | None = None
    # If repetition was capped: the length of the run that the weights are for, and the cap.
    train_tokens: int | None = None
    max_epochs: float | None = None
    has_examples: bool = False  # whether the index of a target's examples lies beside the file

    def __post_init__(self) -> None:
        names = (*self.text_fields, self.domain_field or "")
        if not (self.text_fields and all(isinstance(name, str) for name in (*names, self.tokenizer or ""))):
            raise TypeError("a field's name is no string")
        cap = (self.train_tokens, self.max_epochs)
        if cap != (None, None) and not all(_is_amount(number) and number for number in cap):
            raise TypeError("the cap is not two positive numbers")

    @classmethod
    def load(cls, path: AnyPath) -> "WeightsFile":
        """Read a weights.json, a DoReMi config, or shares by name. The shares are scaled to add up to 1."""
        stored = _read_object(path)
        # A domain may have any name, so a key is told from a domain by the type of its value.
        if not isinstance(stored.get("weights"), dict):
            if isinstance(stored.get("format_version"), int):
                raise DsirError(f"{path} holds no weights.\n{_EXAMPLE}")
            doremi = stored.get("train_domain_weights")
            return cls(_checked_shares(path, doremi if isinstance(doremi, dict) else stored))
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise DsirError(f"{path} was written by a later version of dsir. Upgrade to use it.")
        if stored.get("unit", "tokens") != "tokens":
            raise DsirError(
                f"{path} has shares of {stored['unit']!r}. Give shares of tokens, with that unit."
            )
        try:
            return cls(
                domains={
                    name: DomainInfo.from_json(info) for name, info in stored.get("domains", {}).items()
                },
                weights=_checked_shares(path, stored["weights"]),
                natural=stored.get("natural", {}),
                tokenizer=stored.get("tokenizer"),
                text_field=stored.get("text_field", "text"),
                split_by=stored.get("split_by"),
                domain_field=stored.get("domain_field"),
                train_tokens=stored.get("train_tokens"),
                max_epochs=stored.get("max_epochs"),
                has_examples=bool(stored.get("has_examples")),
            )
        except (AttributeError, TypeError) as error:
            raise DsirError(
                f'{path} is damaged. Keep only its "weights", or run `dsir mix` again.'
            ) from error

    def to_json(self) -> JsonObject:
        cap = {"train_tokens": self.train_tokens, "max_epochs": self.max_epochs} if self.max_epochs else {}
        examples = {"has_examples": True} if self.has_examples else {}
        return {
            "format_version": FORMAT_VERSION,
            "unit": "tokens",
            "weights": self.weights,
            "natural": self.natural,
            "domains": {name: domain.to_json() for name, domain in self.domains.items()},
            "tokenizer": self.tokenizer,
            "text_field": self.text_field,
            "split_by": self.split_by,
            "domain_field": self.domain_field,
            **cap,
            **examples,
        }

    def record(self) -> dict[str, list[float]]:
        """Return how a blend records these weights: each domain's share and token ratio."""
        return {name: [share, self.domain(name).token_ratio] for name, share in sorted(self.weights.items())}

    @property
    def text_fields(self) -> list[str]:
        return self.text_field if isinstance(self.text_field, list) else [self.text_field]

    def domain(self, name: str) -> DomainInfo:
        return self.domains.get(name) or DomainInfo.from_json({})

    def counted_by(self, tokenizer: str | None, ratios: Mapping[str, float]) -> "WeightsFile":
        """Return the same shares, taken to be of another `tokenizer`, with its tokens for each of dsir's."""
        domains = {name: replace(self.domain(name), token_ratio=ratio) for name, ratio in ratios.items()}
        return replace(self, tokenizer=tokenizer, domains=domains)

    def epochs(self, name: str) -> float | None:
        """Return how often the run that the weights are for sees a domain, or None if they have no cap."""
        if not (self.train_tokens and self.max_epochs):
            return None
        return min(self.weights[name] * self.train_tokens / max(self.domain(name).tokens, 1), self.max_epochs)

    def document_shares(self, shares: dict[str, float], cut: int | None, file: object) -> dict[str, float]:
        """Return the shares of documents that give these `shares` of tokens. Warnings name the `file`.

        The trainer cuts each document at `cut` tokens, if that is given.
        """
        domains = {name: self.domain(name) for name in shares}
        if unknown := [name for name, domain in domains.items() if not (domain.tokens and domain.documents)]:
            log.warning(
                f"{file} does not say how long the documents of {some_of(unknown)} are, so these stay shares "
                "of tokens. Pack the rows first."
            )
            return shares
        unmeasured = [name for name, domain in domains.items() if not domain.lengths]
        if cut and unmeasured:
            log.warning(
                f"{file} has only the mean length of the documents of {some_of(unmeasured)}, so their shares "
                "are too low if only some are cut. Run `dsir mix` again with a new --out to count "
                "the lengths."
            )
        rates = {}  # documents for each token of the run
        for name, domain in domains.items():
            length = mean_cut_length(domain.lengths, domain.tokens / domain.documents, cut or math.inf)
            rates[name] = shares[name] / length
        if cut and self.train_tokens and self.max_epochs:
            epochs = {name: rates[name] * self.train_tokens / domains[name].documents for name in rates}
            if over := [f"{name} {n:,.1f} times" for name, n in epochs.items() if n > 1.01 * self.max_epochs]:
                log.warning(
                    f"Cut documents have fewer tokens, so the run would see {some_of(over)}, above "
                    f"--max-epochs {self.max_epochs:g}. Convert the data with --concat_tokens, and export it "
                    "with --unit tokens."
                )
        total = sum(rates.values())
        return {name: rate / total for name, rate in rates.items()}


def totals_of(domains: Mapping[str, DomainInfo]) -> dict[str, int]:
    """Add up the domains' counts, under the names that a manifest gives them."""
    stored = [domain.to_json() for domain in domains.values()]
    return {unit: sum(domain[unit] for domain in stored) for unit in ("documents", "tokens", "bytes")}


def length_histograms(tokens: Integers, domains: Integers, domain_count: int) -> Integers:
    """Count documents by length. Document k has `tokens[k]` tokens and is of the domain `domains[k]`.

    Returns domains × LENGTH_BINS × 2: the number of documents in each bin, and the sum of their tokens.
    """
    bins = np.ceil(_BINS_PER_DOUBLING * np.log2(tokens + 1)).astype(np.int64)
    cells = domains * LENGTH_BINS + np.minimum(bins, LENGTH_BINS - 1)
    documents = np.bincount(cells, minlength=domain_count * LENGTH_BINS)
    sums = np.bincount(cells, tokens, domain_count * LENGTH_BINS).astype(np.int64)
    return np.stack([documents, sums], axis=1).reshape(domain_count, LENGTH_BINS, 2)


def mean_cut_length(bins: Sequence[Sequence[int]], mean: float, cut: float) -> float:
    """Return the mean of min(length, `cut`) over documents whose mean length is `mean`.

    `bins` are from `length_histograms`, and give only the shape of the distribution: they may count another
    tokenizer's tokens. Without any, all documents are taken to be equally long.
    """
    documents, tokens = np.array(bins, float).reshape(-1, 2).T
    if not (documents.any() and tokens.any()):
        return min(mean, cut)
    scaled = tokens * mean * documents.sum() / tokens.sum()
    return float(np.minimum(scaled, cut * documents).sum() / documents.sum())


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """Give each name a folder name that any file system and shell takes. They differ in more than case."""
    folders: dict[str, str] = {}
    taken: set[str] = set()
    plain = {name: re.sub(r"[^\w.-]+", "_", name)[:60].strip("_.-") or "domain" for name in names}
    for name in sorted(plain, key=lambda name: (plain[name] != name, name)):
        folders[name] = plain[name]
        number = 1
        while folders[name].casefold() in taken:
            number += 1
            folders[name] = f"{plain[name]}_{number}"
        taken.add(folders[name].casefold())
    return folders


def _read_object(path: AnyPath) -> JsonObject:
    try:
        stored = json.loads(path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise DsirError(
            f"{path} is not UTF-8. Convert it, as with `iconv -f ITS-ENCODING -t UTF-8`."
        ) from None
    except json.JSONDecodeError as error:
        raise DsirError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).\n{_EXAMPLE}") from None
    except (RecursionError, ValueError):
        stored = None
    if not isinstance(stored, dict):
        raise DsirError(f"{path} holds no weights.\n{_EXAMPLE}")
    return stored


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= sys.maxsize


def _checked_shares(path: AnyPath, given: JsonObject) -> dict[str, float]:
    for name, share in given.items():
        if not _is_amount(share):
            raise DsirError(
                f"{path}: the weight of {name!r} must be a number that is 0 or more, "
                f"not {json.dumps(share)[:40]}.\n{_EXAMPLE}"
            )
    total = math.fsum(given.values())
    if not total:
        raise DsirError(f"{path} has no weight above 0.\n{_EXAMPLE}")
    if math.isclose(total, 1):
        return {name: float(share) for name, share in given.items()}
    log.warning("The weights in %s add up to %g, and are scaled to add up to 1.", path, total)
    return {name: share / total for name, share in given.items()}
