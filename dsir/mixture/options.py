"""The options of `dsir mix` that say how weights are found: checked, and with their defaults filled in.

What the weights must respect: --pin, and --max-epochs in a run of --train-tokens.

Pinned shares, and caps on how often a domain repeats.
"""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsir.errors import DsirError, UsageError, some_of
from dsir.io.sources import in_use, path_names
from dsir.options import Amount, amount_of, number_up_to, one_of, positive_number, share, whole_number
from dsir.proxies.training import NGRAM, SIZES, Shape
from dsir.proxies.windows import FOLDS
from dsir.simd.jit import Floats


@dataclass(frozen=True)
class Limits:
    pins: Floats  # NaN for a domain that is free
    caps: Floats  # the free ones' must add up to what the pins leave

    def __getitem__(self, domains: np.typing.NDArray[np.bool_]) -> "Limits":
        return Limits(self.pins[domains], self.caps[domains])

    def apply(self, weights: Floats) -> Floats:
        """The mixture within the limits that is nearest to `weights` in KL divergence.

        Free domains keep their proportions, but for those that would then pass their caps.
        """
        # What the capped domains cannot take has to go somewhere, even if all the rest are at zero.
        weights, result = np.maximum(weights, 1e-300), self.pins.copy()
        while (free := np.isnan(result)).any():
            shares = weights / weights[free].sum() * max(1 - np.nansum(result), 0)
            over = free & (shares > self.caps)
            settled = over if over.any() else free
            result[settled] = np.minimum(shares, self.caps)[settled]
        return result


Pins = Mapping[str, float] | Sequence[str]

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Bounds:
    pins: dict[str, float]
    train_tokens: int | None
    max_epochs: float | None

    @classmethod
    def of(cls, pin: Pins | None, train_tokens: Amount | None, max_epochs: float | None) -> "Bounds":
        if max_epochs is not None and train_tokens is None:
            raise UsageError(
                "--max-epochs needs --train-tokens, the length of the run that the weights are for."
            )
        pairs = (
            pin.items()
            if isinstance(pin, Mapping)
            else (text.rpartition("=")[::2] for text in path_names(pin or ()))
        )
        pins = {}
        for name, pinned in pairs:
            if not name or name in pins:
                raise UsageError("--pin must be NAME=SHARE, such as code=0.2, and name a domain once.")
            pins[name] = number_up_to(f"The share of --pin {name}", pinned, 1)
        if sum(pins.values()) > 1 + _ROUNDING:
            raise UsageError(
                f"The shares of --pin add up to {sum(pins.values()):g}. Lower them to 1 or less."
            )
        return cls(
            pins,
            None if train_tokens is None else int(amount_of("tokens", train_tokens, "--train-tokens")),
            None if max_epochs is None else positive_number("--max-epochs", max_epochs),
        )

    @property
    def settings(self) -> dict[str, Any]:
        return in_use(pin=self.pins, train_tokens=self.train_tokens, max_epochs=self.max_epochs)

    def limits(self, names: Sequence[str], tokens: Floats, tiny: Mapping[str, float]) -> Limits:
        """Unless pinned, a `tiny` domain counts for the given part of its tokens, and has that share."""
        refuse_unknown("--pin", self.pins, names)
        tokens = tokens * [1 if name in self.pins else tiny.get(name, 1) for name in names]
        run, epochs = self.train_tokens or 1, self.max_epochs
        caps = np.where(tokens, epochs * tokens / run if epochs else np.inf, 0)
        pins, left = np.array([self.pins.get(name, np.nan) for name in names]), 1 - sum(self.pins.values())
        for name, pin, cap, size in zip(names, pins, caps, tokens, strict=True):
            if pin > cap + _ROUNDING:
                raise DsirError(
                    f"--pin {name}={pin:g} would repeat that domain {pin * run / size:,.1f} times, above "
                    f"--max-epochs {epochs:g}.\nLower the pin or --train-tokens, or raise --max-epochs."
                )
        free = np.isnan(pins)
        if not free.any() and left > _ROUNDING:
            raise DsirError(f"Every domain is pinned, at shares that add up to {1 - left:g}. Make that 1.")
        if caps[free].sum() < left - _ROUNDING:
            have = tokens[free].sum()
            raise DsirError(
                f"The caps cannot be met: the {'unpinned ' if self.pins else ''}domains have {have:,.0f} "
                f"tokens, and {epochs:g} epochs of them do not make {left * run:,.0f}.\n"
                f"Raise --max-epochs to {math.ceil(100 * left * run / have) / 100:g}, "
                f"or lower --train-tokens to {int(caps[free].sum() * run / left):,}."
            )
        held = free & [name in tiny for name in names]
        pins[held] = max(left, 0) * tokens[held] / (tokens[free].sum() or 1)
        return Limits(pins, caps)


def refuse_unknown(whose: str, given: Iterable[str], names: Sequence[str], advice: str = "") -> None:
    for name in (name for name in given if name not in names):
        near = difflib.get_close_matches(name, names, 1)
        fix = f"Did you mean {near[0]!r}?" if near else "Check the name."
        known = some_of([repr(its[:60]) for its in names], 20)
        raise DsirError(f"{whose} names the domain {name!r}, but there are only {known}.\n{fix}{advice}")


METHODS = ("doremi", "group-dro", "cvar", "target")
# The options that only some methods, or only one proxy, have a use for.
_USED_BY = {
    "rounds": ["doremi"],
    "reference": ["doremi"],
    "clip": ["doremi"],
    "paper": ["doremi"],
    "step_size": ["doremi", "group-dro"],
    "group_adjustment": ["group-dro"],
    "alpha": ["cvar"],
}
_STEP_SIZE = 0.01  # for a run of NGRAM.steps
_SAMPLE_BYTES = 64 << 20, 1 << 30


@dataclass(frozen=True)
class Method:
    method: str
    proxy: str
    seed: int
    size: str | None
    steps: int | None
    repeats: int
    rounds: int
    paper: bool
    reference: str
    clip: str
    step_size: float | None
    group_adjustment: float
    alpha: float

    @classmethod
    def of(cls, method: str, proxy: str, seed: int, **options: object) -> "Method":
        one_of("--method", method, METHODS)
        ngram = one_of("--proxy", proxy, ("ngram", "transformer")) == "ngram"
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        for name in given:
            flag = "--" + name.replace("_", "-")
            if method not in _USED_BY.get(name, METHODS):
                raise UsageError(f"{flag} is for --method {' or '.join(_USED_BY[name])}, not {method}.")
            if ngram and name in ("size", "device"):
                raise UsageError(f"{flag} is for --proxy transformer.")
        one_of("--device", str(given.get("device", "cpu")), ("cpu", "cuda"))
        paper, step_size = "paper" in given, given.get("step_size", 1.0 if "paper" in given else None)
        return cls(
            method,
            proxy,
            whole_number("--seed", seed),
            None if ngram else one_of("--size", str(given.get("size", "tiny")), SIZES),
            whole_number("--steps", given["steps"], 1) if "steps" in given else None,
            whole_number("--repeats", given.get("repeats", FOLDS if ngram else 1), 1),
            whole_number("--rounds", given.get("rounds", 1), 1),
            paper,
            one_of(
                "--reference",
                str(given.get("reference", "natural" if paper else "uniform")),
                ("uniform", "natural"),
            ),
            one_of(
                "--clip",
                str(given.get("clip", "mean" if ngram and not paper else "token")),
                ("token", "mean"),
            ),
            None if step_size is None else positive_number("--step-size", step_size),
            number_up_to("--group-adjustment", given.get("group_adjustment", 0)),
            share("--alpha", given.get("alpha", 0.2)),
        )

    @property
    def shape(self) -> Shape:
        shape = SIZES[self.size] if self.size else NGRAM
        return replace(shape, epochs=float("inf")) if self.paper else shape

    @property
    def sample_bytes(self) -> int:
        """Enough for a domain to be given several times an equal share without repeating."""
        least, most = _SAMPLE_BYTES
        return min(max(16 * replace(self.shape, steps=self.steps or self.shape.steps).tokens, least), most)

    def step_size_for(self, shape: Shape) -> float:
        """By default the weights can move equally far, however many steps a run has."""
        return self.step_size or _STEP_SIZE * NGRAM.steps / shape.steps

    @property
    def settings(self) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and self.method in _USED_BY.get(name, METHODS)
        }
