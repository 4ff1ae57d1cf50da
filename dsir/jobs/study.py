"""From a pool's domains to their weights and the report on them."""

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Floats
from dsir.corpus.paths import some_of
from dsir.errors import DsirError
from dsir.features.ngrams import Features
from dsir.jobs.bounds import Bounds, refuse_unknown
from dsir.jobs.domains import WAYS, Domains
from dsir.jobs.inputs import Source
from dsir.jobs.method import Method
from dsir.jobs.passes.census import take_census
from dsir.jobs.tokenizer import Tokenizer
from dsir.jobs.trials import Trials
from dsir.mixture.bpe import BytePairs, Vocabulary
from dsir.mixture.closest import closest, distribution
from dsir.mixture.clusters import telling_words
from dsir.mixture.proxy import Proxy, Shape
from dsir.mixture.weights import Domain
from dsir.mixture.windows import FOLDS, Text, Windows
from dsir.reporting import mixture
from dsir.runtime.executor import Executor
from dsir.runtime.ledger import Facts, Ledger

log = logging.getLogger(__name__)

FEWEST_BYTES = 2_000  # of distinct text, to learn a weight from
_MANY = 20  # domains; if most of these have a single row, the field is an id
_TARGET_BYTES = 32 << 20


class Study:
    def __init__(
        self,
        method: Method,
        domains: Domains,
        bounds: Bounds,
        tokenizer: Tokenizer | None,
        ledger: Ledger,
        executor: Executor,
    ) -> None:
        """Count the pool, and refuse it if it cannot be mixed as asked."""
        self._method, self._bounds, self._tokenizer = method, bounds, tokenizer
        self._ledger, self._executor = ledger, executor
        if domains.of_files:  # known before any row is read
            _refuse_one(domains.names)
            refuse_unknown("--pin", bounds.pins, domains.names)
        census = take_census(domains, method.sample_bytes, ledger, executor)
        self._names = names = sorted(census.sizes)
        sizes, samples = [census.sizes[name] for name in names], [census.sample(name) for name in names]
        if not any(size.tokens for size in sizes):
            if domains.labels and not names and census.skipped:
                raise DsirError(
                    f'No row of {domains.pool.name} has both text and the field "{domains.labels.field}".\n'
                    "Check --text-field and --domain-field."
                )
            raise domains.pool.no_text("pool", census.skipped)
        _refuse_one(names)
        if domains.labels and len(names) > _MANY and statistics.median(s.documents for s in sizes) == 1:
            raise domains.too_many(f"{len(names):,} domains, most of a single row", names)
        for name in names:
            if not census.sizes[name].tokens and bounds.pins.get(name, not domains.clusters):
                raise _empty(name, domains)
        places, words = domains.places(), telling_words(samples) if domains.clusters else [[]] * len(names)
        rates = [
            tokenizer.ratio(sample, Features()) if tokenizer and len(sample) else 1.0 for sample in samples
        ]
        self.facts = {
            name: Domain(
                size.documents, round(size.tokens * rate), size.bytes, rate, places.get(name, []), its
            )
            for name, size, rate, its in zip(names, sizes, rates, words, strict=True)
        }
        self.totals: Facts = {
            unit: {"read": sum(getattr(its, unit) for its in self.facts.values())}
            for unit in ("documents", "tokens", "bytes")
        }
        self.totals["documents"]["skipped"] = census.skipped
        self._tokens = np.array([its.tokens for its in self.facts.values()], float)
        self._tiny = {  # and the part of each that is distinct
            name: len(sample.joined) / max(size.bytes, 1)
            for name, size, sample in zip(names, sizes, samples, strict=True)
            if len(sample.joined) < FEWEST_BYTES
        }
        self._trained = np.array([name not in self._tiny and bounds.pins.get(name) != 0 for name in names])
        if self._trained.sum() < 2:
            why = (
                f"under {FEWEST_BYTES:,} bytes of distinct text in {some_of(list(self._tiny))}"
                if self._tiny
                else "the rest pinned to 0"
            )
            raise DsirError(
                f"Fewer than two domains are left to weigh, with {why}.\n"
                "Add text or domains, or join small ones."
            )
        self._limits = bounds.limits(names, self._tokens, self._tiny)
        if not self._limits.apply(self._tokens)[self._trained].any():
            raise DsirError(
                "The pins leave nothing for the domains that are large enough to weigh. Lower them."
            )
        self._texts = [
            _split(sample) for sample, trained in zip(samples, self._trained, strict=True) if trained
        ]

    def report(
        self,
        targets: Sequence[Source],
        others: Mapping[str, Mapping[str, float]],
        new_proxy: Callable[[Shape, int, int], Proxy],
        trainers: Executor,
    ) -> Facts:
        """Find the weights, and check them against the usual mixtures and the `others`."""
        names, trained, limits = self._names, self._trained, self._limits
        compared = dict(self._compared(file, shares) for file, shares in others.items())
        wanted, parts = self._read_targets(targets)
        trials, natural = self._trials(wanted, new_proxy, trainers), self._tokens / self._tokens.sum()
        if wanted:
            target = np.average([distribution(text.training) for text in wanted], axis=0, weights=parts)
            rounds = [
                closest(target, [distribution(text.training) for text in self._texts], limits[trained].apply)[
                    None
                ]
            ]
            found = rounds[0][:, -1]
        else:
            rounds = trials.find(_scaled(natural[trained]), limits[trained])
            found = rounds[-1].mean(axis=1)
        each = np.zeros((len(found), len(names)))
        each[:, trained] = found
        usual = {
            "found": each.mean(axis=0),
            "natural": natural,
            "square-root": np.sqrt(natural),
            "uniform": natural > 0,
        }
        mixtures = {name: limits.apply(_scaled(shares)) for name, shares in usual.items()} | compared
        losses = trials.check({name: _scaled(shares[trained]) for name, shares in mixtures.items()})
        run = self._bounds.train_tokens or self._tokens.sum()
        repeats = np.array([limits.apply(weights) for weights in each])
        rows = [
            {"name": name, "natural": natural[k], "weight": weight, "repeats": repeats[:, k].tolist()}
            | {"epochs": weight * run / max(self._tokens[k], 1), "held": self._held(k, weight)}
            | {key: value for key, value in asdict(self.facts[name]).items() if key not in ("paths", "rate")}
            for k, (name, weight) in enumerate(zip(names, mixtures["found"].tolist(), strict=True))
        ]
        learners = [name for name, its in zip(names, trained, strict=True) if its]
        start = _scaled(natural[trained] if self._method.method == "cvar" else np.ones(len(learners)))
        facts: Facts = {"method": self._method.method, "domains": rows}
        facts |= {"train_tokens": self._bounds.train_tokens, "max_epochs": self._bounds.max_epochs}
        facts["proxy"] = {
            "name": self._method.proxy,
            "vocabulary": trials.vocabulary,
            "repeats": self._method.repeats,
        }
        facts["proxy"] |= {"steps": trials.shape.steps, "tokens": trials.shape.tokens}
        return mixture.report(
            facts,
            mixture.paths(learners, rounds),
            mixture.check(names, learners, mixtures, losses, parts),
            bool(wanted) or mixture.has_signal(found, start),
        )

    def _held(self, k: int, weight: float) -> str | None:
        """Why a domain's weight is not simply what was found."""
        if self._names[k] in self._bounds.pins:
            return "pinned"
        if self._names[k] in self._tiny:
            return "too small"
        return "capped" if weight >= self._limits.caps[k] else None

    def _compared(self, file: str, shares: Mapping[str, float]) -> tuple[str, Floats]:
        """The user's mixture as far as it can be trained on, and what to call that."""
        refuse_unknown(file, (name for name, share in shares.items() if share), self._names)
        weights = np.array([shares.get(name, 0.0) for name in self._names])
        if not weights[self._trained].any():
            raise DsirError(
                f"{file} has weight only on domains that are too small or pinned to 0. Leave it out."
            )
        if lost := [self._names[k] for k in np.flatnonzero(weights * ~self._trained).tolist()]:
            return f"--compare {file}, without {some_of(lost)}", _scaled(weights * self._trained)
        return f"--compare {file}", weights

    def _read_targets(self, targets: Sequence[Source]) -> tuple[list[Text], Floats]:
        """The targets' text, and each one's part of the whole."""
        texts, parts = [], []
        for source in targets:
            whole = Domains.named({"target": source})
            census = take_census(
                whole, _TARGET_BYTES // len(targets), self._ledger, self._executor, "Reading the target"
            )
            if not census.sizes["target"].tokens:
                raise source.no_text("target", census.skipped)
            if len((sample := census.sample("target")).joined) < FEWEST_BYTES:
                raise DsirError(
                    f"The target {source.name} has under {FEWEST_BYTES:,} bytes of distinct text. Add some."
                )
            texts.append(_split(sample))
            parts.append(source.share or census.sizes["target"].tokens)
        return texts, np.array(parts, float)

    def _trials(
        self, targets: list[Text], new_proxy: Callable[[Shape, int, int], Proxy], trainers: Executor
    ) -> Trials:
        texts, shape = self._texts, self._method.shape
        vocabulary: Vocabulary = self._tokenizer or BytePairs([text.training for text in texts])
        training = Windows.of([text.training for text in texts], vocabulary, shape.context)
        heldout = Windows.of([text.heldout for text in texts + targets], vocabulary, shape.context)
        documents = np.array([its.documents for its in self.facts.values()])[self._trained]
        shape = shape.fitted(training.counts - training.counts // FOLDS, self._method.steps)
        if shape.steps < (self._method.steps or 0):
            log.warning("--steps is lowered to %d, since most domains have no text for more.", shape.steps)
        return Trials(
            self._method,
            shape,
            vocabulary.size,
            training,
            heldout,
            documents,
            np.array([text.byte_entropy for text in texts]),
            new_proxy,
            self._ledger,
            trainers,
        )


def _split(sample: Batch) -> Text:
    return Text.split("\n".join(sample[piece] for piece in range(len(sample))))


def _scaled(shares: Floats) -> Floats:
    scaled: Floats = shares / shares.sum()
    return scaled


def _refuse_one(names: Sequence[str]) -> None:
    if len(names) == 1:
        raise DsirError(
            f"The pool has only one domain, {names[0]!r}, and a mixture needs at least two.\n{WAYS}"
        )


def _empty(name: str, domains: Domains) -> DsirError:
    files = [file.name for file in domains.pool.files if domains.of_files.get(file.real) == name]
    where = f" of {some_of(files)}" if files else ""
    return DsirError(
        f'The domain {name!r} is empty: there is no text in the field "{domains.pool.reader.field}"{where}.\n'
        f"Check the path and --text-field, or leave it out with --pin {name}=0."
    )
