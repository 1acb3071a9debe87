"""The passes for acquisition functions leave random functions as they are."""

import random

import numpy as np
import pytest
import torch

from gpnuts.compiler import Batched
from tests.compiler.compare import weighted_sum
from tests.compiler.test_random_graphs import BINARY, STRUCTURAL, UNARY

LONG = 16


def write_slice(a, dim):
    result = torch.full_like(a, -2.0)
    result.narrow(dim, a.shape[dim] // 2, 1).copy_(a.amax(dim, keepdim=True))
    return result + a


def solve(a, dim):
    factor = torch.eye(a.shape[1], dtype=a.dtype) + 0.1 * torch.ones(a.shape[1], a.shape[1]).tril()
    return torch.linalg.solve_triangular(factor, a, upper=False)


def subsets(a, dim):
    picked = a.index_select(dim, torch.tensor([0, 1, 0, 2, 1, 2]) % a.shape[dim])
    return picked.unflatten(dim, (3, 2)).logsumexp(dim + 1)


MOVES = [
    *(move for move in STRUCTURAL if "gaussian" not in move.__code__.co_names),
    *(write_slice, solve, subsets),
    lambda a, dim: torch.stack([a, a.cos(), torch.ones_like(a)], dim).amin(dim),
    lambda a, dim: torch.cat([torch.ones_like(a), a], dim),
    lambda a, dim: a.narrow(dim, a.shape[dim] // 2, (a.shape[dim] + 1) // 2),
    lambda a, dim: a @ torch.linspace(-1, 1, 2 * a.shape[2], dtype=a.dtype).view(-1, 2),
    lambda a, dim: torch.einsum("ijk,k->ij", a, torch.arange(a.shape[2]).to(a))[..., None],
    lambda a, dim: torch.cdist(a, a + 1),
    lambda a, dim: a.sum(dim, keepdim=True).repeat(*(1 + (d == dim) for d in range(3))),
]


def random_function(seed):
    def function(x):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        fixed, samples = (
            torch.randn(n, dtype=x.dtype, generator=generator) for n in ((3, 3), (LONG, 1, 3))
        )
        tensors = [torch.cat([fixed, x]) + samples]
        for _ in range(9):
            a, kind, dim = rng.choice(tensors[-2:]), rng.random(), rng.choice([0, 1, 1, 2, 2])
            if kind < 0.2 or a.numel() > 3000:
                tensors.append(rng.choice(UNARY)(a))
            elif kind < 0.35:
                tensors.append(rng.choice(BINARY)(a, a.mean(dim, keepdim=True).sin()))
            else:
                tensors.append(rng.choice(MOVES)(a, dim).tanh())
        return weighted_sum(tensors[-1]) + weighted_sum(tensors[-2][:, -1]) + x.sum()

    return function


def check(seed):
    function, (example, *points) = random_function(seed), torch.randn(4, 2, 3, dtype=torch.float64)
    code, flat = Batched(function, example, LONG), torch.stack(points).flatten(1).numpy()
    values, gradients = code(flat, with_gradients=True)
    np.testing.assert_array_equal(code(flat, with_gradients=False)[0], values)
    for point, value, gradient in zip(points, values, gradients, strict=True):
        expected = function(point.requires_grad_())
        np.testing.assert_allclose(value, expected.item(), rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(
            gradient, torch.autograd.grad(expected, point)[0].flatten(), 1e-7, 1e-8
        )


@pytest.mark.parametrize("seed", range(16))
def test_random_functions(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 600))
def test_random_functions_at_length(seed):
    check(seed)


def test_work_on_fixed_rows_alone_becomes_data():
    fixed = torch.randn(40, 3, dtype=torch.float64)

    def function(x):
        joined = torch.cat([fixed, x]).exp()
        return (joined @ joined.T)[-1].sin().sum()

    recording = Batched(function, torch.randn(1, 3), 0)._native.recording
    operations = enumerate(recording.structure.operations)
    assert max(np.prod(recording.shape(k)) for k, x in operations if x.static == "exp") == 3
    assert all(recording.shape(k).count(41) < 2 for k in range(len(recording.structure.operations)))


def test_an_infinity_less_itself_is_still_not_a_number():
    def function(x):
        logs = (x * torch.ones(LONG, 1)).log()
        return (logs - logs).isnan().double().sum() + x.sum()

    values, _ = Batched(function, torch.ones(2).double(), LONG)(np.array([[0.0, 3.0]]), False)
    assert values == LONG + 3
