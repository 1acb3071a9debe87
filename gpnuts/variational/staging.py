"""Compiles a torch function that draws random numbers, as a function of those numbers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler import Compiled, compile_function
from gpnuts.modules.numerics import exact_numerics
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.variational.guide import MAX_FAILURES
from gpnuts.variational.noise import Needs, Noise
from gpnuts.world import without_validation


class Chance:
    """The source of all random numbers of one fit.

    Args:
        rng: Its generator.
        subsamples: Whether plates take minibatches.
    """

    def __init__(self, rng: np.random.Generator, subsamples: bool) -> None:
        self.rng, self._subsamples = rng, subsamples
        self._spare = rng.spawn(1)[0]  # So that checks leave the steps' own numbers as they are.
        self._generator = OwnGenerator(int(self._spare.integers(2**62)))

    @contextlib.contextmanager
    def running(self, needs: Needs | None = None, inputs: Sequence[Tensor] = ()) -> Iterator[Noise]:
        """Run a model in float64, on the given noise or else on fresh noise."""
        noise = Noise(self._spare, needs, inputs)
        with exact_numerics(), without_validation, self._generator, noise.applied(self._subsamples):
            yield noise

    def compile(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        backend: str,
        on_fallback: Callable[[str], None],
    ) -> tuple[Compiled, Needs]:
        """Return `function` with its noise as further inputs, differentiated by all of `inputs`."""
        before = self._generator.draws
        with self.running() as noise, contextlib.suppress(torch.linalg.LinAlgError):
            function(*inputs)
        needs = noise.used
        if self._generator.draws > before and backend == "auto":
            backend = "eager"  # A recording would freeze such a draw.
            on_fallback(
                "The guide draws in a way that gpnuts cannot compile, as Poisson, Binomial and "
                "VonMises do. Using the slower eager backend."
            )

        def staged(*all_inputs: Tensor) -> Sequence[Tensor]:
            with self.running(needs, all_inputs[len(inputs) :]):
                return function(*all_inputs[: len(inputs)])

        for _ in range(MAX_FAILURES):
            examples = [*inputs, *needs.examples(self._spare)]
            with contextlib.suppress(torch.linalg.LinAlgError):
                if backend == "eager" or staged(*examples)[0].isfinite():
                    break
        places = range(len(inputs))
        return compile_function(staged, examples, places, backend, on_fallback=on_fallback), needs
