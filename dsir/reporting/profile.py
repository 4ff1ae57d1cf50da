"""What samples of a selection and of its pool look like: domains, lengths, scores and some rows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsir.compiled.jit import Floats, Integers
from dsir.pile import Pile
from dsir.reporting.text import excerpt

_DOMAINS, _SCORE_BINS, _EXAMPLES = 20, 48, 5
_NAME = 80


def domains(selected: Pile, pool: Pile) -> list[dict[str, Any]]:
    """Each domain's share of the tokens. A row without one has the name null; the smallest are `other`."""
    shares = []
    for pile in (pool, selected):
        tokens: Counter[str] = Counter()
        for row, count in enumerate(pile["tokens"].tolist() if len(pile) else ()):
            tokens[pile["domain"][row]] += count
        shares.append({name: count / max(tokens.total(), 1) for name, count in tokens.items()})
    before, after = shares
    names = sorted(before | after, key=lambda name: (-max(after.get(name, 0), before.get(name, 0)), name))
    shown = sorted(names[:_DOMAINS], key=lambda name: -after.get(name, 0))
    rows = [
        {"name": excerpt(n, _NAME) or None, "pool": before.get(n, 0), "selected": after.get(n, 0)}
        for n in shown
    ]
    if rest := names[_DOMAINS:]:
        sums = [sum(side.get(name, 0) for name in rest) for side in shares]
        rows.append({"name": f"{len(rest):,} others", "other": True, "pool": sums[0], "selected": sums[1]})
    return rows


def lengths(selected: Integers, pool: Integers) -> dict[str, Any]:
    """Of documents, in tokens."""
    both = np.maximum(np.concatenate([selected, pool]), 1)
    edges = 2 ** (np.arange(int(np.log2(both.min())) * 2, int(np.log2(both.max())) * 2 + 3) / 2)

    def side(tokens: Integers) -> dict[str, Any]:
        low, median, high = np.quantile(tokens, [0.1, 0.5, 0.9]).tolist()
        shares = _shares(np.maximum(tokens, 1), edges)
        return {"mean": float(tokens.mean()), "p10": low, "median": median, "p90": high, "shares": shares}

    return {"edges": edges.tolist(), "pool": side(pool), "selected": side(selected)}


def scores(selected: Floats, pool: Floats, cutoff: float | None) -> dict[str, Any]:
    """Shares of documents by log-weight. The outer bins also hold what lies beyond them."""
    marks = [*np.quantile(pool, [0.01, 0.995]), *np.quantile(selected, [0.01, 0.98])]
    marks += [] if cutoff is None else [cutoff]
    margin = 0.03 * (max(marks) - min(marks)) or 1
    edges = np.linspace(min(marks) - margin, max(marks) + margin, _SCORE_BINS + 1)
    return {
        "cutoff": cutoff,
        "edges": edges.tolist(),
        "pool": _shares(pool, edges),
        "selected": _shares(selected, edges),
    }


def examples(selected: Pile, rejected: Pile, target: int, reasons: Sequence[str]) -> dict[str, Any]:
    """The best and the last of the selected rows, and rejected ones from the best to the worst."""

    def rows(pile: Pile, places: Integers) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for row in np.argsort(-pile["log_weights"][:, target], kind="stable")[np.unique(places)]:
            entry = {
                "log_weight": float(pile["log_weights"][row, target]),
                "tokens": int(pile["tokens"][row]),
            }
            found.append(entry | {"text": excerpt(pile.texts[row])})
            if "domain" in pile.columns:
                found[-1]["domain"] = excerpt(pile["domain"][row], _NAME) or None
            if verdict := pile["verdict"][row]:
                found[-1]["left_out"] = reasons[verdict - 1]
        return found

    top = np.arange(min(_EXAMPLES, (len(selected) + 1) // 2))
    margin = np.arange(max(len(selected) - _EXAMPLES, len(top)), len(selected))
    spread = (np.linspace(0, 1, _EXAMPLES) ** 2 * (len(rejected) - 1)).astype(np.int64)[
        : _EXAMPLES * len(rejected)
    ]
    return {"top": rows(selected, top), "margin": rows(selected, margin), "rejected": rows(rejected, spread)}


def _shares(values: Floats | Integers, edges: Floats) -> list[float]:
    shares: list[float] = (
        np.histogram(np.clip(values, edges[0], edges[-1]), edges)[0] / len(values)
    ).tolist()
    return shares
