"""What the primitives build their steps from. Matrices are row-major."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpnuts.compiler.native import blas
from gpnuts.compiler.native.program import (
    Buffer,
    Call,
    Element,
    Expr,
    Loop,
    Lowering,
    Slots,
    Store,
    if_indices,
    indices,
    integer,
    slot,
)

LIBRARY = torch.library.Library("gpnuts", "DEF")
"""Holds torch operations of our own, which a recording sees as one node each."""


class Primitive(NamedTuple):
    """One kind of node.

    Attributes:
        replay: Takes the node's `static` and its inputs as tensors, with any further batch.
        lower: Appends its steps to a program, and returns the buffer of its result.
    """

    replay: Callable[..., Tensor]
    lower: Lowering


def call_on_batch(
    routine: Callable[..., None], batch: Slots, *arguments: Buffer | Expr | bool
) -> Call:
    """Make a call. A buffer is passed as the address of its entry in the batch, if it has one."""

    def convert(argument: Buffer | Expr | bool) -> Expr:
        if isinstance(argument, Buffer):
            return Expr.of("address", *indices(batch), data=argument)
        return argument if isinstance(argument, Expr) else integer(argument)

    return Call(batch, routine, [convert(argument) for argument in arguments])


def scratch(buffer: Buffer) -> Expr:
    """Return the address of scratch memory that serves the whole batch."""
    return Expr.of("address", data=buffer)


def pitch_of(buffer: Buffer) -> Expr:
    return Expr.of("stride", data=(buffer, len(buffer.shape) - 2))


def product(result: Buffer, left: Buffer, right: Buffer, transposed: str = "") -> Call:
    """Add `left @ right` to `result`; `transposed` names the operands to transpose first."""
    rows, columns = map(slot, result.shape[-2:])
    inner = slot(left.shape[-2 if "left" in transposed else -1])
    flags = ("left" in transposed, "right" in transposed)
    return call_on_batch(
        blas.add_product, result.shape[:-2], result, left, right, rows, columns, inner, *flags
    )


def division(factor: Buffer, target: Buffer, upper: bool, transposed: bool, left: bool) -> Call:
    """Multiply `target` in place by the inverse of the triangular `factor`."""
    sizes = map(slot, target.shape[-2:])
    return call_on_batch(
        blas.divide, target.shape[:-2], factor, target, *sizes, upper, transposed, left
    )


def assign(target: Buffer, element: Element, combine: str | None = None) -> Loop:
    index = indices(target.shape)
    return Loop(target.shape, [Store(target[index], element(index), combine)])


def triangle(matrix: Element, upper: bool) -> Element:
    return lambda ix: if_indices("le", ix[-2:] if upper else ix[:-3:-1], matrix(ix), 0)
