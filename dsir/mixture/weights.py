"""weights.json, and the plainer files that may stand in for it.

A histogram of documents' lengths, from which their mean length can be told after a cut at any length.
"""

import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from dsir.errors import DsirError
from dsir.simd.jit import Integers
from dsir.stores.url import AnyPath

# Each bin ends at 1.19 times its start. Only the bin that a cut falls in is inexact, by under 5%.
_BINS_PER_DOUBLING = 4
BINS = 1 + 32 * _BINS_PER_DOUBLING


def histograms(tokens: Integers, owners: Integers, domains: int) -> Integers:
    """Count documents by length. Document k has `tokens[k]` tokens and is of the domain `owners[k]`.

    Returns domains × BINS × 2: the number of documents in each bin, and the sum of their tokens.
    """
    bins = np.ceil(_BINS_PER_DOUBLING * np.log2(tokens + 1)).astype(np.int64)
    cells = owners * BINS + np.minimum(bins, BINS - 1)
    documents = np.bincount(cells, minlength=domains * BINS)
    sums = np.bincount(cells, tokens, domains * BINS).astype(np.int64)
    return np.stack([documents, sums], axis=1).reshape(domains, BINS, 2)


def mean_cut_length(bins: Sequence[Sequence[int]], mean: float, cut: float) -> float:
    """The mean of min(length, `cut`) over documents whose mean length is `mean`.

    `bins` are pairs of documents and tokens, as in `histograms`, and give only the shape of the distribution:
    they may count another tokenizer's tokens. Without any, all documents are taken to be equally long.
    """
    documents, tokens = np.array(bins, float).reshape(-1, 2).T
    if not (documents.any() and tokens.any()):
        return min(mean, cut)
    scaled = tokens * mean * documents.sum() / tokens.sum()
    return float(np.minimum(scaled, cut * documents).sum() / documents.sum())


log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS, CLUSTERS = "weights.json", "clusters.npz"
_EXAMPLE = 'Give the weights.json of `dsir mix`, or shares by name, such as {"web": 0.7, "code": 0.3}.'


@dataclass(frozen=True)
class Domain:
    """What is known of a domain; of one in a hand-written file, nothing."""

    documents: int = 0
    tokens: int = 0  # in the unit of the weights
    bytes: int = 0
    rate: float = 1.0  # such tokens for each of ours
    paths: list[str] = field(default_factory=list)  # patterns, if it has files of its own
    words: list[str] = field(default_factory=list)  # if it is a cluster
    lengths: list[list[int]] = field(default_factory=list)  # documents and our tokens, in bins by length

    def __post_init__(self) -> None:
        numbers = all(map(_is_amount, (self.documents, self.tokens, self.bytes, self.rate))) and self.rate
        if not (numbers and isinstance(self.paths, list) and all(isinstance(p, str) for p in self.paths)):
            raise TypeError("a count or a path has the wrong type")
        if not all(len(pair) == 2 and all(map(_is_amount, pair)) for pair in self.lengths):
            raise TypeError("the lengths are not pairs of counts")


@dataclass(frozen=True)
class Weights:
    weights: dict[str, float]
    natural: dict[str, float] = field(default_factory=dict)
    domains: dict[str, Domain] = field(default_factory=dict)
    tokenizer: str | None = None
    text_field: str | list[str] = "text"
    split_by: str | None = None  # "top level", "paths", "field" or "clusters"
    domain_field: str | None = None
    # If repetition was capped: the length of the run that the weights are for, and the cap.
    train_tokens: int | None = None
    max_epochs: float | None = None

    def __post_init__(self) -> None:
        if not (
            self.fields and all(isinstance(name, str) for name in (*self.fields, self.domain_field or ""))
        ):
            raise TypeError("a field's name is no string")
        cap = (self.train_tokens, self.max_epochs)
        if cap != (None, None) and not all(_is_amount(number) and number for number in cap):
            raise TypeError("the cap is not two positive numbers")

    @property
    def fields(self) -> list[str]:
        return self.text_field if isinstance(self.text_field, list) else [self.text_field]

    def stored(self) -> dict[str, Any]:
        """The contents of weights.json. A cap that was not set and lengths that are not known have no key."""
        stored: dict[str, Any] = {"format_version": FORMAT_VERSION, "unit": "tokens", **asdict(self)}
        if self.max_epochs is None:
            del stored["train_tokens"]
            del stored["max_epochs"]
        for domain in stored["domains"].values():
            if not domain["lengths"]:
                del domain["lengths"]
        return stored

    def domain(self, name: str) -> Domain:
        return self.domains.get(name, Domain())

    @classmethod
    def load(cls, path: AnyPath) -> "Weights":
        """The shares are scaled to add up to 1."""
        try:
            stored = json.loads(path.read_bytes().decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise DsirError(
                f"{path} is not UTF-8. Convert it, as with `iconv -f ITS-ENCODING -t UTF-8`."
            ) from None
        except json.JSONDecodeError as error:
            raise DsirError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}).\n{_EXAMPLE}"
            ) from None
        except (RecursionError, ValueError):
            stored = None
        if not isinstance(stored, dict):
            raise DsirError(f"{path} holds no weights.\n{_EXAMPLE}")
        # A domain may have any name, so a key is told from one by the type of its value.
        if not isinstance(stored.get("weights"), dict):
            if isinstance(stored.get("format_version"), int):
                raise DsirError(f"{path} holds no weights.\n{_EXAMPLE}")
            doremi = stored.get("train_domain_weights")
            return cls(_shares(path, doremi if isinstance(doremi, dict) else stored))
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise DsirError(f"{path} was written by a later version of dsir. Upgrade to use it.")
        if stored.get("unit", "tokens") != "tokens":
            raise DsirError(
                f"{path} has shares of {stored['unit']!r}. Give shares of tokens, with that unit."
            )
        try:
            domains = {name: Domain(**_known(Domain, its)) for name, its in stored.get("domains", {}).items()}
            shares = _shares(path, stored["weights"])
            return replace(cls(**_known(cls, stored)), weights=shares, domains=domains)
        except (AttributeError, TypeError) as error:
            raise DsirError(
                f'{path} is damaged. Keep only its "weights", or run `dsir mix` again.'
            ) from error


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """A name for each domain that any file system and shell takes, and that differs in more than case."""
    found: dict[str, str] = {}
    taken: set[str] = set()
    plain = {name: re.sub(r"[^\w.-]+", "_", name)[:60].strip("_.-") or "domain" for name in names}
    for name in sorted(plain, key=lambda name: (plain[name] != name, name)):
        found[name], number = plain[name], 1
        while found[name].casefold() in taken:
            number += 1
            found[name] = f"{plain[name]}_{number}"
        taken.add(found[name].casefold())
    return found


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name in {its.name for its in fields(kind)}}


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= sys.maxsize


def _shares(path: AnyPath, given: dict[str, Any]) -> dict[str, float]:
    for name, share in given.items():
        if not _is_amount(share):
            problem = (
                f"the weight of {name!r} must be a number that is 0 or more, not {json.dumps(share)[:40]}"
            )
            raise DsirError(f"{path}: {problem}.\n{_EXAMPLE}")
    if not (total := math.fsum(given.values())):
        raise DsirError(f"{path} has no weight above 0.\n{_EXAMPLE}")
    if math.isclose(total, 1):
        return {name: float(share) for name, share in given.items()}
    log.warning("The weights in %s add up to %g, and are scaled to add up to 1.", path, total)
    return {name: share / total for name, share in given.items()}
