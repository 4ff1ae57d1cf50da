"""A report as one HTML page that loads nothing and runs no script. Its plots are inline SVG."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from dsir.reporting import settings, text
from dsir.reporting.text import printable
from dsir.stores.redaction import without_secrets

if TYPE_CHECKING:
    from jinja2 import Environment

_WIDTH = 800  # of a histogram's plotting area
_HEIGHT = 170
_OF_A_ROW = ("text", "url")  # the keys whose values are quoted from the user's rows


def render(report: dict[str, Any], manifest: dict[str, Any], template: str) -> str:
    """Fill the named template with a report and its run's manifest."""
    report = without_secrets(report, keep=_OF_A_ROW)
    manifest = without_secrets(manifest)
    tools = {"words": text, "histogram": _histogram, "axis": _axis, "shared_folder": shared_folder}
    tools |= {"settings": settings, "lines": _lines}
    return _environment().get_template(template).render(report=report, manifest=manifest, **tools)


@cache
def _environment() -> "Environment":
    """Return the Jinja environment. It is made once, since it keeps the templates that it has compiled."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    def safe(value: object) -> object:
        return printable(value.replace("\t", "    ").replace("\r\n", "\n")) if type(value) is str else value

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=safe,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,.0f}".format, "nats": "{:.3f}".format, "percent": text.percent}
    environment.filters["figure"] = text.figure
    return environment


def shared_folder(names: list[str]) -> str:
    """Return the longest folder that all the paths begin with."""
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return "".join(f"{level[0]}/" for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _axis(values: Sequence[float]) -> dict[str, Any]:
    """Return the range of the values, and ticks at round numbers within it."""
    low = min(values)
    high = max(values)
    span = high - low or 1.0
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    ticks = [k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return {"low": low, "span": span, "ticks": [(tick, f"{tick:,.10g}") for tick in ticks]}


def _histogram(
    edges: Sequence[float], pool: Sequence[float], selected: Sequence[float], cutoff: float | None, log: bool
) -> dict[str, Any]:
    """Return SVG coordinates for two histograms over the same bins."""
    scale = math.log if log else float
    low = scale(edges[0])
    high = scale(edges[-1])
    top = 1.05 * max(*pool, *selected)

    def x(value: float) -> float:
        return round(_WIDTH * (scale(value) - low) / (high - low), 1)

    def y(share: float) -> float:
        return round(_HEIGHT * (1 - share / top), 1)

    def outline(shares: Sequence[float]) -> str:
        steps = (f"V{y(share)}H{x(end)}" for end, share in zip(edges[1:], shares, strict=True))
        return f"M0 {_HEIGHT}{''.join(steps)}V{_HEIGHT}"

    if log:
        ticks = [(edge, f"{edge:,.0f}") for edge in edges[:: 2 * (len(edges) // 26 + 1)]]
    else:
        ticks = _axis(edges)["ticks"]
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "pool": outline(pool),
        "selected": outline(selected),
        "cutoff": None if cutoff is None else x(cutoff),
        "x_ticks": [(x(value), label) for value, label in ticks],
        "y_ticks": [(y(value / 100), f"{label}%") for value, label in _axis([0, 100 * top])["ticks"]],
    }


def _lines(
    xs: Sequence[float], series: Sequence[Sequence[float]], labels: Sequence[Sequence[str]], width: int
) -> dict[str, Any]:
    """Return SVG coordinates for lines through the same `xs`, which go from left to right on a log scale.

    Each x has some lines of `labels`.
    """
    axis = _axis([value for values in series for value in values])
    span = math.log(xs[-1] / xs[0]) or 1.0
    lefts = [round(width * math.log(x / xs[0]) / span, 1) for x in xs]

    def top(value: float) -> float:
        return float(round(_HEIGHT * (1 - (value - axis["low"]) / axis["span"]), 1))

    return {
        "width": width,
        "height": _HEIGHT,
        "lines": [list(zip(lefts, map(top, values), strict=True)) for values in series],
        "x_ticks": list(zip(lefts, labels, strict=True)),
        "y_ticks": [(top(value), label) for value, label in axis["ticks"]],
    }
