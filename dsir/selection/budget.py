"""How much to select."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from dsir.errors import DsirError, UsageError

Amount = int | float | str

_UNITS = {"docs": "documents", "tokens": "tokens", "bytes": "bytes", "fraction": "tokens"}
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZES = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgtp", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SUFFIXES: dict[str, Mapping[str, int | Fraction]] = {
    "docs": _COUNTS,
    "tokens": _COUNTS,
    "bytes": _SIZES,
    "fraction": {"": 1, "%": Fraction(1, 100)},
}
_EXPECTED = {
    "docs": "a whole number above 0, such as 5000 or 10M",
    "tokens": "a whole number above 0, such as 5000 or 2.5B",
    "bytes": "a size above 0, such as 5000 or 40GB",
    "fraction": "above 0 and at most 1, such as 0.1",
}


def amount_of(option: str, value: Amount, flag: str) -> Fraction:
    """The value of `flag`, which is written like that of the budget `option`."""
    match = re.fullmatch(
        r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?) ?(\D*)", str(value).lower().replace("_", "")
    )
    amount = Fraction(match[1]) * _SUFFIXES[option].get(match[2], 0) if match else Fraction(0)
    if option == "bytes":
        amount = Fraction(int(amount))  # 1.3GiB is no whole number
    if not (0 < amount <= 1 if option == "fraction" else amount > 0 and amount.denominator == 1):
        raise UsageError(f"{flag} must be {_EXPECTED[option]}, not {value}.")
    return amount


@dataclass(frozen=True)
class Budget:
    option: str
    amount: Fraction

    @classmethod
    def one_of(cls, **options: Amount | None) -> "Budget":
        given = [(option, value) for option, value in options.items() if value is not None]
        if len(given) != 1:
            raise UsageError("Give exactly one budget: --docs, --tokens, --bytes or --fraction.")
        option, value = given[0]
        return cls(option, amount_of(option, value, f"--{option}"))

    @property
    def unit(self) -> str:
        return _UNITS[self.option]

    @property
    def settings(self) -> dict[str, int | float]:
        return {self.option: float(self.amount) if self.option == "fraction" else int(self.amount)}

    def share_of(self, pool: Mapping[str, float]) -> float:
        """The budget as a part of a pool of about this size; above 1 if it is larger."""
        return float(self.amount) / (1 if self.option == "fraction" else max(pool[self.unit], 1))

    def of(self, pool: Mapping[str, int]) -> int:
        """The budget in its unit, given the pool's size in each unit."""
        whole = pool[self.unit]
        amount = int(self.amount * whole if self.option == "fraction" else self.amount)
        if amount > whole:
            raise DsirError(
                f"The budget of {amount:,} {self.unit} is larger than the pool, which has {whole:,}.\n"
                f"Lower --{self.option}; the scores are kept for the next run."
            )
        return amount
