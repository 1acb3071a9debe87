"""Pictures of a fit. They need matplotlib, from the extra `plot`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.sampling.get_sampler import get_sampler
from torch import Tensor

from gpnuts.errors import GPNutsError, import_extra
from gpnuts.report.summary import elements, leading_elements

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gpnuts.hyperposterior import Hyperposterior

POSTERIOR_COLOR, PRIOR_COLOR = "C0", "0.6"
GRID_POINTS = 200


def plot_hyperposterior(
    source: Any, names: Sequence[str] | None = None, max_elements: int | None = 4
) -> Figure:
    """Draw each posterior over its prior. Wide positive ranges get a logarithmic axis.

    A posterior that looks like its prior has learnt nothing from the data.

    Args:
        source: A fitted model or its `hyperposterior`.
        names: Keys of `hyperposterior.draws`. `None`: all that were sampled or derived.
        max_elements: Panels for each parameter, chosen as in `summary()`. `None`: all.
    """
    hyperposterior = _hyperposterior(source)
    priors = hyperposterior.priors
    if names is None:
        held = {name for name, info in priors.items() if info.role == "held"}
        names = [name for name in hyperposterior.draws if name not in held]
    panels = [
        (name, index, label)
        for name in ([names] if isinstance(names, str) else names)
        for index, label in leading_elements(
            name, _draws(hyperposterior, name), max_elements
        ).items()
    ]
    if not panels:
        raise GPNutsError("names is empty. Give at least one key of hyperposterior.draws.")
    columns = min(4, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = _figure(2.5 * columns, 1.7 * rows + 0.3)
    legend: dict[str, Any] = {}
    for position, (name, index, label) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, position)
        samples = priors[name].samples if name in priors else None
        prior = None if samples is None else elements(samples[None])[0, :, index]
        _densities(axes, elements(hyperposterior.draws[name])[..., index].ravel(), prior)
        owner, _, attribute = name.rpartition(".")
        axes.set_title(f"{owner}\n{attribute}{label}", fontsize=8)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(handles=legend.values(), loc="outside upper right", ncols=2, frameon=False)
    return figure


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
    hyperposterior = _hyperposterior(source)
    if name is None:
        found = [key for key in hyperposterior.draws if key.endswith("lengthscale")]
        if len(found) != 1:
            raise GPNutsError(
                f"The model has {len(found) or 'no'} lengthscales, so pass name=, one of: "
                f"{', '.join(found or hyperposterior.draws)}."
            )
        (name,) = found
    draws = _draws(hyperposterior, name)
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
    _hyperposterior(model)
    inputs, targets = _training_data(model)
    _require_index("dim", dim, inputs.shape[-1])
    if not len(inputs) and (at is None or limits is None):
        raise GPNutsError("The model has no training inputs, so pass both at= and limits=.")
    centre = inputs.median(0).values if at is None else torch.as_tensor(at).to(inputs).flatten()
    if len(centre) != inputs.shape[-1]:
        raise GPNutsError(f"at has {len(centre)} values, but the model has {inputs.shape[-1]}.")
    low, high = limits or map(float, inputs[:, dim].aminmax())
    if low == high:  # an input that the data never varies
        low, high = low - 0.5, high + 0.5
    grid = np.linspace(low, high, GRID_POINTS)
    points = centre.repeat(GRID_POINTS, 1, 1)
    points[:, 0, dim] = torch.from_numpy(grid)
    with torch.no_grad():
        # Quasi-random draws serve nonlinear outcome transforms too, which have no quantiles.
        posterior = model.posterior(points, observation_noise=observation_noise)
        samples = get_sampler(posterior, torch.Size([256]), seed=0)(posterior)
    _require_index("output", output, samples.shape[-1])
    values = samples[..., 0, output].numpy(force=True)  # [sample, grid, member]

    axes = _axes(ax, 6.5, 3.2)
    band = np.quantile(values, [0.05, 0.95], axis=(0, 2))
    axes.fill_between(grid, *band, color=POSTERIOR_COLOR, alpha=0.2, linewidth=0, label="90%")
    members = axes.plot(grid, values.mean(0), color=POSTERIOR_COLOR, linewidth=0.5, alpha=0.6)
    members[0].set_label("members")
    axes.plot(grid, values.mean((0, 2)), color="black", linewidth=1.2, label="mean")
    if inputs.shape[-1] == 1:
        axes.plot(inputs.cpu(), targets[:, output].cpu(), ".", color="C3", ms=5, label="data")
    axes.set(xlabel=f"x[{dim}]", ylabel="y", xlim=(grid[0], grid[-1]))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes.get_figure(root=True)


def _densities(axes: Axes, posterior: np.ndarray, prior: np.ndarray | None) -> None:
    """Draw two densities, each scaled to the same height so that a wide prior stays visible."""
    curves = [(posterior, "posterior", POSTERIOR_COLOR, 0.002)]
    if prior is not None:
        curves.insert(0, (prior, "prior", PRIOR_COLOR, 0.02))
    ends = np.ravel([np.quantile(values, [tail, 1 - tail]) for values, *_, tail in curves])
    is_positive = all((values > 0).all() for values, *_ in curves)
    logarithmic = is_positive and ends.max() > 10 * ends.min()
    forward, back = (np.log, np.exp) if logarithmic else (np.asarray, np.asarray)
    for values, label, color, _ in curves:
        grid, density = _smooth(forward(values))
        axes.fill_between(back(grid), density, color=color, alpha=0.55, linewidth=0, label=label)
    low, high = forward([ends.min(), ends.max()])
    margin = 0.1 * (high - low) or 1.0
    axes.set(xscale="log" if logarithmic else "linear", ylim=(0, 1.05), yticks=[])
    axes.set_xlim(*back([low - margin, high + margin]))
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.tick_params(labelsize=7)
    if logarithmic:
        axes.minorticks_off()
        axes.locator_params("x", subs=(1, 3) if high - low < math.log(100) else (1,), numticks=6)
        axes.xaxis.set_major_formatter("{x:g}")


def _smooth(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a kernel density estimate of peak 1 that stays within the values' range."""
    low, first, third, high = np.quantile(values, [0, 0.25, 0.75, 1])
    width = (third - first) * len(values) ** -0.2 or 1e-3
    grid = np.linspace(max(low, first - 30 * width), min(high, third + 30 * width), GRID_POINTS)
    density = np.exp(-0.5 * ((grid[:, None] - values) / width) ** 2).sum(-1)
    return grid, density / density.max()


def _training_data(model: Any) -> tuple[Tensor, Tensor]:
    """Return the inputs `[n, d]` and the outcomes `[n, m]` in the user's units."""
    if len(model.batch_shape) > 1:
        raise GPNutsError("plot_predictive takes a model of one data set, not of a batch.")
    inputs, targets = model._raw_inputs[0], model.train_targets
    inputs = inputs[(0,) * (inputs.dim() - 2)]  # the members and the outputs share them
    targets = targets[0] if targets.dim() > 1 else targets
    if targets.dim() == 1:
        targets = targets.unsqueeze(-1)
    elif isinstance(model, BatchedMultiOutputGPyTorchModel):
        targets = targets.mT
    if isinstance(transform := getattr(model, "outcome_transform", None), OutcomeTransform):
        targets, _ = transform.untransform(targets, X=inputs)
    return inputs.detach(), targets.detach()


def _hyperposterior(source: Any) -> Hyperposterior:
    hyperposterior = getattr(source, "hyperposterior", source)
    if not hasattr(hyperposterior, "sample_stats"):
        raise GPNutsError(
            f"This {type(source).__name__} has no hyperposterior. Call gpnuts.fit_fully_bayesian "
            "first; of a ModelListGP, plot one of its `models`."
        )
    return hyperposterior


def _draws(hyperposterior: Hyperposterior, name: str) -> Tensor:
    if name not in hyperposterior.draws:
        raise GPNutsError(f"No draws of {name!r}. Choose from: {', '.join(hyperposterior.draws)}.")
    return hyperposterior.draws[name]


def _require_index(name: str, index: int, count: int) -> None:
    if not -count <= index < count:
        raise GPNutsError(f"{name}={index} is out of range: choose from 0 to {count - 1}.")


def _figure(width: float, height: float) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def _axes(axes: Axes | None, width: float, height: float) -> Any:
    return _figure(width, height).add_subplot() if axes is None else axes
