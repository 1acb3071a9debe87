"""Makes torch's random draws, and plates' minibatches, functions of numbers that are passed in."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Dirichlet
from torch.overrides import TorchFunctionMode

from gpnuts.compiler import gamma_quantile
from gpnuts.errors import GPNutsError
from gpnuts.runtime.overrides import Override
from gpnuts.runtime.torch_internals import STANDARD_GAMMA
from gpnuts.world import plates


@dataclass
class Needs:
    """The random numbers of one draw.

    Attributes:
        normals: How many are standard normal.
        uniforms: How many are uniform on (0, 1).
        plates: The size and the subsample size of each subsampled plate, by name.
    """

    normals: int = 0
    uniforms: int = 0
    plates: dict[str, tuple[int, int]] = field(default_factory=dict)

    def examples(self, rng: np.random.Generator) -> list[Tensor]:
        """Return the normals, the uniforms and each plate's rows. No tensor is empty."""
        numbers = rng.standard_normal(self.normals or 1), rng.random(self.uniforms or 1)
        rows = (rng.choice(size, count, replace=False) for size, count in self.plates.values())
        return [torch.from_numpy(x) for x in (*numbers, *rows)]


class Noise(TorchFunctionMode):
    """Answers this thread's random functions from `inputs`, and from `rng` once those run out.

    Args:
        rng: For the numbers that are not given.
        needs: What the inputs hold.
        inputs: As `needs.examples` returns them.

    Attributes:
        used: What has been asked for.
    """

    def __init__(
        self, rng: np.random.Generator, needs: Needs | None = None, inputs: Sequence[Tensor] = ()
    ) -> None:
        super().__init__()
        self._rng, self._inputs, self.used = rng, inputs, Needs()
        self._rows = dict(zip(needs.plates if needs else (), inputs[2:], strict=True))

    @contextlib.contextmanager
    def applied(self, subsamples: bool) -> Iterator[None]:
        """Turn this on, with or without minibatches."""
        token = plates.minibatch.set(self._minibatch if subsamples else None)
        try:
            with self, DIRICHLET_BY_GAMMAS:
                yield
        finally:
            plates.minibatch.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            options = {key: x for key, x in kwargs.items() if key not in _PLACEMENT}
            if (result := _DRAWS[func](self, *args, **options)) is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Return the next standard normal numbers."""
        self.used.normals += math.prod(shape)
        return self._taken(0, self.used.normals, shape, self._rng.standard_normal)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Return the next uniform numbers."""
        self.used.uniforms += math.prod(shape)
        return self._taken(1, self.used.uniforms, shape, self._rng.random)

    def _taken(self, place: int, end: int, shape: Sequence[int], draw: Callable) -> Tensor:
        if self._inputs and end <= len(self._inputs[place]):
            return self._inputs[place][end - math.prod(shape) : end].reshape(tuple(shape)).clone()
        return torch.from_numpy(draw(tuple(shape)))

    def _minibatch(self, axis: plates.Axis) -> Tensor:
        size, count = sizes = axis.size, axis.subsample_size or axis.size
        if self.used.plates.setdefault(axis.name, sizes) != sizes:
            raise GPNutsError(
                f"Plate {axis.name!r} has two different sizes or subsample sizes. Plates of one "
                "name share their minibatch, so make them equal or rename one."
            )
        if axis.name not in self._rows:
            self._rows[axis.name] = torch.from_numpy(self._rng.choice(size, count, replace=False))
        return self._rows[axis.name]


def _shape(*sizes: Any, size: Any = None) -> Sequence[int]:
    return size if size is not None else sizes if isinstance(sizes[0], int) else sizes[0]


def _normal(noise: Noise, mean: Any, std: Any = 1.0, size: Any = None) -> Tensor:
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    return mean + std * noise.normal(np.broadcast_shapes(*shapes) if size is None else size)


def _uniform(noise: Noise, x: Tensor, low: float = 0.0, to: float = 1.0, **given: float) -> Tensor:
    low = given.get("from", low)
    return x.copy_(low + (to - low) * noise.uniform(x.shape))


def _cauchy(noise: Noise, x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return x.copy_(median + sigma * (math.pi * (noise.uniform(x.shape) - 0.5)).tan())


def _bernoulli(noise: Noise, chance: Tensor, p: Any = None) -> Tensor:
    return (noise.uniform(chance.shape) < (chance if p is None else p)).double()


def _categories(noise: Noise, weights: Tensor, num_samples: int, replacement: bool = False) -> Any:
    if num_samples > 1 and not replacement:
        return NotImplemented
    totals = weights.cumsum(-1).unsqueeze(-2)
    levels = noise.uniform((*weights.shape[:-1], num_samples, 1)) * totals[..., -1:]
    return (totals < levels).sum(-1)


def _dirichlet(distribution: Dirichlet, sample_shape: Sequence[int] = ()) -> Tensor:
    concentration = distribution.concentration
    gammas = STANDARD_GAMMA(concentration.expand(*sample_shape, *concentration.shape))
    return (gammas / gammas.sum(-1, keepdim=True)).clamp(1e-300, 1 - 2**-53)


DIRICHLET_BY_GAMMAS = Override(Dirichlet, "rsample", _dirichlet)
_PLACEMENT = ("dtype", "device", "layout", "generator")  # All is float64, and on the CPU.
_DRAWS: dict[Callable, Callable[..., Any]] = {
    torch.randn: lambda noise, *sizes, **size: noise.normal(_shape(*sizes, **size)),
    torch.rand: lambda noise, *sizes, **size: noise.uniform(_shape(*sizes, **size)),
    torch.randn_like: lambda noise, x: noise.normal(x.shape),
    torch.rand_like: lambda noise, x: noise.uniform(x.shape),
    torch.normal: _normal,
    torch.bernoulli: _bernoulli,
    torch.multinomial: _categories,
    STANDARD_GAMMA: lambda noise, x: gamma_quantile(x.double(), noise.uniform(x.shape)),
    Tensor.normal_: lambda noise, x, mean=0.0, std=1.0: x.copy_(_normal(noise, mean, std, x.shape)),
    Tensor.exponential_: lambda noise, x, lambd=1.0: x.copy_(-noise.uniform(x.shape).log() / lambd),
    Tensor.uniform_: _uniform,
    Tensor.cauchy_: _cauchy,
}
