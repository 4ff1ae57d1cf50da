"""How much to select: an amount, which the groups of --per may divide, or a fixed cut-off."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from dsir.errors import DsirError, UsageError, flag_of
from dsir.io.records import checked_field
from dsir.io.sources import PathLike
from dsir.options import amount_of, finite_numbers
from dsir.runtime.config import Options, input_files, setting
from dsir.scorers.base import PoolSample
from dsir.tokens.tokenizer import Tokenizer

UNITS = ("documents", "tokens", "bytes")
SUBWORDS = "tokenizer"  # the unit of --tokenizer's tokens, which are counted only for the candidates
# The options that give a budget, and the unit that each counts in.
BUDGET_UNITS = {
    "docs": "documents",
    "tokens": "tokens",
    "bytes": "bytes",
    "fraction": "tokens",
    "min_score": "tokens",
}
DEFAULT_FRACTION = 0.1  # what a model is fitted for, if it depends on the budget and no amount is given


def _one_or_list(numbers: tuple[float, ...]) -> float | list[float]:
    return numbers[0] if len(numbers) == 1 else list(numbers)


@dataclass(frozen=True)
class Budget:
    """How much to select. Exactly one of the first five fields is set."""

    docs: Fraction | None = setting("docs", omit=None, encode=int)
    tokens: Fraction | None = setting("tokens", omit=None, encode=int)
    bytes: Fraction | None = setting("bytes", omit=None, encode=int)
    fraction: Fraction | None = setting("fraction", omit=None, encode=float)
    min_score: tuple[float, ...] | None = setting("min_score", omit=None, encode=_one_or_list)  # by target
    per: str | None = setting("per", omit=None)
    tokenizer: Tokenizer | None = setting("tokenizer", omit=None, encode=lambda tokenizer: tokenizer.name)
    tokenizer_digest: str | None = input_files("tokenizer")

    @classmethod
    def from_options(cls, options: Options) -> "Budget":
        given = [name for name in BUDGET_UNITS if options.get(name) is not None]
        if len(given) != 1:
            raise UsageError("Give exactly one budget: --docs, --tokens, --bytes, --fraction or --min-score.")
        (name,) = given
        amounts: dict[str, Any] = dict.fromkeys(BUDGET_UNITS)
        per = per_field_of(options)
        if name != "min_score":
            amounts[name] = amount_of(name, options[name], flag_of(name))
        elif per is None:
            amounts[name] = finite_numbers("--min-score", options[name])
        else:
            raise UsageError("--per divides an amount among the groups. Give it --fraction, not --min-score.")
        return cls(**amounts, per=per, tokenizer=None, tokenizer_digest=None)

    def check_targets(self, count: int) -> None:
        """Raise unless --min-score, if it is given, has a number for each of `count` targets."""
        if self.min_score is None or len(self.min_score) == count:
            return
        if count == 1:
            raise UsageError("--min-score must be one number, such as 2.5.")
        raise UsageError(
            f"--min-score needs {count} numbers, with commas between: one for each target that has a share."
        )

    def with_tokenizer(self, name: PathLike | None) -> "Budget":
        """Return this budget with --tokenizer loaded. That may download it, so it comes after the checks."""
        if name is None:
            return self
        tokenizer = Tokenizer(name)
        return replace(self, tokenizer=tokenizer, tokenizer_digest=tokenizer.identity)

    @property
    def option(self) -> str:
        """The name of the budget that is set."""
        return next(name for name in BUDGET_UNITS if getattr(self, name))

    @property
    def amount(self) -> Fraction:
        """The amount that is set, which must not be --min-score."""
        return Fraction(getattr(self, self.option))

    @property
    def unit(self) -> str:
        return BUDGET_UNITS[self.option]

    @property
    def counting_tokenizer(self) -> Tokenizer | None:
        """--tokenizer, if the budget is counted in its tokens."""
        return self.tokenizer if self.tokens or self.fraction else None

    def token_ratio(self, sample: PoolSample) -> float:
        """Return the budget's tokens for each of dsir's, in a random sample of the pool."""
        if self.counting_tokenizer is None or not len(sample.kept):
            return 1.0
        return self.counting_tokenizer.ratio(sample.kept.texts, sample.features, sample.kept["copies"])

    def share_of(self, sample: PoolSample) -> float:
        """Return the budget as a share of the pool that a random sample is from. It may be above 1.

        What --min-score takes cannot be told without a model, so it counts as DEFAULT_FRACTION.
        """
        if self.min_score:
            return DEFAULT_FRACTION
        if self.fraction:
            return float(self.fraction)
        return float(self.amount) / max(sample.pool_totals[self.unit] * self.token_ratio(sample), 1)

    def exact_amount(self, pool_totals: Mapping[str, int]) -> int:
        """Return the budget in its unit, given the pool's size in each unit."""
        total = pool_totals[self.unit]
        amount = int(self.fraction * total if self.fraction else self.amount)
        if amount > total:
            raise DsirError(
                f"The budget of {amount:,} {self.unit} is larger than the pool, which has {total:,}.\n"
                f"Lower --{self.option}; the scores are kept for the next run."
            )
        return amount


def per_field_of(options: Options) -> str | None:
    """Check and return the value of --per, which is optional."""
    given = options.get("per")
    return None if given is None else checked_field("--per", given)
