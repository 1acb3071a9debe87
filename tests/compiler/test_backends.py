import pickle
from ctypes import c_double

import numpy as np
import pytest
import torch

from gpnuts import GPNutsError, GPNutsWarning
from gpnuts.compiler import TraceInvalid, compile_density, compile_function
from gpnuts.compiler.native.codegen import SIGNATURE
from gpnuts.runtime import torch_internals

START = np.array([1.0, 2.0])


def branching(x):
    return (x.square().sum() if x[0] > 0 else x.abs().sum() + x[1].log()), []


def call(evaluator, point):
    gradient, value = np.empty(len(point)), np.empty(1)
    addresses = (x.ctypes.data for x in (np.asarray(point), gradient, value))
    arguments = (evaluator.context, *addresses)
    status = SIGNATURE(evaluator.address)(*arguments)
    return status and SIGNATURE(evaluator.fallback_address)(*arguments), value[0], gradient


def test_a_branch_is_guarded_and_its_line_is_named():
    potential = compile_density(branching, START, "native")
    assert potential.value_and_grad(np.array([3.0, 1.0]))[0] == 10
    line = branching.__code__.co_firstlineno + 1
    with pytest.raises(TraceInvalid, match=f"test_backends.py, line {line}"):
        potential.value_and_grad(np.array([-3.0, 1.0]))
    evaluator, flipped = potential.evaluator(), np.array([-3.0, 1.0])
    assert call(evaluator, flipped)[0] != 0
    with pytest.raises(TraceInvalid):
        evaluator.raise_error()


def test_a_divergence_comes_before_the_guards():
    potential = compile_density(branching, START, "native")
    assert potential.value_and_grad(np.array([np.nan, 1.0]))[0] == np.inf


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sum() * x[0].item(), "branches on a sampled value"),
        (lambda x: x.sum() * float(x.detach().numpy()[0]), "branches on a sampled value"),
        (lambda x: x.sum() * x.tolist()[0], "branches on a sampled value"),
        (lambda x: x.sum() * torch.tensor([x[0].detach()]).sum(), "branches on a sampled value"),
        (lambda x: x.sum() * c_double.from_address(x.data_ptr()).value, "leaves torch"),
        (lambda x: torch.special.bessel_j0(x).sum() + x.sum(), "bessel_j0"),
        (lambda x: torch.fft.fft(x).abs().sum(), "fft|complex"),
        (lambda x: x.digamma().sum(), "gradient of digamma"),
    ],
)
def test_what_cannot_be_compiled_raises_by_name_or_falls_back(function, cause):
    def density(x):
        return function(x), []

    with pytest.raises(TraceInvalid, match=cause):
        compile_density(density, START, "native")
    with pytest.warns(GPNutsWarning, match=cause) as caught:
        potential = compile_density(density, START)
    assert (len(caught), potential.backend) == (1, "eager")
    assert potential.value_and_grad(2 * START)[0] == function(torch.tensor(2 * START))


def test_operations_on_data_and_dead_operations_need_no_support():
    def density(x):
        torch.special.bessel_j0(x)
        return (x * torch.fft.fft(torch.tensor([1.0, 3.0])).real).sum(), []

    assert compile_density(density, START, "native").value_and_grad(START)[1].tolist() == [4, -2]


def test_a_callback_keeps_its_exception_for_the_driver():
    def density(x):
        raise KeyError("from the model")

    evaluator = compile_density(density, START, "eager").evaluator()
    assert call(evaluator, START)[0] != 0
    with pytest.raises(KeyError, match="from the model"):
        evaluator.raise_error()


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_pickled_closure_and_its_graph_compute_the_same(backend):
    data = torch.tensor([0.5, -1.0], dtype=torch.float64)
    original = compile_density(lambda x: ((x * data).sin().sum(), []), START, backend)
    potential = pickle.loads(pickle.dumps(original))
    status, value, gradient = call(potential.evaluator(), START)
    np.testing.assert_allclose(gradient, np.cos(START * data.numpy()) * data.numpy())
    np.testing.assert_allclose(potential.graph(torch.tensor(START)), [value, status, *gradient])
    assert ("define" if backend == "native" else "def forward") in potential.code


def test_bad_arguments_are_named():
    with pytest.raises(GPNutsError, match="no backend 'jax'"):
        compile_density(branching, START, "jax")
    with pytest.raises(GPNutsError, match="vector of 2"):
        compile_density(branching, START).value_and_grad(np.ones(3))


def test_private_names_of_torch():
    aten = torch.ops.aten
    assert torch_internals.written_arguments(aten.add_.Tensor) == [(0, "self")]
    assert torch_internals.written_arguments(aten.add.out) == [(3, "out")]
    assert torch_internals.written_arguments(aten.unsqueeze_.default) == []
    assert torch_internals.is_composite(aten.true_divide.Tensor)
    assert not torch_internals.is_composite(aten.div.Tensor)
    x = torch.randn(3)
    torch.testing.assert_close(torch_internals.decomposition(aten.silu.default)(x), aten.silu(x))
    assert torch_internals.decomposition(torch.ops.prims.exp.default) is torch.exp
    assert "_should_skip_dynamo" in vars(torch_internals.DispatchMode.__base__)
    assert torch_internals.argument_names(aten.add.Tensor) == ["self", "other", "alpha"]
    assert torch_internals.viewed_tensor(x[1:]) is torch_internals.viewed_tensor(x) is x
    assert torch_internals.write_count(x) < torch_internals.write_count(x.mul_(2))


def test_an_autograd_function_is_told_from_no_grad():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * torch_internals.is_in_own_function()

    assert Asking.apply(torch.ones((), requires_grad=True)) == 1
    with torch.no_grad():
        assert not torch_internals.is_in_own_function()


def test_a_compiled_function_refuses_other_shapes():
    compiled = compile_function(lambda x, k: [x[k].sum()], [torch.ones(3), torch.tensor([0, 1])])
    assert compiled(torch.arange(3.0), torch.tensor([2, -2]))[0] == 3
    with pytest.raises(GPNutsError, match="Compile it again"):
        compiled(torch.ones(4), torch.tensor([0, 1]))
    with pytest.raises(TraceInvalid, match="test_backends.py"):
        compiled(torch.ones(3), torch.tensor([0, 3]))


def test_a_float32_buffer_is_no_reason_to_fall_back():
    def density(x):
        buffer = torch.empty(2, dtype=torch.float32).copy_(x)
        return 1e4 * (buffer - torch.tensor(START)).sum(), []

    value, _ = compile_density(density, START, "native").value_and_grad(START + 0.1)
    assert value == pytest.approx(2e3, rel=1e-12)
