"""The data of a fit, and what each of its draws says about them, for ArviZ."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from botorch.models.model import Model
from gpytorch.models import ExactGP
from torch import Tensor

from gpnuts.ensemble.layout import Layout
from gpnuts.ensemble.single import features_of, model_members
from gpnuts.ensemble.stacking import layout_of, original_of
from gpnuts.errors import warn
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.dense import dense_moments
from gpnuts.predict.leaving_out import DenseTargets, LowRankTargets, Noise
from gpnuts.predict.mapping import Call
from gpnuts.predict.predictor import prior_moments
from gpnuts.predict.projected import low_rank_prior

_MAX_ELEMENTS = 2**23  # Of the covariances that are held at a time.
_WORTH_RECORDING = 8  # For fewer members, their own code is quicker than to record it.


@torch.inference_mode(False)
def keep_observations(model: Any) -> None:
    """Give the hyperposterior of a fitted exact GP the data that its draws belong to."""
    if not (isinstance(model, ExactGP) and hasattr(model, "_select")):
        return
    if model.train_targets is None:  # As while GPyTorch copies a model to condition it.
        return
    found = model.hyperposterior
    if model.train_targets.numel() and not found.stale and not found.observations:
        found.observations = Observations(model)


class Observations:
    """A private copy of a fitted model, which nothing that later happens to the model changes.

    Outcomes are `*batch x n x m` and in the user's units. NaN marks a missing one.
    """

    def __init__(self, model: Any) -> None:
        self._model = private_copy(model, in_double).train()
        self._model.hyperposterior = replace(model.hyperposterior)

    def outcomes(self) -> Tensor:
        """Return the training outcomes."""
        return training_outcomes(self._model)

    def leave_one_out(self, noise: Noise | None) -> tuple[Tensor, Tensor | None]:
        """Take each row given the others, for each draw of the chains laid end to end.

        Returns:
            Its log density, `draws x *batch x n`, and with `noise` a draw of its outcomes.
        """
        layout, hyperposterior = _layout(self._model), self._model.hyperposterior
        targets = _one_data_set(self._model)
        rows = targets if layout.event_rank == 2 else targets.unsqueeze(-1)

        def as_outcomes(values: Tensor) -> Tensor:
            return values if layout.event_rank == 2 else layout.as_outcomes(values.squeeze(-1))

        densities, replicates = [], []
        for normal in self._distributions(hyperposterior, first=0):
            given = normal.given_others(rows)
            densities.append(as_outcomes(given.log_densities().where(~rows.isnan(), 0.0)).sum(-1))
            if noise is not None:
                drawn = as_outcomes(rows + given.deviations(noise))
                replicates.append(_untransformed(self._model, drawn))
        log_likelihood = torch.cat(densities) - _log_stretch(self._model, as_outcomes(rows))
        return log_likelihood, torch.cat(replicates) if replicates else None

    def prior_predictive(self, noise: Noise) -> Tensor | None:
        """Return outcomes for each of the draws in `priors`, or warn that some are lacking."""
        own, model = self._model.hyperposterior, self._model
        samples = {name: info.samples for name, info in own.priors.items() if name in own.draws}
        drawn = {name: x.double() for name, x in samples.items() if x is not None}
        if original_of(model) is None:  # BoTorch's own classes take natural values.
            field, needed = "draws", {name: drawn.get(name) for name in own.draws}
        else:
            paths = own.raw_draws.keys() & dict(model.named_parameters()).keys()
            field, needed = "raw_draws", {path: _raw(model, path, drawn) for path in sorted(paths)}
        if lacking := [_natural_name(name) for name, x in needed.items() if x is None]:
            warn(
                f"The prior of {', '.join(lacking)} cannot be simulated on its own, so the group "
                "prior lacks it and there is no prior_predictive."
            )
            return None
        # They follow the fit's draws, because a member that is none of the draws counts as held.
        fitted = {name: x.flatten(0, 1) for name, x in getattr(own, field).items()}
        joined = {
            name: torch.cat([fitted[name], x.to(fitted[name])])[None]
            for name, x in needed.items()
            if x is not None
        }
        first, total = len(next(iter(fitted.values()))), next(iter(joined.values())).shape[1]
        both = replace(own, **{"draws": {"": torch.empty(1, total)}, field: joined})
        values = torch.cat([normal.sample(noise) for normal in self._distributions(both, first)])
        layout = _layout(model)
        values = values.unflatten(-1, model.train_targets.shape[-layout.event_rank :])
        return _untransformed(model, layout.as_outcomes(values))

    def _distributions(
        self, hyperposterior: Hyperposterior, first: int
    ) -> Iterator[DenseTargets | LowRankTargets]:
        """Yield the targets' distribution under the draws from `first` on, a few at a time."""
        model = private_copy(self._model)
        model.hyperposterior = hyperposterior
        targets = _one_data_set(model)
        features = original_of(model) and features_of(model)
        width = features or targets.shape[-_layout(model).event_rank :].numel()
        total = next(iter(hyperposterior.draws.values())).shape[:2].numel()
        step = max(1, _MAX_ELEMENTS // (targets.numel() * width))
        for positions in torch.arange(first, total).split(step):
            model._select(positions)
            yield _of_targets(model, is_low_rank=bool(features))


def training_outcomes(model: Any) -> Tensor:
    """Return a fitted model's outcomes in the user's units, `*batch x n x m`."""
    return _untransformed(model, _layout(model).as_outcomes(_one_data_set(model))).detach()


def _of_targets(model: Any, is_low_rank: bool) -> DenseTargets | LowRankTargets:
    inputs = model.train_inputs
    if original_of(model) is None:
        return DenseTargets(*dense_moments(model.likelihood(model.forward(*inputs), *inputs)))
    members, ranks = model_members(model, training=False), [2] * len(inputs)
    if is_low_rank:
        mean, features, diagonal = members.loop(Call(low_rank_prior, inputs, ranks, [1, 2, 1]))
        noise = model._noise(mean, features.square().sum(-1) + diagonal)
        return LowRankTargets(mean, features, diagonal + noise)
    run = members.map if members.size >= _WORTH_RECORDING else members.loop
    mean, latent = run(Call(prior_moments, inputs, ranks, [1, 2], ((),)))
    return DenseTargets(mean, model._with_noise(mean, latent))


def _layout(model: Any) -> Layout:
    # BoTorch's own fully Bayesian classes have one output, and no batch but the members.
    return layout_of(model) if original_of(model) else Layout(model.num_mcmc_samples, (), False, 1)


def _one_data_set(model: Any) -> Tensor:
    """Return the targets without a dimension for the members."""
    layout = _layout(model)
    return layout.pick(model.train_targets, 0, layout.event_rank)


def _untransformed(model: Any, outcomes: Tensor) -> Tensor:
    # A plain model may have an attribute of that name, and apply it itself.
    is_botorch = getattr(model, "_is_botorch", isinstance(model, Model))
    if not (is_botorch and hasattr(model, "outcome_transform")):
        return outcomes
    inputs = model._raw_inputs[0]
    inputs = inputs.select(-3, 0) if _layout(model).outputs_in_batch else inputs
    return model.outcome_transform.untransform(outcomes, X=inputs)[0]


def _log_stretch(model: Any, targets: Tensor) -> Tensor:
    """Return the log determinant of the derivative of each row's outcomes by its targets."""
    seen = ~targets.isnan()
    with torch.enable_grad():
        leaf = targets.clone().requires_grad_()
        columns = _untransformed(model, leaf).unbind(-1)
        slopes = [torch.autograd.grad(x.sum(), leaf, retain_graph=True)[0] for x in columns]
    identity = torch.eye(len(columns), dtype=leaf.dtype, device=leaf.device)
    jacobian = torch.stack(slopes, -2).where(seen.unsqueeze(-1) & seen.unsqueeze(-2), identity)
    return jacobian.slogdet().logabsdet


def _natural_name(path: str) -> str:
    owner, dot, name = path.rpartition(".")
    return owner + dot + name.removeprefix("raw_")


def _raw(model: Any, path: str, drawn: dict[str, Tensor]) -> Tensor | None:
    """Return a parameter's raw values for its natural draws, if those exist and can be inverted."""
    natural, constraint = drawn.get(_natural_name(path)), model.constraint_for_parameter_name(path)
    if natural is None or constraint is None:
        return natural
    lower, upper = constraint.lower_bound, constraint.upper_bound
    natural = natural.to(lower).clamp(lower.nextafter(upper), upper.nextafter(lower))
    raw = constraint.inverse_transform(natural)
    return raw if constraint.transform(raw).allclose(natural) else None
