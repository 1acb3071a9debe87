"""Independent outputs and batch entries are sampled apart, unless something couples them."""

import pickle

import cloudpickle
import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.map_saas import AdditiveMapSaasSingleTaskGP, get_map_saas_model
from botorch.models.transforms.input import Normalize, Warp
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import GammaPrior

from tests.adapters.helpers import adapter_of, data

X, Y = data(6, 2, 2)
PAIR = torch.Size([2])


def with_kernel(kernel):
    return SingleTaskGP(X, Y, covar_module=kernel)


def coupled_by_a_prior():
    kernel = RBFKernel(batch_shape=PAIR)
    kernel.register_prior("total_prior", GammaPrior(2.0, 1.0), lambda m: m.lengthscale.sum())
    return with_kernel(kernel)


def by_input(rates):
    return RBFKernel(2, PAIR, lengthscale_prior=GammaPrior(2.0, torch.tensor(rates)))


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: SingleTaskGP(X, Y, input_transform=Normalize(2)), 2),
        (lambda: SingleTaskGP(X[:2], Y[:2], 0.1 * X[:2]), 2),
        (lambda: SingleTaskGP(torch.stack([X, X**2, X**3]), torch.stack([Y, -Y, Y**2])), 6),
        (lambda: AdditiveMapSaasSingleTaskGP(X, Y, num_taus=1), 2),
        (lambda: get_map_saas_model(X, Y), 2),
        (lambda: with_kernel(by_input([1.0, 5.0])), 2),
        (lambda: with_kernel(by_input([[[1.0]], [[5.0]]])), 2),
        (lambda: with_kernel(ScaleKernel(RBFKernel(), batch_shape=PAIR)), 1),
        (lambda: SingleTaskGP(X, Y, input_transform=Warp(2, [0, 1])), 1),
        (lambda: SingleTaskGP(X[:2], Y[:2], input_transform=Warp(2, [0, 1])), 1),
        (coupled_by_a_prior, 1),
    ],
)
def test_the_number_of_problems(build, count):
    adapter = adapter_of(build())
    problems = adapter.problems(None)
    assert [p.starts.shape[1] * count for p in problems] == [
        adapter.posterior.potential.dim
    ] * count


def test_each_problem_is_the_posterior_of_that_output_alone():
    y = Y * torch.tensor([1.0, 100.0])

    def problems(targets, batch_shape):
        kernel = ScaleKernel(RBFKernel(2, batch_shape), batch_shape=batch_shape)
        model = SingleTaskGP(X, targets, covar_module=kernel, outcome_transform=None)
        return adapter_of(model).problems(None)

    for output, problem in enumerate(problems(y, PAIR)):
        (alone,) = problems(y[:, [output]], torch.Size())
        for start in torch.tensor(alone.starts[:3]):
            torch.testing.assert_close(problem.density(start)[0], alone.density(start)[0])


def test_a_density_can_be_sent_to_another_process():
    problem = adapter_of(get_map_saas_model(X, Y)).problems(None)[1]
    start = torch.tensor(problem.starts[-1])
    expected = problem.density(start.clone().requires_grad_())[0].item()
    sent = pickle.loads(cloudpickle.dumps(problem.density))
    assert not np.isclose(sent(start + 1)[0].item(), expected)
    assert sent(start)[0].item() == expected
