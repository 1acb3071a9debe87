"""Keeps an ensemble's predictor for as long as its data and its parameters stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch import settings
from torch import Tensor
from torch.nn import Module, Parameter

from gpnuts.modules.copying import as_double, in_double, private_copy
from gpnuts.modules.inspection import fixed_noise_of
from gpnuts.predict.predictor import Predictor

Inputs = Tensor | Sequence[Tensor]


class Caching(Module):
    """A base of each ensemble.

    Attributes:
        prediction_strategy: The `Predictor` and the numbers that it was built from.
    """

    hyperposterior: Any
    likelihood: Any
    prediction_strategy: tuple[Predictor, Tensor] | None
    train_inputs: Any
    train_targets: Any
    _raw_inputs: Any
    _revert_to_original_inputs: Any
    _given_noise: Tensor | None  # for each row, NaN where the likelihood supplies it
    # For each conditioning: the number of its rows, and whether they are fantasies.
    _added_rows: tuple[tuple[int, bool], ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"prediction_strategy": None}

    @property
    def _num_rows(self) -> int:
        return 0 if self.train_inputs is None else self.train_inputs[0].shape[-2]

    @property
    def _num_fitted_rows(self) -> int:
        return self._num_rows - sum(count for count, _ in self._added_rows)

    @property
    def _data(self) -> list[Tensor]:
        fixed = fixed_noise_of(self.likelihood)
        held = [*self._raw_inputs, self.train_targets, fixed and fixed.noise, self._given_noise]
        return [tensor for tensor in held if isinstance(tensor, Tensor)]

    def _predictor(self, kwargs: dict[str, Any]) -> Predictor:
        data = self._data
        if settings.detach_test_caches.off() and any(tensor.requires_grad for tensor in data):
            return self._private(as_double)._build_predictor(kwargs)
        if kwargs:
            return self._private(in_double)._build_predictor(kwargs)
        # Setters write through `.data`, which no version counter sees, so compare the values.
        with torch.no_grad():
            numbers = torch.cat([t.reshape(-1).double() for t in (*data, *self.parameters())])
            numbers = numbers.view(torch.int64)  # as bits, among which NaN equals itself
        cached = self.prediction_strategy
        if cached is None or not torch.equal(cached[1], numbers):
            self.prediction_strategy = None  # free the old factors first
            with torch.inference_mode(False):  # a later call may need gradients
                predictor = self._private(in_double)._build_predictor({})
            cached = self.prediction_strategy = (predictor, numbers)
        return cached[0]

    def _private(self, convert: Any) -> Any:
        """Return a copy in float64 and in eval mode, which has transformed its rows itself."""
        model: Any = private_copy(
            self, lambda x: convert(x.detach() if isinstance(x, Parameter) else x)
        )
        model._revert_to_original_inputs()
        return model.eval()


def as_matrices(inputs: Inputs) -> list[Tensor]:
    """Return the inputs of a model's `forward`, each with a dimension for the columns."""
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    return [x.unsqueeze(-1) if x.dim() == 1 else x for x in tensors]
