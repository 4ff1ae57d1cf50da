"""The options of `dsir mix` that say how weights are found: checked, and with their defaults filled in."""

from dataclasses import dataclass, replace

from dsir.errors import UsageError
from dsir.mixture.proxy import NGRAM, SIZES, Shape
from dsir.mixture.windows import FOLDS
from dsir.options import number_up_to, one_of, positive_number, share, whole_number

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
