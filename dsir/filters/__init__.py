"""Filters: each is one reason to drop a document. --help reads this table, so it imports no filter."""

from typing import NamedTuple


class FilterOption(NamedTuple):
    """The option that turns a filter on. The class is called with the value, unless that is a bool."""

    filter_class: str  # as MODULE:CLASS
    value_type: type
    help: str


# Each key is the filter's `name`, a keyword of `select`, `fit` and `score`, and with dashes their flag.
FILTERS = {
    "quality_filter": FilterOption(
        "dsir.filters.quality:QualityFilter",
        bool,
        "Drop documents that fail the DSIR paper's quality rules, which suit English of 41 to 499 tokens.",
    ),
}
