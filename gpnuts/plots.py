"""Pictures of a fit. They need matplotlib, from the extra `plot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from botorch.models import PairwiseGP
from botorch.sampling.get_sampler import get_sampler
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpnuts.ensemble.additive import MEAN, describe_kernel, predict_components
from gpnuts.ensemble.normals import normal
from gpnuts.ensemble.observed import training_outcomes
from gpnuts.errors import GPNutsError
from gpnuts.predict.mixture import normal_mixture
from gpnuts.predict.outcomes import OutcomePosterior
from gpnuts.report.panels import (
    POSTERIOR_COLOR,
    draws_of,
    hyperposterior_of,
    new_figure,
    plot_hyperposterior,
)
from gpnuts.report.summary import elements, leading_elements

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_components", "plot_hyperposterior", "plot_predictive", "plot_relevance"]

GRID_POINTS, FINE_GRID_POINTS = 200, 1000  # A season needs several points in each of its periods.


def plot_relevance(
    source: Any,
    name: str | None = None,
    *,
    labels: Sequence[str] | None = None,
    max_inputs: int | None = 20,
    ax: Axes | None = None,
) -> Figure:
    """Rank inputs by 1 / lengthscale, with the median and the 50% and 90% intervals.

    Args:
        source: A fitted model or its `hyperposterior`.
        name: The lengthscale's key in `hyperposterior.draws`. Needed if there are several.
        labels: A name for each input of that kernel.
        max_inputs: How many of the most relevant to show. `None`: all.
        ax: Where to draw. `None`: a new figure.
    """
    hyperposterior = hyperposterior_of(source)
    if name is None:
        found = [key for key in hyperposterior.draws if key.endswith("lengthscale")]
        if len(found) != 1:
            raise GPNutsError(
                f"The model has {len(found) or 'no'} lengthscales, so pass name=, one of: "
                f"{', '.join(found or hyperposterior.draws)}."
            )
        (name,) = found
    draws = draws_of(hyperposterior, name)
    if labels is not None and len(labels) != draws.shape[-1]:
        raise GPNutsError(f"Got {len(labels)} labels for the {draws.shape[-1]} inputs of {name}.")
    quantiles = np.quantile(1 / elements(draws), [0.05, 0.25, 0.5, 0.75, 0.95], axis=(0, 1))
    shown = leading_elements("lengthscale", draws, max_inputs)
    order = sorted(shown, key=lambda index: quantiles[2, index])
    lowest, low, median, high, highest = quantiles[:, order]

    def tick(index: int) -> str:
        if labels is None:
            return f"x{shown[index]}"
        batch, column = divmod(index, len(labels))
        return labels[column] + (f" [{batch}]" if quantiles.shape[1] > len(labels) else "")

    axes = _axes(ax, 5.5, 1.0 + 0.22 * len(order))
    rows = np.arange(len(order))
    axes.hlines(rows, lowest, highest, color=POSTERIOR_COLOR, linewidth=1, label="90%")
    axes.hlines(rows, low, high, color=POSTERIOR_COLOR, linewidth=4, label="50%")
    axes.plot(median, rows, "o", color="white", markeredgecolor="black", ms=5, label="median")
    axes.set_yticks(rows, [tick(index) for index in order])
    axes.set(xscale="log", xlabel="relevance (1 / lengthscale)", ylim=(-0.7, len(order) - 0.3))
    if len(order) < quantiles.shape[1]:
        axes.set_title(f"The {len(order)} most relevant of {quantiles.shape[1]}", fontsize=10)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes.get_figure(root=True)


def plot_predictive(
    model: Any,
    dim: int = 0,
    *,
    at: Tensor | None = None,
    limits: tuple[float, float] | None = None,
    output: int = 0,
    observation_noise: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw the predictive mixture along one input: its mean, its 90% band and each member's mean.

    A model of one input also shows its data.

    Args:
        model: A fitted model, without a batch of data sets.
        dim: The input that varies.
        at: Where the other inputs stay, `[d]`. `None`: the medians of the training inputs.
        limits: The range of the input. `None`: that of the training inputs.
        output: Which output to show.
        observation_noise: Whether the band includes the noise.
        ax: Where to draw. `None`: a new figure.
    """
    hyperposterior_of(model)
    rows, columns = _training_inputs(model).shape
    is_long_series = columns == 1 and rows > GRID_POINTS / 2
    count = FINE_GRID_POINTS if is_long_series else GRID_POINTS
    grid, points = _along(model, dim, at, limits, count)
    with torch.no_grad():
        # Quasi-random draws serve nonlinear outcome transforms too, which have no quantiles.
        posterior = model.posterior(points.unsqueeze(-2), observation_noise=observation_noise)
        samples = get_sampler(posterior, torch.Size([256]), seed=0)(posterior)
    _require_index("output", output, samples.shape[-1])
    values = samples[..., 0, output].numpy(force=True)  # [sample, grid, member]

    axes = _axes(ax, 6.5, 3.2)
    band = np.quantile(values, [0.05, 0.95], axis=(0, 2))
    axes.fill_between(grid, *band, color=POSTERIOR_COLOR, alpha=0.2, linewidth=0, label="90%")
    means = values.mean(0)
    if isinstance(posterior, OutcomePosterior) and posterior.has_moments:  # Its draws are noisy.
        means = posterior.mean[..., 0, output].numpy(force=True)
    members = axes.plot(grid, means, color=POSTERIOR_COLOR, linewidth=0.5, alpha=0.6)
    members[0].set_label("members")
    axes.plot(grid, means.mean(1), color="black", linewidth=1.2, label="mean")
    if points.shape[-1] == 1 and not isinstance(model, PairwiseGP):  # It has seen no values.
        data = _training_inputs(model).cpu(), training_outcomes(model)[:, output].cpu()
        axes.plot(*data, ".", color="C3", ms=5, label="data")
    axes.set(xlabel=f"x[{dim}]", ylabel="y", xlim=(grid[0], grid[-1]))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes.get_figure(root=True)


def plot_components(
    model: Any,
    dim: int = 0,
    *,
    at: Tensor | None = None,
    limits: tuple[float, float] | None = None,
    output: int = 0,
) -> Figure:
    """Draw each term of an additive kernel along one input, with its mean and its 90% band.

    The first panel has the prior mean too, so the panels add up to the model's prediction. The
    arguments are those of `plot_predictive`, and the terms those of `gpnuts.predict_components`.
    """
    grid, points = _along(model, dim, at, limits, FINE_GRID_POINTS)
    with torch.no_grad():
        components = predict_components(model, points)
    prior_mean = components.pop(MEAN).mean
    _require_index("output", output, prior_mean.shape[-1])
    figure = new_figure(7.5, 0.5 + 1.7 * len(components))
    panels = figure.subplots(len(components), sharex=True)
    for axes, (name, component) in zip(panels, components.items(), strict=True):
        title = f"{describe_kernel(model.get_submodule(name))}  ({name})"
        means = component.mean
        if axes is panels[0]:
            title, means = f"mean + {title}", means + prior_mean
        mixture = normal_mixture(
            normal(means[..., output], DiagLinearOperator(component.variance[..., output]), 1)
        )
        band = mixture.quantile(means.new_tensor([0.05, 0.95])).squeeze(-1).cpu()
        axes.fill_between(grid, *band, color=POSTERIOR_COLOR, alpha=0.3, linewidth=0, label="90%")
        axes.plot(grid, mixture.mixture_mean.cpu(), color="black", linewidth=0.8, label="mean")
        axes.set_title(title, fontsize=9, loc="left")
    panels[-1].set(xlabel=f"x[{dim}]", xlim=(grid[0], grid[-1]))
    panels[0].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _along(
    model: Any, dim: int, at: Tensor | None, limits: tuple[float, float] | None, count: int
) -> tuple[np.ndarray, Tensor]:
    """Return values of one input, and the `count x d` points that have them."""
    hyperposterior_of(model)
    if len(model.batch_shape) > 1:
        raise GPNutsError("This plot takes a model of one data set, not of a batch.")
    inputs = _training_inputs(model)
    _require_index("dim", dim, inputs.shape[-1])
    if not len(inputs) and (at is None or limits is None):
        raise GPNutsError("The model has no training inputs, so pass both at= and limits=.")
    centre = inputs.median(0).values if at is None else torch.as_tensor(at).to(inputs).flatten()
    if len(centre) != inputs.shape[-1]:
        raise GPNutsError(f"at has {len(centre)} values, but the model has {inputs.shape[-1]}.")
    low, high = limits or map(float, inputs[:, dim].aminmax())
    if low == high:  # an input that the data never varies
        low, high = low - 0.5, high + 0.5
    grid = np.linspace(low, high, count)
    points = centre.repeat(count, 1)
    points[:, dim] = torch.from_numpy(grid)
    return grid, points


def _training_inputs(model: Any) -> Tensor:
    inputs = model._raw_inputs[0]
    return inputs[(0,) * (inputs.dim() - 2)].detach()  # The members and the outputs share them.


def _require_index(name: str, index: int, count: int) -> None:
    if not -count <= index < count:
        raise GPNutsError(f"{name}={index} is out of range: choose from 0 to {count - 1}.")


def _axes(axes: Axes | None, width: float, height: float) -> Any:
    return new_figure(width, height).add_subplot() if axes is None else axes
