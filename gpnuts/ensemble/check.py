"""The check at conversion: which parts of a model survive having their parameters batched?

Prediction is the same algebra for every model, so it is enough to compare its ingredients with
those of single-draw models: transformed inputs, prior moments and noise. That takes a few rows, no
factorisation and float64, so neither the size nor the conditioning of the problem matters.
Only a model that brings its own `posterior` has whole predictions compared as well.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel, MultiTaskGPyTorchModel
from botorch.models.model import Model
from torch import Tensor

from gpnuts.ensemble.layout import Layout, expand_batch
from gpnuts.ensemble.normals import noise_covariance
from gpnuts.ensemble.predicting import own_posterior
from gpnuts.predict.predictor import prior_blocks

PARTS = ("input_transform", "forward", "likelihood")

# Takes a model and a function that gives inputs a member dimension if the model has one.
Probe = Callable[[Any, Callable[[Tensor], Tensor]], Sequence[Tensor]]


class Check:
    """Readings taken from a few single-draw models, and their comparison with an ensemble's.

    Args:
        singles: Some members by position, as private float64 models in eval mode.
        raw_inputs: Their untransformed training inputs.
        layout: The layout of the ensemble.
    """

    def __init__(
        self, singles: Mapping[int, Any], raw_inputs: Sequence[Tensor], layout: Layout
    ) -> None:
        self.layout = layout
        self.expected: dict[tuple[str, int], dict[int, Sequence[Tensor]]] = {}
        self.unreadable: set[str] = set()
        with quietly():
            self.probes = _probes(singles[0], raw_inputs, layout)
            for part, probes in self.probes.items():
                for index, probe in enumerate(probes):
                    try:
                        readings = {s: probe(model, lambda x: x) for s, model in singles.items()}
                    except Exception:  # say, a kernel that takes no t-batch even unfitted
                        self.unreadable.add(part)
                    else:
                        self.expected[part, index] = readings

    def fault(self, ensemble: Any, part: str) -> str | None:
        """Return how a part of the ensemble differs from the readings, or `None` if it agrees."""
        layout = self.layout if part in ("forward", "likelihood") else self.layout.of_data
        # Only whole predictions depend on the conditioning.
        tolerance = (1e-4, 1e-4) if part == "posterior" else (1e-8, 1e-13)
        for index, probe in enumerate(self.probes[part]):
            if (part, index) not in self.expected:
                continue
            try:
                with quietly():
                    readings = probe(ensemble, lambda x: _with_members(x, layout))
                    if not _agree(readings, self.expected[part, index], layout, *tolerance):
                        return "it gives other numbers"
            except Exception as error:
                return f"it raises {error!r}"
        return None


@contextmanager
def quietly() -> Iterator[None]:
    """Run the user's code on made-up inputs, without its warnings and without autograd."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


def probe_rows(x: Tensor) -> Tensor:
    """Return 7 rows like `x`: some of its own, and two near one of them for short lengthscales."""
    if x.shape[-2] == 0:
        x = torch.linspace(0.3, 0.7, x.shape[-1]).to(x).expand(*x.shape[:-2], 1, -1)
    rows = x[..., torch.linspace(0, x.shape[-2] - 1, 5).long(), :]
    is_label = (x == x.long()).all(dim=-2, keepdim=True)  # tasks, categories
    first = rows[..., :1, :]
    near = [torch.where(is_label, first, (first * factor).to(x)) for factor in (0.97, 0.9999)]
    return torch.cat([rows, *near], dim=-2)


def _probes(model: Any, raw_inputs: Sequence[Tensor], layout: Layout) -> Mapping[str, list[Probe]]:
    rows = [probe_rows(x) for x in raw_inputs]
    points = rows[0].select(-3, 0) if layout.outputs_in_batch else rows[0]
    train = list(model.train_inputs)
    transforms: list[Probe] = []
    if issubclass(type(model), Model) and hasattr(model, "input_transform"):
        rows[0] = model.input_transform.preprocess_transform(rows[0])
        transforms = [
            lambda model, spread: [model.input_transform.preprocess_transform(spread(points))],
            lambda model, spread: [model.input_transform(spread(_t_batch(points, layout.of_data)))],
        ]
    tasks = model.train_targets.shape[-1:] if layout.event_rank == 2 else torch.Size()
    batched = [_t_batch(x, layout) for x in rows]

    def prior(test: Sequence[Tensor]) -> Probe:
        def probe(model: Any, spread: Any) -> list[Tensor]:
            inputs = ([spread(x) for x in rows], [spread(x) for x in test])
            mean, *covariances = prior_blocks(model.forward, *inputs, 4 * tasks.numel())
            return [mean.unsqueeze(-1), *covariances]

        return probe

    def noise(inputs: Sequence[Tensor]) -> Probe:
        def probe(model: Any, spread: Any) -> list[Tensor]:
            points = [spread(expand_batch(x, layout.batch, 2)) for x in inputs]
            mean = torch.zeros(*points[0].shape[:-1], *tasks).to(points[0].device, torch.float64)
            variance = torch.full_like(mean, 1e-6).flatten(-layout.event_rank)
            covariance = noise_covariance(model.likelihood, mean, variance, layout, *points)
            return [covariance @ torch.linspace(1, 2, covariance.shape[-1]).to(mean).unsqueeze(-1)]

        return probe

    def posterior(model: Any, spread: Any) -> list[Tensor]:
        prediction = model.posterior(points[..., 4:, :])
        moments = [prediction.mean, prediction.variance]
        return [layout.inward(m) for m in moments] if model._is_ensemble else moments

    probes: dict[str, list[Probe]] = {
        "posterior": [posterior] if _predicts_its_own_way(type(model)) else [],
        "input_transform": transforms,
        "forward": [prior([]), prior(batched)],
        "likelihood": [noise(train), noise(batched)],
    }
    return probes


def _predicts_its_own_way(cls: Any) -> bool:
    stock = (None, BatchedMultiOutputGPyTorchModel.posterior, MultiTaskGPyTorchModel.posterior)
    return issubclass(cls, Model) and own_posterior(cls) not in stock


def _t_batch(x: Tensor, layout: Layout) -> Tensor:
    """Return t-batches of 3 rows. Their number is not the ensemble's size, so they cannot mix."""
    x = expand_batch(x, layout.batch, 2)
    return torch.stack([x[..., i : i + 3, :] for i in ((0, 2, 4) if layout.size == 2 else (0, 4))])


def _with_members(x: Tensor, layout: Layout) -> Tensor:
    x = expand_batch(x, layout.batch, 2).unsqueeze(layout.dim(2))
    return layout.expand(x, 2)


def _agree(
    readings: Sequence[Tensor],
    expected: Mapping[int, Sequence[Tensor]],
    layout: Layout,
    rtol: float,
    share: float,
) -> bool:
    for member, references in expected.items():
        for reading, reference in zip(readings, references, strict=True):
            reference = expand_batch(reference, layout.batch, 2)
            if reading.shape != _with_members(reference, layout).shape:
                return False
            floor = share * float(reference.nan_to_num().abs().max()) if reference.numel() else 0.0
            actual = layout.pick(reading, member, 2)
            if not torch.allclose(actual, reference, rtol=rtol, atol=floor, equal_nan=True):
                return False
    return True
