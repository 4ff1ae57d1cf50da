"""The check: fresh proxies are trained on the found weights and on others, to choose what to write."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from dsir.errors import DsirError, some_of
from dsir.mixture.constraints import MixConstraints, refuse_unknown_domains
from dsir.mixture.samples import DomainSample, normalized
from dsir.mixture.search import CHECKING, FoundWeights, MixMethod, WeightSearch
from dsir.proxies.training import ProxySpec
from dsir.reporting.mixture import build_report, check_rows, mixture_to_write, trajectory_rows
from dsir.runtime.ledger import JsonObject
from dsir.simd.jit import Floats, Integers


def compared_mixtures(sample: DomainSample, files: Mapping[str, Mapping[str, float]]) -> dict[str, Floats]:
    """Return the mixtures of the --compare `files`, as far as they can be trained on, by their labels."""
    mixtures = {}
    for file, shares in files.items():
        refuse_unknown_domains(file, (name for name, share in shares.items() if share), sample.names)
        weights = np.array([shares.get(name, 0.0) for name in sample.names])
        if not weights[sample.trained].any():
            raise DsirError(
                f"{file} has weight only on domains that are too small or pinned to 0. Leave it out."
            )
        if untrained := list(compress(sample.names, (weights > 0) & ~sample.trained)):
            weights[~sample.trained] = 0
            mixtures[f"--compare {file}, without {some_of(untrained)}"] = normalized(weights)
        else:
            mixtures[f"--compare {file}"] = weights
    return mixtures


def check_weights(
    search: WeightSearch,
    method: MixMethod,
    weights: FoundWeights,
    compared: Mapping[str, Floats],
    constraints: MixConstraints,
    keep_found: bool,
) -> JsonObject:
    """Check the weights against the usual mixtures and the `compared` ones, and return the report.

    The report's weights are those of a usual mixture that beat the found ones, unless `keep_found`.
    """
    sample = search.sample
    by_repeat = np.zeros((len(weights.by_repeat), len(sample.names)))
    by_repeat[:, sample.trained] = weights.by_repeat
    usual = {
        "found": by_repeat.mean(axis=0),
        "natural": sample.natural,
        "square-root": np.sqrt(sample.natural),
        "uniform": sample.natural > 0,
    }
    mixtures = {name: sample.limits.apply(normalized(shares)) for name, shares in usual.items()}
    mixtures.update(compared)
    losses, spec = _heldout_losses(search, mixtures)
    trained = list(compress(sample.names, sample.trained))
    unlearned = [] if method.counts_unlearned else _unlearned(trained, losses, search.data.byte_entropies)
    check = check_rows(sample.names, trained, mixtures, losses, search.target_shares, unlearned)
    written = "found" if keep_found else mixture_to_write(check, method.fallbacks)
    summary = {
        "method": method.name,
        "written": written,
        "domains": _domain_rows(sample, constraints, mixtures[written], by_repeat),
        "alike": _alike_names(trained, sample.groups),
        "unlearned": unlearned,
        "train_tokens": constraints.train_tokens,
        "max_epochs": constraints.max_epochs,
        "leaks": sample.leaks,
        "kept_leaks": sample.kept_leaks,
        "proxy": search.proxy.for_report(spec, search.data.vocabulary_size),
    }
    return build_report(summary, trajectory_rows(trained, weights.rounds), check, weights.has_signal)


def _heldout_losses(
    search: WeightSearch, mixtures: Mapping[str, Floats]
) -> tuple[dict[str, Floats], ProxySpec]:
    """Return each mixture's held-out losses, as repeats × texts × blocks, and the size of the runs.

    Each of some domains that are alike has the mean of their losses, since none is truly the hardest.
    """
    data = search.data
    trained = [mixture[search.sample.trained] for mixture in mixtures.values()]
    losses, spec = search.train_on(trained, data.training, data.heldout, CHECKING, "Checking them")
    for group in np.flatnonzero(np.bincount(data.groups) > 1):
        members = np.flatnonzero(data.groups == group)  # the targets come after the domains
        losses[:, :, members] = losses[:, :, members].mean(axis=2, keepdims=True)
    return dict(zip(mixtures, losses, strict=True)), spec


def _unlearned(trained: Sequence[str], losses: Mapping[str, Floats], entropies: Floats) -> list[str]:
    """Name the domains, such as random characters, where no mixture beat the entropy of their bytes.

    More weight lowers even their loss, so they would make a mixture win by spending on noise. If nothing at
    all was learned, no domain is named.
    """
    best = np.min([by_repeat.mean(axis=(0, 2)) for by_repeat in losses.values()], axis=0)
    unlearned = best[: len(trained)] >= entropies
    return [] if unlearned.all() else list(compress(trained, unlearned))


def _alike_names(trained: Sequence[str], groups: Integers) -> list[list[str]]:
    """Return the names in each group of two or more domains."""
    return [list(compress(trained, groups == group)) for group in np.flatnonzero(np.bincount(groups) > 1)]


def _domain_rows(
    sample: DomainSample, constraints: MixConstraints, weights: Floats, by_repeat: Floats
) -> list[JsonObject]:
    repeats = np.array([sample.limits.apply(repeat) for repeat in by_repeat])
    pool_tokens = sample.tokens.sum()
    rows = []
    for k, (name, domain) in enumerate(sample.domains.items()):
        held = None  # why the weight is not simply what was found
        if name in constraints.pins:
            held = "pinned"
        elif name in sample.too_small:
            held = "too small"
        elif weights[k] >= sample.limits.caps[k]:
            held = "capped"
        row = {
            "name": name,
            "natural": float(domain.tokens / pool_tokens),
            "weight": float(weights[k]),
            "repeats": repeats[:, k].tolist(),
            "epochs": float(weights[k] * (constraints.train_tokens or pool_tokens) / max(domain.tokens, 1)),
            "held": held,
            "documents": domain.documents,
            "tokens": domain.tokens,
            "bytes": domain.bytes,
            "words": domain.words,
        }
        rows.append(row)
    return rows
