"""The rewrites that the speed rests on fire on stock kernels. Nothing else would notice if not."""

import gpytorch.kernels as gk
import pytest
from botorch.models import MultiTaskGP, SingleTaskGP

import gpnuts
from gpnuts.compiler.native.lowering import lower
from gpnuts.compiler.native.program import Call, Loop, integer
from gpnuts.compiler.native.traversal import plan_traversal
from gpnuts.compiler.primitives import PRIMITIVES
from tests.fit.parts import GP, data, with_labels

N, D = 37, 11
MODELS = {
    "SingleTaskGP": lambda: SingleTaskGP(*data(N, D)),
    "SaasGP": lambda: gpnuts.SaasGP(*data(N, D)),
    "MultiTaskGP": lambda: MultiTaskGP(*with_labels(N, D), -1),
    "RBF": lambda: GP(*data(N, D)),
    "RQ": lambda: GP(*data(N, D), gk.RQKernel(ard_num_dims=D)),
    "sum": lambda: GP(*data(N, D), gk.ScaleKernel(gk.MaternKernel()) + gk.RBFKernel()),
    **{
        f"Matern {nu}": lambda nu=nu: GP(*data(N, D), gk.MaternKernel(nu, ard_num_dims=D))
        for nu in (0.5, 1.5, 2.5)
    },
}


@pytest.fixture(params=MODELS)
def recording(request):
    return gpnuts.compile_potential(MODELS[request.param](), "native")._native.recording


def test_distances_are_one_primitive(recording):
    operations = recording.structure.operations
    assert "distance" in {operation.op for operation in operations}
    products = [x for x in operations if x.op == "matmul"]
    assert all(recording.shape(x.inputs[0])[-1] < D for x in products)  # Tasks are looked up so.


def test_loops_over_pairs_of_points_visit_one_triangle(recording):
    program = lower(recording.structure, {name: x.lower for name, x in PRIMITIVES.items()})
    plan_traversal(program)
    loops = [step for step in program.steps if isinstance(step, Loop)]
    over_pairs = [x for x in loops if [recording.slots[size] for size in x.shape].count(N) == 2]
    assert over_pairs
    assert all(loop.triangle for loop in over_pairs)
    calls = [x for x in program.steps if isinstance(x, Call) and x.may_skip_lower_triangle]
    assert calls
    assert all(call.arguments[-1] == integer(False) for call in calls)
