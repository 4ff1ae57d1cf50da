"""How documents are cut, scored and drawn: those options, checked and with their defaults filled in."""

from dataclasses import dataclass, replace
from typing import Any

from dsir.errors import UsageError
from dsir.features.ngrams import Features
from dsir.io.sources import in_use
from dsir.options import positive_number, whole_number
from dsir.scorers import match
from dsir.scorers.model import METHODS

_DEFAULTS: dict[str, dict[str, Any]] = {
    "match": {"buckets": 1 << 16, "min_tokens": 0, "temperature": match.TEMPERATURE},
    "dsir": {"buckets": 10_000, "min_tokens": 100, "temperature": 1.0},
}
_PAPERS_CHUNK = 128
_LONGEST_CHUNK = 1 << 31  # more words than any row has
_COLDEST = 1e-9


@dataclass(frozen=True)
class Rule:
    method: str
    features: Features
    min_tokens: int = 0
    temperature: float = 1.0
    chunk: int | None = None

    @classmethod
    def of(cls, **options: Any) -> "Rule":
        given = {name: value for name, value in options.items() if value is not None}
        # `reference` is there to agree with the paper's package, so it brings that package's rule.
        method = given.get("method", "dsir" if given.get("features") == "reference" else "match")
        if method not in METHODS:
            raise UsageError(f"--method must be {' or '.join(METHODS)}, not {method!r}.")
        chosen: dict[str, Any] = {"features": "fast", "ngrams": 2} | _DEFAULTS[method] | given
        features = Features(chosen["features"], chosen["ngrams"], chosen["buckets"])
        defaults = _DEFAULTS[method]
        return cls(method, features, defaults["min_tokens"], defaults["temperature"]).adjusted(given)

    def adjusted(self, options: dict[str, Any]) -> "Rule":
        """With those of the options that do not change the tables' meaning."""
        checks: dict[str, Any] = {
            "min_tokens": lambda value: whole_number("--min-tokens", value),
            "temperature": _temperature,
            "chunk": lambda value: min(whole_number("--chunk", value, least=1), _LONGEST_CHUNK),
        }
        changes = {
            name: check(options[name]) for name, check in checks.items() if options.get(name) is not None
        }
        if "chunk" in changes and "min_tokens" not in changes:  # or no short chunk would pass
            new, old = (
                min(words or _PAPERS_CHUNK, _PAPERS_CHUNK) for words in (changes["chunk"], self.chunk)
            )
            changes["min_tokens"] = self.min_tokens * min(new, old) // old
        return replace(self, **changes)

    @property
    def settings(self) -> dict[str, Any]:
        shape = {
            "features": self.features.kind,
            "ngrams": self.features.ngrams,
            "buckets": self.features.buckets,
        }
        more = in_use(temperature=self.temperature != 1 and self.temperature, chunk=self.chunk)
        return {"method": self.method, **shape, "min_tokens": self.min_tokens, **more}


def _temperature(value: object) -> float:
    try:
        if (temperature := positive_number("--temperature", value)) < _COLDEST:
            raise UsageError(f"--temperature must be {_COLDEST:g} or more.")
        return temperature
    except UsageError as error:
        raise UsageError(f"{error} For no noise at all, use --top-k.") from None
