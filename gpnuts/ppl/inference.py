"""Bean Machine's `GlobalNoUTurnSampler`, as a door to `gpnuts.sampling`."""

import enum
import random
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import torch

from gpnuts.errors import GPNutsError, warn
from gpnuts.ppl.guided import guided
from gpnuts.ppl.problem import Program
from gpnuts.ppl.samples import MonteCarloSamples
from gpnuts.ppl.variational_world import VariationalWorld
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.sampling import Options, diagnostics, sample
from gpnuts.world import RVIdentifier, init_to_uniform
from gpnuts.world.initialization import InitializeFn
from gpnuts.world.world import Values

NUM_STARTS = 8
MIN_WARMUP, MAX_WARMUP = 100, 1000


class VerboseLevel(enum.Enum):
    """The older way to say `show_progress_bar`."""

    OFF = 0
    LOAD_BAR = 1


class GlobalNoUTurnSampler:
    """NUTS on all the latent variables together.

    Args:
        max_tree_depth: A transition takes fewer than `2 ** max_tree_depth` leapfrog steps.
        target_accept_prob: What warm-up tunes the step size for.
        initial_step_size: The step size before tuning.
        adapt_step_size: Whether warm-up tunes the step size.
        adapt_mass_matrix: Whether warm-up tunes the metric.
        full_mass_matrix: Whether the metric keeps every correlation, not only the strong ones.
        nnc_compile: Whether to compile the model to machine code. A model that cannot be compiled
            runs in plain torch, with a warning that says why.
        experimental_inductor_compile: Whether to compile with TorchInductor instead.
        max_delta_energy: Fixed at 1000; another value gives a warning.
        multinomial_sampling: Always on; `False` gives a warning.
    """

    def __init__(
        self,
        max_tree_depth: int = 10,
        target_accept_prob: float = 0.8,
        initial_step_size: float = Options.initial_step_size,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass_matrix: bool = False,
        nnc_compile: bool = True,
        experimental_inductor_compile: bool = False,
        *,
        max_delta_energy: float = 1000.0,
        multinomial_sampling: bool = True,
    ) -> None:
        if max_delta_energy != 1000 or not multinomial_sampling:
            warn(
                "max_delta_energy and multinomial_sampling have no effect: this NUTS is "
                "multinomial, and diverges at an energy error of 1000. The posterior is the same."
            )
        backend = "auto" if nnc_compile else "eager"
        self.options = Options(
            max_tree_depth=max_tree_depth,
            target_accept_prob=target_accept_prob,
            initial_step_size=initial_step_size,
            adapt_step_size=adapt_step_size,
            adapt_mass_matrix=adapt_mass_matrix,
            full_mass_matrix=full_mass_matrix,
            backend="inductor" if experimental_inductor_compile else backend,
            reports_every_divergence=True,
            warmup_keyword="num_adaptive_samples",
        )

    def infer(
        self,
        queries: Iterable[RVIdentifier],
        observations: Values,
        num_samples: int,
        num_chains: int = 4,
        num_adaptive_samples: int | None = None,
        show_progress_bar: bool = True,
        initialize_fn: InitializeFn = init_to_uniform,
        max_init_retries: int = 100,
        run_in_parallel: bool = False,
        mp_context: str | None = None,
        verbose: VerboseLevel | None = None,
        *,
        seed: int | None = None,
        executor: Executor | None = None,
        guide: VariationalWorld | None = None,
    ) -> MonteCarloSamples:
        """Draw from the posterior of the queries, given the observations.

        Args:
            queries: The random variables and functionals to keep.
            observations: The value of each observed random variable.
            num_samples: Draws after warm-up, in each chain.
            num_chains: They run on threads.
            num_adaptive_samples: Warm-up steps in each chain. `None`: half of `num_samples`, but
                from 100 to 1000.
            show_progress_bar: Whether to show one.
            initialize_fn: Gives a latent variable a candidate starting value.
            max_init_retries: How often to try for a start with a finite density.
            run_in_parallel: Has no effect: compiled chains always run in parallel.
            mp_context: Has no effect; for processes, pass an `executor`.
            verbose: `VerboseLevel.OFF` hides the progress bar.
            seed: `None` takes one from torch's generator.
            executor: Runs the chains.
            guide: A variational fit of this model, in whose coordinates the chains run. The draws
                are exact whatever it is.
        """
        if not isinstance(queries, Iterable) or not isinstance(observations, Mapping):
            raise GPNutsError(
                "Pass the queries as a list and the observations as a dict: "
                "infer([mu()], {y(): data}, num_samples)."
            )
        if guide is not None and not isinstance(guide, VariationalWorld):
            raise GPNutsError("Pass as guide the world that a variational fit's infer() returns.")
        if num_samples is None:
            raise GPNutsError("Pass num_samples, the number of draws in each chain.")
        options = replace(
            self.options,
            num_samples=num_samples,
            num_chains=num_chains,
            warmup_steps=num_adaptive_samples,
            disable_progbar=not show_progress_bar or verbose is VerboseLevel.OFF,
            seed=seed,
            executor=executor,
        )  # validates the numbers as the user gave them
        if num_adaptive_samples is None:
            num_adaptive_samples = min(max(num_samples // 2, MIN_WARMUP), MAX_WARMUP)
        seed = int(torch.randint(2**62, ()) if seed is None else seed)
        total = num_samples * num_chains
        options = replace(options, num_samples=total, warmup_steps=num_adaptive_samples, seed=seed)
        num_starts, generator = max(NUM_STARTS, num_chains), OwnGenerator(seed)
        params = None if guide is None else guide.params
        program = Program(
            queries, observations, initialize_fn, max_init_retries, num_starts, generator, params
        )
        problem = program.problem()
        if guide is not None:
            problem = guided(problem, program.potential, guide, seed)
        (result,) = sample([problem], options)
        samples = MonteCarloSamples(
            program.draws(result.reports),
            logll_results=program.log_likelihoods(result.reports),
            observations=program.observations,
        )
        samples.source, samples.sample_stats = program.source(result.reports), result.stats
        samples.diagnostics = diagnostics([result])
        samples.num_adaptive_samples = num_adaptive_samples
        return samples


def seed(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
