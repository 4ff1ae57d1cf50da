"""What the weights must respect: --pin, and the caps of --max-epochs in a run of --train-tokens."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError, UsageError, some_of
from dsir.io.sources import path_names
from dsir.options import amount_of, number_up_to, positive_number
from dsir.reporting.mixture import MANY_EPOCHS
from dsir.runtime.config import Options, setting
from dsir.simd.jit import Floats

_ROUNDING = 1e-9

Pins = Mapping[str, float] | Sequence[str]


@dataclass(frozen=True)
class WeightLimits:
    """The constraints, as a number for each domain."""

    pins: Floats  # NaN for a domain that is not pinned
    caps: Floats  # those of the unpinned domains must add up to at least what the pins leave

    def __getitem__(self, domains: NDArray[np.bool_]) -> "WeightLimits":
        return WeightLimits(self.pins[domains], self.caps[domains])

    def apply(self, weights: Floats) -> Floats:
        """Return the mixture within the limits that is nearest to `weights` in KL divergence.

        Unpinned domains keep their proportions, except those that would then pass their caps.
        """
        # What the capped domains cannot take has to go somewhere, even if all the rest are at zero.
        weights = np.maximum(weights, 1e-300)
        result = self.pins.copy()
        while np.isnan(result).any():
            free = np.isnan(result)
            shares = weights / weights[free].sum() * max(1 - np.nansum(result), 0)
            over = free & (shares > self.caps)
            settled = over if over.any() else free
            result[settled] = np.minimum(shares, self.caps)[settled]
        return result


@dataclass(frozen=True)
class MixConstraints:
    """The constraints, as the user gave them."""

    pins: dict[str, float] = setting("pin", omit={})
    train_tokens: int | None = setting("train_tokens", omit=None)
    max_epochs: float | None = setting("max_epochs", omit=None)

    @classmethod
    def from_options(cls, options: Options) -> "MixConstraints":
        train_tokens = options["train_tokens"]
        max_epochs = options["max_epochs"]
        if max_epochs is not None and train_tokens is None:
            raise UsageError(
                "--max-epochs needs --train-tokens, the length of the run that the weights are for."
            )
        if max_epochs is None and train_tokens is not None:
            max_epochs = MANY_EPOCHS
        return cls(
            _parse_pins(options["pin"]),
            None if train_tokens is None else int(amount_of("tokens", train_tokens, "--train-tokens")),
            None if max_epochs is None else positive_number("--max-epochs", max_epochs),
        )

    def limits(self, names: Sequence[str], tokens: Floats, too_small: Mapping[str, float]) -> WeightLimits:
        """Return the limits for domains with these `names` and `tokens`, or fail if they cannot be met.

        `too_small` gives the distinct fraction of the text of each domain that is too small to weigh. Unless
        it is pinned, such a domain counts for that fraction of its tokens, and is held at their share.
        """
        refuse_unknown_domains("--pin", self.pins, names)
        tokens = tokens * [1 if name in self.pins else too_small.get(name, 1) for name in names]
        run_tokens = self.train_tokens or 1
        epochs = self.max_epochs
        caps = np.where(tokens, epochs * tokens / run_tokens if epochs else np.inf, 0)
        pins = np.array([self.pins.get(name, np.nan) for name in names])
        for name, pin, cap, size in zip(names, pins, caps, tokens, strict=True):
            if pin > cap + _ROUNDING:
                raise DsirError(
                    f"--pin {name}={pin:g} would repeat that domain {pin * run_tokens / size:,.1f} times, "
                    f"above --max-epochs {epochs:g}.\nLower the pin or --train-tokens, or raise --max-epochs."
                )
        free = np.isnan(pins)
        left = 1 - sum(self.pins.values())
        free_tokens = tokens[free].sum()
        if not free.any() and left > _ROUNDING:
            raise DsirError(f"Every domain is pinned, at shares that add up to {1 - left:g}. Make that 1.")
        if caps[free].sum() < left - _ROUNDING:
            raise DsirError(
                f"The caps cannot be met: the {'unpinned ' if self.pins else ''}domains have "
                f"{free_tokens:,.0f} tokens, and {epochs:g} epochs of them do not make "
                f"{left * run_tokens:,.0f}.\n"
                f"Raise --max-epochs to {math.ceil(100 * left * run_tokens / free_tokens) / 100:.15g}, "
                f"or lower --train-tokens to {int(caps[free].sum() * run_tokens / left):,}."
            )
        held = free & [name in too_small for name in names]
        pins[held] = max(left, 0) * tokens[held] / (free_tokens or 1)
        return WeightLimits(pins, caps)


def refuse_unknown_domains(source: str, given: Iterable[str], known: Sequence[str], advice: str = "") -> None:
    """Fail if a name that was `given` by `source`, a flag or a file, is not a `known` domain."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            fix = f"Did you mean {near[0]!r}?" if near else "Check the name."
            names = some_of([repr(domain[:60]) for domain in known], 20)
            raise DsirError(f"{source} names the domain {name!r}, but there are only {names}.\n{fix}{advice}")


def _parse_pins(given: Pins | None) -> dict[str, float]:
    pairs: Iterable[tuple[str, object]]
    if isinstance(given, Mapping):
        pairs = given.items()
    else:
        pairs = (text.rpartition("=")[::2] for text in path_names(given or ()))
    pins = {}
    for name, share in pairs:
        if not name or name in pins:
            raise UsageError("--pin must be NAME=SHARE, such as code=0.2, and name a domain once.")
        pins[name] = number_up_to(f"The share of --pin {name}", share, 1)
    if sum(pins.values()) > 1 + _ROUNDING:
        raise UsageError(f"The shares of --pin add up to {sum(pins.values()):g}. Lower them to 1 or less.")
    return pins
