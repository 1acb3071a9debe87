"""What a fit found: the draws, the priors behind them and the sampler's diagnostics."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.report.arviz_data import to_inference_data
from gpnuts.report.checking import checking_groups
from gpnuts.report.panels import plot_hyperposterior
from gpnuts.report.summary import Summary, summarize

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.figure import Figure

STATE_VERSION = 1

Role = Literal["user", "default", "factor", "held", "derived"]


@dataclass(frozen=True, eq=False)
class PriorInfo:
    """The prior of one parameter.

    Attributes:
        role: `"user"`: the model's own prior is the parameter's density. `"default"`: the model has
            none, so gpnuts supplied one. `"factor"`: a prior on a function of the parameter is an
            extra factor beside the default. `"held"`: the parameter is not sampled.
            `"derived"`: it is a function of sampled parameters.
        prior: The prior in words, such as `"Gamma(2, 0.15)"`.
        lower: The lower bound on the natural scale: a number, or one for each element.
        upper: The upper bound, likewise.
        samples: Draws from the prior on the natural scale, `[k, *shape]`, for plots. `None` where
            the prior cannot be simulated.
    """

    role: Role
    prior: str = ""
    lower: float | Tensor = -np.inf
    upper: float | Tensor = np.inf
    samples: Tensor | None = field(default=None, repr=False)

    @property
    def bounds(self) -> tuple[float | Tensor, float | Tensor]:
        """The lower and the upper bound."""
        return self.lower, self.upper


@dataclass(frozen=True)
class Diagnostics:
    """What the sampler did, and how well it mixed.

    Attributes:
        backend: `"native"`, `"inductor"` or `"eager"`.
        num_gradients: Evaluations of the density by all chains, warm-up included.
        num_warmup_gradients: Those spent before the first draw.
        num_divergences: Divergent transitions after warm-up.
        min_ess: The smallest bulk effective sample size of any identified quantity.
        max_rhat: The largest split R-hat of any identified quantity.
    """

    backend: str
    num_gradients: int
    num_warmup_gradients: int
    num_divergences: int
    min_ess: float
    max_rhat: float


@dataclass(eq=False, repr=False)
class Hyperposterior:
    """The posterior over a model's hyperparameters.

    For `to_inference_data`, that of an exact GP keeps `observations`: a private copy of the model
    as it was fitted, with its data. They stay in this process. No `state()` or pickle has them.

    Attributes:
        draws: `{name: [chain, draw, *shape]}` on the natural scale. A name is the parameter's path
            without `raw_`, and `shape` is that of the unfitted model's attribute.
        members: `{name: [member, *shape]}`: the draws that the model predicts with.
        priors: Each parameter's prior, bounds and role, held parameters included.
        diagnostics: What the sampler did.
        sample_stats: `{ArviZ name: [chain, draw]}`, with a last dimension `problem` where outputs
            or batch entries were sampled one by one.
        warm: What a later fit starts from: nested lists and dicts of NumPy arrays and plain values.
        stale: Whether the data has changed since the draws were made.
        raw_draws: `{path: [chain, draw, *shape]}`: the parameters that modules hold, and any
            buffers that they learn from those.
    """

    draws: dict[str, Tensor]
    members: dict[str, Tensor]
    priors: dict[str, PriorInfo]
    diagnostics: Diagnostics
    sample_stats: dict[str, Tensor] = field(default_factory=dict)
    warm: Any = None
    stale: bool = False
    raw_draws: dict[str, Tensor] = field(default_factory=dict)

    observations = cast(Any, None)  # No field, so that `asdict` and `replace` leave it out.

    def with_members(self, positions: Tensor) -> Hyperposterior:
        """Return a copy whose members are these draws of the chains laid end to end."""
        chosen = self.__copy__()
        chosen.members = at_positions(self.draws, positions)
        return chosen

    def summary(self, max_elements: int | None = 8) -> Summary:
        """Return a table of quantiles, ESS and R-hat: a string that notebooks show as HTML.

        Args:
            max_elements: Rows for each parameter. A larger one shows its shortest lengthscales or
                its largest values, and one row for the rest. `None` shows every element.
        """
        return summarize(self, max_elements)

    def plot(self, names: Sequence[str] | None = None, max_elements: int | None = 4) -> Figure:
        """Draw each posterior over its prior. See `gpnuts.plots.plot_hyperposterior`."""
        return plot_hyperposterior(self, names, max_elements)

    def to_inference_data(
        self,
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
        prior: bool = False,
        seed: int | None = None,
    ) -> Any:
        """Return the draws, the sampler's statistics and the outcomes `y` as ArviZ data.

        Args:
            log_likelihood: Whether to add each row's log density given the other rows, for
                `az.loo` and `az.compare`. `None`: if there are `observations`.
            posterior_predictive: Whether to add a draw of each row from that same distribution.
            prior: Whether to add the groups `prior` and `prior_predictive`.
            seed: For the predictive groups. `None` takes one from torch's generator.
        """
        with torch.inference_mode(False), torch.no_grad():
            groups, dims = checking_groups(self, log_likelihood, posterior_predictive, prior, seed)
        return to_inference_data(self.draws, self.sample_stats, groups, dims)

    def state(self) -> dict[str, Any]:
        """Return tensors and plain values, which `torch.load(weights_only=True)` accepts."""
        return {"version": STATE_VERSION, **_map_leaves(_to_plain, asdict(self))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Hyperposterior:
        """Rebuild what `state()` saved."""
        if state.get("version") != STATE_VERSION:
            raise GPNutsError(
                f"The saved hyperposterior has format version {state.get('version')}, but this "
                f"gpnuts reads version {STATE_VERSION}. Load it with the gpnuts that saved it."
            )
        return cls(
            draws=dict(state["draws"]),
            members=dict(state["members"]),
            priors={name: PriorInfo(**info) for name, info in state["priors"].items()},
            diagnostics=Diagnostics(**state["diagnostics"]),
            sample_stats=dict(state["sample_stats"]),
            warm=_map_leaves(_to_numpy, state["warm"]),
            stale=state["stale"],
            raw_draws=dict(state["raw_draws"]),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "observations"}

    def __copy__(self) -> Hyperposterior:
        twin = replace(self)
        twin.observations = self.observations
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Hyperposterior:
        # Fantasies copy the model at every step, and nothing but `stale` ever changes.
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Hyperposterior({', '.join(self.draws)}; {self.diagnostics}; stale={self.stale})"


def at_positions(draws: dict[str, Tensor], positions: Tensor) -> dict[str, Tensor]:
    """Pick from each `[chain, draw, *shape]`, with the chains laid end to end."""
    return {name: value.flatten(0, 1)[positions] for name, value in draws.items()}


def _map_leaves(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_map_leaves(function, value) for value in tree)
    return function(tree)


def _to_plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _to_numpy(leaf: Any) -> Any:
    return leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf
