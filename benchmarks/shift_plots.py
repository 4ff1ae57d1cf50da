"""The plots that shift.py draws."""

import numpy as np
import shift_studies as studies
from matplotlib.figure import Figure


def panels(count):
    figure = Figure(figsize=(9, 3.3), dpi=100, layout="constrained")
    axes = figure.subplots(1, count)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def flattening(path):
    figure, (left, right) = panels(2)
    x, y = studies.cubic_sample(0)
    ratios = studies.ratio(x)
    grid = np.linspace(-0.8, 1.5, 100)
    left.scatter(x, y, 4 + 12 * ratios, color="0.6", label="training rows, sized by ratio")
    left.plot(grid, studies.curve(grid), "k:", label="true curve")
    for power in (0, 1):
        line = studies.powers(grid, 1) @ studies.polynomial(x, y, ratios, 1, power).coef_
        left.plot(grid, line, label=f"flattening {power}")
    left.set(title="A line for a target around x = 0", xlabel="x", ylabel="y")
    for degree, colour in zip(studies.DEGREES, ("C2", "C3", "C4"), strict=True):
        tried = studies.polynomial(x, y, ratios, degree, "auto").criterion_path_
        right.plot(list(tried), list(tried.values()), color=colour, label=f"degree {degree}")
    right.set(title="The criterion on the same rows", xlabel="flattening", ylabel="IC_w")
    for axis in (left, right):
        axis.legend(frameon=False)
    figure.savefig(path)


def worst_groups(path, results):
    figure, axes = panels(max(len(results), 2))
    positions = np.arange(len(studies.METHODS))
    for axis, (title, table) in zip(axes, results.items(), strict=False):
        for k, l2 in enumerate(studies.STRENGTHS):
            bars = axis.bar(positions + 0.4 * k - 0.2, table[:, k, 0], 0.38, label=f"l2 = {l2:g}")
            axis.bar_label(bars, fmt="%.0f")
        axis.set_xticks(positions, [name.replace(", ", ",\n") for name in studies.METHODS])
        axis.set(title=title, ylim=(0, 100), ylabel="worst group's test accuracy, %")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside right upper")
    figure.savefig(path)


def fading(path, checkpoints, results):
    figure, axes = panels(len(results))
    for axis, (title, runs) in zip(axes, results.items(), strict=True):
        for name, values in runs.items():
            axis.semilogx(checkpoints, values, label=name)
        axis.set(title=title, xlabel="steps", ylim=(0, None))
    axes[0].legend(frameon=False)
    figure.savefig(path)
