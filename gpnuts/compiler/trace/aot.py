"""Backward graphs, traced ahead of time from autograd with functorch's `make_fx`."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from gpnuts.compiler.backends.replay import replayer
from gpnuts.compiler.graph import Graph, Node
from gpnuts.compiler.operations import RULES, SCALAR_FUNCTIONS
from gpnuts.compiler.primitives.gaussian import log_density_and_factor
from gpnuts.compiler.trace.recorder import describe
from gpnuts.compiler.trace.structure import Recording

Formula = Any
"""A number; `("argument", k)`, where 0 is the result's gradient; or `(function, *formulas)`."""

_ARITY = {"where": 3} | dict.fromkeys(
    ("add", "sub", "mul", "div", "maximum", "pow", "atan2", "fmod"), 2
)
_COMPARISONS = ("lt", "le", "eq", "ne")


def scalar_gradients() -> dict[str, list[Formula | None]]:
    """Return autograd's formula for the gradient of each argument of each scalar function.

    These graphs hold no sizes, so the backward pass of a fused loop is built from them once
    for every n. A formula is `None` where the compiler lacks one of its operations.
    """
    with torch.inference_mode(False), torch.enable_grad():
        traced = {x: _scalar_gradient(x) for x in SCALAR_FUNCTIONS if x not in _COMPARISONS}
    return traced | {name: [0.0, 0.0] for name in _COMPARISONS}


def _scalar_gradient(name: str) -> list[Formula | None]:
    def backward(grad: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
        operands = (arguments[0] != 0, *arguments[1:]) if name == "where" else arguments
        result = getattr(torch.ops.aten, name)(*operands)
        return torch.autograd.grad(result, arguments, grad, materialize_grads=True)

    examples = [
        torch.full((), 0.5, dtype=torch.float64, device="cpu", requires_grad=k > 0)
        for k in range(1 + _ARITY.get(name, 1))
    ]
    graph, nodes = Graph(), dict[torch.fx.Node, Any]()
    *body, output = (module := make_fx(backward)(*examples)).graph.nodes
    for step in body:
        args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), nodes.__getitem__)
        if step.op == "placeholder":
            nodes[step] = graph.node("position", (), static=len(nodes))
        elif step.op == "get_attr":
            nodes[step] = graph.constant(getattr(module, step.target).item())
        elif not step.users:
            continue
        elif (operation := describe(step.target)[0]) == "scalar_tensor":
            nodes[step] = graph.constant(args[0])
        elif "zeros" in operation or "ones" in operation:
            nodes[step] = graph.constant("ones" in operation)
        elif rule := RULES.get(operation) or RULES.get(operation.replace("bitwise", "logical")):
            nodes[step] = rule(*args, **kwargs)
        else:
            nodes[step] = graph.node("unsupported", ())
    return [_formula(nodes[gradient]) for gradient in output.args[0]]


def _formula(node: Node) -> Formula | None:
    if node.op == "constant":
        return float(node.value)
    if node.op == "position":
        return "argument", node.static
    operands = [_formula(x) for x in node.inputs]
    return None if node.op != "pointwise" or None in operands else (node.static, *operands)


def joint_graph(recording: Recording, position: Tensor) -> torch.fx.GraphModule:
    """Trace a recording with its backward pass, for its own sizes and the device of `position`.

    The graph maps the position to one vector: the value, the status, the gradient and the reports.
    """
    replay = replayer(recording, position.device)

    def forward_and_backward(position: Tensor) -> Tensor:
        leaf = position.detach().requires_grad_()
        value, status, *reports = replay(leaf)
        (gradient,) = torch.autograd.grad(value + 0 * leaf.sum(), leaf)  # Even if it is constant.
        return torch.cat([x.detach().reshape(-1) for x in (value, status, gradient, *reports)])

    opened = {torch.ops.gpnuts.gaussian.default: log_density_and_factor}
    with torch.inference_mode(False), torch.enable_grad():
        return make_fx(forward_and_backward, opened)(position)
