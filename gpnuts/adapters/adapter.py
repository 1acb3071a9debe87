"""One model's side of a fit: problems for the sampler going out, members coming back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpnuts import ensemble
from gpnuts.adapters import batches, results, resuming
from gpnuts.adapters.botorch_bayesian import equivalent_model
from gpnuts.adapters.checks import check_kind, check_model
from gpnuts.adapters.host import host_copy, parameter_paths
from gpnuts.adapters.likelihoods import marginal
from gpnuts.adapters.posterior import Posterior, gps_in
from gpnuts.adapters.priors.terms import unregistered_priors
from gpnuts.ensemble.conversion import children_of
from gpnuts.ensemble.loaded import is_botorch_bayesian, load_members
from gpnuts.ensemble.single import learned_buffers
from gpnuts.errors import GPNutsError, warn
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.sampling import Problem, Result


class Adapter:
    """Reads an exact GP, which stays untouched until `load`.

    Args:
        models: The GP, fitted or not; or several that share a parameter.

    Attributes:
        posterior: The joint posterior of all outputs and batch entries, on the CPU.
        dtype: The model's.
        device: The model's.
    """

    def __init__(self, *models: Any) -> None:
        self.models = models
        source = models[0] if len(models) == 1 else nn.ModuleList(models)
        self._originals = parameter_paths(source)
        if is_botorch_bayesian(source):
            source = equivalent_model(source)
        copy = host_copy(source)[0]
        gps = [ensemble.unfit(gp) for gp in gps_in(copy)]
        for gp in gps:
            check_model(gp)
        first = gps_in(source)[0]
        tensors = (*first.train_inputs, first.train_targets, torch.empty(0))
        self.dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        self.device = first.train_targets.device

        self._settled = _rehearse(gps)
        self._batch_shape = gps[0].marginal_batch_shape
        is_plate = len(gps) == 1 and self._batch_shape.numel() > 1
        self._template = host_copy(copy)[0] if is_plate else None
        self.posterior = Posterior(copy, self._originals)
        self._parts = [self.posterior]
        self._warn()

    def problems(self, warm_start: Hyperposterior | None, label: str = "") -> list[Problem]:
        """One problem for each independent output or batch entry.

        Args:
            warm_start: An earlier fit. By default the model's own, if its structure is the same.
            label: Tells this model's quantities from those of others in the same fit.
        """
        own = getattr(self.models[0], "hyperposterior", None)
        if warm_start is None and own is not None and not resuming.difference(self.posterior, own):
            warm_start = own
        if self._template is not None:
            self._parts = batches.split(self.posterior, self._template, self._originals)
        states: list[resuming.State | None] = [None] * len(self._parts)
        if warm_start is not None:
            states = resuming.resume(self.posterior, self._parts, warm_start)
        entries = [f"batch entry {list(index)}: " for index in np.ndindex(self._batch_shape)]
        labels = entries if len(self._parts) > 1 else [""]
        return [
            part.problem(state, label + entry, self.device)
            for part, state, entry in zip(self._parts, states, labels, strict=True)
        ]

    def load(self, sampled: list[Result], num_members: int) -> None:
        """Make each model an ensemble, from the results of the `problems`."""
        whole = self.posterior
        quantities = results.gather(whole, sampled, self._batch_shape)
        draws, raw_draws = results.shown(quantities), results.raw_draws(whole, quantities)
        priors = results.priors(whole)
        for model, gp, settled in zip(self.models, whole.gps, self._settled, strict=True):
            own_draws = self._as_model(results.renamed(draws, whole, gp))
            hyperposterior = Hyperposterior(
                draws=own_draws,
                raw_draws=results.renamed(raw_draws, whole, gp),
                members=results.thin(own_draws, num_members),
                priors=results.renamed(priors, whole, gp),
                diagnostics=results.diagnostics(sampled),
                sample_stats=results.sample_stats(sampled),
                warm=resuming.remember(whole, self._parts, [result.warm for result in sampled]),
            )
            if is_botorch_bayesian(model):
                load_members(model, hyperposterior)
                continue
            for path, buffer in self._as_model(settled).items():
                owner, _, name = path.rpartition(".")
                model.get_submodule(owner).register_buffer(name, buffer)
            raw_members = results.thin(hyperposterior.raw_draws, num_members)
            ensemble.convert(model, raw_members, hyperposterior)

    def _as_model(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device, self.dtype) for name, tensor in tensors.items()}

    def _warn(self) -> None:
        held = self.posterior.held
        if weights := [p.name for p in held if p.is_trainable and p.shape.numel()]:
            warn(
                f"Held at their current values, because they have no prior: {', '.join(weights)}. "
                "Register a prior to sample them, or set requires_grad=False to silence this."
            )
        if ignored := unregistered_priors(self.posterior.model):
            warn(
                f"Ignored, as GPyTorch does: {', '.join(ignored)}. Assigning a prior to an "
                "attribute does not register it; pass it to the constructor, or call "
                f"register_prior. Sampled: {', '.join(self.posterior.sites)}. "
                f"Held: {', '.join(p.name for p in held) or 'none'}."
            )


def adapt(model: Any) -> list[Adapter]:
    """An adapter for each model of a list, and a common one for models that share a parameter."""
    groups: list[tuple[list[Any], set[Tensor]]] = []
    for child in _distinct(model):
        check_kind(child)
        models, trainable = [child], {p for p in parameter_paths(child) if p.requires_grad}
        for group in [group for group in groups if group[1] & trainable]:
            groups = [other for other in groups if other is not group]
            models, trainable = group[0] + models, group[1] | trainable
        groups.append((models, trainable))
    if not groups:
        raise GPNutsError("The list of models is empty, so there is nothing to sample.")
    return [Adapter(*models) for models, _ in groups]


def problems_of(model: Any, adapters: list[Adapter], warm_start: Any) -> list[list[Problem]]:
    """The problems of each of a model's adapters, for `fit_fully_bayesian`'s `warm_start`."""
    models = _distinct(model)
    earlier = [None] * len(models) if warm_start is None else _fits_in(warm_start, len(models))
    places = [models.index(adapter.models[0]) for adapter in adapters]
    return [
        adapter.problems(earlier[place], f"model {place}: " if len(adapters) > 1 else "")
        for adapter, place in zip(adapters, places, strict=True)
    ]


def _distinct(model: Any) -> list[Any]:
    return list({id(child): child for child in children_of(model)}.values())


def _fits_in(warm_start: Any, count: int) -> list[Any]:
    items = warm_start if isinstance(warm_start, list | tuple) else _distinct(warm_start)
    found = [getattr(item, "hyperposterior", item) for item in items]
    for item in found:
        if not isinstance(item, Hyperposterior):
            raise GPNutsError(
                "warm_start must be a model fitted by gpnuts or its hyperposterior, and this "
                f"{type(item).__name__} is neither."
            )
    if len(found) != count:
        raise GPNutsError(
            f"warm_start has another structure: it holds {len(found)} fit(s) for {count} "
            "model(s). Pass a fit of the same model, or leave warm_start out."
        )
    return found


def _rehearse(gps: list[Any]) -> list[dict[str, Tensor]]:
    """Return the buffers that each GP has learned or drawn, which its members need too."""
    fixed = [dict(gp.named_buffers()).keys() - learned_buffers(gp) for gp in gps]
    for gp in gps:
        marginal.prepare(gp)
        marginal.rehearse(gp)
    if len({gp.marginal_batch_shape for gp in gps}) > 1:
        raise GPNutsError(
            "Models of a list that share a parameter must have the same number of outputs and the "
            "same batch shape. Give each model its own modules."
        )
    return [
        {path: buffer.clone() for path, buffer in gp.named_buffers() if path not in own}
        for gp, own in zip(gps, fixed, strict=True)
    ]
