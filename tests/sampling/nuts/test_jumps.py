"""Jumps leave their target invariant, and give separated modes their right weights."""

import inspect
from types import SimpleNamespace

import gpytorch
import numba
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from gpytorch.priors import LogNormalPrior

import gpnuts
from benchmarks.modes import judge
from benchmarks.posteriors import problem_of
from benchmarks.references import references
from gpnuts.compiler import Potential, compile_density
from gpnuts.sampling.nuts import kernel, warmup
from gpnuts.sampling.nuts.jumps import Jumps, estimate_jumps
from tests.sampling.problems import hartmann, mixture, normal, run
from tests.sampling.targets import (
    CORRELATED,
    MAX_Z,
    Mixed,
    dense_map,
    moment_change,
    random_metric,
    runner,
)


def jump_once(module, kind="jump"):
    """The largest z-score of a change in a moment, and the share of exact draws that moved."""
    evaluate, jump, leap = module.evaluate, module.jump, module.leap
    is_leap = kind == "leap"

    @numba.njit
    def move(potential, metric, jumps, rng, blocks, numbers, points):
        for point in points:
            start = blocks[0, kernel.CANDIDATE]
            for i in range(len(point)):
                start[kernel.POSITION, i] = point[i]
            evaluate(potential, metric, start, numbers[0])
            if is_leap:
                leap(potential, metric, 3, rng, blocks, numbers)
            else:
                jump(potential, metric, jumps, 3, rng, blocks, numbers)
            for i in range(len(point)):
                point[i] = start[kernel.POSITION, i]

    rng, target = np.random.default_rng(1), Mixed(CORRELATED, skewed=True)
    metric, before = random_metric(rng, 3, rank=2), target.exact(rng, 10**6)
    # A poor estimate on purpose: few points, off centre, and only two coordinates are slow.
    jumps = estimate_jumps([target.exact(rng, 20) + 0.4], np.array([0, 99, 0.1]), metric)
    assert len(jumps.readers) == 2
    if kind == "whole":
        root = np.linalg.cholesky(np.cov(before.T))
        centres = np.tile(np.linalg.solve(root, before.mean(0)) + 0.4, (2, 1))
        jumps = Jumps(np.linalg.inv(root), root.T, centres, np.outer([0.8, 1.6], [1] * 3), True)
    after, function = before.copy(), target.evaluator()
    potential = *[function.address] * 3, function.context, np.zeros(2, np.int64), 1.0
    arrays = *map(np.ascontiguousarray, jumps[:4]), jumps.is_whole
    move(potential, tuple(metric), arrays, rng, np.empty((2, 3, 5, 3)), np.empty((2, 3)), after)
    return moment_change(target, before, after)


@pytest.mark.parametrize("kind", ["jump", "leap", "whole"])
def test_jumps_and_leaps_leave_a_million_exact_draws_invariant(kind):
    z_score, moved = jump_once(kernel, kind)
    assert z_score < MAX_Z
    assert moved > 0.3


def test_invariance_fails_without_the_proposal_density():
    source, right = inspect.getsource(kernel), "new_density = proposal_density(jumps, there)"
    assert source.count(right) == 1
    exec(source.replace(right, "new_density = density"), names := {"__name__": kernel.__name__})
    assert jump_once(SimpleNamespace(**names))[0] > 2 * MAX_Z


def test_the_other_coordinates_follow_by_regression():
    rng = np.random.default_rng(0)
    metric = random_metric(rng, 5, rank=3)
    covariance = dense_map(metric) @ dense_map(metric).T
    jumps = estimate_jumps([rng.normal(size=(50, 5))], np.array([9, 0, 9, 0.1, 9]), metric)
    np.testing.assert_allclose(jumps.readers @ jumps.movers.T, np.eye(2), atol=1e-12)
    np.testing.assert_allclose(jumps.movers, jumps.readers @ covariance, atol=1e-12)


def test_chains_that_mix_well_make_no_jumps():
    for options in {}, {"warmup_steps": 200}, {"warm": run(normal()).warm}:
        result = run(normal(warm=options.pop("warm", None)), **options)
        spent = result.num_gradients - result.num_warmup_gradients
        assert spent == result.stats["n_steps"].sum() + 2


def two_modes(**keywords):
    return mixture([-3, 3], [0, -1], np.linspace(-5, 5, 20), multimodal=True, **keywords)


def assert_share(result, expected):
    share = (result.positions[..., 0] > 0).mean()
    assert share == pytest.approx(expected, abs=4 * np.sqrt(0.25 / result.ess["x"].min()))


@pytest.mark.parametrize("warmup_steps", [None, 200])
def test_modes_that_no_trajectory_joins_get_their_weights(warmup_steps):
    result = run(two_modes(), num_samples=4000, warmup_steps=warmup_steps)
    assert result.ess["x"].min() > 2000
    assert_share(result, 1 / (1 + np.e))


def test_a_warm_start_goes_on_jumping_with_a_short_warm_up():
    cold = run(two_modes())
    warm = run(two_modes(warm=cold.warm), num_samples=4000)
    assert warm.num_warmup_gradients < cold.num_warmup_gradients / 3
    assert_share(warm, 1 / (1 + np.e))


def test_a_warm_state_saved_without_travel_still_starts_a_fit():
    cold = run(normal())
    saved = {key: cold.warm[key] for key in ("position", "step_size", "visited")}
    np.testing.assert_array_equal(
        run(normal(warm=saved)).positions, run(normal(warm=cold.warm)).positions
    )


@pytest.mark.slow
def test_every_evaluation_of_a_jump_is_counted(monkeypatch):
    calls, evaluate = [], Potential.value_and_grad
    monkeypatch.setattr(Potential, "value_and_grad", lambda *a: calls.append(1) or evaluate(*a))
    result = run(two_modes(), backend="eager", warmup_steps=100, num_samples=200)
    assert result.num_gradients == len(calls) > 2 * result.stats["n_steps"].sum()


def test_a_tempered_run_crosses_a_barrier_that_holds_a_chain_and_puts_the_chain_back():
    target = compile_density(mixture([-4.3, 4.3], [0, 0], [0], scale=1).density, np.ones(1))
    tuning, crossings = warmup.Tuning(8, 0.85, 1.3), np.zeros(2)
    for seed in range(20):
        mover = runner(target, seed, step_size=0.8, position=np.array([-4.3]))
        tempered = warmup.run_tempered(mover, tuning, 600, starts=[])
        assert mover.chain.position == -4.3 and mover.chain.num_gradients > 600
        crossings += [draws.positions.max() > 2 for draws in (tempered, mover.run(600, 8))]
    assert crossings[0] >= 10 and crossings[1] <= 4


class EitherInput(gpytorch.models.ExactGP):
    """Only the two lengthscales are sampled."""

    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0 * y + 0.01))
        prior = LogNormalPrior(1.0, 1.5)
        self.kernel = gpytorch.kernels.RBFKernel(ard_num_dims=2, lengthscale_prior=prior)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def test_a_gp_that_either_input_explains_matches_quadrature():
    rng = np.random.default_rng(1)
    first = np.linspace(0, 1, 25)
    # The second input shuffles whole periods, so each alone explains the targets.
    second = (first * 4 % 1 + rng.permutation(4)[np.minimum(first * 4, 3).astype(int)]) / 4
    x, y = np.stack([first, second], 1), np.sin(8 * np.pi * first) + rng.normal(0, 0.1, 25)

    grid = np.linspace(-5, 8, 130)
    squares = np.square(x[:, None] - x)[None] / np.exp(2 * grid)[:, None, None, None]
    covariance = np.exp(-(squares[:, None, ..., 0] + squares[..., 1]) / 2) + 0.01 * np.eye(25)
    log_posterior = -(np.linalg.solve(covariance, y) @ y + np.linalg.slogdet(covariance)[1]) / 2
    log_posterior -= ((grid[:, None] - 1) ** 2 + (grid - 1) ** 2) / (2 * 1.5**2)
    weights = np.exp(log_posterior - log_posterior.max())
    expected = weights[grid[:, None] < grid].sum() / weights.sum()
    assert 0.1 < expected < 0.9

    model = EitherInput(torch.tensor(x), torch.tensor(y))
    gpnuts.fit_fully_bayesian(model, num_samples=4000, seed=0, disable_progbar=True)
    draws = model.hyperposterior.draws["kernel.lengthscale"]
    error = np.sqrt(0.25 / model.hyperposterior.diagnostics.min_ess)
    assert (draws[..., 0] < draws[..., 1]).double().mean() == pytest.approx(expected, abs=4 * error)
    assert error < 0.02


@pytest.mark.parametrize("seed", [1, 3, 8])
def test_the_stock_model_converges_where_rows_are_few_for_its_inputs(seed):
    model = SingleTaskGP(*hartmann(30, 6, seed))
    gpnuts.fit_fully_bayesian(model, seed=seed, disable_progbar=True)
    assert model.hyperposterior.sample_stats["lp"].numel() < 1000


def test_the_many_periods_that_fit_a_short_series_get_their_weights():
    problem, reference = problem_of("Periodic", 8), references()["Periodic 8"]
    assert np.mean([judge(problem, reference, seed).error for seed in range(4)]) < 0.25
