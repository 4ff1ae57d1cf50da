"""scikit-learn estimators for distribution shift: importance weighting, and group DRO."""

from dsir.shift.choice import Choice, choose_model
from dsir.shift.dro import GroupDROClassifier, GroupDRORegressor
from dsir.shift.scorer import WorstGroupScorer
from dsir.shift.tables import table_density_ratio
from dsir.shift.text import text_density_ratio
from dsir.shift.weighted import ShiftedLinearRegression, ShiftedLogisticRegression
from dsir.shift.weights import DensityRatioWarning

__all__ = [
    "Choice",
    "DensityRatioWarning",
    "GroupDROClassifier",
    "GroupDRORegressor",
    "ShiftedLinearRegression",
    "ShiftedLogisticRegression",
    "WorstGroupScorer",
    "choose_model",
    "table_density_ratio",
    "text_density_ratio",
]
