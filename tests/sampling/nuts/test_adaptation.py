"""The metric, the step size and the schedule."""

import numpy as np
import pytest

from gpnuts.sampling.nuts import warmup
from gpnuts.sampling.nuts.metric import MAX_SUBSPACE, Metric, estimate_metric, solve_riccati
from tests.sampling.targets import Mixed, dense_map, runner


def gaussian_points(target, count):
    positions = target.exact(np.random.default_rng(0), count)
    return np.stack([positions, positions @ target.unmixing.T @ target.unmixing], axis=1)


def conditioning(target, metric):
    """The widest scale of the whitened target over its narrowest."""
    return np.linalg.cond(np.linalg.solve(dense_map(metric), target.mixing))


def ridge(dim, width):
    """The first two coordinates have a sum that is known to within `width`."""
    mixing = np.eye(dim)
    mixing[1, :2] = -1, width
    return Mixed(mixing)


def unit(dim):
    return Metric.diagonal(np.ones(dim))


def test_riccati_solution_is_the_geometric_mean():
    solution = solve_riccati(np.diag([1.0, 4, 8]), np.diag([1.0, 1, 0.5]))
    np.testing.assert_allclose(solution, np.diag([1.0, 2, 4]), atol=1e-12)
    left, right = (m @ m.T for m in np.random.default_rng(0).normal(size=(2, 5, 9)))
    solution = solve_riccati(left, right)
    np.testing.assert_allclose(solution @ right @ solution, left, atol=1e-9)


def test_diagonal_metric_is_exact_for_independent_gaussians_from_three_points():
    scale = np.array([1e-4, 1, 1e5])
    metric = estimate_metric(gaussian_points(Mixed(np.diag(scale)), 3), unit(3), None)
    np.testing.assert_allclose(metric.scale, scale)
    assert metric.log_volume == pytest.approx(np.log(10))


@pytest.mark.parametrize(("dim", "most"), [(10, 1.3), (MAX_SUBSPACE + 44, 2.5)])
def test_low_rank_metric_removes_a_ridge(dim, most):
    target = ridge(dim, 0.05)
    points = gaussian_points(target, 500)
    assert conditioning(target, estimate_metric(points, unit(dim), None)) > 30
    metric = estimate_metric(points, unit(dim), 1.3)
    assert conditioning(target, metric) < most
    assert len(metric.lengths) == 2


def test_a_chain_that_has_not_moved_keeps_its_scale():
    previous = Metric.diagonal(np.array([0.1, 7.0]))
    metric = estimate_metric(np.full((20, 2, 2), 0.3), previous, 1.3)
    np.testing.assert_array_equal(metric.scale, previous.scale)


@pytest.mark.parametrize("target_accept", [0.6, 0.85, 0.95])
@pytest.mark.parametrize("first_step", [0.01, 1e6])
def test_dual_averaging_reaches_its_target(target_accept, first_step):
    chain = runner(Mixed(np.eye(20)), 0, first_step)
    chain.run(1000, 8, target_accept)
    acceptance = chain.run(2000, 8).stats["acceptance_rate"].mean()
    assert acceptance == pytest.approx(target_accept, abs=0.04)


def test_windows_grow_and_leave_time_to_settle():
    for steps in range(1, 600):
        sizes = warmup.windows(steps)
        assert sizes == sorted(sizes)
        assert 0 <= sum(sizes) < steps
        assert steps < 7 or sum(sizes) == int(0.8 * steps)


@pytest.mark.parametrize(
    "target",
    [Mixed(np.diag(np.logspace(-5, 5, 6))), Mixed(1e6 * np.eye(3)), ridge(8, 0.003)],
    ids=["mixed scales", "huge", "ridge"],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_default_warm_up_whitens_hard_gaussians(target, seed):
    chain = runner(target, seed, position=3 * target.exact(np.random.default_rng(seed), 1)[0])
    tuning, sizes = warmup.Tuning(8, 0.85, 1.3), warmup.windows(warmup.COLD_STEPS)
    warmup.explore(chain, tuning, sizes)
    warmup.settle(chain, tuning, warmup.COLD_STEPS - sum(sizes))
    assert conditioning(target, chain.chain.metric) < 3
    assert chain.run(200, 8).stats["n_steps"].mean() < 12


def test_chains_in_unlike_modes_keep_their_own_metric_and_step():
    scales = [1.0, 1.5, 100.0]
    visited = [gaussian_points(Mixed(scale * np.eye(2)), 100) for scale in scales]
    chains = [runner(Mixed(np.eye(2)), 0, step).chain for step in (0.2, 0.8, 0.5)]
    warmup.pool_metrics(chains, visited, 1.3)
    warmup.pool_step_sizes(chains)
    np.testing.assert_allclose([chain.metric.scale[0] for chain in chains], scales)
    assert [chain.step_size for chain in chains] == [0.2, 0.8, 0.5]
    warmup.pool_metrics(chains[:2], visited[:2], 1.3)
    warmup.pool_step_sizes(chains[:2])
    assert chains[0].metric is chains[1].metric
    assert chains[0].step_size == chains[1].step_size == pytest.approx(0.4)
