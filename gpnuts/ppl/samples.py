"""What `infer` returns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Diagnostics
from gpnuts.report.arviz_data import to_inference_data
from gpnuts.world import RVIdentifier


class NotQueried(GPNutsError, KeyError):
    """No draws were kept for an identifier."""


class NoSuchChain(GPNutsError, IndexError):
    """A chain's number is out of range."""


@dataclass(eq=False, repr=False)
class MonteCarloSamples(Mapping[RVIdentifier, Tensor]):
    """Maps each query to its draws after warm-up, `[chain, draw, *shape]`.

    Attributes:
        samples: The draws of all chains.
        log_likelihoods: The log density of each observed variable, `[chain, draw]`.
        observations: The observed values.
        sample_stats: `{ArviZ name: [chain, draw]}`.
        diagnostics: What the sampler did, and how well the latent variables mixed.
        num_adaptive_samples: The warm-up steps of each chain.
        chain: In a view from `get_chain`, the chain that lookups return, without its dimension.
    """

    samples: dict[RVIdentifier, Tensor]
    log_likelihoods: dict[RVIdentifier, Tensor] = field(default_factory=dict)
    observations: dict[RVIdentifier, Tensor] = field(default_factory=dict)
    sample_stats: dict[str, np.ndarray] = field(default_factory=dict)
    diagnostics: Diagnostics | None = None
    num_adaptive_samples: int = 0
    chain: int | None = None

    @property
    def num_chains(self) -> int:
        """The number of chains in view."""
        return len(self._in_view(self._any_draws()))

    def get_num_samples(self) -> int:
        """The number of draws in each chain."""
        return self._any_draws().shape[1]

    def get_chain(self, chain: int = 0) -> "MonteCarloSamples":
        """A view of one chain, in which draws are `[draw, *shape]`."""
        if self.chain is not None:
            raise GPNutsError("This is already one chain. Call get_chain on the whole result.")
        if not 0 <= chain < self.num_chains:
            raise NoSuchChain(f"There is no chain {chain}: choose from 0 to {self.num_chains - 1}.")
        return replace(self, chain=chain)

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

    def to_inference_data(self) -> Any:
        """ArviZ data, in which a variable's name is `str(rv)`."""
        draws = {name: self._in_view(self.samples[rv]) for rv, name in labels(self).items()}
        stats = {name: self._in_view(values) for name, values in self.sample_stats.items()}
        return to_inference_data(draws, stats)

    def to_xarray(self) -> Any:
        """The `posterior` group of `to_inference_data()`."""
        return self.to_inference_data()["posterior"]

    def __getitem__(self, rv: RVIdentifier) -> Tensor:
        return self.get_variable(rv)

    def __iter__(self) -> Iterator[RVIdentifier]:
        return iter(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{rv}: {list(draws.shape)}" for rv, draws in self.items())
        return f"MonteCarloSamples({shapes})"

    def _any_draws(self) -> Any:
        return next(iter((*self.samples.values(), *self.sample_stats.values())))

    def _in_view(self, values: Any) -> Any:
        return values if self.chain is None else values[self.chain : self.chain + 1]


def labels(nodes: Iterable[RVIdentifier]) -> dict[RVIdentifier, str]:
    """A distinct name for each identifier: `str(node)`, numbered from its second use on."""
    uses: Counter[str] = Counter()
    names = {}
    for node in nodes:
        uses[name := str(node)] += 1
        names[node] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    return names
