"""What a fit needs of the density of a model's data, whichever kind of GP it is."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from botorch.models.transforms.input import AffineInputTransform
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor, nn
from torch.distributions import Distribution

from gpnuts.errors import GPNutsError
from gpnuts.modules.dense import make_kernels_dense
from gpnuts.modules.inspection import learned_buffers, skip_task_checks, train_as_in_a_fit
from gpnuts.runtime.randomness import OwnGenerator
from gpnuts.world import without_validation


class DataTerm(ABC):
    """The distribution of a GP's data, at whichever parameters the GP holds.

    Args:
        model: A private copy, which this takes over. It is run, and what it returns is checked.

    Attributes:
        batch_shape: That of the distribution.
        observations: The targets as vectors, `[..., n * tasks]`, with 0 for a missing one.
        is_observed: Which of them are not missing.
        function_values: Rough values of the function at the rows, which give it its units.
        least_deviation: Its spread is taken to be no less than this, whatever those values are.
        num_scores: The coordinates that the sampler needs for the latent function.
        inputs: What each kernel and mean was called on, `[..., n, d]`.
        buffers: By path, those that the model has learned or drawn, which its members need too.
    """

    batch_shape = torch.Size()
    observations: Tensor
    is_observed: Tensor
    function_values: Tensor
    least_deviation = 0.0
    num_scores = 0

    def __init__(self, model: Any) -> None:
        self.model = train_as_in_a_fit(model)
        make_kernels_dense(model)
        for module in model.modules():
            if isinstance(module, AffineInputTransform) and not model.train_inputs[0].shape[-2]:
                module.learn_coefficients = False
        fixed = dict(model.named_buffers()).keys() - learned_buffers(model)
        # RFFKernel draws its features on the first call.
        with torch.no_grad(), OwnGenerator(0), without_validation:
            with _inputs_noted(model) as self.inputs:
                first = self._checked()
            skip_task_checks(model)
            pairs = zip(first, self._checked(), strict=True)
        if not all(torch.allclose(*pair, rtol=1e-12, atol=0, equal_nan=True) for pair in pairs):
            raise GPNutsError(
                f"{type(model).__name__} has a random operation: two evaluations with the same "
                "parameters differ. Draw the random numbers once and keep them in a buffer, or use "
                "torch.nn.Dropout, which is switched off during the fit."
            )
        self.buffers = {path: x.clone() for path, x in model.named_buffers() if path not in fixed}

    @abstractmethod
    def distribution(self, *scores: Tensor) -> Distribution:
        """Return the distribution of `observations`. It takes the scores, if there are any."""

    @abstractmethod
    def moments(self) -> list[Tensor]:
        """Return tensors that depend on all that the distribution does."""

    @abstractmethod
    def _checked(self) -> list[Tensor]:
        """Return the `moments`, or raise an error that says what is wrong with the model."""


@contextlib.contextmanager
def _inputs_noted(model: nn.Module) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the first argument of each kernel and mean. GPyTorch runs no forward hooks."""
    seen: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, forward: Callable, *inputs: Any, **options: Any) -> Any:
        if inputs and isinstance(inputs[0], Tensor):
            seen.setdefault(module, inputs[0].detach())
        return forward(*inputs, **options)

    forwards = {x: x.forward for x in model.modules() if isinstance(x, Kernel | Mean)}
    for module, forward in forwards.items():
        module.forward = partial(note, module, forward)
    yield seen
    for module, forward in forwards.items():
        module.forward = forward
