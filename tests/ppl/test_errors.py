import math

import pytest
import torch
import torch.distributions as dist
from torch import tensor

import gpnuts.ppl as bm
from gpnuts import GPNutsError
from tests.ppl.programs import infer, variable


@bm.random_variable
def mu():
    return dist.Normal(0.0, 1.0)


@bm.random_variable
def item(index):
    return dist.Normal(0.0, 1.0)


def test_a_discrete_latent_variable():
    @bm.random_variable
    def coin():
        return dist.Bernoulli(0.5)

    with pytest.raises(GPNutsError, match=r"coin\(\) is discrete \(Bernoulli\)"):
        infer([mu()], {variable(lambda: dist.Normal(mu() + coin(), 1.0)): tensor(0.0)})


def test_a_cycle():
    @bm.random_variable
    def egg():
        return dist.Normal(hen(), 1.0)

    @bm.functional
    def hen():
        return egg() + 1

    with pytest.raises(GPNutsError, match=r"cycle: egg\(\) -> hen\(\) -> egg\(\)"):
        infer([egg()])
    assert isinstance(mu(), bm.RVIdentifier)


def test_ancestors_without_end():
    @bm.random_variable
    def walk(step):
        return dist.Normal(walk(step - 1), 1.0)

    with pytest.raises(GPNutsError, match=r"walk\(3,\) go too deep"):
        infer([walk(3)])


# The last two flip only while the chains run, where the compiled code gives up with a warning.
@pytest.mark.filterwarnings("ignore::gpnuts.GPNutsWarning")
@pytest.mark.parametrize(
    "location",
    [
        lambda: item(int(mu() > 0)),
        lambda: item(torch.tensor(0)),
        lambda: item(0) if mu() > 2.1 else mu(),
        lambda: item(0) if mu() < 2.1 else mu(),
    ],
    ids=["switches", "named by a new tensor", "appears", "disappears"],
)
def test_a_set_of_variables_that_changes(location):
    with pytest.raises(GPNutsError, match=r"changes between runs.*item\("):
        infer([mu()], {variable(lambda: dist.Normal(location(), 1.0)): tensor(2.0)})


@pytest.mark.parametrize(
    ("family", "value"),
    [
        (lambda: dist.Exponential(mu().exp()), -1.0),
        (lambda: dist.Poisson(mu().exp()), 1.5),
        (lambda: dist.Bernoulli(logits=mu()), 2),
        (lambda: dist.Categorical(logits=mu() * torch.ones(3)), 3),
        (lambda: dist.Normal(mu(), 1.0), [0.0, math.nan]),
        (lambda: dist.Dirichlet(mu().exp() * torch.ones(2)), [0.5, 0.7]),
        (lambda: dist.Uniform(0.0, mu().sigmoid()), 1.5),
        (
            lambda: dist.TransformedDistribution(dist.Exponential(1.0), dist.AffineTransform(2, 1)),
            1,
        ),
    ],
)
def test_an_observation_outside_its_support(family, value):
    with pytest.raises(GPNutsError, match="observation of .* outside the support"):
        infer([mu()], {variable(family): tensor(value)})


@pytest.mark.parametrize("shape", [(4,), (3, 1)])
def test_an_observation_of_another_shape(shape):
    y = variable(lambda: dist.Normal(mu() * torch.ones(3), 1.0))
    with pytest.raises(GPNutsError, match=r"has shape .* its distribution has shape \(3,\)"):
        infer([mu()], {y: torch.zeros(shape)})


@pytest.mark.parametrize(
    ("queries", "observations", "message"),
    [
        ([mu], {}, r"mu\(\), not mu"),
        ([mu()], {item: tensor(0.0)}, r"mu\(\), not mu"),
        (mu(), {}, "as a list"),
        ([mu()], {mu(): tensor(0.0)}, "no latent variable"),
        ([mu()], {bm.functional(mu)(): tensor(0.0)}, "is a functional"),
        ([bm.functional(lambda: [mu()])()], {}, "returned a list"),
        ([variable(lambda: mu() + 1)], {}, "returned a Tensor"),
        ([variable(lambda: dist.Normal(torch.randn(()), 1.0))], {}, "draws random numbers"),
        ([variable(lambda: dist.Normal(0.0, -1.0))], {}, "not finite. Check the parameters"),
        ([variable(lambda: dist.Distribution(validate_args=False))], {}, "cannot be latent"),
    ],
)
def test_a_malformed_program(queries, observations, message):
    with pytest.raises(GPNutsError, match=message):
        infer(queries, observations)


@pytest.mark.parametrize(
    "options",
    [{"num_samples": 0}, {"num_samples": None}, {"num_chains": 0}, {"target_accept_prob": 1000.0}],
)
def test_an_option_out_of_range(options):
    with pytest.raises(GPNutsError, match=next(iter(options))):
        infer([mu()], **options)
