"""From the domains' sizes and samples to their weights and the report on them.

The mixture whose n-gram distribution is closest to a target's.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, some_of
from dsir.features.ngrams import Features
from dsir.features.subwords import BytePairs, Vocabulary
from dsir.mixture.options import Bounds, Method, refuse_unknown
from dsir.mixture.samples import DomainSample, Target
from dsir.mixture.trials import Trials
from dsir.proxies.training import Proxy, Shape
from dsir.proxies.windows import FOLDS, Windows
from dsir.reporting import mixture
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import JsonObject, Ledger
from dsir.simd.jit import Floats

FEATURES = Features(buckets=1 << 16)
_SMOOTHING = 0.01
_MOST_STEPS, _SETTLED = 1000, 1e-6


def distribution(text: str) -> Floats:
    counts = FEATURES.zeros()
    FEATURES.count(Batch.of([text]), counts)
    shares: Floats = counts / max(counts.sum(), 1)
    return shares


def closest(target: Floats, domains: Sequence[Floats], within: Callable[[Floats], Floats]) -> Floats:
    """The path to the weights w that minimise KL(target ‖ Σ w_i domain_i), by expectation-maximisation.

    The problem is convex, and `within`, the nearest mixture that is allowed, is an exact maximisation step.
    """
    wanted, seen = target[target > 0], target > 0
    # A domain's sample lacks n-grams that the domain has.
    chances = (1 - _SMOOTHING) * np.array([domain[seen] for domain in domains]) + _SMOOTHING / len(target)
    path = [within(np.ones(len(domains)))]
    while len(path) < _MOST_STEPS:
        # Unlike a matrix product, einsum rounds alike however many threads there are.
        mixed = np.einsum("d,db->b", path[-1], chances)
        path.append(within(path[-1] * np.einsum("db,b->d", chances, wanted / mixed)))
        if np.abs(path[-1] - path[-2]).max() < _SETTLED:
            break
    return np.array(path)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    method: Method
    bounds: Bounds
    stock: DomainSample
    targets: Sequence[Target]
    keep_found: bool  # even if a usual mixture beats it

    def trials(
        self,
        tokenizer: Vocabulary | None,
        new_proxy: Callable[[Shape, int, int], Proxy],
        ledger: Ledger,
        executor: Executor,
    ) -> Trials:
        texts, shape = self.stock.texts, self.method.shape
        vocabulary = tokenizer or BytePairs([text.training for text in texts])
        training = Windows.of([text.training for text in texts], vocabulary, shape.context)
        judged = texts + [target.text for target in self.targets]
        heldout = Windows.of([text.heldout for text in judged], vocabulary, shape.context)
        shape = shape.fitted(training.counts - training.counts // FOLDS, self.method.steps)
        if shape.steps < (self.method.steps or 0):
            log.warning("--steps is lowered to %d, since most domains have no text for more.", shape.steps)
        documents = np.array([its.documents for its in self.stock.domains.values()])[self.stock.trained]
        entropies = np.array([text.byte_entropy for text in texts])
        return Trials(
            self.method,
            shape,
            vocabulary.size,
            training,
            heldout,
            documents,
            self.stock.groups,
            entropies,
            new_proxy,
            ledger,
            executor,
        )

    def report(self, trials: Trials, others: Mapping[str, Mapping[str, float]]) -> JsonObject:
        """Find weights, check them against the usual mixtures and the `others`, and choose which to write."""
        names, trained, limits = self.stock.names, self.stock.trained, self.stock.limits
        compared = dict(self._compared(file, shares) for file, shares in others.items())
        natural, parts = (
            _scaled(self.stock.tokens),
            np.array([target.part for target in self.targets], float),
        )
        if self.targets:
            wanted = np.average([distribution(target.text.training) for target in self.targets], 0, parts)
            path = closest(wanted, self._distributions(), limits[trained].apply)
            rounds, found = [path[None]], path[-1:]
        else:
            rounds = trials.find(_scaled(natural[trained]), limits[trained])
            found = rounds[-1].mean(axis=1)
        repeats = np.zeros((len(found), len(names)))
        repeats[:, trained] = found
        usual = {
            "found": repeats.mean(axis=0),
            "natural": natural,
            "square-root": np.sqrt(natural),
            "uniform": natural > 0,
        }
        mixtures = {name: limits.apply(_scaled(shares)) for name, shares in usual.items()} | compared
        losses = trials.check({name: shares[trained] for name, shares in mixtures.items()})
        learners = [name for name, its in zip(names, trained, strict=True) if its]
        start = _scaled(natural[trained] if self.method.method == "cvar" else np.ones(len(learners)))
        unlearned = self._unlearned(learners, losses, trials.byte_entropies)
        check = mixture.check(names, learners, mixtures, losses, parts, unlearned)
        # Of the usual mixtures, only the natural one is sure to keep CVaR's limit on each weight.
        allowed = ["natural"] if self.method.method == "cvar" else list(usual)
        written = "found" if self.keep_found else mixture.to_write(check, allowed)
        facts = {
            "method": self.method.method,
            "written": written,
            "domains": self._rows(mixtures[written], np.array(list(map(limits.apply, repeats)))),
            "alike": self._alike(learners),
            "unlearned": unlearned,
            "train_tokens": self.bounds.train_tokens,
            "max_epochs": self.bounds.max_epochs,
            "proxy": {
                "name": self.method.proxy,
                "vocabulary": trials.vocabulary,
                "repeats": self.method.repeats,
                "steps": trials.shape.steps,
                "tokens": trials.shape.tokens,
            },
        }
        return mixture.report(
            facts,
            mixture.paths(learners, rounds),
            check,
            bool(self.targets) or mixture.has_signal(found, start),
        )

    def _distributions(self) -> list[Floats]:
        """The n-gram distribution of each trained domain. Domains that are alike have the mean of theirs."""
        groups = self.stock.groups.tolist()
        sums: dict[int, Floats] = {}
        for group, text in zip(groups, self.stock.texts, strict=True):
            sums[group] = sums.get(group, 0) + distribution(text.training)
        for group, total in sums.items():
            total /= groups.count(group)
        return [sums[group] for group in groups]

    def _alike(self, trained: Sequence[str]) -> list[list[str]]:
        """The names in each group of two or more domains."""
        members: dict[int, list[str]] = {}
        for group, name in zip(self.stock.groups.tolist(), trained, strict=True):
            members.setdefault(group, []).append(name)
        return [names for names in members.values() if len(names) > 1]

    def _unlearned(
        self, trained: Sequence[str], losses: Mapping[str, Floats], entropies: Floats
    ) -> list[str]:
        """The domains, such as random characters, where no checked mixture beat the entropy of their bytes.

        More weight lowers even their loss, so they would make a mixture win by spending on noise. There are
        none for group DRO, whose aim is the highest loss of any kind, or if nothing at all was learned.
        """
        best = np.min([repeats.mean(axis=0) for repeats in losses.values()], axis=0)
        unlearned = best[: len(trained)] >= entropies
        if self.method.method == "group-dro" or unlearned.all():
            return []
        return [trained[k] for k in np.flatnonzero(unlearned).tolist()]

    def _rows(self, weights: Floats, repeats: Floats) -> list[JsonObject]:
        whole, rows = self.stock.tokens.sum(), []
        for k, (name, its) in enumerate(self.stock.domains.items()):
            weight = float(weights[k])
            row = {"name": name, "natural": float(its.tokens / whole), "weight": weight}
            row["repeats"] = repeats[:, k].tolist()
            row["epochs"] = float(weight * (self.bounds.train_tokens or whole) / max(its.tokens, 1))
            row["held"] = self._held(name, weight >= self.stock.limits.caps[k])
            rows.append(
                row
                | {
                    key: value
                    for key, value in asdict(its).items()
                    if key not in ("paths", "rate", "lengths")
                }
            )
        return rows

    def _held(self, name: str, at_cap: bool) -> str | None:
        """Why a domain's weight is not simply what was found."""
        if name in self.bounds.pins:
            return "pinned"
        if name in self.stock.tiny:
            return "too small"
        return "capped" if at_cap else None

    def _compared(self, file: str, shares: Mapping[str, float]) -> tuple[str, Floats]:
        """The user's mixture as far as it can be trained on, and what to call that."""
        names, trained = self.stock.names, self.stock.trained
        refuse_unknown(file, (name for name, share in shares.items() if share), names)
        weights = np.array([shares.get(name, 0.0) for name in names])
        if not weights[trained].any():
            raise DsirError(
                f"{file} has weight only on domains that are too small or pinned to 0. Leave it out."
            )
        if lost := [names[k] for k in np.flatnonzero(weights * ~trained).tolist()]:
            return f"--compare {file}, without {some_of(lost)}", _scaled(weights * trained)
        return f"--compare {file}", weights


def _scaled(shares: Floats) -> Floats:
    scaled: Floats = shares / shares.sum()
    return scaled
