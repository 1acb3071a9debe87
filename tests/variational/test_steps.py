"""The compiled loop takes the steps that autograd and torch's optimisers take."""

import _thread
import signal
import threading
import tracemalloc

import mpmath
import numpy as np
import pytest
import torch
import torch.distributions as dist
from scipy.special import gammaincinv

import gpnuts.ppl as bm
from gpnuts import GPNutsWarning
from gpnuts.variational.history import MAX_LENGTH, History
from tests.variational import models as m
from tests.variational.models import X, Y, unconverged, variable

pytestmark = unconverged


def by_torch(loss, start, make_optimizer, num_steps=100, num_samples=1):
    params, rng = [x.clone().requires_grad_() for x in start], np.random.default_rng(7)
    optimizer, losses = make_optimizer(params), []
    for _ in range(num_steps):
        optimizer.zero_grad()
        losses.append(sum(loss(rng, *params) for _ in range(num_samples)) / num_samples)
        losses[-1].backward()
        optimizer.step()
    return [x.detach() for x in params], torch.stack(losses).detach()


def assert_same_run(fit, expected, num_samples=1, **options):
    fit.infer(100, num_samples, seed=7, show_progress_bar=False, **options)
    assert fit.backend == "native"
    params = [x.detach() for x in fit.params.values()]
    torch.testing.assert_close((params, fit.losses), expected, rtol=1e-8, atol=1e-8)


def regression_loss(rng, loc, log_scale):
    weights = loc + log_scale.exp() * torch.tensor(rng.standard_normal(2))
    joint = dist.Normal(0.0, torch.tensor(2.0).double()).log_prob(weights).sum()
    joint = joint + dist.Normal(X @ weights, 0.5).log_prob(Y).sum()
    return dist.Normal(loc, log_scale.exp()).log_prob(weights).sum() - joint


START = [torch.zeros(2, dtype=torch.float64)] * 2
OPTIMIZERS = {
    "adam": lambda params: torch.optim.Adam(params, lr=0.05, betas=(0.8, 0.99), eps=1e-3),
    "adam with decay": lambda params: torch.optim.Adam(params, lr=0.05, weight_decay=0.1),
    "sgd": lambda params: torch.optim.SGD(params, lr=1e-3, momentum=0.9),
    "two groups": lambda ps: torch.optim.Adam([{"params": ps[0], "lr": 0.1}, {"params": ps[1]}]),
}


@pytest.mark.parametrize("num_samples", [1, 3])
def test_the_default_steps_equal_autograd_with_torchs_adam(num_samples):
    adam = lambda params: torch.optim.Adam(params, lr=0.01)  # noqa: E731
    expected = by_torch(regression_loss, START, adam, num_samples=num_samples)
    assert_same_run(m.regression(), expected, num_samples)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_works_on_the_compiled_gradient(name):
    expected = by_torch(regression_loss, START, OPTIMIZERS[name])
    assert_same_run(m.regression(optimizer=OPTIMIZERS[name]), expected)


def test_a_callback_sees_each_step_and_may_change_the_learning_rate():
    def decaying(params):
        optimizer = torch.optim.Adam(params, lr=0.1)
        group = optimizer.param_groups[0]
        optimizer.register_step_post_hook(lambda *_: group.update(lr=0.97 * group["lr"]))
        return optimizer

    def callback(step, loss, fit):
        seen.append((step, loss))
        fit.learning_rate *= 0.97

    seen, expected = [], by_torch(regression_loss, START, decaying)
    assert_same_run(m.regression(learning_rate=0.1), expected, step_callback=callback)
    assert [step for step, _ in seen] == [*range(100)]
    torch.testing.assert_close(torch.stack([loss for _, loss in seen]), expected[1])


def implicit_gamma(concentration, level):
    """The draw at this level of the distribution function, with the implicit gradient."""
    a = concentration.item()
    x = gammaincinv(a, level)
    slope = mpmath.diff(lambda a: mpmath.gammainc(a, 0, x, regularized=True), a)
    density = mpmath.exp((a - 1) * mpmath.log(x) - x - mpmath.loggamma(a))
    return x - float(slope / density) * (concentration - a)


def test_a_beta_guide_has_the_implicit_gradient():
    def loss(rng, log_counts):
        heads, tails = (implicit_gamma(x, rng.random()) for x in log_counts.exp())
        bias, ten = heads / (heads + tails), torch.tensor(10.0).double()
        joint = dist.Beta(ten, ten).log_prob(bias) + dist.Bernoulli(bias).log_prob(m.FLIPS).sum()
        return dist.Beta(*log_counts.exp()).log_prob(bias) - joint

    start = [torch.full((2,), 15.0, dtype=torch.float64).log()]
    assert_same_run(m.coin(), by_torch(loss, start, lambda x: torch.optim.Adam(x, lr=0.01)))


def test_single_steps_and_runs_share_one_state():
    whole, pieces = m.regression(), m.regression(optimizer=lambda x: torch.optim.Adam(x, lr=0.01))
    whole.infer(60, show_progress_bar=False)
    pieces.infer(25, show_progress_bar=False)
    for _ in range(10):
        pieces.step()
    pieces.infer(25, show_progress_bar=False)
    torch.testing.assert_close(pieces.losses, whole.losses, rtol=1e-9, atol=1e-9)


def gradients(make_fit, num_steps, **options):
    """The mean of each step's gradient at the first params, and its standard error."""
    fit, seen = make_fit(lambda params: torch.optim.SGD(params, lr=0.0)), []

    def keep(*_):
        seen.append(torch.cat([x.grad.flatten() for x in fit.params.values()]))

    fit.infer(num_steps, step_callback=keep, show_progress_bar=False, **options)
    assert fit.backend == "native"
    return torch.stack(seen).mean(0), torch.stack(seen).std(0) / num_steps**0.5


# Of the regression's loss, in closed form.
EXACT_GRADIENT = torch.cat([-X.T @ Y / 0.25, torch.linalg.inv(m.COVARIANCE).diag() - 1])


@pytest.mark.parametrize("estimator", ["reparam", "sf"])
def test_subsampled_gradients_are_unbiased(estimator):
    @bm.random_variable
    def response():
        with bm.plate("rows", 5, subsample_size=2) as rows:
            return dist.Normal(X[rows] @ m.weights(), 0.5)

    def make(optimizer):
        pairs = {m.weights(): m.weights_guide()}
        return bm.vi.VariationalInfer(pairs, {response(): Y}, optimizer, seed=0)

    mc_approx = getattr(bm.vi, f"monte_carlo_approximate_{estimator}")
    mean, error = gradients(make, 100, num_samples=5000, mc_approx=mc_approx)
    assert ((mean - EXACT_GRADIENT).abs() < 4 * error).all()
    assert (error < 0.05 * EXACT_GRADIENT.abs()).all()


def test_a_subsampled_latent_variable_has_unbiased_gradients():
    def in_rows(make):
        def function():
            with bm.plate("rows", 5, subsample_size=2) as rows:
                return make(rows)

        return variable(function)

    means = m.zeros(5)
    effect = in_rows(lambda rows: dist.Normal(0.0, 1.0))
    response = in_rows(lambda rows: dist.Normal(effect(), 1.0))
    guide = in_rows(lambda rows: dist.Normal(means()[rows], 0.5))

    def make(optimizer):
        return bm.vi.VariationalInfer({effect(): guide()}, {response(): Y}, optimizer, seed=0)

    mean, error = gradients(make, 100, num_samples=1000)
    assert ((mean + Y).abs() < 4 * error).all()
    assert error.max() < 0.02


def test_nuts_uses_all_the_rows_of_a_subsampled_plate():
    @bm.random_variable
    def response():
        with bm.plate("rows", 5, subsample_size=2) as rows:
            return dist.Normal(X[rows] @ m.weights(), 0.5)

    def draws(node):
        sampler = bm.GlobalNoUTurnSampler()
        samples = sampler.infer([m.weights()], {node: Y}, 500, show_progress_bar=False, seed=0)
        return samples[m.weights()]

    torch.testing.assert_close(draws(response()), draws(m.response()))


def test_a_seed_fixes_the_fit_and_leaves_torchs_generator_alone():
    def losses(seed):
        fit = m.regression(seed=seed)
        fit.infer(20, show_progress_bar=False).sample(3, seed=0)
        return fit.losses

    state = torch.get_rng_state()
    assert torch.equal(losses(1), losses(1))
    assert not torch.equal(losses(1), losses(2))
    assert torch.equal(state, torch.get_rng_state())
    first = losses(None)
    torch.set_rng_state(state)
    assert torch.equal(first, losses(None))


def test_new_observations_and_changed_data_are_followed():
    data, point = X.clone(), m.zeros(2)
    response = variable(lambda: dist.Normal(data @ m.weights(), 0.5))
    guide = variable(lambda: bm.vi.Delta(point()))
    fit = bm.vi.VariationalInfer({m.weights(): guide()}, {response(): Y}, learning_rate=0.0)
    with torch.no_grad():
        fit.params[point()].fill_(1.0)

    def assert_loss(y):
        joint = dist.Normal(data.sum(1), 0.5).log_prob(y).sum()
        joint += dist.Normal(torch.zeros(2).double(), 2.0).log_prob(torch.ones(2)).sum()
        torch.testing.assert_close(fit.step(), -joint)

    assert_loss(Y)
    fit.observations = {response(): 2 * Y}
    assert_loss(2 * Y)
    for _ in range(3):
        data += 1
        assert_loss(2 * Y)
    fit.observations[response()].zero_()
    assert_loss(0 * Y)


def test_ctrl_c_keeps_the_steps_so_far(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    fit = m.regression()
    fit.step()
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        fit.infer(10**12, show_progress_bar=False)
    assert len(fit.losses) > 1
    assert fit.step().isfinite()


def test_memory_does_not_grow_with_the_steps():
    fit, peaks = m.regression(), []
    for num_steps in 1, 500_000, 2_000_000:
        tracemalloc.start()
        fit.infer(num_steps, show_progress_bar=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6
    assert len(fit.losses) <= MAX_LENGTH


def test_a_long_history_holds_the_means_of_blocks():
    history, losses = History(), np.random.default_rng(0).normal(size=3 * MAX_LENGTH)
    losses[5] = np.nan
    for part in np.array_split(losses, 7):
        history.add(part)
    np.testing.assert_allclose(history.means(), np.nanmean(losses.reshape(-1, 4), 1), atol=1e-14)


def test_the_progress_bar_shows_the_loss(capsys):
    m.coin().infer(300)
    printed = capsys.readouterr().err
    assert "300/300" in printed
    assert "loss 7." in printed


def test_a_draw_that_cannot_be_compiled_runs_in_torch():
    count, log_rate = variable(lambda: dist.Poisson(3.0)), m.zeros()
    guide = variable(lambda: dist.Poisson(log_rate().exp()))
    fit = bm.vi.VariationalInfer({count(): guide()}, {}, learning_rate=0.05, seed=0)
    with pytest.warns(GPNutsWarning, match="cannot compile"):
        fit.step()
    for rate in [0.05] * 100 + [0.01] * 100:
        fit.learning_rate = rate
        fit.step(4)
    assert fit.backend == "eager"
    assert fit.params[log_rate()].exp().item() == pytest.approx(3, rel=0.05)
