"""Group distributionally robust optimisation (DRO): linear models that minimise their worst group's loss."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from dsir.errors import UsageError
from dsir.options import number_up_to, one_of, positive_number, share, whole_number
from dsir.shift.exact import ExactSolver
from dsir.shift.groups import Groups
from dsir.shift.linear import Classifier, LabelledData, LinearModel, Regressor, linear_scores
from dsir.shift.objective import GroupObjective
from dsir.shift.online import OnlineSolver
from dsir.shift.problem import IterateCallback, Problem
from dsir.shift.stopping import EarlyStopping, LastIterate, split_by_group

_DEFAULT_MAX_ITER = 5_000  # of L-BFGS


class GroupDROModel(LinearModel):
    """The settings and the fit that the classifier and the regressor share."""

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
        """Fit the model. Groups are needed here, but not to predict.

        Args:
            X: The training rows, dense or sparse.
            y: The value or class of each row.
            groups: A label for each row, or a table in which each combination of values is a group.
            X_val: Validation rows for early stopping, which then holds no training rows out.
            y_val: As `y`, for `X_val`.
            groups_val: As `groups`, for `X_val`.

        Returns:
            This estimator.
        """
        objective = GroupObjective.from_settings(self.objective, self.cvar_alpha, self.group_adjustment)
        l2 = number_up_to("l2", self.l2)
        solve = self._solver()
        patience = whole_number("n_iter_no_change", self.n_iter_no_change, 1)
        fraction = share("validation_fraction", self.validation_fraction)
        if fraction == 1:
            raise UsageError("validation_fraction must be under 1, to leave rows to train on.")

        data = self._prepare(X, y)
        groups = _training_groups(groups, len(data.y))
        validation = self._validation_set(data, groups, X_val, y_val, groups_val)
        if self.early_stopping and not validation:
            training_rows, held_out = split_by_group(groups, fraction, check_random_state(self.random_state))
            validation = (data.take(held_out), groups.take(held_out))
            data = data.take(training_rows)
            groups = groups.take(training_rows)

        kept = EarlyStopping(*validation, objective, patience) if validation else LastIterate()
        if not solve(Problem(data, groups, objective, l2, bool(self.fit_intercept)), kept):
            message = f"L-BFGS did not converge in {kept.iterations:,} iterations. Raise max_iter or l2."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

        self._set_coefficients(data, kept.coefficients)
        losses, _ = data.loss(linear_scores(data.X, kept.coefficients), data.y)
        self.groups_ = groups.labels
        self.group_weights_ = kept.weights
        self.group_losses_ = groups.means(losses) * data.y_scale**2
        self.n_iter_ = kept.iterations
        self.validation_scores_ = np.array(kept.validation_scores)
        return self

    def _solver(self) -> Callable[[Problem, IterateCallback], bool]:
        """Check the solver's settings, and return a function that solves and says whether it converged."""
        max_iter = None if self.max_iter is None else whole_number("max_iter", self.max_iter, 1)
        sgd_settings: dict[str, Any] = {}
        for name in ("learning_rate", "group_step_size"):
            if getattr(self, name) != "auto":
                sgd_settings[name] = positive_number(f'{name}, unless "auto",', getattr(self, name))
        if self.batch_size != "auto":
            sgd_settings["batch_size"] = whole_number('batch_size, unless "auto",', self.batch_size, 1)
        if one_of("solver", self.solver, ("lbfgs", "sgd")) == "sgd":
            return OnlineSolver(check_random_state(self.random_state), max_iter, **sgd_settings).solve
        if sgd_settings:
            raise UsageError(f'{next(iter(sgd_settings))} is for solver="sgd".')
        tol = positive_number("tol", self.tol)
        iterations = max_iter or _DEFAULT_MAX_ITER
        return lambda problem, callback: ExactSolver(problem, callback).solve(iterations, tol)

    def _validation_set(
        self, training: LabelledData, groups: Groups, X_val: Any, y_val: Any, groups_val: Any
    ) -> tuple[LabelledData, Groups] | None:
        given = [argument is not None for argument in (X_val, y_val, groups_val)]
        if not any(given):
            return None
        if not (all(given) and self.early_stopping):
            raise UsageError("X_val, y_val and groups_val go together, and with early_stopping=True.")
        data = self._prepare(X_val, y_val, training)
        groups_val = Groups.from_labels(groups_val, len(data.y), "groups_val", "X_val")
        groups.require(groups_val.labels, "Check that groups_val is labelled as groups is, or drop its rows.")
        return data, groups_val


def _training_groups(labels: Any, rows: int) -> Groups:
    if labels is None:
        warnings.warn(
            "No groups were given, so this is an ordinary fit. GridSearchCV and cross_validate pass groups "
            "on only after sklearn.set_config(enable_metadata_routing=True).",
            stacklevel=3,
        )
        return Groups([0], np.zeros(rows, np.int64))
    groups = Groups.from_labels(labels, rows)
    categories = getattr(getattr(labels, "dtype", None), "categories", ())
    groups.require(categories, "Add some, or give np.asarray(groups), which has no unused categories.")
    return groups


class GroupDROClassifier(Classifier, GroupDROModel):
    """Logistic regression, binary or multinomial, that minimises the log loss of its worst group.

    Parameters
    ----------
    objective : "worst", "cvar" or "balanced"
        The highest of the groups' mean losses; the mean loss of the worst groups that make up `cvar_alpha`
        of the rows; or the mean of the groups' losses, which is plain reweighting.
    cvar_alpha : float above 0, up to 1
        For "cvar": the fraction of the rows that the worst groups make up.
    group_adjustment : float
        Adds group_adjustment / sqrt(group size) to each group's loss, which favours small groups.
    l2 : float
        Adds l2/2 |coef|² to the objective, as SGDClassifier's alpha does.
    fit_intercept : bool
        Whether the model has an intercept.
    solver : "lbfgs" or "sgd"
        "lbfgs" finds the optimum. "sgd" is the online algorithm of Sagawa et al., for many rows.
    max_iter : int or None
        For "lbfgs", the limit on iterations: by default 5,000. For "sgd", the number of epochs: by default
        enough for 3,000 steps, and at least 5.
    tol : float
        "lbfgs" stops when the gradient is under tol and the duality gap under 10 tol, relative to the loss.
    batch_size : int or "auto"
        For "sgd". Each batch has rows of every group. The size of the data gives full-batch descent.
    learning_rate : float or "auto"
        For "sgd". A number is a constant step of plain descent; "auto" is Adam on scaled columns.
    group_step_size : float or "auto"
        For "sgd" and "worst": the constant step of the groups' log-weights. "auto" scales with the losses.
    early_stopping : bool
        Keep the iterate whose worst group (under "cvar", groups) scores best on validation rows, and stop
        after `n_iter_no_change` iterations or epochs without a better one.
    validation_fraction : float
        The fraction of each group that early stopping holds out, unless `fit` is given `X_val`.
    n_iter_no_change : int
        The patience of early stopping, in iterations or epochs.
    random_state : int, RandomState or None
        Seeds the batches of "sgd", and the choice of rows to hold out.

    Attributes
    ----------
    classes_, coef_, intercept_ : as in LogisticRegression
    groups_ : the groups' labels, sorted
    group_weights_ : the groups' weights at the iterate that was kept; for "sgd", the mean over its epoch
    group_losses_ : the groups' mean training losses
    n_iter_ : the iterations or epochs that were run
    validation_scores_ : the worst group's validation accuracy after each iteration or epoch
    """


class GroupDRORegressor(Regressor, GroupDROModel):
    """Linear regression that minimises half the mean squared error of its worst group.

    The parameters and attributes are those of `GroupDROClassifier`, without `classes_`. The validation score
    is minus the worst group's mean squared error. `group_adjustment` is in the units of the loss, and a
    number for `group_step_size` applies to the loss over the variance of y.
    """
