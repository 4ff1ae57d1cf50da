"""Scorers: each gives every document a score. The command line reads this table, so it imports no scorer."""

# From each scorer's `name`, which is its value of --method, to its class.
SCORERS = {
    "match": "dsir.scorers.match:MatchScorer",
    "dsir": "dsir.scorers.dsir:DsirScorer",
}
