"""`sample`: its results, its stopping rule, its warnings and its refusals."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from arviz_stats.base import array_stats

import gpnuts
from gpnuts.compiler import Potential, TraceInvalid
from gpnuts.errors import GPNutsError
from gpnuts.sampling import Options, convergence
from tests.sampling.problems import hartmann, mixture, normal, problem, run, run_and_listen


def test_draws_match_a_normal_and_carry_their_statistics():
    result = run(normal(), num_samples=8000, num_chains=4)
    assert result.backend == "native"
    white = (result.positions - [1, -2, 0]) / [0.1, 1, 10]
    for moment in white, white**2 - 1:
        error = array_stats.mcse(moment, chain_axis=0, draw_axis=1)
        assert (abs(moment.mean(axis=(0, 1))) < 4 * error).all()
    np.testing.assert_array_equal(result.reports[0], result.positions)
    np.testing.assert_allclose(result.stats["lp"], -(white**2).sum(axis=2) / 2)
    assert {value.shape for value in result.stats.values()} == {(4, 2000)}


def test_every_gradient_is_counted(monkeypatch):
    calls, evaluate = [], Potential.value_and_grad
    monkeypatch.setattr(Potential, "value_and_grad", lambda *a: calls.append(1) or evaluate(*a))
    result = run(normal(), backend="eager")
    assert result.num_gradients == len(calls)
    assert result.num_gradients - result.num_warmup_gradients == result.stats["n_steps"].sum() + 2


def test_the_seed_or_else_torch_fixes_the_draws():
    def draws(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return run(normal(), seed=seed).positions

    assert np.array_equal(draws(1, 0), draws(1, 1))
    assert not np.array_equal(draws(1, 0), draws(2, 0))
    assert np.array_equal(draws(None, 0), draws(None, 0))
    assert not np.array_equal(draws(None, 0), draws(None, 1))


def test_a_default_fit_stops_at_the_first_length_that_meets_the_rule():
    lengths = convergence.draws_per_chain(Options())
    assert lengths == [128, 192, 288, 432, 648, 972, 1458, 2048]
    easy, slow = run(normal(), normal([0.0] * 12, [1.0] * 12), max_tree_depth=1)
    assert easy.positions.shape[1] == slow.positions.shape[1] > lengths[0]
    for length in lengths[: lengths.index(slow.positions.shape[1]) + 1]:
        draws = np.concatenate([easy.positions, slow.positions], axis=2)[:, :length]
        ess, rhat = array_stats.ess(draws, 0, 1), array_stats.rhat(draws, 0, 1)
        assert (ess.min() >= 64 and rhat.max() <= 1.1) == (length == slow.positions.shape[1])
    # Tuning is frozen, so the steps differ only by their jitter.
    assert slow.stats["step_size"].max() / slow.stats["step_size"].min() < 1.1 / 0.9


@pytest.mark.parametrize(("total", "chains", "each"), [(1, 1, 1), (5, 2, 3), (30, 3, 10)])
@pytest.mark.parametrize("warmup_steps", [0, 1, 7, 12])
def test_a_given_number_of_draws_is_never_extended(total, chains, each, warmup_steps):
    options = {"num_samples": total, "num_chains": chains, "warmup_steps": warmup_steps}
    result, (message,) = run_and_listen(normal(), **options)
    assert result.positions.shape == (chains, each, 3)
    assert "not converged" in message
    again, _ = run_and_listen(normal(warm=result.warm), **options)
    assert np.isfinite(again.positions).all()


@pytest.mark.parametrize("shape", [(2, 101), (3, 40)])
def test_diagnostics_are_those_of_arviz(shape):
    draws = np.random.default_rng(0).normal(size=(*shape, 2, 3)).cumsum(axis=1).round()
    constant = 1 + 1e-16 * draws[..., 0, 0]
    ess, rhat = convergence.diagnose({"constant": constant, "walk": draws})
    np.testing.assert_allclose(ess["walk"], array_stats.ess(draws, 0, 1))
    np.testing.assert_allclose(rhat["walk"], array_stats.rhat(draws, 0, 1))
    assert (ess["constant"], rhat["constant"]) == (constant.size, 1)


def test_separate_modes_get_a_chain_each_and_one_warning_at_the_cap():
    two_modes = mixture([-3, 3], [0, -0.5], np.linspace(-5, 5, 20))
    # A given warm-up this short learns no jumps between them.
    (_, result), (message,) = run_and_listen(normal(), two_modes, warmup_steps=9)
    assert result.positions.shape == (2, 2048, 1)
    np.testing.assert_allclose(result.positions.mean(axis=1), [[-3], [3]], atol=0.05)
    assert "x[0] (ESS" in message and "several modes" in message


@pytest.mark.parametrize("multimodal", [False, True])
def test_chains_leave_a_mode_without_mass(multimodal):
    # The best screened start sits on top of the minor mode.
    result = run(mixture([-3, 3], [-12, 0], [-3, 1.5, -1], multimodal=multimodal))
    np.testing.assert_allclose(result.positions.mean(axis=1), 3, atol=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_chains_do_not_stay_at_the_joint_mode_of_a_funnel(seed):
    # The log scale is Normal(0, 1), yet the joint mode is at -20.
    def energy(x):
        return x[0] ** 2 / 2 + 20 * x[0] + (x[1:] / x[0].exp()).square().sum() / 2

    starts = np.random.default_rng(seed).normal(size=(8, 21))
    result, _ = run_and_listen(problem(energy, starts), seed=seed, num_samples=2000)
    assert abs(result.positions[..., 0].mean(axis=1)).max() < 1.5


def test_divergences_give_one_warning_that_names_where_they_happen():
    def energy(x):  # A cliff, far steeper than the step size can follow.
        return x.square().sum() / 2 + 1e6 * torch.relu(x[2] - 0.5) ** 2

    options = {"adapt_step_size": False, "adapt_mass_matrix": False, "num_samples": 4000}
    result, (message,) = run_and_listen(problem(energy, np.zeros((1, 4))), **options)
    assert f"{result.num_divergences} of 4000 transitions diverged" in message
    assert "depend most on x[2]" in message and "target_accept_prob" in message


def test_a_default_fit_that_diverges_draws_again_with_smaller_steps():
    def energy(x):  # A steep wall that a short warm-up often misses.
        return x.square().sum() / 2 + 300 * torch.relu(x[0] - 1.5) ** 2

    redone = 0
    for seed in range(12):
        first, _ = run_and_listen(problem(energy, [[0.0, 0.0]]), seed=seed, num_samples=256)
        result = run(problem(energy, [[0.0, 0.0]]), seed=seed)
        if convergence.diverges(first.stats):
            redone += 1
            assert result.num_warmup_gradients >= first.num_gradients
            assert result.stats["step_size"].mean() < 0.55 * first.stats["step_size"].mean()
            np.testing.assert_array_equal(result.warm["step_size"], first.warm["step_size"])
    assert redone


def test_a_chain_that_never_moves_has_not_converged():
    options = {"adapt_step_size": False, "initial_step_size": 50.0, "num_samples": 200}
    result, (message,) = run_and_listen(normal(), num_chains=1, **options)
    assert (result.ess["x"] == 1).all()
    assert "not converged" in message


def branching():
    return problem(lambda x: x.sum() ** 2 / 2 if x.sum() < 1 else x.sum() - 0.5, [[0.0]])


def test_a_flipped_branch_sends_only_its_own_problems_to_eager_with_one_warning():
    results, (message,) = run_and_listen(branching(), normal(), branching())
    assert [result.backend for result in results] == ["eager", "native", "eager"]
    assert "test_engine.py" in message
    expected, *_ = run(branching(), normal(), branching(), backend="eager")
    np.testing.assert_array_equal(results[0].positions, expected.positions)
    with pytest.raises(TraceInvalid):
        run(branching(), backend="native")


def test_a_wrong_trace_is_caught_at_the_draws(monkeypatch):
    checked = []

    def verify(potential, points):
        checked.append(len(points))
        if len(points) > 1 and potential.backend == "native":
            raise TraceInvalid("It differs.")

    monkeypatch.setattr(Potential, "verify", verify)
    result, (message,) = run_and_listen(normal())
    assert (result.backend, checked[-1]) == ("eager", 3)
    assert message.startswith("It differs.")


def test_an_error_in_the_density_reaches_the_caller():
    def energy(x):
        if x[0] > 2:
            raise ZeroDivisionError
        return x.square().sum() / 2

    with pytest.raises(ZeroDivisionError):
        run(problem(energy, [[0.0]]), backend="eager")


def test_starts_without_a_finite_density_are_skipped_or_refused():
    def energy(x):
        return (x - 20 * x.log()).sum()

    result = run(problem(energy, [[-1.0], [np.nan], [5.0]]))
    assert result.positions.mean() == pytest.approx(21, abs=2)
    for hopeless in problem(energy, [[-1.0]]), problem(lambda x: x.log().exp().sum(), [[0.0]]):
        with pytest.raises(GPNutsError, match="No finite starting point"):
            run(hopeless)


def test_a_fit_beyond_the_free_memory_is_refused(monkeypatch):
    with pytest.raises(GPNutsError, match="memory.*num_samples"):
        run(normal(), num_samples=10**14)
    model = gpnuts.SaasGP(*hartmann(300, 6, 0))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * 300**2))
    with pytest.raises(GPNutsError, match="memory"):
        gpnuts.fit_fully_bayesian(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_samples", 0),
        ("num_samples", 2.5),
        ("warmup_steps", -1),
        ("num_chains", True),
        ("num_chains", None),
        ("max_tree_depth", 0),
        ("max_tree_depth", 99),
        ("target_accept_prob", 1),
        ("target_accept_prob", float("nan")),
        ("initial_step_size", "small"),
        ("seed", -1),
        ("backend", "jax"),
        ("executor", "dask"),
    ],
)
def test_senseless_options_are_refused_by_name(name, value):
    with pytest.raises(GPNutsError, match=name):
        Options(**{name: value})


@pytest.mark.parametrize(("n", "d", "most"), [(30, 6, 4500), (50, 30, 7000)])
def test_default_saas_fits_are_quiet_and_stay_within_their_gradients(n, d, most):
    counts = []
    for seed in range(15):
        model = gpnuts.SaasGP(*hartmann(n, d, seed % 5))
        gpnuts.fit_fully_bayesian(model, seed=seed, disable_progbar=True)
        counts.append(model.hyperposterior.diagnostics.num_gradients / 2)
    assert np.median(counts) < most
