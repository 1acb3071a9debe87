"""The figure behind `Hyperposterior.plot()`: a panel for each parameter."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gpnuts.errors import GPNutsError, import_extra
from gpnuts.report.summary import elements, kernel_of, leading_elements

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gpnuts.hyperposterior import Hyperposterior

POSTERIOR_COLOR, PRIOR_COLOR = "C0", "0.6"

_GRID_POINTS = 200
_TITLE_WIDTH = 36  # In characters.
_NARROWEST = 0.05  # The share of an axis below which a posterior's shape cannot be made out.


def plot_hyperposterior(
    source: Any, names: Sequence[str] | None = None, max_elements: int | None = 4
) -> Figure:
    """Draw each posterior over its prior. Wide positive ranges get a logarithmic axis.

    A posterior that looks like its prior has learnt nothing from the data. One that is too narrow
    to be seen beside its prior gets the axis to itself.

    Args:
        source: A fitted model or its `hyperposterior`.
        names: Keys of `hyperposterior.draws`. `None`: all that were sampled or derived.
        max_elements: Panels for each parameter, chosen as in `summary()`. `None`: all.
    """
    hyperposterior = hyperposterior_of(source)
    priors = hyperposterior.priors
    if names is None:
        held = {name for name, info in priors.items() if info.role == "held"}
        names = [name for name in hyperposterior.draws if name not in held]
    panels = [
        (name, index, label)
        for name in ([names] if isinstance(names, str) else names)
        for index, label in leading_elements(
            name, draws_of(hyperposterior, name), max_elements
        ).items()
    ]
    if not panels:
        raise GPNutsError("names is empty. Give at least one key of hyperposterior.draws.")
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(2.5 * columns, 1.8 * rows + 0.3)
    legend: dict[str, Any] = {}
    for position, (name, index, label) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, position)
        samples = priors[name].samples if name in priors else None
        prior = None if samples is None else elements(samples[None])[0, :, index]
        _densities(axes, elements(hyperposterior.draws[name])[..., index].ravel(), prior)
        axes.set_title(_title(name, kernel_of(hyperposterior, name)) + label, fontsize=8)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(handles=legend.values(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def _title(name: str, kernel: str) -> str:
    """Return a parameter's owner and its attribute, in lines that fit above a panel."""
    owner, _, attribute = name.rpartition(".")
    if kernel:
        numbers = ".".join(part for part in owner.split(".") if part.isdigit())
        lines = textwrap.wrap(f"kernel {numbers}: {kernel}", _TITLE_WIDTH)
    else:
        lines = [x.replace(" ", "") for x in textwrap.wrap(owner.replace(".", " ."), _TITLE_WIDTH)]
    return "\n".join([*lines, attribute])


def _densities(axes: Axes, posterior: np.ndarray, prior: np.ndarray | None) -> None:
    """Draw two densities, each scaled to the same height so that a wide prior stays visible."""
    curves = [(posterior, "posterior", POSTERIOR_COLOR, 0.002)]
    if prior is not None:
        curves.insert(0, (prior, "prior", PRIOR_COLOR, 0.02))
    ends = np.array([np.quantile(values, [tail, 1 - tail]) for values, *_, tail in curves])
    is_positive = all((values > 0).all() for values, *_ in curves)
    scaled = np.log(ends) if _is_logarithmic(ends, is_positive) else ends
    if np.ptp(scaled[-1]) < _NARROWEST * np.ptp(scaled):
        low, high = np.quantile(curves[0][0], [0.05, 0.95])
        axes.set_xlabel(f"zoomed; 90% of prior: {low:.3g} to {high:.3g}", fontsize=7, color="0.4")
        ends = ends[-1:]
    logarithmic = _is_logarithmic(ends, is_positive)
    forward, back = (np.log, np.exp) if logarithmic else (np.asarray, np.asarray)
    low, high = forward([ends.min(), ends.max()])
    margin = 0.1 * (high - low) or 1.0
    for values, label, color, _ in curves:
        grid, density = _smooth(forward(values))
        axes.fill_between(back(grid), density, color=color, alpha=0.55, linewidth=0, label=label)
    axes.set(xscale="log" if logarithmic else "linear", ylim=(0, 1.05), yticks=[])
    axes.set_xlim(*back([low - margin, high + margin]))
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.tick_params(labelsize=7)
    if logarithmic:
        axes.minorticks_off()
        axes.locator_params("x", subs=(1, 3) if high - low < math.log(100) else (1,), numticks=5)
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.locator_params("x", nbins=4)
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.xaxis.get_offset_text().set_fontsize(7)


def _is_logarithmic(ends: np.ndarray, is_positive: bool) -> bool:
    return is_positive and ends.max() > 10 * ends.min()


def _smooth(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a kernel density estimate of peak 1 that stays within the values' range."""
    low, first, third, high = np.quantile(values, [0, 0.25, 0.75, 1])
    width = (third - first) * len(values) ** -0.2 or 1e-3
    grid = np.linspace(max(low, first - 30 * width), min(high, third + 30 * width), _GRID_POINTS)
    density = np.exp(-0.5 * ((grid[:, None] - values) / width) ** 2).sum(-1)
    return grid, density / density.max()


def hyperposterior_of(source: Any) -> Hyperposterior:
    """Return a fitted model's hyperposterior, or a hyperposterior as it is."""
    hyperposterior = getattr(source, "hyperposterior", source)
    if not hasattr(hyperposterior, "sample_stats"):
        raise GPNutsError(
            f"This {type(source).__name__} has no hyperposterior. Call gpnuts.fit_fully_bayesian "
            "first; of a ModelListGP, plot one of its `models`."
        )
    return hyperposterior


def draws_of(hyperposterior: Hyperposterior, name: str) -> Tensor:
    """Return a parameter's draws, or raise an error that lists the names."""
    if name not in hyperposterior.draws:
        raise GPNutsError(f"No draws of {name!r}. Choose from: {', '.join(hyperposterior.draws)}.")
    return hyperposterior.draws[name]


def new_figure(width: float, height: float) -> Any:
    """Return an empty figure of this size in inches."""
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")
