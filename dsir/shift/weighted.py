"""Weighted maximum likelihood under covariate shift, and its information criterion (Shimodaira 2000)."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from dsir.errors import DataError
from dsir.options import number_up_to
from dsir.shift import newton, weights
from dsir.shift.design import Design, RankDeficient
from dsir.shift.linear import Classifier, Data, Linear, Regressor
from dsir.simd.jit import Floats

FLATTENINGS = np.arange(21) / 20
_EXACT = 1e-24  # of the variance of y; a smaller residual variance is rounding
_RUNAWAY = (
    "A coefficient grows without end, as for a category that lacks a class, or a class that has no weight. "
    "The model is too sure of those rows, and criterion_ flatters it. Set l2 above 0, or merge rare ones."
)


@dataclass(frozen=True)
class _Trial:
    flattening: float
    coefficients: Floats
    runaway: bool
    deviance: float  # this and the optimism are NaN if the likelihood has no maximum
    optimism: float
    noise_variance: float | None = None

    @property
    def criterion(self) -> float:
        return self.deviance + self.optimism


class Shifted(Linear):
    # Routed without being asked for: ratios that were passed and then ignored would give a wrong model.
    __metadata_request__fit = {"density_ratio": True}  # noqa: RUF012
    __metadata_request__score = {"density_ratio": True}  # noqa: RUF012
    _unbounded: str  # why the likelihood may have no maximum, and the fix

    def __init__(self, flattening: float | str = 1.0, *, l2: float = 0.0, fit_intercept: bool = True) -> None:
        self.flattening = flattening
        self.l2 = l2
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, density_ratio: Any = None) -> Self:
        """`density_ratio` is the target's density over the training data's, at each row. None is no shift."""
        auto = isinstance(self.flattening, str) and self.flattening == "auto"
        grid = FLATTENINGS if auto else [number_up_to('flattening, unless "auto",', self.flattening, 1)]
        l2, data = number_up_to("l2", self.l2), self._data(X, y)
        ratios = weights.checked(density_ratio, len(data.y))
        trials = self._trials(data, ratios, grid if np.ptp(ratios) else grid[:1], l2)
        criteria = np.array([trial.criterion for trial in trials])
        if np.isnan(criteria).all():
            if len(trials) > 1:
                raise DataError(f'flattening="auto" needs IC_w, which is undefined: {self._unbounded}')
            warnings.warn(f"criterion_ is NaN: {self._unbounded}", ConvergenceWarning, stacklevel=2)
        best = trials[int(np.argmin(np.nan_to_num(criteria, nan=np.inf)))]
        if best.runaway and is_classifier(self) and not math.isnan(best.deviance):
            warnings.warn(_RUNAWAY, ConvergenceWarning, stacklevel=2)
        self._store(data, best.coefficients)
        self.flattening_, self.optimism_ = best.flattening, best.optimism
        self.criterion_ = best.criterion
        self.criterion_path_ = {its.flattening: its.criterion for its in trials}
        if best.noise_variance is not None:
            self.noise_variance_ = best.noise_variance
        shares = weights.flattened(ratios, best.flattening)
        self.effective_sample_size_ = weights.effective_size(shares)
        if len(grid) > 1:
            weights.warn_if_few(weights.flattened(ratios, 1), "IC_w rests on those rows. Clip the ratios.")
        else:
            weights.warn_if_few(shares, "Lower flattening, or clip the ratios.")
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, density_ratio: Any = None) -> float:
        """R², or a classifier's accuracy. With `density_ratio`, an estimate of that on the target."""
        if density_ratio is not None:
            ratios = weights.flattened(weights.checked(density_ratio, len(y)), 1)
            sample_weight = ratios if sample_weight is None else ratios * np.asarray(sample_weight)
        return float(super().score(X, y, sample_weight))

    def _trials(self, data: Data, ratios: Floats, grid: Any, l2: float) -> list[_Trial]:
        given = getattr(self, "feature_names_in_", range(self.n_features_in_))
        names, trials = [repr(name) for name in given], list[_Trial]()
        for flattening in map(float, grid):
            shares = weights.flattened(ratios, flattening)
            try:
                design = Design(data, shares, l2, bool(self.fit_intercept), names)
            except RankDeficient:
                if not trials:
                    raise
                break  # weights that are more uneven still would not mend it
            fit = newton.fit(data, design, shares, ratios, trials[-1].coefficients if trials else None)
            if not fit.converged:
                message = f"The fit at flattening {flattening:g} did not converge. Raise l2."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            runaway = fit.runaway or any(trial.runaway for trial in trials)
            judged = self._judged(data, fit, shares, ratios, l2)
            trials.append(_Trial(flattening, fit.coefficients, runaway, *judged))
        return trials

    def _judged(self, data: Data, fit: newton.Fit, shares: Floats, ratios: Floats, l2: float) -> Any:
        """The last fields of a `_Trial`."""
        raise NotImplementedError


class ShiftedLinearRegression(Shifted, Regressor):
    """Least squares for a target whose rows are distributed otherwise than the training data's.

    Parameters
    ----------
    flattening : float from 0 to 1, or "auto"
        Rows are weighted by their density ratio to this power: 0 ignores the shift, and 1 corrects it in
        full, at a cost in variance. "auto" takes the multiple of 0.05 that has the least IC_w.
    l2 : float
        Adds l2/2 |coef|² to half the weighted mean squared error. It is Ridge's alpha over the rows.
    fit_intercept : bool

    Attributes
    ----------
    coef_, intercept_ : as in LinearRegression
    flattening_ : the power that was used
    criterion_ : IC_w; over twice the ratios' sum, it estimates the log loss on the target
    optimism_ : the part of IC_w that corrects for judging a fit by its own rows
    criterion_path_ : IC_w for each power that was tried
    effective_sample_size_ : of the weights that were used
    noise_variance_ : the weighted mean squared residual
    """

    _unbounded = "y is fitted exactly, so there is no noise to estimate. Look for y among the columns of X."

    def _judged(self, data: Data, fit: newton.Fit, shares: Floats, ratios: Floats, l2: float) -> Any:
        variance = 2 * float(shares @ fit.losses)
        noise = variance * data.unit**2
        if variance < _EXACT:
            return math.nan, math.nan, noise
        squares = 2 * fit.losses / variance
        deviance = ratios @ (squares + math.log(2 * math.pi * noise))
        # The variance is a parameter too, whose slope is uncorrelated with those of the coefficients.
        trace = fit.trace / variance + (ratios * shares) @ (squares - 1) ** 2 / 2
        return float(deviance), 2 * float(trace), noise


class ShiftedLogisticRegression(Shifted, Classifier):
    """Logistic regression, binary or multinomial, for a target whose rows are distributed otherwise.

    The parameters and attributes are those of `ShiftedLinearRegression`, without `noise_variance_` and
    with `classes_`. `l2` adds l2/2 |coef|² to the weighted mean log loss, so LogisticRegression's C is
    1 / (l2 × rows). Unlike that class, this one has no penalty by default.
    """

    _unbounded = "the classes are separable, so the coefficients grow without end. Set l2 above 0."

    def _judged(self, data: Data, fit: newton.Fit, shares: Floats, ratios: Floats, l2: float) -> Any:
        if not l2 and data.loss.merit(fit.scores, data.y)[shares > 0].all():
            return math.nan, math.nan
        return 2 * float(ratios @ fit.losses), 2 * fit.trace
