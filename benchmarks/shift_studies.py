"""The experiments behind shift.py, through the public estimators. The tests run some of them too."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dsir.shift import DensityRatioWarning, GroupDROClassifier, ShiftedLinearRegression, WorstGroupScorer

NOISE = 0.3
# The mean and standard deviation of x.
TRAINING = (0.5, 0.5)
TARGET = (0.0, 0.3)
DEGREES = (0, 1, 2)
FLATTENINGS = (0, 1, "auto")
STRENGTHS = (1e-5, 0.1)  # of the L2 penalty
METHODS = {
    "ERM": None,
    "Reweighting": {"objective": "balanced"},
    "DRO": {},
    "DRO, adjustment 1": {"group_adjustment": 1},
}


def curve(x):
    return x**3 - x


def ratio(x):
    return norm.pdf(x, *TARGET) / norm.pdf(x, *TRAINING)


def powers(x, degree):
    return np.vander(x, degree + 1)


def polynomial(x, y, ratios, degree, flattening):
    with warnings.catch_warnings(action="ignore", category=DensityRatioWarning):
        return ShiftedLinearRegression(flattening, fit_intercept=False).fit(powers(x, degree), y, ratios)


def cubic_sample(seed, rows=100):
    random = np.random.default_rng(seed)
    x = random.normal(*TRAINING, rows)
    return x, curve(x) + random.normal(0, NOISE, rows)


def population_optimism(quantiles=200_000):
    """Shimodaira's Table 3. The sample is a quadrature: quantiles of x, each with six noises whose first
    five moments are the normal's."""
    x = np.repeat(norm.ppf((np.arange(quantiles) + 0.5) / quantiles, *TRAINING), 6)
    y = curve(x) + NOISE * np.sqrt(3) * np.tile([-1, 0, 0, 0, 0, 1], quantiles)
    return [polynomial(x, y, ratio(x), *cell).optimism_ for cell in product(DEGREES, (0, 1))]


def target_losses(seeds, rows=100):
    """Shimodaira's Table 4, 2n times the target's KL, as seeds × degrees and the chosen × flattenings."""
    nodes, shares = np.polynomial.hermite_e.hermegauss(4)
    nodes = TARGET[0] + TARGET[1] * nodes
    shares /= shares.sum()
    losses = np.empty((len(seeds), len(DEGREES) + 1, len(FLATTENINGS)))
    for seed, table in zip(seeds, losses, strict=True):
        x, y = cubic_sample(seed, rows)
        ratios = ratio(x)
        for column, flattening in zip(table.T, FLATTENINGS, strict=True):
            models = [polynomial(x, y, ratios, degree, flattening) for degree in DEGREES]
            for degree, model in enumerate(models):
                error = NOISE**2 + shares @ (powers(nodes, degree) @ model.coef_ - curve(nodes)) ** 2
                column[degree] = rows * (
                    np.log(model.noise_variance_ / NOISE**2) + error / model.noise_variance_ - 1
                )
            column[-1] = column[np.argmin([model.criterion_ for model in models])]
    return losses


def spurious(random, sizes):
    """The second column is sharper than the first, and agrees with the label in the two large groups."""
    groups = np.repeat(np.arange(4), sizes)
    y = 2 * (groups // 2) - 1
    attribute = 2 * (groups % 2) - 1
    rows = len(groups)
    signal = [random.normal(y, 0.8), random.normal(attribute, 0.2), np.ones(rows)]
    return np.column_stack([*signal, random.normal(0, np.sqrt(9 / 1000), (rows, 1000))]), y, groups


def fit_by(method, X, y, groups, **settings):
    options = METHODS[method]
    if options is None:  # With one group, this is the ordinary fit.
        return GroupDROClassifier(**settings).fit(X, y, np.zeros(len(y)))
    return GroupDROClassifier(**options, **settings).fit(X, y, groups)


def accuracies(model, X, y, groups, shares):
    by_group = np.array(list(WorstGroupScorer().by_group(model, X, y, groups).values()))
    return 100 * by_group.min(), 100 * by_group @ shares / np.sum(shares)


def synthetic(seed, exact=False, methods=METHODS):
    """Methods × strengths × (the worst group's accuracy, and the mean by training shares)."""
    random = np.random.default_rng(seed)
    sizes = [450, 50, 25, 225]
    training = spurious(random, sizes)
    test = spurious(random, [1000] * 4)
    descent = {"solver": "sgd", "batch_size": sum(sizes), "max_iter": 3000, "learning_rate": 0.5}
    settings = {"fit_intercept": False} | ({} if exact else descent | {"group_step_size": 0.1})
    return [
        [accuracies(fit_by(method, *training, l2=l2, **settings), *test, sizes) for l2 in STRENGTHS]
        for method in methods
    ]


def adult(path):
    """As `synthetic`, with the groups sex × income."""
    table = pd.read_csv(path)
    training, test = (table[table["split"] == split] for split in ("train", "test"))
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    features = table.columns.drop(["income", "split"])
    crossed = ["sex", "income"]
    X = encoder.fit_transform(training[features])
    sizes = training.groupby(crossed).size().to_numpy()

    def evaluate(method, l2):
        model = make_pipeline(encoder, fit_by(method, X, training["income"], training[crossed], l2=l2))
        return accuracies(model, test[features], test["income"], test[crossed], sizes)

    return [[evaluate(method, l2) for l2 in STRENGTHS] for method in METHODS]
