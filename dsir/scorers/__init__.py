"""Scorers: each gives every document a score. --help reads these tables, so they import no scorer."""

# From the `name` of each scorer that is fitted to --target, which is its value of --method, to its class.
SCORERS = {
    "match": "dsir.scorers.match:MatchScorer",
    "dsir": "dsir.scorers.dsir:DsirScorer",
}

# The same for the quality signals. Their own flags choose them, and by default their top scores are taken.
QUALITY_SCORERS = {
    "labels": "dsir.scorers.labels:LabelsScorer",
    "fasttext": "dsir.scorers.fasttext.scorer:FastTextScorer",
    "column": "dsir.scorers.column:ColumnScorer",
}
