"""The groups of ArviZ data by which a program is checked against its observations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal

from gpnuts.errors import GPNutsError, warn
from gpnuts.ppl.drawing import as_targets
from gpnuts.ppl.names import distinct, labels
from gpnuts.ppl.rerunning import DrawingWorld, NoDraws, Source
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.world import DenseNormal, RVIdentifier, Variable
from gpnuts.world.densities import log_density
from gpnuts.world.world import Values

PRIOR_DRAWS = 512
ALL = "observations"


class Checks:
    """Collects the groups, starting with `observed_data`.

    The observed variables of one function, `y(0)`, `y(1)` and so on, become one ArviZ variable.

    Attributes:
        groups: As `gpnuts.report.arviz_data.to_inference_data` takes them.
        dims: Likewise.
    """

    def __init__(self, source: Source, observations: Values) -> None:
        self._source, self._observations = source, observations
        self._data = {node: x for node, x in observations.items() if not node.is_factor}
        self._families: dict[Any, list[RVIdentifier]] = {}
        for node in observations:
            self._families.setdefault(node.wrapper, []).append(node)
        self._names = distinct(
            {
                function: str(nodes[0]) if len(nodes) == 1 else function.__name__
                for function, nodes in self._families.items()
            }
        )
        self.groups: dict[str, dict[str, Tensor]] = {}
        self.dims: dict[str, dict[str, Sequence]] = {}
        self.add("observed_data", self._data, leading=0)

    def add(self, group: str, values: Values, leading: int = 2) -> None:
        """Add variables that have `leading` dimensions before their own."""
        named, rest = {}, dict(values)
        for function, nodes in self._families.items():
            if all(node in rest for node in nodes):
                name, family = self._names[function], {node: rest.pop(node) for node in nodes}
                named[name] = self._joined(name, family, leading) if nodes[1:] else family[nodes[0]]
        self.groups[group] = {name: rest[node] for node, name in labels(rest).items()} | named

    def add_log_likelihood(self, totals: Values, is_required: bool) -> None:
        """Add one variable with each observation's log density, which is what `az.loo` needs.

        Args:
            totals: What the sampler found for each observed variable, `[chain, draw]`.
            is_required: Whether it is an error if the group cannot be made.
        """
        if not self._observations:
            if is_required:
                raise GPNutsError("There are no observations, so there is no log likelihood.")
            return
        try:
            complaint = self._change_since(totals)
        except NoDraws:
            if is_required:
                raise
            return
        if complaint:
            if is_required:
                raise GPNutsError(complaint)
            warn(f"{complaint} The group log_likelihood is left out.")
            return
        densities = self._log_densities(self._source, are_pointwise=True)
        is_like_data = len(self._families) == 1 and all(
            x[0, 0].numel() == self._observations[node].numel() for node, x in densities.items()
        )
        if is_like_data or len(densities) == 1:
            self.add("log_likelihood", densities)
        else:
            self.groups["log_likelihood"] = {ALL: self._joined(ALL, densities, 2)}

    def add_posterior_predictive(self, generator: OwnGenerator) -> None:
        """Add new data at each draw."""
        if not self._data:
            raise GPNutsError("There are no observed variables to predict. Use ppl.simulate.")
        drawn = self._source.evaluate(list(self._data), {}, generator, self._data)
        self.add("posterior_predictive", drawn)

    def add_prior(self, queries: list[RVIdentifier], generator: OwnGenerator) -> None:
        """Add the queries and the data, drawn from the prior."""
        queries = [node for node in queries if node not in self._observations]
        source = prior_source(queries, PRIOR_DRAWS, self._source.params)
        drawn = source.evaluate([*queries, *self._data], {}, generator, self._data)
        self.add("prior", {node: drawn[node] for node in queries})
        self.add("prior_predictive", {node: drawn[node] for node in self._data})

    def _joined(self, name: str, parts: Values, leading: int) -> Tensor:
        """Lay variables end to end along one dimension, whose labels name each element."""
        names = labels(parts)
        self.dims[name] = {
            f"{name}_dim_0": [
                names[node] + (str(list(index)) if index else "")
                for node, x in parts.items()
                for index in np.ndindex(*(size for size in x.shape[leading:] if size != 1))
            ]
        }
        return torch.cat([x.reshape(*x.shape[:leading], -1) for x in parts.values()], -1)

    def _change_since(self, totals: Values) -> str:
        """Say so if the model no longer gives the densities that the sampler found."""
        for node, now in self._log_densities(self._source.first(), are_pointwise=False).items():
            then = float(totals[node][0, 0].sum()) if node in totals else float(now.sum())
            if not math.isclose(now.sum(), then, rel_tol=1e-4, abs_tol=1e-3):
                return (
                    f"The density of {node} has changed since these draws were made. Restore the "
                    "data that the model reads, or sample again."
                )
        return ""

    def _log_densities(self, source: Source, are_pointwise: bool) -> dict[RVIdentifier, Tensor]:
        def densities(world: DrawingWorld) -> list[Tensor]:
            world.may_draw = False
            world.populate([])
            return [
                _pointwise(world.get_variable(node))
                if are_pointwise and len(self._families[node.wrapper]) == 1
                else world.get_variable(node).log_prob
                for node in self._observations
            ]

        outputs, _ = source.map(densities, self._observations, OwnGenerator(0))
        return dict(zip(self._observations, outputs, strict=True))


def prior_source(queries: Sequence[RVIdentifier], count: int, params: Values) -> Source:
    """Return a source of `count` draws from the prior, which no factor may be part of."""
    if factors := [node for node in queries if node.is_factor]:
        raise GPNutsError(
            f"A prior with the factor {factors[0]} cannot be drawn from directly. Sample it by "
            "infer with no observations, and pass the result to simulate."
        )
    return Source((1, count), {}, params)


def _pointwise(variable: Variable) -> Tensor:
    """The log density of each event. A single one is split up, since it cannot be left out."""
    distribution: Any = variable.distribution
    if variable.value.numel() == distribution.event_shape.numel():
        while type(distribution) is Independent:
            distribution = distribution.base_dist
        is_one_event = variable.value.numel() == distribution.event_shape.numel()
        if is_one_event and isinstance(distribution, MultivariateNormal | DenseNormal):
            rows = variable.value.reshape(distribution.event_shape[0], -1)
            return as_targets(distribution).given_others(rows).log_densities().sum(-1).flatten()
    return log_density(distribution, variable.value)
