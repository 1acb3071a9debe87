"""Random numbers that leave torch's global generator, which all threads share, alone."""

import functools
from typing import Any

import torch

from gpnuts.runtime.torch_internals import DispatchMode, Overload, argument_names


class OwnGenerator(DispatchMode):
    """Gives this thread's random operations on the CPU a seeded generator of their own.

    Attributes:
        draws: How many such operations have run.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator, self.draws = torch.Generator().manual_seed(seed % 2**64), 0

    def __torch_dispatch__(
        self, func: Overload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (seeded := _with_generator(func)) is None:
            return func(*args, **kwargs)
        self.draws += 1
        device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
        is_given = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        if is_given or device.type != "cpu":
            return func(*args, **kwargs)
        return seeded(*args, **kwargs | {"generator": self._generator})


@functools.cache
def _with_generator(func: Overload) -> Any:
    """Return the form of a random operation that takes a generator, or `None` for any other."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    wanted, packet = {*argument_names(func), "generator"}, func.overloadpacket
    forms = [func, *(getattr(packet, name) for name in packet.overloads())]
    return next((form for form in forms if set(argument_names(form)) == wanted), None)
