import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import linalg, special

from gpnuts.compiler import compile_density, gaussian_log_density
from gpnuts.compiler.backends.replay import Replay
from gpnuts.compiler.scalars import SCALAR_FUNCTIONS, SOFTPLUS, VECTORISED
from gpnuts.compiler.trace.recorder import record
from tests.compiler.compare import assert_matches_torch

INDEX = torch.tensor([2, 0, 2, -1])
PLACES = torch.tensor([[0, 2, 2, 1, 4], [1, 1, 0, 3, 3], [4, 0, 1, 2, 2]])
MASK = torch.arange(15).view(3, 5) % 4 == 1


def positive_definite(a):
    return a @ a.mT + torch.eye(a.shape[-2], dtype=a.dtype)


def written(a):
    out = torch.zeros(4, 6, dtype=a.dtype)
    row = out[1]
    out[1:, :5] = a
    out[:, 2] *= a[0, 0]
    out.view(-1)[::5].add_(1.5)
    out[0, INDEX[:2]] = a[1, :2]
    return out * row


def written_diagonal(a):
    square = a @ a.T
    square.diagonal().mul_(a[:, 0])
    square.diagonal(1).fill_(2.0)
    return square.exp_()


def masked(a):
    out = a.clone()
    out[out < 0] = 0.25
    out[MASK] = a[0, :4]
    return out


def inner_gradient(a):
    with torch.enable_grad():
        step = torch.zeros_like(a, requires_grad=True)
        inner = F.softplus(a + step)[1:, 2].sqrt().sigmoid() / (a + step)[0, :2].tanh()
        return torch.autograd.grad(inner.sum(), step, create_graph=True)[0]


def together(*functions):
    return lambda a: torch.cat([f(a).double().reshape(-1) for f in functions])


# Each takes a matrix [3, 5].
CASES = {
    "arithmetic": lambda a: (2 - a) * a[0] / (1 + a[:, :1] ** 2) - torch.add(a, a[1], alpha=3),
    "powers": together(
        *(lambda a, k=k: a.abs() ** k for k in (-3, -0.5, 0, 0.5, 1, 2, 5, 1.7, 11)),
        lambda a: 2.5**a + a.abs() ** a[0] + a ** torch.tensor(3.0),
    ),
    "whole line": together(
        *(torch.exp, torch.sin, torch.cos, torch.tan, torch.atan, torch.sinh, torch.cosh),
        *(torch.tanh, torch.asinh, torch.erf, torch.erfc, torch.expm1, torch.sigmoid, torch.exp2),
        *(torch.i0, special.i0e, special.i1, special.i1e, special.erfcx, special.log_ndtr),
        *(special.ndtr, torch.reciprocal, lambda a: torch.atan2(a, a[0])),
    ),
    "unit interval": lambda a: together(
        *(torch.log, torch.log1p, torch.log2, torch.log10, torch.sqrt, torch.rsqrt, torch.lgamma),
        *(torch.asin, torch.acos, torch.atanh, torch.erfinv, special.ndtri, torch.logit),
        *(lambda u: torch.acosh(1 + u), lambda u: torch.xlogy(u[0], u), special.entr),
    )(a.sigmoid()),
    "steps": together(
        *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign, torch.abs, torch.relu),
        lambda a: a % 0.7 + torch.fmod(a, 0.3) + torch.div(a, 0.4, rounding_mode="floor"),
        lambda a: a.clamp(-0.5, 0.3) + a.clamp_min(a[0] - 0.1) + a.clamp_max(0.1),
        lambda a: torch.maximum(a, a[0]) + torch.minimum(a, a[1]) + (3 * a).long(),
    ),
    "logic": together(
        lambda a: torch.where((a > 0) & ~(a >= 1) | (a <= -1) ^ (a != a[0]), a, 0.5),
        lambda a: a.masked_fill(MASK, 2) * (a > 0).any(0) + (a < 1).all(1, True) + a.isfinite(),
    ),
    "activations": together(
        *(F.softplus, F.logsigmoid, F.gelu, F.silu, F.elu, F.leaky_relu, F.mish, torch.sinc),
        lambda a: F.softplus(40 * a, beta=2) + torch.logaddexp(a, a[0]) + a.lerp(a[0], 0.3),
        lambda a: F.layer_norm(a, (5,)) + F.normalize(a) + a.softmax(0) + a.log_softmax(1),
    ),
    "reductions": together(
        *(torch.sum, torch.mean, torch.prod, torch.max, torch.min, torch.var, torch.std),
        *(lambda a, f=f: f(a, 0) for f in (torch.sum, torch.amax, torch.logsumexp, torch.prod)),
        *(lambda a, f=f: f(a, 1) for f in (torch.mean, torch.amin, torch.cumsum, torch.cumprod)),
        *(lambda a, p=p: linalg.vector_norm(a, p, 1) for p in (1, 2, 3, float("inf"))),
        lambda a: torch.stack(a.min(0)) + torch.stack(a.max(0)),
        lambda a: torch.stack(a.sort(0, descending=True)) + torch.stack(a.sort(1)),
        lambda a: (a * MASK.logical_not()).prod(1),
    ),
    "ranks": together(
        *(torch.argmax, lambda a: a.argmin(1), lambda a: a.argmax(0, keepdim=True)),
        lambda a: torch.stack(a.topk(2)) + torch.stack(a.topk(2, 1, largest=False)),
    ),
    "on a kernel's diagonal": lambda a: together(
        *(torch.sinc, lambda gap: gap.norm(1.5, -1), lambda gap: gap.norm(3, -1)),
        lambda gap: (
            torch.hypot(gap, a.exp()) * (2 if torch.allclose(gap, -gap.transpose(0, 1)) else 3)
        ),
    )(a[:, None] - a),
    "views": together(
        lambda a: a.T.reshape(3, 5) * a[None, :, ::2].sum(-1).T,
        lambda a: a[1:, -4::2].exp().diagonal() + a.diagonal(2)[:2] + a.diagonal(-1),
        lambda a: torch.cat([a, a[:0], a[:1] ** 2]).split(2)[1] + torch.stack(a.unbind()[:2]),
        lambda a: a.tril(1) + a.triu(-1) * a[0].diag_embed()[:3] + a.diag_embed(1).sum(),
        lambda a: a.unfold(1, 2, 2),
        lambda a: torch.kron(a, a[:2, :2].contiguous()),
    ),
    "moves": together(
        *(lambda a: a[INDEX], lambda a: a[:, INDEX], lambda a: a[MASK], lambda a: a.repeat(2, 1)),
        lambda a: a.gather(1, PLACES) + a.flip(0) + a.roll(2, 1) + a.scatter(1, PLACES[:, :1], 3.0),
        lambda a: F.pad(a, (1, 2), value=0.5),
        lambda a: a.scatter_add(1, PLACES, a**2) + a.index_add(1, INDEX[:3], a[:, :3].exp()),
    ),
    "writes": together(written, written_diagonal, masked),
    "inner gradient": inner_gradient,
    "products": together(
        lambda a: a @ a.T.exp() + F.linear(a, a.sin(), a[:, 0]),
        lambda a: a @ a[0] + a[1] @ a[2] + (a[:, :1] @ a[:1]).sum(1) + a[:, :3].trace(),
        lambda a: torch.einsum("ij,bjk->bik", a, torch.stack([a.T, a.T.cos()])),
    ),
    "distances": together(
        lambda a: torch.cdist(a, a) + torch.cdist(a, a.sin()) + torch.cdist(a, a + 1, p=1),
        lambda a: torch.cdist(PLACES / a[0], PLACES / a[0]),
    ),
    "factors": together(
        lambda a: linalg.cholesky(positive_definite(torch.stack([a, a.sin()]))),
        lambda a: linalg.cholesky(positive_definite(a), upper=True),
        lambda a: torch.cholesky_solve(a, linalg.cholesky(positive_definite(a))),
        lambda a: torch.cholesky_inverse(linalg.cholesky(positive_definite(a))),
        lambda a: linalg.solve_triangular(a[:, :3].exp(), a, upper=True),
        lambda a: linalg.solve_triangular(
            a[:, 2:], a.T, upper=False, left=False, unitriangular=True
        ),
        lambda a: linalg.solve_triangular(a[:, :3].exp(), a[:, :1], upper=False),
    ),
    "inverses": together(
        lambda a: linalg.inv(torch.stack([a[:, :3], a[:, 2:]])) + linalg.solve(a[:, :3], a[:, 2:]),
        lambda a: linalg.solve(a[:, :3], a[:, 4]) + linalg.det(a[:, 1:4]),
        lambda a: torch.stack(linalg.slogdet(a[:, :3])) + positive_definite(a).logdet(),
    ),
    "gaussian": together(
        lambda a: gaussian_log_density(positive_definite(a), a.T),
        lambda a: gaussian_log_density(positive_definite(PLACES.double()), a.T),
        lambda a: gaussian_log_density(a[:, :1, None].exp(), a[:, 1:2]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_native_and_replay_equal_torch(name):
    def function(x):
        return CASES[name](x.view(3, 5))

    assert_matches_torch(function, 15)
    start, points = torch.randn(15, dtype=torch.float64), torch.randn(2, 3, 15, dtype=torch.float64)
    replay = Replay(record(lambda x: [function(x)], [start]), torch.device("cpu"))
    expected = torch.stack([function(x) for x in points.flatten(0, 1)]).unflatten(0, (2, 3))
    for batch in ((), (0,), (1, 2)):
        actual = replay([points[batch]])[0].expand_as(expected[batch])
        torch.testing.assert_close(actual, expected[batch].double(), rtol=1e-9, atol=1e-10)


def test_the_cases_reach_every_scalar_function():
    # The first is only in the gradient of lgamma, and the second only in a guide's draws.
    start, reached = torch.linspace(-1, 1, 15), {"digamma", "gamma_quantile"}
    for case in CASES.values():
        recording = record(
            lambda x, case=case: [case(x.view(3, 5))], [start], stops_gradients=False
        )
        reached |= {x.static for x in recording.structure.operations if x.op == "pointwise"}
    assert reached == {*SCALAR_FUNCTIONS, SOFTPLUS}


EXTREMES = [
    0.0,
    1.0,
    -1.0,
    2.0,
    -3.0,
    1e-300,
    -1e-300,
    1e300,
    709.7,
    710,
    -800,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("name", VECTORISED)
def test_vector_math_is_accurate_to_a_few_ulp(name):
    rng = np.random.default_rng(0)
    spread = {"exp": 700, "sigmoid": 700, "sin": 1e6, "cos": 1e6}.get(name)
    wide = rng.uniform(-spread, spread, 200) if spread else 10 ** rng.uniform(-100, 100, 200)
    points = np.concatenate([wide, rng.uniform(0.0, 3.0, 200)])
    exact = {"sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)), "pow": lambda x: x ** mpmath.mpf(1.3)}
    with mpmath.workdps(40):
        expected = [
            float((exact.get(name) or getattr(mpmath, name))(mpmath.mpf(x))) for x in points
        ]
    function = (lambda x: x**1.3) if name == "pow" else getattr(torch, name)

    potential = compile_density(lambda x: (x.sum(), [function(x)]), np.ones(1), "native")
    (actual,) = potential.reports(points[:, None])
    # A power is exp(y log x), which loses the digits of y log x.
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1e-13 if name == "pow" else 1e-15)

    extremes = [x for x in EXTREMES if name not in ("sin", "cos") or x != 1e300]
    (actual,) = potential.reports(np.array(extremes)[:, None])
    expected = function(torch.tensor(extremes, dtype=torch.float64))
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1e-13, atol=1e-306)


@pytest.mark.parametrize("n", [2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 63, 64, 100, 512, 513])
def test_gaussian_equals_lapack_at_every_tile_edge(n):
    points, y = torch.rand(n, 3, dtype=torch.float64), torch.randn(n, dtype=torch.float64)

    def parts(x):
        scaled = points / x[:3].exp()
        return (
            -torch.cdist(scaled, scaled, compute_mode="donot_use_mm_for_euclid_dist")
        ).exp() + x[3].exp() * torch.eye(n).double(), y - x[4]

    potential = compile_density(
        lambda x: (gaussian_log_density(*parts(x)), []), np.zeros(5), "native"
    )
    leaf = torch.randn(5, dtype=torch.float64, requires_grad=True)
    covariance, residual = parts(leaf)
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance)
    expected = normal.log_prob(residual)

    failed, _ = potential.value_and_grad(np.array([0, 0, 0, np.nan, 0]))
    value, gradient = potential.value_and_grad(leaf.detach().numpy())
    assert failed == np.inf
    np.testing.assert_allclose(value, expected.item(), rtol=1e-11)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, leaf)[0], rtol=1e-9)


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize("n", [3, 513])
def test_a_failed_factorisation_is_a_divergence_and_gets_no_jitter(backend, n):
    def density(x):
        covariance = torch.ones(n, n, dtype=x.dtype) + x[0] * torch.eye(n).double()
        return -gaussian_log_density(covariance, torch.zeros(n, dtype=x.dtype)), []

    potential = compile_density(density, np.ones(1), backend)
    assert potential.value_and_grad(np.array([-1e-9]))[0] == np.inf
    assert potential.value_and_grad(np.array([1e-9]))[0] < np.inf
