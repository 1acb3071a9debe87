"""Maps a function of one member over all of them.

A user's code was written for one set of parameters, so it never sees the members stacked. It is
recorded once for one member, and the recording runs on all members and t-batches together. Where
no recording holds, the code itself runs for each member in turn.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpnuts.compiler import Replay, TraceInvalid, record, without_unused_blocks
from gpnuts.modules.copying import as_double, private_copy
from gpnuts.modules.dense import make_kernels_dense
from gpnuts.modules.inspection import owner_of
from gpnuts.modules.numerics import exact_numerics
from gpnuts.modules.shapes import expand_batch, pick
from gpnuts.world import without_validation

_MAX_ELEMENTS = 2**22  # Members are taken a few at a time where a tensor would be larger.
_MAX_ATTEMPTS = 3  # At a recording whose guards hold.
_MAX_RECORDINGS = 32


class Call(NamedTuple):
    """A function of one member, with its arguments.

    Attributes:
        function: Takes an ordinary module, the inputs and the options; returns tensors.
        inputs: Each `... x member x *batch x *trailing`. They may lack any but the last of these.
        trailing: For each input, its number of dimensions after the batch.
        result_trailing: Likewise for each result.
        options: Plain values.
    """

    function: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]
    trailing: Sequence[int]
    result_trailing: Sequence[int]
    options: tuple = ()


@dataclass
class _Entry:
    replay: Replay | None = None
    has_own_gradients: bool = False
    attempts: int = 0


@dataclass
class Recordings:
    """What mapping has learned of a module. Copies with other data or values may share it."""

    entries: dict[Hashable, _Entry] = field(default_factory=dict)
    singles: dict[Hashable, tuple[Tensor, list[nn.Module]]] = field(default_factory=dict)
    facts: dict[str, bool] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple]:
        return Recordings, ()


@dataclass
class Members:
    """The members of an ensemble, or of one of its parts.

    Attributes:
        size: Their number.
        batch: The batch shape of one member.
        values: By path, the tensors that may differ between members or calls, each as
            `... x member x *shape`, with the length of `shape`. They may lack the first of these.
        template: Returns an ordinary module in float64, of whose tensors `values` are replaced.
        settle: Brings a module that has been given its values into the state to be called in.
        state: Tells that state from others.
    """

    size: int
    batch: tuple[int, ...]
    values: dict[str, tuple[Tensor, int]]
    template: Callable[[], nn.Module]
    settle: Callable[[Any], Any]
    state: Hashable
    recordings: Recordings

    def map(self, call: Call) -> list[Tensor]:
        """Return the results for all members in float64: `... x member x *batch x *trailing`."""
        return self.replay(call) or self.loop(call)

    def only(self, member: int) -> "Members":
        """Return one of the members, with a member dimension of size 1."""
        values = {
            path: (pick(x, -1 - rank, member).unsqueeze(-1 - rank), rank)
            for path, (x, rank) in self.values.items()
        }
        return replace(self, size=1, values=values)

    def replay(self, call: Call, max_elements: float = math.inf) -> list[Tensor] | None:
        """As `map`, or `None` if no recording holds, or if its last input needs a larger tensor."""
        own = zip(call.inputs, call.trailing, strict=True)
        arguments = [
            *self.values.values(),
            *((x, min(x.dim(), len(self.batch) + k)) for x, k in own),
        ]
        if not all(x.numel() for x in call.inputs):
            return None
        forms = tuple((x.shape[x.dim() - rank :], x.is_floating_point()) for x, rank in arguments)
        device, entries = call.inputs[0].device, self.recordings.entries
        key = call.function, call.options, self.state, tuple(self.values), forms, device
        entry = entries[key] = entries.pop(key, _Entry())
        if len(entries) > _MAX_RECORDINGS:
            del entries[next(iter(entries))]
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x, _ in arguments)
        for is_new in (False, True):
            if is_new:
                if entry.attempts == _MAX_ATTEMPTS:
                    break
                self._record(entry, call, arguments)
            if entry.replay is None:
                continue
            is_too_large = entry.replay.largest[-1] > max_elements
            if is_too_large or (entry.has_own_gradients and needs_gradient):
                break
            if results := self._run(entry.replay, call, arguments):
                return results
        return None

    def loop(self, call: Call) -> list[Tensor]:
        """As `map`, by running the function for each member. It gets any t-batches as they are."""
        results, dims = [], [-1 - len(self.batch) - k for k in call.trailing]
        with exact_numerics(on_host=False), without_validation:
            for member, module in enumerate(self._singles()):
                pairs = zip(call.inputs, dims, strict=True)
                inputs = [pick(x, dim, member) for x, dim in pairs]
                results.append(call.function(module, *inputs, *call.options))
        return [
            torch.stack([expand_batch(x, self.batch, k) for x in parts], -1 - len(self.batch) - k)
            for parts, k in zip(zip(*results, strict=True), call.result_trailing, strict=True)
        ]

    def _singles(self) -> list[nn.Module]:
        numbers = torch.cat([x.detach().reshape(-1).double() for x, _ in self.values.values()])
        known, modules = self.recordings.singles.get(self.state, (None, []))
        is_constant = not any(x.requires_grad for x, _ in self.values.values())
        if known is None or not is_constant or not torch.equal(known, numbers):
            with torch.inference_mode(False):
                template, modules = self.template(), []
                for member in range(self.size):
                    values = [pick(x, -1 - rank, member) for x, rank in self.values.values()]
                    modules.append(self._holding(private_copy(template), values))
            if is_constant:
                self.recordings.singles[self.state] = numbers, modules
        return modules

    def _holding(self, module: nn.Module, values: Sequence[Tensor]) -> nn.Module:
        """Give a private module one member's values, under every name that it has for them."""
        new: dict[int, Any] = {}
        for path, value in zip(self.values, values, strict=True):
            owner, name = owner_of(module, path)
            new[id(getattr(owner, name))] = as_double(value).clone()
        for part in module.modules():
            for table in part._parameters, part._buffers, vars(part):
                table.update({name: new[id(x)] for name, x in table.items() if id(x) in new})
        make_kernels_dense(module)
        return self.settle(module)

    def _record(self, entry: _Entry, call: Call, arguments: list[tuple[Tensor, int]]) -> None:
        count, device = len(self.values), call.inputs[0].device

        def function(*tensors: Tensor) -> Sequence[Tensor]:
            module = modules.pop()
            with exact_numerics(), without_validation:
                module = self._holding(module, tensors[:count])
                return call.function(module, *(x.clone() for x in tensors[count:]), *call.options)

        first, last = (
            [x[(k,) * (x.dim() - rank)].detach() for x, rank in arguments] for k in (0, -1)
        )
        floats = [k for k in range(count, len(first)) if first[k].is_floating_point()]
        entry.replay = None
        try:
            with torch.inference_mode(False):
                template = self.template().cpu()
                modules = [template, private_copy(template)]
                recording = record(function, first, floats, rewrite=without_unused_blocks)
                replay = Replay(recording, device)
                _verify(replay, function, [*last[:count], *map(_moved, last[count:])])
        except TraceInvalid:
            entry.attempts = _MAX_ATTEMPTS
        except Exception:  # The loop raises it again, unless only the recording has caused it.
            pass
        else:
            entry.replay, entry.has_own_gradients = replay, recording.has_own_gradients
            entry.attempts += 1

    def _run(self, replay: Replay, call: Call, arguments: list[tuple[Tensor, int]]) -> list[Tensor]:
        """Return the results, or none if a guard fails."""
        batches = [(*x.shape[: x.dim() - k][:-1], self.size) for x, k in arguments]
        leading = np.broadcast_shapes(*set(batches))
        elements = max(math.prod(x) * n for x, n in zip(batches, replay.largest, strict=True))
        step = max(1, _MAX_ELEMENTS * self.size // elements)
        chunks = []
        for start in range(0, self.size, step):
            count = min(step, self.size - start)
            first, status, *others = replay(
                [
                    x.narrow(-1 - k, start, count)
                    if count < self.size and x.dim() > k and x.shape[-1 - k] > 1
                    else x
                    for x, k in arguments
                ]
            )
            if replay.has_guards and status.any():
                return []
            chunks.append(list[Tensor]())
            for x, shape, k in zip(
                (first, *others), replay.result_shapes, call.result_trailing, strict=True
            ):
                missing = len(self.batch) + k - len(shape)  # Of the batch, after the members.
                x = x[(..., *[None] * missing, *[slice(None)] * len(shape))] if missing else x
                chunks[-1].append(expand_batch(x, (*leading[:-1], count, *self.batch), k))
        return [
            parts[0] if len(parts) == 1 else torch.cat(parts, -1 - len(self.batch) - k)
            for parts, k in zip(zip(*chunks, strict=True), call.result_trailing, strict=True)
        ]


def _moved(x: Tensor) -> Tensor:
    """Return other values that are as valid: labels stay, and so does the unit cube."""
    return x.where(x == x.round(), 0.97 * x) if x.is_floating_point() else x


@torch.no_grad()
def _verify(
    replay: Replay, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor]
) -> None:
    """Raise if a value has left torch by a way that no guard sees, such as through its memory."""
    first, status, *others = replay(inputs)
    if status:
        return
    expected = function(*(as_double(x).cpu() for x in inputs))
    for actual, own in zip((first, *others), expected, strict=True):
        if ((actual.cpu() - own).abs() > 1e-6 * own.abs().max()).any():
            raise TraceInvalid("The recording differs from the model's own code.")
