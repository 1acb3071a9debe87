"""Random graphs of broadcasts, views and writes, each at two sizes through the cache."""

import random

import pytest
import torch

from gpnuts.compiler import compile_function, gaussian_log_density
from tests.compiler.compare import assert_matches_torch, weighted_sum
from tests.examples import mostly_slow

UNARY = [
    *(torch.sin, torch.tanh, torch.sigmoid, torch.square, torch.neg, torch.nn.functional.softplus),
    lambda a: (-a.abs()).exp(),
    lambda a: (1 + a * a).log(),
    lambda a: (0.1 + a * a).rsqrt(),
    lambda a: a.clamp(-0.7, 0.9),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.logaddexp),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > b + 0.01, a, 2 * b),
]


def overwrite(a, dim):
    copy = a.clone()
    copy.select(dim, -1).mul_(a.select(dim, 0).cos())
    return copy


def gaussian(a):
    rows = a.tanh()
    covariance = (-torch.cdist(rows, rows).square()).exp() + torch.eye(a.shape[-2])
    return gaussian_log_density(covariance, rows.sum(-1))[..., None, None]


# Each takes a tensor of rank 3 and a dimension, and returns one of rank 3.
STRUCTURAL = [
    lambda a, dim: a.transpose(dim, dim - 1),
    lambda a, dim: a.sum(dim, keepdim=True),
    lambda a, dim: a.mean(dim, keepdim=True).expand_as(a),
    lambda a, dim: a.logsumexp(dim, keepdim=True),
    lambda a, dim: a.tanh().prod(dim, keepdim=True),
    lambda a, dim: a.cumsum(dim),
    lambda a, dim: a.select(dim, -1).unsqueeze(0),
    lambda a, dim: a.transpose(dim, 0)[::2],
    lambda a, dim: a.diagonal(0, dim, dim - 1).unsqueeze(dim),
    lambda a, dim: a.flatten(1).unsqueeze(dim),
    lambda a, dim: torch.cat([a.sin(), a], dim),
    lambda a, dim: a.flip(dim),
    lambda a, dim: a.index_select(dim, torch.tensor([0, a.shape[dim] - 1, 0])),
    lambda a, dim: a @ a.cos().mT,
    lambda a, dim: a.tril(dim - 1),
    lambda a, dim: gaussian(a),
    overwrite,
]


def random_function(seed, shape):
    def function(x):
        rng, tensors = random.Random(seed), [x.view(shape)]
        data = torch.randn(shape, dtype=x.dtype, generator=torch.Generator().manual_seed(seed))
        for _ in range(10):
            a, kind, dim = rng.choice(tensors[-3:]), rng.random(), rng.randrange(3)
            if kind < 0.2:
                tensors.append(rng.choice(UNARY)(a))
            elif kind < 0.5:
                b = rng.choice([*tensors, data])
                for k in range(3):
                    if a.shape[k] not in (1, b.shape[k]):
                        b = b.narrow(k, 0, 1)
                tensors.append(rng.choice(BINARY)(a, b))
            else:
                tensors.append(rng.choice(STRUCTURAL)(a, dim))
        return torch.cat([tensor.reshape(-1) for tensor in tensors[-3:]])

    return function


def check(seed):
    rng = random.Random(seed)
    small = [rng.choice([1, 2, 3, 3, 4]) for _ in range(3)]
    large = [size if size == 1 else size + rng.choice([0, 1, 6]) for size in small]
    for shape in (small, large):
        dim = shape[0] * shape[1] * shape[2]
        scale = rng.choice([1e-150, 1.0, 1.0, 1.0, 30.0])
        assert_matches_torch(random_function(seed, shape), dim, seed=seed, scale=scale)


@pytest.mark.parametrize("seed", range(16))
def test_native_equals_torch(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 500))
def test_native_equals_torch_at_length(seed):
    check(seed)


def several_inputs(seed, shape):
    """A function of two differentiated tensors, a live one, and integers, with three outputs."""
    first, second = (random_function(seed + k, shape) for k in (0, 1000))

    def function(x, rows, live, y):
        picked = y.view(shape).index_select(seed % 3, rows % shape[seed % 3])
        mixed = first(x * live + y.detach())
        other = second(y * picked.sin().sum() + x.cos().detach() * rows[0])
        return weighted_sum(mixed) + weighted_sum(other.tanh()), mixed, picked

    return function


@pytest.mark.parametrize("seed", mostly_slow(range(15)))
@pytest.mark.parametrize("differentiated", [(0, 3), (3,), ()], ids=str)
def test_a_function_of_several_inputs_equals_torch(seed, differentiated):
    shape = [random.Random(seed + k).choice([1, 2, 3, 4]) for k in range(3)]
    function, size = several_inputs(seed, shape), shape[0] * shape[1] * shape[2]

    def inputs():
        x, live, y = torch.randn(3, size, dtype=torch.float64)
        return x.clone(), torch.randint(9, (3,)), live, y.clone()

    compiled, new = compile_function(function, inputs(), differentiated, "native"), inputs()
    leaves = [new[k].requires_grad_() for k in differentiated]
    expected = function(*new)
    torch.testing.assert_close(compiled(*new), list(expected), rtol=1e-9, atol=1e-9)
    if leaves:
        gradients = torch.autograd.grad(expected[0], leaves, materialize_grads=True)
        actual = compiled.value_and_grad(*new)
        torch.testing.assert_close(actual, (expected[0].item(), [*gradients]), rtol=1e-8, atol=1e-8)
