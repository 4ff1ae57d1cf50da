"""The options that choose a proxy, which `mix`, `compare` and `sweep` share, and starting that proxy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from dsir.errors import DsirError, UsageError, flag_of, needs_extra
from dsir.options import one_of, whole_number
from dsir.proxies.ngram import new_ngram_proxy
from dsir.proxies.training import NGRAM_SPEC, TRANSFORMER_SPECS, ProxyFactory, ProxySpec
from dsir.runtime.config import Options, setting, unrecorded
from dsir.runtime.executor import Threads
from dsir.runtime.ledger import JsonObject


@dataclass(frozen=True)
class ProxyConfig:
    """Which proxy to train, for how long, and with how many seeds."""

    kind: str = setting("proxy")
    seed: int = setting("seed")
    size: str | None = setting("size", omit=None)
    steps: int | None = setting("steps", omit=None)
    repeats: int = setting("repeats")
    device: str | None = unrecorded()

    @classmethod
    def from_options(
        cls, options: Options, ngram_repeats: int, transformer_repeats: int, min_repeats: int = 1
    ) -> "ProxyConfig":
        """Check the options, given the command's default --repeats for each proxy."""
        kind = one_of("--proxy", options["proxy"], ("ngram", "transformer"))
        given = {name: value for name, value in options.items() if value is not None}
        size = None
        repeats = ngram_repeats
        if kind == "transformer":
            size = one_of("--size", str(given.get("size", "tiny")), TRANSFORMER_SPECS)
            one_of("--device", str(given.get("device", "cpu")), ("cpu", "cuda"))
            repeats = transformer_repeats
        elif unused := sorted(given.keys() & {"size", "device"}):
            raise UsageError(f"{flag_of(unused[0])} is for --proxy transformer.")
        return cls(
            kind=kind,
            seed=whole_number("--seed", options["seed"]),
            size=size,
            steps=whole_number("--steps", given["steps"], 1) if "steps" in given else None,
            repeats=whole_number("--repeats", given.get("repeats", repeats), min_repeats),
            device=options["device"],
        )

    @property
    def spec(self) -> ProxySpec:
        """The proxy's run, before it is fitted to the text or to --steps."""
        return TRANSFORMER_SPECS[self.size] if self.size else NGRAM_SPEC

    def longest_spec(self, ngram_steps: int) -> ProxySpec:
        """Return the run for when there is text enough, given the command's default --steps for `ngram`."""
        default = self.spec.steps if self.size else ngram_steps
        return replace(self.spec, steps=self.steps or default)

    def for_report(self, spec: ProxySpec, vocabulary_size: int) -> JsonObject:
        """Return what a report says of the runs."""
        return {
            "name": self.kind,
            "vocabulary": vocabulary_size,
            "repeats": self.repeats,
            "steps": spec.steps,
            "tokens": spec.tokens,
        }

    @contextmanager
    def started(self) -> Iterator[ProxyFactory | None]:
        """Yield the function that makes proxies.

        Under torchrun, every process but the first helps to train until the first is done, and then gets
        None. Only the first may touch a file.
        """
        if self.kind == "ngram":
            yield new_ngram_proxy
            return
        try:
            from dsir.proxies.transformer import TorchSession
        except ImportError:
            raise DsirError(needs_extra("--proxy transformer", "torch")) from None
        with TorchSession(self.device) as session:
            if session.is_leader:
                yield session.new_proxy
            else:
                session.follow()
                yield None

    @contextmanager
    def training_threads(self, local: Threads) -> Iterator[Threads]:
        """Yield the threads that train proxies. They are on this machine, where the text is."""
        if self.kind == "ngram":
            yield local
        else:
            with Threads(1, local.quiet) as one:  # PyTorch has threads of its own
                yield one
