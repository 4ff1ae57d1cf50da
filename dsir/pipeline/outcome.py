"""What a manifest says of a selection, and the errors and warnings for one that falls short of its budget."""

import math
from collections.abc import Sequence

from dsir.errors import DsirError, flag_of, some_of
from dsir.filters import FILTERS
from dsir.logs import Log
from dsir.pipeline.budget import SUBWORDS, UNITS
from dsir.pipeline.config import FitConfig
from dsir.pipeline.cutoff_search import COUNTED_UNITS
from dsir.pipeline.subword_sizes import SubwordSizes
from dsir.pipeline.threshold import Selection
from dsir.reporting.text import budget_unit_name, left_out
from dsir.runtime.ledger import JsonObject
from dsir.scorers.model import SelectionModel
from dsir.simd.jit import Integers

log = Log(__name__)

_MIN_FILLED = 0.9  # of the budget; less gets a warning
_MAX_BUDGET_RATIO = 4  # between a run's budget and the one that its model was fitted for; more gets a warning


def summarise(
    model: SelectionModel,
    selection: Selection,
    config: FitConfig,
    amount: int | None,
    subwords: SubwordSizes | None = None,
) -> JsonObject:
    """Return what the manifest says of the pool and the selection.

    Under --min-score there is no `amount`. With `subwords`, it is in the tokens of --tokenizer.
    """
    budget = config.budget
    units = COUNTED_UNITS if budget.tokenizer else UNITS
    summary = selection.pool.for_manifest()
    for unit in UNITS:
        summary[unit]["selected"] = selection.total(unit)
    if budget.tokenizer:
        summary[SUBWORDS] = {"name": budget.tokenizer.name, "selected": selection.total(SUBWORDS)}
    if subwords:
        summary[SUBWORDS] |= {"read": int(subwords.of_groups.sum()), "read_is_exact": subwords.is_exact}
    summary["documents"]["filtered"] = sum(selection.counts.dropped.values())
    can_apply = {"where": config.pool.reader.where, "no_score": model.scorer.fields}
    summary["filtered"] = {
        name: count for name, count in selection.counts.dropped.items() if can_apply.get(name, True)
    }
    # Targets × groups.
    min_scores = [
        [key if math.isfinite(key) else None for key in row] for row in selection.counts.lowest_keys.tolist()
    ]
    if budget.min_score:
        min_scores = [[score] for score in budget.min_score]
    is_single = len(model.targets) == 1
    summary["budget"] = {
        "unit": SUBWORDS if subwords else selection.draw.unit,
        "amount": amount,
        "exhausted": bool(selection.cutoffs[-1].exhausted.all()),
        "min_score": min_scores[0][0] if is_single and not budget.per else None,
    }
    summary["targets"] = [
        target.for_manifest()
        | {"selected": _by_unit(units, selection.counts.selected[k].sum(axis=0))}
        | {"min_score": None if budget.per else min_scores[k][0]}
        for k, target in enumerate(model.targets)
    ]
    if budget.per:
        groups = selection.pool.group_sizes()
        entries: list[JsonObject] = [
            {
                "name": name or None,
                "read": _by_unit(UNITS, groups.sizes[k])
                | ({SUBWORDS: int(subwords.of_groups[k])} if subwords else {}),
                "selected": _by_unit(units, selection.counts.selected[:, k].sum(axis=0)),
                "min_score": min_scores[0][k] if is_single else None,
            }
            for k, name in enumerate(groups.names)
        ]
        summary["groups"] = sorted(entries, key=lambda entry: -entry["read"][selection.draw.unit])
    return summary


def _by_unit(units: Sequence[str], sizes: Integers) -> dict[str, int]:
    return dict(zip(units, sizes[: len(units)].tolist(), strict=True))


def warn_of_other_budget(model: SelectionModel, share: float) -> None:
    """Log a warning if a stored model was fitted for a very different `share` of the pool."""
    if model.budget_share is None or 1 / _MAX_BUDGET_RATIO <= share / model.budget_share <= _MAX_BUDGET_RATIO:
        return
    log.warning(
        f"The model was fitted to select {100 * model.budget_share:.3g}% of a pool, and this run selects "
        f"{100 * share:.3g}%. One fitted for this budget would select better."
    )


def refuse_empty(manifest: JsonObject) -> None:
    """Raise, with the cause, if a run has selected no document."""
    documents = manifest["documents"]
    if documents["selected"]:
        return
    if documents["filtered"] == documents["read"]:
        options = {"excluded": "exclude", "no_score": "score_field"}
        options |= {name: name for name in ("where", "min_tokens", *FILTERS)}
        flags = [flag_of(option) for reason, option in options.items() if manifest["filtered"].get(reason)]
        if manifest["filtered"].get("contaminated"):
            raise DsirError(
                f"Nothing was selected. Left out: {left_out(manifest)}.\n"
                "If the target is a part of the pool that you want selected, add --no-decontaminate."
            )
        raise DsirError(
            f"Nothing was selected: no document passes the filters. Left out: {left_out(manifest)}.\n"
            f"Change {' or '.join(flags) or '--text-field'}, or check the pool."
        )
    if manifest["budget"]["amount"] is None:
        dropped = f" Left out: {left_out(manifest)}." if left_out(manifest) else ""
        raise DsirError(
            f"Nothing was selected: no document that passes the filters reaches --min-score.{dropped}\n"
            "Lower it. A run with --fraction reports its cut-off."
        )
    if "groups" in manifest:
        raise DsirError(
            f"Nothing was selected: --per divides the budget among {len(manifest['groups']):,} groups, and "
            "each one's best document is larger than its share.\n"
            "Raise the budget, or name a field with fewer values."
        )
    raise DsirError(
        f"Nothing was selected: the best document is larger than the budget of "
        f"{manifest['budget']['amount']:,} {budget_unit_name(manifest)}.\n"
        "Raise the budget, or cut long rows into pieces with --chunk."
    )


def warn_of_shortfall(manifest: JsonObject) -> None:
    """Log a warning if the selection, or a target's or a group's part of it, is well under its budget."""
    budget = manifest["budget"]
    if budget["amount"] is None:
        return
    selected = manifest[budget["unit"]]["selected"]
    if budget["exhausted"] and selected < budget["amount"]:
        log.warning(
            f"Only {selected:,} of the {budget['amount']:,} {budget_unit_name(manifest)} asked for pass the "
            f"filters, and all were taken. Left out: {left_out(manifest)}."
        )
        return
    if empty := [
        group["name"] or "(none)"
        for group in manifest.get("groups", ())
        if not group["selected"]["documents"]
    ]:
        log.warning(
            f"Nothing was selected from {len(empty):,} of the groups of --per: {some_of(empty)}. No row of "
            "such a group passes the filters, or its best one is larger than its share of the budget."
        )
    if selected < _MIN_FILLED * budget["amount"] and "groups" in manifest:
        log.warning(
            f"Only {selected / budget['amount']:.0%} of the budget is filled, because groups run out of rows "
            "or their next best do not fit. The manifest lists what each one gave."
        )
    elif selected < _MIN_FILLED * budget["amount"]:
        log.warning(
            f"Only {selected / budget['amount']:.0%} of the budget is filled, because the next best "
            "document does not fit. --chunk cuts long rows into pieces."
        )
    for target in manifest["targets"]:
        if not target["selected"][budget["unit"]]:
            log.warning(f"Nothing was selected for {target['name']}: its best document is over its quota.")
