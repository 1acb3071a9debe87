"""One model's side of a fit: problems for the sampler going out, a hyperposterior coming back."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from botorch.models.deterministic import DeterministicModel
from torch import Tensor, nn

from gpnuts.adapters import batches, results, resuming
from gpnuts.adapters.botorch_bayesian import equivalent_model
from gpnuts.adapters.checks import check_model
from gpnuts.adapters.likelihoods.joint import Joint
from gpnuts.adapters.likelihoods.marginal import Marginal
from gpnuts.adapters.likelihoods.outliers import find_outliers
from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.adapters.posterior import Posterior
from gpnuts.adapters.preparation import prepare
from gpnuts.adapters.priors.terms import unregistered_priors
from gpnuts.errors import GPNutsError, warn
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import host_copy
from gpnuts.modules.handover import Adjustments, Source, adjust
from gpnuts.modules.inspection import children_of, is_botorch_bayesian
from gpnuts.modules.latent.kinds import is_latent
from gpnuts.sampling import Problem, Result, diagnostics


class Outcome(NamedTuple):
    """What a fit has found for one GP.

    Attributes:
        hyperposterior: It has no members yet.
        buffers: By path, the tensors that the GP has learned from its data, or drawn.
        adjustments: What must change in the GP for as long as it is fitted.
    """

    hyperposterior: Hyperposterior
    buffers: dict[str, Tensor]
    adjustments: Adjustments


class Adapter:
    """Reads a GP, or several that share a parameter.

    Args:
        sources: The GPs by their places in the fit. Their models are taken over.

    Attributes:
        posterior: The joint posterior of all outputs and batch entries, on the CPU.
        device: Where the GPs are.
    """

    def __init__(self, sources: dict[int, Source]) -> None:
        self.sources = sources
        self._first = first = next(iter(sources.values()))
        self.device, gps = first.device, [source.model for source in sources.values()]
        if is_botorch_bayesian(first.model):
            gps = [host_copy(equivalent_model(first.model.pyro_model))[0]]
        for gp in gps:
            check_model(gp)
        self._adjustments = [find_outliers(gp) for gp in gps]
        for gp, adjustments in zip(gps, self._adjustments, strict=True):
            adjust(gp, adjustments)
        terms: list[DataTerm] = [
            Joint(gp) if is_latent(gp) else Marginal(gp, source.given_noise)
            for gp, source in zip(gps, sources.values(), strict=True)
        ]
        if len({term.batch_shape for term in terms}) > 1:
            raise GPNutsError(
                "Models of a list that share a parameter must have the same number of outputs and "
                "the same batch shape. Give each model its own modules."
            )
        self._batch_shape = terms[0].batch_shape
        model, aliases, self._template = gps[0], first.aliases, None
        if len(gps) > 1:
            model = nn.ModuleList(gps)
            aliases = {
                tensor: f"{k}.{path}"
                for k, source in reversed(list(enumerate(sources.values())))
                for tensor, path in source.aliases.items()
            }
        elif self._batch_shape.numel() > 1:
            self._template = host_copy(model)[0]
        self.posterior = Posterior(model, terms, aliases)
        self._placed: dict[str, Tensor] = {}
        self._parts = [self.posterior]
        self._warn()

    def problems(self, warm_start: Hyperposterior | None, label: str = "") -> list[Problem]:
        """One problem for each independent output or batch entry.

        Args:
            warm_start: An earlier fit. By default the model's own, if its structure is the same.
            label: Tells this model's quantities from those of others in the same fit.
        """
        own = self._first.earlier
        if warm_start is None and own is not None and not resuming.difference(self.posterior, own):
            warm_start = own
        if self._template is not None:
            self._placed = prepare(self.posterior, None)
            for path, points in self._placed.items():
                self._template.get_parameter(path).data = points
            self._parts = batches.split(self.posterior, self._template, self._first.aliases)
        states: list[resuming.State | None] = [None] * len(self._parts)
        if warm_start is not None:
            states = resuming.resume(self.posterior, self._parts, warm_start)
        if self._template is None:
            self._placed = prepare(self.posterior, states[0]["position"][0] if states[0] else None)
        entries = [f"batch entry {list(index)}: " for index in np.ndindex(self._batch_shape)]
        labels = entries if len(self._parts) > 1 else [""]
        return [
            part.problem(state, label + entry, self.device)
            for part, state, entry in zip(self._parts, states, labels, strict=True)
        ]

    def outcomes(self, sampled: list[Result]) -> dict[int, Outcome]:
        """The outcome for each of `sources`, from the results of the `problems`."""
        whole, found = self.posterior, {}
        quantities = results.gather(whole, sampled, self._batch_shape)
        draws, raw_draws = results.shown(quantities), results.raw_draws(whole, quantities)
        priors = results.priors(whole)
        for place, term, own in zip(self.sources, whole.terms, self._adjustments, strict=True):
            gp = term.model
            hyperposterior = Hyperposterior(
                draws=self._as_model(results.renamed(draws, whole, gp)),
                raw_draws=results.renamed(raw_draws, whole, gp),
                members={},
                priors=results.renamed(priors, whole, gp),
                diagnostics=diagnostics(sampled),
                sample_stats=results.sample_stats(sampled),
                warm=resuming.remember(whole, self._parts, [result.warm for result in sampled]),
            )
            floors = {
                f"{path}.lower_bound": module.lower_bound
                for path, module in gp.named_modules()
                if module in whole.unbounded
            }
            learned = term.buffers | results.renamed(self._placed, whole, gp)
            found[place] = Outcome(hyperposterior, self._as_model(learned), {**own, **floors})
        return found

    def _as_model(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.to(self.device, self._first.dtype) for name, x in tensors.items()}

    def _warn(self) -> None:
        held = self.posterior.held
        unplaced = (p for p in held if p not in self.posterior.movable)
        if weights := [p for p in unplaced if p.is_trainable and p.shape.numel()]:
            warn(
                "Held at their current values, because they have no prior: "
                f"{', '.join(p.name for p in weights)}. Set requires_grad=False to silence this. "
                'To sample one, call model.register_prior("weights_prior", prior, '
                f"lambda m: m.{_as_code(weights[0].path, len(self.sources))})."
            )
        if ignored := unregistered_priors(self.posterior.model):
            warn(
                f"Ignored, as GPyTorch does: {', '.join(ignored)}. Assigning a prior to an "
                "attribute does not register it; pass it to the constructor, or call "
                f"register_prior. Sampled: {', '.join(self.posterior.sites)}. "
                f"Held: {', '.join(p.name for p in held) or 'none'}."
            )


def adapt(sources: Sequence[Source]) -> list[Adapter]:
    """An adapter for each GP, and a common one for GPs that share a trainable parameter."""
    groups: list[tuple[list[int], set[Tensor]]] = []
    for place, source in enumerate(sources):
        places, trainable = [place], {p for p in source.model.parameters() if p.requires_grad}
        for group in [group for group in groups if group[1] & trainable]:
            groups = [other for other in groups if other is not group]
            places, trainable = group[0] + places, group[1] | trainable
        groups.append((places, trainable))
    adapters = []
    for places, _ in groups:
        models = nn.ModuleList(sources[place].model for place in places)
        if len(groups) > 1:  # Groups may still share held modules.
            models = host_copy(models)[0]
        pairs = zip(places, models, strict=True)
        adapters.append(Adapter({k: replace(sources[k], model=model) for k, model in pairs}))
    return adapters


def problems_of(adapters: list[Adapter], warm_start: Any) -> list[list[Problem]]:
    """The problems of each adapter, for `fit_fully_bayesian`'s `warm_start`."""
    count = sum(len(adapter.sources) for adapter in adapters)
    earlier = [None] * count if warm_start is None else _fits_in(warm_start, count)
    places = [next(iter(adapter.sources)) for adapter in adapters]
    return [
        adapter.problems(earlier[place], f"model {place}: " if len(adapters) > 1 else "")
        for adapter, place in zip(adapters, places, strict=True)
    ]


def _fits_in(warm_start: Any, count: int) -> list[Any]:
    items = warm_start if isinstance(warm_start, list | tuple) else children_of(warm_start)
    found = [
        getattr(x, "hyperposterior", x) for x in items if not isinstance(x, DeterministicModel)
    ]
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


def _as_code(path: str, num_models: int) -> str:
    """Write a parameter's path, without the place of its model in a list, as Python."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", path.partition(".")[2] if num_models > 1 else path)
