"""Variational inference in Bean Machine's vocabulary, as a door to `gpnuts.variational`."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpnuts.errors import GPNutsError, warn
from gpnuts.modules.numerics import exact_numerics
from gpnuts.ppl.problem import Program
from gpnuts.ppl.rerunning import checked_seed
from gpnuts.ppl.variational_world import VariationalWorld
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.variational.automatic import FlatGuide, Flow, automatic, default_flow
from gpnuts.variational.frame import starting_frame
from gpnuts.variational.guide import Delta, Guide, Params
from gpnuts.variational.objective import (
    Estimator,
    Objective,
    kl_forward,
    kl_reverse,
    monte_carlo_approximate_reparam,
    monte_carlo_approximate_sf,
)
from gpnuts.variational.training import Training
from gpnuts.variational.written import WrittenGuide
from gpnuts.world import RVIdentifier, World, init_to_uniform, without_validation
from gpnuts.world.world import Values

__all__ = [
    "ADVI",
    "MAP",
    "AutoregressiveFlow",
    "Delta",
    "VariationalInfer",
    "VariationalWorld",
    "kl_forward",
    "kl_reverse",
    "monte_carlo_approximate_reparam",
    "monte_carlo_approximate_sf",
]

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]


class VariationalInfer:
    """Fits the params of guides that you write, so that they approximate the posterior.

    Args:
        queries_to_guides: For each latent variable, the random variable that stands in for it.
        observations: The value of each observed random variable.
        optimizer: Makes a `torch.optim` optimiser from the params. `None` is Adam.
        learning_rate: That of the default optimiser, 0.01 unless given, or 0.001 for a flow.
        seed: `None` takes one from torch's generator.
    """

    _default_rate = 1e-2

    def __init__(
        self,
        queries_to_guides: Mapping[RVIdentifier, RVIdentifier],
        observations: Values,
        optimizer: OptimizerFactory | None = None,
        *,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(observations, Mapping):
            raise GPNutsError("Pass the observations as a dict: {y(): data}.")
        if optimizer is not None and not (callable(optimizer) and learning_rate is None):
            raise GPNutsError(
                "Pass optimizer as a function, with the learning rate inside it: "
                "lambda params: torch.optim.Adam(params, lr=0.01)."
            )
        rng = np.random.default_rng(checked_seed(seed))
        self._device, self._precision = torch.device("cpu"), torch.float64
        self._formats: dict[RVIdentifier, Tensor] = {}
        with torch.inference_mode(False):
            generator = OwnGenerator(int(rng.integers(2**62)))
            guide = self._guide(queries_to_guides, World(observations).observations, generator)
            self._training = Training(guide, observations, rng)
        self._objective = Objective()
        if optimizer is not None:
            self._training.optimizer = optimizer(list(self.params.values()))
        else:
            self.learning_rate = self._default_rate if learning_rate is None else learning_rate

    def infer(
        self,
        num_steps: int,
        num_samples: int = 1,
        discrepancy_fn: Callable[[Tensor], Tensor] = kl_reverse,
        mc_approx: Estimator = monte_carlo_approximate_reparam,
        step_callback: "Callable[[int, Tensor, VariationalInfer], Any] | None" = None,
        subsample_factor: float = 1,
        *,
        seed: int | None = None,
        show_progress_bar: bool = True,
    ) -> VariationalWorld:
        """Take further steps, and return the guide. Warns if that is not to be trusted.

        Args:
            num_steps: Steps of the optimiser.
            num_samples: Draws from the guide in each step.
            discrepancy_fn: A draw's loss, from the log of the model's density over the guide's.
            mc_approx: How the gradient is estimated.
            step_callback: Gets the step's number, its loss and this object, after each step.
            subsample_factor: The share of all the data that the observations hold.
            seed: Starts the random numbers again from this seed.
            show_progress_bar: Whether to show one.
        """
        objective = Objective(discrepancy_fn, mc_approx, subsample_factor)
        runs = self._runs(num_steps, num_samples, objective, step_callback is not None)
        if seed is not None:
            self._training.reseed(np.random.default_rng(checked_seed(seed)))
        with tqdm(total=num_steps, disable=not show_progress_bar) as bar, runs as each_run:
            done = 0
            for losses in each_run:
                if show_progress_bar and len(finite := losses[np.isfinite(losses)]):
                    bar.set_postfix_str(f"loss {finite.mean():.5g}", refresh=False)
                bar.update(len(losses))
                if step_callback and len(losses):
                    step_callback(done, torch.tensor(losses[0]), self)
                done += len(losses)
        world = self.initialize_world()
        if message := world.quality.complaint():
            warn(message)
        return world

    def step(
        self,
        num_samples: int = 1,
        discrepancy_fn: Callable[[Tensor], Tensor] = kl_reverse,
        mc_approx: Estimator = monte_carlo_approximate_reparam,
        subsample_factor: float = 1,
    ) -> Tensor:
        """Take one step, and return its loss. The arguments are those of `infer`."""
        objective = Objective(discrepancy_fn, mc_approx, subsample_factor)
        with self._runs(1, num_samples, objective, one_by_one=True) as each_run:
            return torch.tensor(np.concatenate(list(each_run))[0])

    def initialize_world(self) -> VariationalWorld:
        """Return the guide as it is now."""
        training = self._training
        guide = training.guide.given(World(self.observations).observations)
        is_averaged = isinstance(guide, FlatGuide) and not guide.is_point
        params = training.averaged_params() if is_averaged else self.params
        with torch.inference_mode(False):
            rng = training.chance.rng.spawn(1)[0]
            return VariationalWorld(guide, params, self._objective, self._as_given, rng)

    @property
    def params(self) -> Params:
        """The tensors that are being optimised, in float64 on the CPU."""
        return self._training.params

    @property
    def observations(self) -> Values:
        """The observations, which may be replaced between steps."""
        return self._training.observations

    @observations.setter
    def observations(self, observations: Values) -> None:
        self._training.observations = observations

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The optimiser that was made from the argument of that name, if there was one."""
        return self._training.optimizer

    @property
    def learning_rate(self) -> float:
        """That of the default optimiser, which may be changed between steps."""
        return self._training.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if self.optimizer is not None:
            raise GPNutsError("Set the learning rate of your own optimiser in its param_groups.")
        if not (isinstance(rate, Real) and 0 <= rate < np.inf):
            raise GPNutsError(f"learning_rate must be a number of at least 0, not {rate!r}.")
        self._training.learning_rate = rate

    @property
    def losses(self) -> Tensor:
        """The loss of each step so far. Beyond 131,072 steps, the means of equal blocks."""
        return torch.from_numpy(self._training.history.means())

    @property
    def backend(self) -> str | None:
        """What the last step ran on: `"native"` or `"eager"`."""
        return self._training.step.backend if self._training.step else None

    def _runs(
        self, num_steps: int, num_samples: int, objective: Objective, one_by_one: bool
    ) -> Any:
        for name, count, least in ("num_steps", num_steps, 0), ("num_samples", num_samples, 1):
            if not isinstance(count, Integral) or count < least:
                raise GPNutsError(f"{name} must be an integer of at least {least}, not {count!r}.")
        objective.check()
        self._objective = objective
        runs: Any = self._training.run(int(num_steps), int(num_samples), objective, one_by_one)
        return contextlib.closing(runs)

    def _guide(self, pairs: Any, observations: Values, generator: OwnGenerator) -> Guide:
        if not isinstance(pairs, Mapping):
            raise GPNutsError("Pass queries_to_guides as a dict: {mu(): q_mu()}.")
        with exact_numerics() as mode, without_validation, generator:
            guide = WrittenGuide(pairs, observations)
        with generator, World(observations, params=dict(guide.params)):
            self._formats = {x: x.function(*x.arguments).new_empty(0) for x in guide.params}
        first = next(iter(self._formats.values()), torch.empty(0))
        self._device, self._precision = mode.device, first.dtype
        return guide

    def _as_given(self, node: RVIdentifier, value: Tensor) -> Tensor:
        if node in self._formats:
            return value.to(self._formats[node])
        if node.wrapper is automatic:
            return value
        return value.to(self._device, self._precision if value.is_floating_point() else None)


class ADVI(VariationalInfer):
    """Fits an independent Gaussian to each unconstrained coordinate of the latent variables.

    Args:
        queries: Random variables and functionals. All latent variables get a guide in any case.
        observations: The other arguments are those of `VariationalInfer`.
    """

    _flow: Flow | None = None
    _is_point = False

    def __init__(
        self,
        queries: Iterable[RVIdentifier],
        observations: Values,
        optimizer: OptimizerFactory | None = None,
        *,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        given: Any = queries
        super().__init__(given, observations, optimizer, learning_rate=learning_rate, seed=seed)

    def _guide(self, queries: Any, observations: Values, generator: OwnGenerator) -> Guide:
        if not isinstance(queries, Iterable):
            raise GPNutsError("Pass the queries as a list: [mu()].")
        queries = list(queries)
        program = Program(queries, observations, init_to_uniform, 100, 1, generator)
        self._device, self._precision = program.device, program.precision
        potential = program.potential
        frame = starting_frame(program.density, np.vstack([0 * program.starts, program.starts]))
        queries = list(dict.fromkeys([*queries, *potential.layout]))
        return FlatGuide(potential, queries, frame, self._flow, self._is_point)


class MAP(ADVI):
    """Finds the mode of the posterior density, on the variables' own scale."""

    _is_point = True


class AutoregressiveFlow(ADVI):
    """Fits one masked autoregressive flow to all the latent variables. Needs `gpnuts[vi]`.

    Args:
        flow: A flow of zuko's, or a module whose call returns a `torch.distributions.Transform`
            of vectors; or a function that makes either for a number of coordinates. It is copied.
            Its layers map noise to the latent variables, which is their fast direction.
        queries: The other arguments are those of `ADVI`.
    """

    _default_rate = 1e-3  # At higher rates, the gradient's rare large values shrink a flow.

    def __init__(
        self,
        queries: Iterable[RVIdentifier],
        observations: Values,
        optimizer: OptimizerFactory | None = None,
        *,
        flow: Flow | None = None,
        learning_rate: float | None = None,
        seed: int | None = None,
    ) -> None:
        self._flow = default_flow if flow is None else flow
        super().__init__(queries, observations, optimizer, learning_rate=learning_rate, seed=seed)
