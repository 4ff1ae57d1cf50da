"""What the weights must respect: --pin, and --max-epochs in a run of --train-tokens."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsir.compiled.jit import Floats
from dsir.errors import DsirError, UsageError, some_of
from dsir.jobs.inputs import in_use, listed
from dsir.mixture.limits import Limits
from dsir.options import number_up_to, positive_number
from dsir.selection.budget import Amount, amount_of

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
            else (text.rpartition("=")[::2] for text in listed(pin or ()))
        )
        pins = {}
        for name, share in pairs:
            if not name or name in pins:
                raise UsageError("--pin must be NAME=SHARE, such as code=0.2, and name a domain once.")
            pins[name] = number_up_to(f"The share of --pin {name}", share, 1)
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
