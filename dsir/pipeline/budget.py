"""How much to select."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from dsir.errors import DsirError, UsageError
from dsir.options import Amount, amount_of

_UNITS = {"docs": "documents", "tokens": "tokens", "bytes": "bytes", "fraction": "tokens"}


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
