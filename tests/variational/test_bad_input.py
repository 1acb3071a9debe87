"""Each mistake gets an error that names the variable or the keyword."""

import pytest
import torch
import torch.distributions as dist

import gpnuts.ppl as bm
from gpnuts import GPNutsError
from tests.variational import models as m

centre = m.zeros()


@bm.random_variable
def spread():
    return dist.HalfNormal(1.0)


@bm.random_variable
def level():
    return dist.Normal(0.0, spread())


def guide(make):
    return m.variable(lambda: make(centre()))()


@pytest.mark.parametrize(
    "pairs, message",
    [
        ({level(): guide(lambda x: dist.Normal(x, 1.0))}, r"spread\(\) has no guide"),
        ({spread(): guide(lambda x: dist.Normal(x + 50, 1.0))}, r"spread\(\).*outside its support"),
        ({spread(): guide(lambda x: dist.LogNormal(x.expand(3), 1.0))}, r"spread\(\) has shape"),
        ({spread(): guide(lambda x: dist.Poisson(x.exp()))}, r"spread\(\).*discrete"),
        ({spread(): m.variable(lambda: dist.LogNormal(0.0, 1.0))()}, "No guide uses a param"),
        ({spread: guide(dist.Exponential)}, "not a random variable"),
        ([spread()], "as a dict"),
    ],
)
def test_a_wrong_guide_is_refused_at_once(pairs, message):
    with pytest.raises(GPNutsError, match=message):
        bm.vi.VariationalInfer(pairs, {})


def test_a_loss_that_is_never_finite_names_the_variable():
    @bm.random_variable
    def reading():
        return dist.Normal((-spread()).log(), 1.0)

    with pytest.raises(GPNutsError, match=r"reading\(\)"):
        pairs = {spread(): guide(lambda x: dist.LogNormal(x, 1.0))}
        bm.vi.VariationalInfer(pairs, {reading(): torch.tensor(1.0)}).infer(1000)


def test_a_loss_that_stops_being_finite_names_the_variable():
    @bm.random_variable
    def reading():
        return dist.Normal((3 - m.across()).log(), 1.0)

    pairs = {m.across(): guide(lambda x: dist.Normal(x, 0.01))}
    fit = bm.vi.VariationalInfer(pairs, {reading(): torch.tensor(-50.0)}, learning_rate=2.0, seed=0)
    with pytest.raises(GPNutsError, match=r"not finite.*reading\(\)"):
        fit.infer(1000, show_progress_bar=False)
    assert fit.params[centre()].isfinite()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: m.coin().infer(-1), "num_steps"),
        (lambda: m.coin().infer(10, 0), "num_samples"),
        (lambda: m.coin().infer(10, subsample_factor=2), "subsample_factor"),
        (lambda: m.coin().infer(10, mc_approx="sf"), "mc_approx"),
        (lambda: m.coin(learning_rate=-1), "learning_rate"),
        (lambda: m.regression(seed=-1), "seed"),
        (lambda: m.coin(optimizer=torch.optim.SGD, learning_rate=0.1), "optimizer"),
        (lambda: m.coin().initialize_world().get_param(centre()), "no param"),
        (lambda: m.coin().initialize_world().get_guide_distribution(level()), "no guide"),
        (lambda: bm.plate("rows", 5, subsample_size=6), "subsample_size"),
        (lambda: bm.vi.ADVI([m.variable(lambda: dist.Bernoulli(0.5))()], {}), "discrete"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(GPNutsError, match=message):
        call()


def test_a_subsampled_plate_needs_its_rows_to_be_used():
    @bm.random_variable
    def response():
        with bm.plate("rows", 5, subsample_size=2):
            return dist.Normal(m.X @ m.weights(), 0.5)

    with pytest.raises(GPNutsError, match=r"response\(\) has all 5 rows"):
        bm.vi.ADVI([m.weights()], {response(): m.Y}).step()


def test_nuts_refuses_the_guide_of_another_model():
    with pytest.raises(GPNutsError, match=r"no variable spread\(\)"):
        bm.GlobalNoUTurnSampler().infer([spread()], {}, 10, guide=m.coin().initialize_world())
