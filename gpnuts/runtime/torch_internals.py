"""The private names of torch that gpnuts relies on."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

Overload = Any
"""An ATen operation, such as `torch.ops.aten.add.Tensor`."""

STANDARD_GAMMA = torch._standard_gamma
"""What `torch.distributions.Gamma` draws with."""


class DispatchMode(TorchDispatchMode):
    """Sees this thread's ATen operations, as `make_fx` does, but does not load Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # Torch's own methods also set flags for Dynamo, which all threads share.
    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()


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


def is_in_own_function() -> bool:
    """Return whether the `forward` of an `autograd.Function` is running.

    It turns off both kinds of differentiation, where `torch.no_grad` turns off only one.
    """
    return not torch._C._is_fwd_grad_enabled()


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this is a view of, or else this one."""
    return tensor if tensor._base is None else tensor._base


def write_count(tensor: torch.Tensor) -> int:
    """Return a number that each in-place operation raises, unless it goes through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def argument_names(func: Overload) -> list[str]:
    """Return the names of all of an operation's arguments."""
    return [argument.name for argument in func._schema.arguments]


def compile_with_inductor(graph: torch.fx.GraphModule, example: torch.Tensor) -> Callable[..., Any]:
    """Compile an ATen graph of one argument with TorchInductor."""
    import torch._inductor

    return torch._inductor.compile(graph, [example])
