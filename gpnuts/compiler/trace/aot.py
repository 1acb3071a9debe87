"""Backward graphs, traced ahead of time from autograd with functorch's `make_fx`."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from gpnuts.compiler.graph import Graph, Node
from gpnuts.compiler.operations import RULES
from gpnuts.compiler.scalars import SCALAR_FUNCTIONS, SOFTPLUS, STOP_GRADIENT, Formula, Gradients
from gpnuts.compiler.trace.recorder import describe

_TRACING = threading.RLock()  # `make_fx` keeps its state in globals.
_ARITY = {"where": 3} | dict.fromkeys(
    ("add", "sub", "mul", "div", "maximum", "pow", "atan2", "fmod"), 2
)
_WITHOUT_GRADIENT = ("lt", "le", "eq", "ne", "gamma_quantile")


def trace(function: Callable, *examples: Tensor, opened: Any = None) -> torch.fx.GraphModule:
    """Return the ATen graph of a function that may call autograd, with `opened` decomposed."""
    with _TRACING, torch.inference_mode(False), torch.enable_grad():
        return make_fx(function, opened)(*examples)


def scalar_gradients() -> Gradients:
    """Return autograd's formula for the gradient of each argument of each scalar function.

    These graphs hold no sizes, so the backward pass of a fused loop is built from them once
    for every n.
    """
    with torch.inference_mode(False):
        traced = {x: _scalar_gradient(x) for x in SCALAR_FUNCTIONS if x not in _WITHOUT_GRADIENT}
    own: Gradients = {
        STOP_GRADIENT: [0.0],
        SOFTPLUS: [("mul", ("argument", 0), ("sigmoid", ("argument", 1)))],
    }
    return {**traced, **{name: [0.0, 0.0] for name in _WITHOUT_GRADIENT}, **own}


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
    *body, output = (module := trace(backward, *examples)).graph.nodes
    for step in body:
        args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), nodes.__getitem__)
        if step.op == "placeholder":
            nodes[step] = graph.node("input", (), static=len(nodes))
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
    if node.op == "input":
        return "argument", node.static
    operands = [_formula(x) for x in node.inputs]
    return None if node.op != "pointwise" or None in operands else (node.static, *operands)
