"""Proofs that a transition is NUTS and leaves its target invariant, and that they can fail."""

import copy
import functools
import inspect
from types import SimpleNamespace

import gpytorch
import numba
import numpy as np
import pytest
import torch
from gpytorch.priors import LogNormalPrior

import gpnuts
from gpnuts.compiler import compile_density
from gpnuts.sampling.nuts import kernel
from gpnuts.world import FlatPotential
from tests.sampling.nuts.reference import RecursiveNuts
from tests.sampling.targets import (
    CORRELATED,
    MAX_Z,
    Mixed,
    dense_map,
    moment_change,
    random_metric,
    runner,
)

PLANTED_BUGS = {
    "wrong edge point": ("copy(blocks[1, FIRST], blocks[0, LAST])", "pass"),
    "outer rule inside": ("odds if top == 1 else 1.0 / (1.0 + 1.0 / odds)", "odds"),
}


def test_compiled_tree_equals_recursive_nuts_on_the_same_random_numbers():
    seen = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        dim, max_depth = int(rng.integers(1, 7)), int(rng.integers(1, 8))
        target = Mixed(np.eye(dim) + np.tril(rng.normal(0, 0.5, (dim, dim)), -1), seed % 2)
        metric = random_metric(rng, dim, rank=int(rng.integers(dim + 1)))
        step_size, start = np.exp(rng.uniform(-3.5, 1)), target.exact(rng, 1)[0]
        compiled = runner(target, seed, step_size, metric, start)
        reference = RecursiveNuts(target, dense_map(metric), copy.deepcopy(compiled.chain.rng))
        draws = compiled.run(8, max_depth)
        for index, position in enumerate(draws.positions):
            with np.errstate(all="ignore"):
                expected, stats = reference.transition(start, step_size, max_depth)
            np.testing.assert_allclose(position, expected, atol=1e-9)
            assert {k: v[index] for k, v in draws.stats.items()} == pytest.approx(stats, abs=1e-9)
            complete = stats["n_steps"] == 2 ** stats["tree_depth"] - 1
            if stats["diverging"] or not complete:
                seen.append("diverged" if stats["diverging"] else "turned inside")
            else:
                seen.append("too deep" if stats["tree_depth"] == max_depth else "turned")
            start = position
    assert set(seen) == {"diverged", "turned inside", "turned", "too deep"}


@functools.cache
def one_transition_each(bug=None):
    """Compile a loop that moves every row of an array once, with a bug planted if asked."""
    module = kernel
    if bug:
        source, (right, wrong) = inspect.getsource(kernel), PLANTED_BUGS[bug]
        assert source.count(right) == 1
        exec(source.replace(right, wrong), names := {"__name__": kernel.__name__})
        module = SimpleNamespace(**names)
    evaluate, transition = module.evaluate, module.transition

    @numba.njit
    def move(potential, metric, step, rng, blocks, numbers, visited, statistics, points):
        for point in points:
            start = blocks[0, kernel.CANDIDATE]
            for i in range(len(point)):
                start[kernel.POSITION, i] = point[i]
            evaluate(potential, metric, start, numbers[0])
            transition(potential, metric, step, rng, blocks, numbers, visited, statistics)
            for i in range(len(point)):
                point[i] = start[kernel.POSITION, i]

    return move


def invariance(skewed, step_size, max_depth, bug=None):
    """The largest z-score of a change in a moment over one transition, and the share that moved."""
    rng, target = np.random.default_rng(1), Mixed(CORRELATED, skewed)
    before = target.exact(rng, 10**6)
    after, function = before.copy(), target.evaluator()
    one_transition_each(bug)(
        (*[function.address] * 3, function.context, np.zeros(2, dtype=np.int64), 1.0),
        tuple(random_metric(rng, 3, rank=1)),
        step_size,
        rng,
        *map(np.empty, [(max_depth + 1, 3, 5, 3), (max_depth + 1, 3), (4, 2, 3), 7]),
        after,
    )
    return moment_change(target, before, after)


@pytest.mark.parametrize("skewed", [False, True], ids=["gaussian", "skewed"])
@pytest.mark.parametrize(("step_size", "max_depth"), [(0.55, 2), (0.4, 5)])
def test_one_transition_leaves_a_million_exact_draws_invariant(skewed, step_size, max_depth):
    z_score, moved = invariance(skewed, step_size, max_depth)
    assert z_score < MAX_Z
    assert moved > 0.3


@pytest.mark.parametrize("bug", PLANTED_BUGS)
@pytest.mark.slow
def test_invariance_fails_with_a_planted_bug(bug):
    assert invariance(True, 0.4, 5, bug)[0] > 2 * MAX_Z


class SmallGPs(gpytorch.models.ExactGP):
    """A batch of independent GPs, each with a lengthscale and a noise variance."""

    LOG_MEANS, LOG_SCALE = np.array([[-1.0], [-1.5]]), 0.7

    def __init__(self, inputs, targets):
        batch_shape = targets.shape[:1]
        lengthscale, noise = (LogNormalPrior(m.item(), self.LOG_SCALE) for m in self.LOG_MEANS)
        likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise, gpytorch.constraints.Positive(), batch_shape
        )
        super().__init__(inputs.expand(*targets.shape)[..., None], targets, likelihood)
        self.kernel = gpytorch.kernels.RBFKernel(
            lengthscale_prior=lengthscale, batch_shape=batch_shape
        )

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def geweke(jacobian, batches, size=100):
    """The largest z-score against the prior after drawing (theta, y) and moving theta given y."""
    rng, inputs = np.random.default_rng(0), np.linspace(0, 1, 5)
    before, after = [], []
    for seed in range(batches):
        white = rng.normal(size=(2, size))
        lengthscale, noise = np.exp(SmallGPs.LOG_MEANS + SmallGPs.LOG_SCALE * white)
        distance = (inputs[:, None] - inputs) / lengthscale[:, None, None]
        covariance = np.exp(-(distance**2) / 2) + noise[:, None, None] * np.eye(5)
        targets = (np.linalg.cholesky(covariance) @ rng.normal(size=(size, 5, 1)))[..., 0]
        world = gpnuts.to_world(SmallGPs(torch.tensor(inputs), torch.tensor(targets)).double())
        flat, latents = FlatPotential(world), sorted(world.latent_nodes, key=str)
        values = zip(latents, (lengthscale, noise), strict=True)
        start = flat.flatten({k: torch.tensor(v).view_as(world[k]) for k, v in values}).numpy()

        def density(position, flat=flat, latents=latents):
            value, moved = flat.evaluate(position)
            return value if jacobian else -moved.log_prob(), [moved[k].ravel() for k in latents]

        potential = compile_density(density, start, "native")
        end = runner(potential, seed, 0.12, position=start).run(5, max_depth=4).positions[-1:]
        before.append(white)
        after.append(np.log(np.vstack(potential.reports(end))) - SmallGPs.LOG_MEANS)
    white = np.hstack(after) / SmallGPs.LOG_SCALE
    assert abs(white - np.hstack(before)).mean() > 0.5
    moments = np.vstack([white, (white**2 - 1) / np.sqrt(2), white[:1] * white[1:]])
    return abs(moments.mean(axis=1)).max() * np.sqrt(white.shape[1])


def test_geweke_on_a_small_gp():
    assert geweke(jacobian=True, batches=40) < MAX_Z


def test_geweke_fails_without_the_jacobian():
    assert geweke(jacobian=False, batches=10) > 2 * MAX_Z
