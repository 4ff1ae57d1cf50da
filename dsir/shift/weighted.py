"""Weighted maximum likelihood under covariate shift, and its information criterion IC_w (Shimodaira 2000)."""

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
from dsir.shift.linear import Classifier, LabelledData, LinearModel, Regressor
from dsir.simd.jit import Floats

_AUTO_FLATTENINGS = np.arange(21) / 20
_MIN_VARIANCE = 1e-24  # A residual variance under this fraction of y's is only rounding.
_DIVERGING_MESSAGE = (
    "A coefficient grows without end, as for a category that lacks a class, or a class that has no weight. "
    "The model is too sure of those rows, and criterion_ flatters it. Set l2 above 0, or merge rare ones."
)


@dataclass(frozen=True)
class _Criterion:
    """IC_w and its two terms, which are NaN if the likelihood has no maximum."""

    deviance: float = math.nan
    optimism: float = math.nan
    noise_variance: float | None = None  # of a regression

    @property
    def value(self) -> float:
        return self.deviance + self.optimism


@dataclass(frozen=True)
class _FlattenedFit:
    flattening: float
    coefficients: Floats
    diverging: bool
    criterion: _Criterion


class ShiftedModel(LinearModel):
    """The settings, the fit and the score that the two regressions share."""

    # Routed without being asked for: ratios that were passed and then ignored would give a wrong model.
    __metadata_request__fit = {"density_ratio": True}  # noqa: RUF012
    __metadata_request__score = {"density_ratio": True}  # noqa: RUF012
    _why_unbounded: str  # why the likelihood may have no maximum, and the fix

    def __init__(self, flattening: float | str = 1.0, *, l2: float = 0.0, fit_intercept: bool = True) -> None:
        self.flattening = flattening
        self.l2 = l2
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, density_ratio: Any = None) -> Self:
        """Fit the model, with each row weighted by its density ratio to the power `flattening`.

        Args:
            X: The training rows, dense or sparse.
            y: The value or class of each row.
            density_ratio: The target's density over the training data's, at each row. None means no shift.

        Returns:
            This estimator.
        """
        auto = isinstance(self.flattening, str) and self.flattening == "auto"
        grid = _AUTO_FLATTENINGS if auto else [number_up_to('flattening, unless "auto",', self.flattening, 1)]
        l2 = number_up_to("l2", self.l2)
        data = self._prepare(X, y)
        ratios = weights.checked_ratios(density_ratio, len(data.y))

        fits = self._fit_path(data, ratios, grid if np.ptp(ratios) else grid[:1], l2)
        criteria = np.array([fit.criterion.value for fit in fits])
        if np.isnan(criteria).all():
            if len(fits) > 1:
                raise DataError(f'flattening="auto" needs IC_w, which is undefined: {self._why_unbounded}')
            warnings.warn(f"criterion_ is NaN: {self._why_unbounded}", ConvergenceWarning, stacklevel=2)
        best = fits[int(np.argmin(np.nan_to_num(criteria, nan=np.inf)))]
        if best.diverging and is_classifier(self) and not math.isnan(best.criterion.deviance):
            warnings.warn(_DIVERGING_MESSAGE, ConvergenceWarning, stacklevel=2)

        self._set_coefficients(data, best.coefficients)
        self.flattening_ = best.flattening
        self.optimism_ = best.criterion.optimism
        self.criterion_ = best.criterion.value
        self.criterion_path_ = {fit.flattening: fit.criterion.value for fit in fits}
        if best.criterion.noise_variance is not None:
            self.noise_variance_ = best.criterion.noise_variance
        shares = weights.row_shares(ratios, best.flattening)
        self.effective_sample_size_ = weights.effective_sample_size(shares)
        if auto:
            fix = "IC_w rests on those rows. Clip the ratios."
            weights.warn_if_concentrated(weights.row_shares(ratios, 1), fix)
        else:
            weights.warn_if_concentrated(shares, "Lower flattening, or clip the ratios.")
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, density_ratio: Any = None) -> float:
        """Return R², or a classifier's accuracy.

        Args:
            X: The rows to score the model on.
            y: The true value or class of each row.
            sample_weight: A weight for each row.
            density_ratio: Multiplies the weights, so that the result estimates the score on the target.
        """
        if density_ratio is not None:
            shares = weights.row_shares(weights.checked_ratios(density_ratio, len(y)), 1)
            sample_weight = shares if sample_weight is None else shares * np.asarray(sample_weight)
        return float(super().score(X, y, sample_weight))

    def _fit_path(self, data: LabelledData, ratios: Floats, grid: Any, l2: float) -> list[_FlattenedFit]:
        """Fit at each flattening of the rising `grid`, starting from the previous fit's coefficients."""
        names = [repr(name) for name in getattr(self, "feature_names_in_", range(self.n_features_in_))]
        fits: list[_FlattenedFit] = []
        for flattening in map(float, grid):
            shares = weights.row_shares(ratios, flattening)
            try:
                design = Design(data, shares, l2, bool(self.fit_intercept), names)
            except RankDeficient:
                if not fits:
                    raise
                break  # Weights that are more uneven still would not restore the rank.
            fit = newton.fit(data, design, shares, ratios, fits[-1].coefficients if fits else None)
            if not fit.converged:
                message = f"The fit at flattening {flattening:g} did not converge. Raise l2."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            diverging = fit.diverging or any(earlier.diverging for earlier in fits)
            criterion = self._criterion(data, fit, shares, ratios, l2)
            fits.append(_FlattenedFit(flattening, fit.coefficients, diverging, criterion))
        return fits

    def _criterion(
        self, data: LabelledData, fit: newton.NewtonFit, shares: Floats, ratios: Floats, l2: float
    ) -> _Criterion:
        raise NotImplementedError


class ShiftedLinearRegression(ShiftedModel, Regressor):
    """Least squares under covariate shift: the target's rows are not distributed as the training rows are.

    Parameters
    ----------
    flattening : float from 0 to 1, or "auto"
        Rows are weighted by their density ratio to this power: 0 ignores the shift, and 1 corrects it in
        full, at a cost in variance. "auto" takes the multiple of 0.05 that has the least IC_w.
    l2 : float
        Adds l2/2 |coef|² to half the weighted mean squared error. Ridge's alpha is l2 × rows.
    fit_intercept : bool
        Whether the model has an intercept.

    Attributes
    ----------
    coef_, intercept_ : as in LinearRegression
    flattening_ : the power that was used
    criterion_ : IC_w, which divided by twice the ratios' sum estimates the log loss on the target
    optimism_ : the part of IC_w that corrects for judging a fit by its own rows
    criterion_path_ : IC_w for each power that was tried
    effective_sample_size_ : (Σw)² / Σw², for the weights w that were used
    noise_variance_ : the weighted mean squared residual
    """

    _why_unbounded = (
        "y is fitted exactly, so there is no noise to estimate. Look for y among the columns of X."
    )

    def _criterion(
        self, data: LabelledData, fit: newton.NewtonFit, shares: Floats, ratios: Floats, l2: float
    ) -> _Criterion:
        scaled_variance = 2 * float(shares @ fit.losses)
        noise_variance = scaled_variance * data.y_scale**2
        if scaled_variance < _MIN_VARIANCE:
            return _Criterion(noise_variance=noise_variance)
        squares = 2 * fit.losses / scaled_variance  # of the standardised residuals
        deviance = ratios @ (squares + math.log(2 * math.pi * noise_variance))
        # The variance is a parameter too, whose gradient is uncorrelated with the coefficients'.
        trace = fit.trace / scaled_variance + (ratios * shares) @ (squares - 1) ** 2 / 2
        return _Criterion(float(deviance), 2 * float(trace), noise_variance)


class ShiftedLogisticRegression(ShiftedModel, Classifier):
    """Logistic regression, binary or multinomial, under covariate shift.

    The parameters and attributes are those of `ShiftedLinearRegression`, without `noise_variance_` and
    with `classes_`. `l2` adds l2/2 |coef|² to the weighted mean log loss, so LogisticRegression's C is
    1 / (l2 × rows). Unlike that class, this one has no penalty by default.
    """

    _why_unbounded = "the classes are separable, so the coefficients grow without end. Set l2 above 0."

    def _criterion(
        self, data: LabelledData, fit: newton.NewtonFit, shares: Floats, ratios: Floats, l2: float
    ) -> _Criterion:
        if not l2 and data.loss.metric(fit.scores, data.y)[shares > 0].all():
            return _Criterion()
        return _Criterion(2 * float(ratios @ fit.losses), 2 * fit.trace)
