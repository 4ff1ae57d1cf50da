"""Linear models that minimise the loss of their worst group."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from dsir.errors import UsageError
from dsir.options import number_up_to, one_of, positive_number, share, whole_number
from dsir.shift.exact import Exact
from dsir.shift.groups import Groups, refuse_empty
from dsir.shift.linear import Classifier, Data, Linear, Regressor
from dsir.shift.objective import Objective
from dsir.shift.online import Online
from dsir.shift.problem import Problem, Watcher, scores
from dsir.shift.stopping import Keeper, Stopper, Validation, held_out

_MOST_ITERATIONS = 5_000


class GroupDRO(Linear):
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        objective: str = "worst",
        *,
        cvar_alpha: float = 0.2,
        group_adjustment: float = 0.0,
        l2: float = 1e-4,
        fit_intercept: bool = True,
        solver: str = "lbfgs",
        max_iter: int | None = None,
        tol: float = 1e-6,
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        group_step_size: float | str = "auto",
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        random_state: Any = None,
    ) -> None:
        self.objective = objective
        self.cvar_alpha = cvar_alpha
        self.group_adjustment = group_adjustment
        self.l2 = l2
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.group_step_size = group_step_size
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups_val: Any = None,
    ) -> Self:
        """`groups` has a label for each row, or is a table whose columns are crossed. `predict` needs none.

        With `X_val`, `y_val` and `groups_val`, early stopping judges by those and holds no rows out.
        """
        objective = Objective.of(self.objective, self.cvar_alpha, self.group_adjustment)
        l2, solver = number_up_to("l2", self.l2), self._solver()
        patience = whole_number("n_iter_no_change", self.n_iter_no_change, 1)
        if (fraction := share("validation_fraction", self.validation_fraction)) == 1:
            raise UsageError("validation_fraction must be under 1, to leave rows to train on.")
        data = self._data(X, y)
        known = _training_groups(groups, len(data.y))
        validation = self._validation(data, known, X_val, y_val, groups_val)
        if self.early_stopping and not validation:
            kept, held = held_out(known, fraction, check_random_state(self.random_state))
            validation = data.take(held), known.take(held)
            data, known = data.take(kept), known.take(kept)
        keeper = Stopper(validation, objective, patience) if validation else Keeper()
        if not solver(Problem(data, known, objective, l2, bool(self.fit_intercept)), keeper):
            message = f"L-BFGS did not converge in {keeper.iterations:,} iterations. Raise max_iter or l2."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._store(data, keeper.coefficients)
        losses, _ = data.loss(scores(data.X, keeper.coefficients), data.y)
        self.groups_, self.group_weights_ = known.labels, keeper.weights
        self.group_losses_ = known.means(losses) * data.unit**2
        self.n_iter_, self.validation_scores_ = keeper.iterations, np.array(keeper.scores)
        return self

    def _solver(self) -> Callable[[Problem, Watcher], bool]:
        """It says whether it came to its end in good order."""
        most = None if self.max_iter is None else whole_number("max_iter", self.max_iter, 1)
        checks: dict[str, Any] = dict.fromkeys(("learning_rate", "group_step_size"), positive_number)
        checks["batch_size"] = partial(whole_number, least=1)
        given = {
            name: check(f'{name}, unless "auto",', getattr(self, name))
            for name, check in checks.items()
            if getattr(self, name) != "auto"
        }
        if one_of("solver", self.solver, ("lbfgs", "sgd")) == "sgd":
            return Online(check_random_state(self.random_state), most, **given).solve
        if given:
            raise UsageError(f'{next(iter(given))} is for solver="sgd".')
        tol = positive_number("tol", self.tol)
        return lambda problem, watcher: Exact(problem, watcher).solve(most or _MOST_ITERATIONS, tol)

    def _validation(self, like: Data, known: Groups, X: Any, y: Any, groups: Any) -> Validation | None:
        if not any(given := [its is not None for its in (X, y, groups)]):
            return None
        if not (all(given) and self.early_stopping):
            raise UsageError("X_val, y_val and groups_val go together, and with early_stopping=True.")
        data = self._data(X, y, like)
        found = Groups.of(groups, len(data.y), "groups_val", "X_val")
        refuse_empty(known, found.labels, "Check that groups_val is labelled as groups is, or drop its rows.")
        return data, found


def _training_groups(given: Any, rows: int) -> Groups:
    if given is None:
        warnings.warn(
            "No groups were given, so this is an ordinary fit. GridSearchCV and cross_validate pass groups "
            "on only after sklearn.set_config(enable_metadata_routing=True).",
            stacklevel=3,
        )
        return Groups([0], np.zeros(rows, np.int64))
    groups = Groups.of(given, rows)
    declared = getattr(getattr(given, "dtype", None), "categories", ())
    refuse_empty(groups, declared, "Add some, or give np.asarray(groups), which has no unused categories.")
    return groups


class GroupDROClassifier(Classifier, GroupDRO):
    """Logistic regression, binary or multinomial, that minimises the log loss of its worst group.

    Parameters
    ----------
    objective : "worst", "cvar" or "balanced"
        The highest of the groups' mean losses; the mean loss of the worst groups that make up `cvar_alpha`
        of the rows; or the mean of the groups' losses, which is plain reweighting.
    cvar_alpha : float above 0, up to 1
    group_adjustment : float
        This over the root of a group's size is added to its loss, which favours small groups.
    l2 : float
        Adds l2/2 |coef|² to the objective, as SGDClassifier's alpha does.
    fit_intercept : bool
    solver : "lbfgs" or "sgd"
        "lbfgs" finds the optimum. "sgd" is the online algorithm of Sagawa et al., for many rows.
    max_iter : int or None
        The most iterations of "lbfgs", by default 5,000. The epochs of "sgd", by default enough for 3,000
        steps and at least 5.
    tol : float
        For "lbfgs": it stops at this gradient and ten times this duality gap, relative to the objective.
    batch_size : int or "auto"
        For "sgd". Each batch has rows of every group. As many as there are rows gives full-batch descent.
    learning_rate : float or "auto"
        For "sgd". A number is a constant step of plain descent; "auto" is Adam on scaled columns.
    group_step_size : float or "auto"
        For "sgd" and "worst": the constant step of the groups' log-weights. "auto" follows the losses' size.
    early_stopping : bool
        Keep the iterate whose worst group (under "cvar", groups) scores best on validation rows, and stop
        after `n_iter_no_change` iterations or epochs without a better one.
    validation_fraction : float
        Of each group, held out for early stopping unless `fit` is given `X_val`.
    n_iter_no_change : int
    random_state : int, RandomState or None

    Attributes
    ----------
    classes_, coef_, intercept_ : as in LogisticRegression
    groups_ : the groups' labels, sorted
    group_weights_ : their weights at the iterate that was kept; for "sgd", the mean over its epoch
    group_losses_ : their mean training losses
    n_iter_ : the iterations or epochs that were run
    validation_scores_ : the worst group's validation accuracy after each
    """


class GroupDRORegressor(Regressor, GroupDRO):
    """Linear regression that minimises half the mean squared error of its worst group.

    The parameters and attributes are those of `GroupDROClassifier`, without `classes_`. The validation score
    is minus the worst group's mean squared error. `group_adjustment` is in the units of the loss, and a
    number for `group_step_size` applies to the loss over the variance of y.
    """
