"""A report as one HTML page that loads nothing and runs no script. Its plots are inline SVG."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any

from dsir.reporting import text
from dsir.reporting.text import plain

if TYPE_CHECKING:
    from jinja2 import Environment

_WIDTH, _HEIGHT = 800, 170  # of a histogram's plotting area


def render(report: dict[str, Any], facts: dict[str, Any], template: str) -> str:
    tools = {"words": text, "histogram": _histogram, "axis": _axis, "shared_folder": _shared_folder}
    return _environment().get_template(template).render(report=report, facts=facts, **tools)


@cache
def _environment() -> "Environment":
    """It keeps the templates that it has compiled."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    def safe(value: object) -> object:
        return plain(value.replace("\t", "    ").replace("\r\n", "\n")) if type(value) is str else value

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=safe,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,.0f}".format, "nats": "{:.3f}".format, "percent": _percent}
    return environment


def _shared_folder(names: list[str]) -> str:
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}/" for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or not share else f"{100 * share:.2g}%"


def _axis(values: Sequence[float]) -> dict[str, Any]:
    """A range around the values, and round numbers within it."""
    low, high = min(values), max(values)
    span = high - low or 1.0
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    ticks = [k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return {"low": low, "span": span, "ticks": [(progress, f"{progress:,.10g}") for progress in ticks]}


def _histogram(
    edges: Sequence[float], pool: Sequence[float], selected: Sequence[float], mark: float | None, log: bool
) -> dict[str, Any]:
    """Coordinates for two histograms over the same bins."""
    scale = math.log if log else float
    low, high, top = scale(edges[0]), scale(edges[-1]), 1.05 * max(*pool, *selected)

    def x(value: float) -> float:
        return round(_WIDTH * (scale(value) - low) / (high - low), 1)

    def y(share: float) -> float:
        return round(_HEIGHT * (1 - share / top), 1)

    def outline(shares: Sequence[float]) -> str:
        steps = (f"V{y(share)}H{x(end)}" for (_, end), share in zip(pairwise(edges), shares, strict=True))
        return f"M0 {_HEIGHT}{''.join(steps)}V{_HEIGHT}"

    ticks = (
        [(edge, f"{edge:,.0f}") for edge in edges[:: 2 * (len(edges) // 26 + 1)]]
        if log
        else _axis(edges)["ticks"]
    )
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "pool": outline(pool),
        "selected": outline(selected),
        "mark": None if mark is None else x(mark),
        "x_ticks": [(x(value), label) for value, label in ticks],
        "y_ticks": [(y(value / 100), f"{label}%") for value, label in _axis([0, 100 * top])["ticks"]],
    }
