"""The private names of torch that the compiler relies on."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

Overload = Any
"""An ATen operation, such as `torch.ops.aten.add.Tensor`."""


class DispatchMode(TorchDispatchMode):
    """Sees every ATen operation, as `make_fx` does, but without the seconds of loading Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_arguments(func: Overload) -> list[tuple[int, str]]:
    """Return the place and name of each argument whose values `func` overwrites."""
    if torch.Tag.inplace_view in func.tags:
        return []
    return [
        (place, argument.name)
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def is_composite(func: Overload) -> bool:
    """Return whether torch itself runs `func` as other operations."""
    return func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def decomposition(func: Overload) -> Callable[..., Any] | None:
    """Return a function that computes `func` by simpler operations, if torch has one."""
    if is_composite(func):
        return func.decompose
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    return decomposition_table.get(func)


def compile_with_inductor(graph: torch.fx.GraphModule, example: torch.Tensor) -> Callable[..., Any]:
    """Compile an ATen graph of one argument with TorchInductor."""
    import torch._inductor

    return torch._inductor.compile(graph, [example])
