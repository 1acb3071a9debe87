"""What `infer` returns."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Diagnostics
from gpnuts.ppl.groups import Checks
from gpnuts.ppl.names import labels
from gpnuts.ppl.rerunning import Source, own_generator
from gpnuts.report.arviz_data import to_inference_data
from gpnuts.report.summary import Summary, describe_run, table
from gpnuts.world import RVIdentifier, World
from gpnuts.world.world import Values


class NotQueried(GPNutsError, KeyError):
    """No draws were kept for an identifier."""


class NoSuchChain(GPNutsError, IndexError):
    """A chain's number is out of range."""


class MonteCarloSamples(Mapping[RVIdentifier, Tensor]):
    """Maps each query to its draws after warm-up, `[chain, draw, *shape]`.

    Args:
        chain_results: `{rv: [chain, draw, *shape]}`, or a list with `{rv: [draw, *shape]}` for
            each chain.
        num_adaptive_samples: This many draws at the start of each chain are warm-up, and dropped.
        logll_results: The log density of each observed variable, in either of those forms.
        observations: The observed values.
        params: The values of any params that the model reads.

    Attributes:
        samples: The draws of all chains.
        log_likelihoods: The log density of each observed variable, `[chain, draw]`.
        source: The draws at which the model can be run again.
        sample_stats: `{ArviZ name: [chain, draw]}`.
        diagnostics: What the sampler did, and how well the latent variables mixed.
        chain: In a view from `get_chain`, the chain that lookups return, without its dimension.
    """

    def __init__(
        self,
        chain_results: Values | Sequence[Values],
        num_adaptive_samples: int = 0,
        logll_results: Values | Sequence[Values] | None = None,
        observations: Values | None = None,
        *,
        params: Values | None = None,
    ) -> None:
        self.samples = _after_warmup(chain_results, num_adaptive_samples)
        self.log_likelihoods = _after_warmup(logll_results or {}, num_adaptive_samples)
        self.observations = World(observations).observations
        self.num_adaptive_samples = num_adaptive_samples
        self.sample_stats: dict[str, np.ndarray] = {}
        self.diagnostics: Diagnostics | None = None
        self.chain: int | None = None
        latents = {
            rv: draws
            for rv, draws in self.samples.items()
            if rv.is_random_variable and rv not in self.observations
        }
        shape = next((draws.shape[:2] for draws in self.samples.values()), (0, 0))
        self.source = Source(shape, latents, dict(params or {}))

    @property
    def num_chains(self) -> int:
        """The number of chains in view."""
        return self.source.shape[0]

    def get_num_samples(self) -> int:
        """The number of draws in each chain."""
        return self.source.shape[1]

    def get_chain(self, chain: int = 0) -> "MonteCarloSamples":
        """A view of one chain, in which draws are `[draw, *shape]`."""
        if self.chain is not None:
            raise GPNutsError("This is already one chain. Call get_chain on the whole result.")
        if not 0 <= chain < self.num_chains:
            raise NoSuchChain(f"There is no chain {chain}: choose from 0 to {self.num_chains - 1}.")
        view = copy.copy(self)
        view.chain, view.source = chain, self.source.of_chain(chain)
        return view

    def get_variable(
        self, rv: RVIdentifier, include_adapt_steps: bool = False, thinning: int = 1
    ) -> Tensor:
        """Every `thinning`-th draw of a query. Warm-up draws are not kept."""
        if include_adapt_steps:
            raise GPNutsError("Warm-up draws are not kept. Leave out include_adapt_steps.")
        if rv not in self.samples:
            raise NotQueried(f"{rv} has no draws. Add it to the queries, called: mu(), not mu.")
        draws = self.samples[rv][:, ::thinning]
        return draws if self.chain is None else draws[self.chain]

    def get_log_likelihoods(self, rv: RVIdentifier) -> Tensor:
        """The log density of an observed variable at each draw."""
        values = self.log_likelihoods[rv]
        return values if self.chain is None else values[self.chain]

    def get(
        self,
        rv: RVIdentifier,
        default: Any = None,
        chain: int | None = None,
        include_adapt_steps: bool = False,
        thinning: int = 1,
    ) -> Any:
        """As `get_variable`, from one chain or all, but `default` if `rv` was not queried."""
        if rv not in self.samples:
            return default
        view = self if chain is None else self.get_chain(chain)
        return view.get_variable(rv, include_adapt_steps, thinning)

    def summary(self, max_elements: int | None = 16) -> Summary:
        """A table of quantiles, ESS and R-hat: a string that notebooks show as HTML.

        Args:
            max_elements: Rows for each query. A larger one shows its largest values, and one row
                for the rest. `None` shows every element.
        """
        size = f"{self.num_chains} x {self.get_num_samples()} draws"
        run = self.diagnostics if self.chain is None else None
        notes = describe_run(size, run) if run else [size]
        return table(self._named_draws(), max_elements, {}, notes)

    def to_inference_data(
        self,
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
        prior: bool = False,
        seed: int | None = None,
    ) -> Any:
        """ArviZ data with the draws and the observations, in which a name is `str(rv)`.

        Args:
            log_likelihood: Whether to add each observation's log density, for `az.loo` and
                `az.compare`. `None`: if there are draws of all that it depends on.
            posterior_predictive: Whether to add new observations at each draw.
            prior: Whether to add the groups `prior` and `prior_predictive`.
            seed: For the predictive groups. `None` takes one from torch's generator.
        """
        return self._arviz_data(self._checks(log_likelihood, posterior_predictive, prior, seed))

    def to_xarray(self) -> Any:
        """The draws as an `xarray.Dataset`, as in `to_inference_data()`."""
        return to_inference_data(self._named_draws(), {})["posterior"]

    def __getitem__(self, rv: RVIdentifier) -> Tensor:
        return self.get_variable(rv)

    def __iter__(self) -> Iterator[RVIdentifier]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{rv}: {list(draws.shape)}" for rv, draws in self.items())
        return f"MonteCarloSamples({shapes})"

    def _checks(
        self,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
        prior: bool = False,
        seed: int | None = None,
    ) -> Checks:
        checks = Checks(self.source, self.observations)
        if log_likelihood is not False:
            totals = {rv: self._in_view(x) for rv, x in self.log_likelihoods.items()}
            checks.add_log_likelihood(totals, is_required=bool(log_likelihood))
        if posterior_predictive or prior:
            generator = own_generator(seed)
            if posterior_predictive:
                checks.add_posterior_predictive(generator)
            if prior:
                checks.add_prior(list(self), generator)
        return checks

    def _arviz_data(self, checks: Checks) -> Any:
        stats = {name: self._in_view(values) for name, values in self.sample_stats.items()}
        return to_inference_data(self._named_draws(), stats, checks.groups, checks.dims)

    def _named_draws(self) -> dict[str, Tensor]:
        return {name: self._in_view(self.samples[rv]) for rv, name in labels(self).items()}

    def _in_view(self, values: Any) -> Any:
        return values if self.chain is None else values[self.chain : self.chain + 1]


def _after_warmup(results: Any, warmup: int) -> dict[RVIdentifier, Tensor]:
    if isinstance(results, Sequence) and all(isinstance(x, Mapping) for x in results):
        if len({frozenset((rv, np.shape(x)) for rv, x in chain.items()) for chain in results}) != 1:
            raise GPNutsError("Each chain must have the same variables, with the same shapes.")
        results = {rv: torch.stack([torch.as_tensor(x[rv]) for x in results]) for rv in results[0]}
    if not (isinstance(results, Mapping) and all(isinstance(x, RVIdentifier) for x in results)):
        raise GPNutsError("Pass the draws as a dict whose keys are calls: {mu(): draws}.")
    draws = {rv: torch.as_tensor(x) for rv, x in results.items()}
    for rv, x in draws.items():
        if x.dim() < 2 or x.shape[:2] != next(iter(draws.values())).shape[:2]:
            raise GPNutsError(
                f"The draws of {rv} have shape {list(x.shape)}. Give all variables the same first "
                "two dimensions, [chain, draw]. For one chain, pass draws[None]."
            )
        if not 0 <= warmup < x.shape[1]:
            raise GPNutsError(f"num_adaptive_samples must be from 0 to {x.shape[1] - 1}.")
    return {rv: x[:, warmup:] for rv, x in draws.items()}
