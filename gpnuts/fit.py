"""The pipeline: model -> World -> potential -> machine code -> NUTS -> ensemble."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral
from typing import Any, TypeVar

import torch

from gpnuts.adapters.adapter import adapt, problems_of
from gpnuts.adapters.checks import gps_to_fit
from gpnuts.adapters.posterior import starting_world
from gpnuts.compiler import Potential, compile_density
from gpnuts.ensemble import changing, evenly_spaced, install, sources_of, update_list_class
from gpnuts.errors import GPNutsError
from gpnuts.sampling import Options, sample
from gpnuts.world import FlatPotential, World

Model = TypeVar("Model", bound=torch.nn.Module)
Data = tuple[Any, Any]


def fit_fully_bayesian(
    model: Model,
    *,
    data: Data | None = None,
    num_samples: int | None = None,
    warmup_steps: int | None = None,
    num_members: int | None = None,
    thinning: int | None = None,
    num_chains: int = Options.num_chains,
    max_tree_depth: int = Options.max_tree_depth,
    target_accept_prob: float = Options.target_accept_prob,
    seed: int | None = None,
    warm_start: Any = None,
    backend: str = "auto",
    executor: Executor | None = None,
    disable_progbar: bool = False,
    jit_compile: bool = False,
) -> Model:
    """Sample a GP's hyperparameters with NUTS, and make it an ensemble of the draws.

    The model changes in place and gains a `hyperposterior`. A fit that fails or is interrupted
    leaves it as it was.

    Args:
        model: A `gpytorch.models.ExactGP` with a Gaussian likelihood; an `ApproximateGP`, a
            `SingleTaskVariationalGP` or a `PairwiseGP` with any likelihood; or a list of them.
        data: `(X, Y)` for a variational GP that holds none, or to replace its own: `n x d` inputs
            and `n` or `n x 1` observations. Its likelihood is `model.likelihood`.
        num_samples: Draws after warm-up, in total over the chains. `None`: 256, or 128 from 256
            rows up, and up to 4,096 until bulk ESS is at least 64 and R-hat at most 1.1.
        warmup_steps: For each chain. `None`: chosen by gpnuts, much shorter after a warm start.
        num_members: Draws that the model predicts with, spread evenly over the chains. `None`: 16.
        thinning: BoTorch's way to say `num_members = ceil((num_samples or 256) / thinning)`.
        num_chains: They run on threads.
        max_tree_depth: A transition takes fewer than `2 ** max_tree_depth` gradients.
        target_accept_prob: Higher values give smaller steps and fewer divergences.
        seed: `None` takes one from torch's generator.
        warm_start: An earlier fitted model or its hyperposterior. A refit starts from itself.
        backend: `"native"`, `"inductor"` or `"eager"`. Only `"auto"` falls back, with a warning.
        executor: Runs the chains in place of the threads.
        disable_progbar: Whether to hide the progress bar.
        jit_compile: Accepted for BoTorch's sake and, as there, without effect.

    Returns:
        The same model.

    Raises:
        GPNutsError: If the model, its data or an option rules out a fit.
    """
    options = Options(
        num_samples=num_samples,
        warmup_steps=warmup_steps,
        num_chains=num_chains,
        max_tree_depth=max_tree_depth,
        target_accept_prob=target_accept_prob,
        seed=seed,
        backend=backend,
        executor=executor,
        disable_progbar=disable_progbar,
    )
    num_members = count_members(num_members, thinning, num_samples)

    with torch.inference_mode(False):
        gps = gps_to_fit(model, data)
        adapters = adapt(sources_of(gps, data))
        problems = problems_of(adapters, warm_start)
        if all(problem.has_ample_data for problem in chain(*problems)):
            # Each draw is dear, and about as good as an independent one.
            options = replace(options, first_draws=max(options.first_draws // 2, num_members))
        results = sample(list(chain(*problems)), options)
        members, remaining = evenly_spaced(num_members, results[0].stats["lp"].size), iter(results)
        with changing(model):
            for adapter, own in zip(adapters, problems, strict=True):
                for place, outcome in adapter.outcomes(list(islice(remaining, len(own)))).items():
                    install(gps[place], members, *outcome, data)
            update_list_class(model)
    return model


def to_world(model: torch.nn.Module, *, data: Data | None = None) -> World:
    """Return the World that a fit of this model samples, at its starting point.

    Its latent variables are `hyperparameter(name)`, with the names and the natural scale of
    `hyperposterior.draws`, and for a latent GP its whitened function, `scores(0)`. It works on a
    private copy of the model, and leaves inducing points where they are.
    """
    with torch.inference_mode(False):
        adapters = adapt(sources_of(gps_to_fit(model, data), data))
        return starting_world([adapter.posterior for adapter in adapters])


def compile_potential(
    model: torch.nn.Module, backend: str = "auto", *, data: Data | None = None
) -> Potential:
    """Return the model's negative log density on flat, unconstrained float64 coordinates.

    The coordinates are those of `FlatPotential(to_world(model))`: parameters in the order of their
    names. The result has `dim`, `backend`, `value_and_grad(numpy_vector)`, `graph` and `code`.
    """
    options = Options(backend=backend)
    with torch.inference_mode(False):
        adapters = adapt(sources_of(gps_to_fit(model, data), data))
        world = starting_world([adapter.posterior for adapter in adapters])
        flat, device = FlatPotential(world), adapters[0].device
        start = flat.flatten(world).numpy()
        return compile_density(lambda x: (flat.evaluate(x)[0], []), start, options.backend, device)


def count_members(num_members: int | None, thinning: int | None, num_samples: int | None) -> int:
    """Return the ensemble's size that these keywords of `fit_fully_bayesian` ask for."""
    num_samples = num_samples or Options.first_draws
    for name, value in ("num_members", num_members), ("thinning", thinning):
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and value >= 1
        if value is not None and not is_count:
            raise GPNutsError(f"{name} must be an integer of at least 1, but it is {value!r}.")
    if num_members is None:
        return min(16, num_samples) if thinning is None else math.ceil(num_samples / thinning)
    if thinning is not None:
        raise GPNutsError("num_members and thinning both set the ensemble's size. Give only one.")
    if num_members > num_samples:
        raise GPNutsError(
            f"num_members is {num_members}, but there may be only {num_samples} draws to choose "
            f"from. Pass num_samples={num_members} or more."
        )
    return int(num_members)
