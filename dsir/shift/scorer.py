"""A scikit-learn scorer that judges a model by its worst group."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, log_loss, make_scorer
from sklearn.utils import _safe_indexing, check_consistent_length, indexable
from sklearn.utils.metadata_routing import MetadataRequest

from dsir.errors import UsageError
from dsir.shift.groups import Groups


class WorstGroupScorer:
    """Gives the lowest of any estimator's scores on the groups. It can be a search's `scoring`.

    Args:
        scoring: A scikit-learn scorer or its name. By default, accuracy or minus the mean squared error.
    """

    def __init__(self, scoring: Any = None) -> None:
        self.scoring = scoring

    def __repr__(self) -> str:
        return f"WorstGroupScorer({self.scoring!r})"

    def __call__(self, estimator: Any, X: Any, y: Any, groups: Any = None) -> float:
        """Return the lowest of the scores that `by_group` gives for the same arguments."""
        return float(np.min(list(self.by_group(estimator, X, y, groups).values())))

    def by_group(self, estimator: Any, X: Any, y: Any, groups: Any) -> dict[Any, float]:
        """Score an estimator on each group alone.

        Args:
            estimator: Any fitted estimator.
            X: The rows to score it on.
            y: The true value or class of each row.
            groups: A label for each row, or a table in which each combination of values is a group.

        Returns:
            The score of each group that has rows in `X`, by label.
        """
        if groups is None:
            raise UsageError(
                "The worst-group scorer was given no groups. GridSearchCV and cross_validate pass them on "
                "only after sklearn.set_config(enable_metadata_routing=True)."
            )
        check_consistent_length(X, y)
        X, y = indexable(X, y)
        groups = Groups.from_labels(groups, len(y))
        score = self._scorer(estimator)
        return {
            label: float(score(estimator, _safe_indexing(X, rows), _safe_indexing(y, rows)))
            for label, rows in zip(groups.labels, groups.members(), strict=True)
        }

    def get_metadata_routing(self) -> Any:
        """Return the request by which scikit-learn's searches pass `groups` to this scorer."""
        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="groups", alias=True)
        return request

    def _scorer(self, estimator: Any) -> Any:
        if self.scoring == "neg_log_loss":  # It cannot infer the classes from a group that has only one.
            return make_scorer(
                log_loss, greater_is_better=False, response_method="predict_proba", labels=estimator.classes_
            )
        default = "accuracy" if is_classifier(estimator) else "neg_mean_squared_error"
        return check_scoring(estimator, self.scoring or default)
