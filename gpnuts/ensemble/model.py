"""What a fitted model is to BoTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Size, Tensor
from torch.nn import Module

from gpnuts.ensemble.conditioning import Conditioning
from gpnuts.ensemble.looped import stack_each_member
from gpnuts.ensemble.normals import dense_moments, flat_normal
from gpnuts.ensemble.payload import EXTRA_KEYS, extra_state
from gpnuts.ensemble.predicting import Unsupported
from gpnuts.ensemble.single import member_model
from gpnuts.ensemble.stacking import layout_of, original_of, original_values
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import clear_cache, private_copy


class Ensemble(Conditioning):
    """Comes before the user's class in the bases of a fitted model.

    Attributes:
        hyperposterior: What the fit found.
    """

    _is_ensemble = True
    _is_fully_bayesian = True
    _supports_batched_models = False

    hyperposterior: Any
    train_inputs: Any
    train_targets: Any
    _data: Any
    _given_noise: Tensor | None
    _loops_forward: bool
    _original_train_inputs: Any

    @property
    def num_mcmc_samples(self) -> int:
        """The number of members."""
        return layout_of(self).size

    @property
    def batch_shape(self) -> Size:
        """The batch shape of the posterior at `q x d` points. The members come last."""
        batch = list(self._input_batch_shape)
        batch.append(batch.pop(layout_of(self).of_data.dim(0)))
        return Size(batch)

    @property
    def num_outputs(self) -> int:
        """The number of outputs."""
        if self._is_botorch:
            return super().num_outputs
        return getattr(self.likelihood, "num_tasks", 1) if layout_of(self).event_rank == 2 else 1

    def forward(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        """Return every member's prior. The batch of the inputs broadcasts against the members."""
        layout = layout_of(self)
        if not self._loops_forward:
            return super().forward(*(layout.expand(x, 2) for x in inputs), **kwargs)

        def moments(member: Any, *x: Tensor) -> list[Tensor]:
            return dense_moments(member.train(self.training).forward(*x, **kwargs))

        members = [member_model(self, s) for s in range(layout.size)]
        mean, covariance = stack_each_member(members, moments, inputs, [1, 2], layout)
        return flat_normal(mean, covariance, inputs[0].shape[-2], layout)

    def transform_inputs(self, X: Tensor, input_transform: Module | None = None) -> Tensor:
        """Apply the input transform. Sampled transforms take and return a member dimension."""
        if not self._is_botorch:
            return X
        transform = super().transform_inputs
        if self.training and input_transform is None:
            return self._transform_rows(transform, X)
        return transform(X, input_transform)

    def train(self, mode: bool = True, reset: bool = False) -> Self:
        """Switch modes and keep the members, whatever `reset` says.

        The modules' own `train` and `eval` may compute with the parameters, so they do not run.
        """
        for module in self.modules():
            if mode or module.training:
                clear_cache(module)
                module.training = mode
        if mode:
            self._revert_to_original_inputs()
        else:
            self._set_transformed_inputs()
        return self

    def eval(self) -> Self:
        """Switch to eval mode."""
        return self.train(False)

    def custom_fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse `fit_gpytorch_mll`, which would collapse all members onto one optimum."""
        raise GPNutsError(
            "This model is a fully Bayesian ensemble. Call gpnuts.unfit(model) before a MAP fit, "
            "or gpnuts.fit_fully_bayesian(model) to sample again."
        )

    def subset_output(self, idcs: list[int]) -> Self:
        """Return a copy if `idcs` names all outputs. A true subset is not supported."""
        if list(idcs) != list(range(self.num_outputs)):
            raise Unsupported(
                "An ensemble cannot drop outputs. Use posterior(X, output_indices=...), or fit a "
                "ModelListGP with one model for each output."
            )
        return private_copy(self)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Take the members of a saved ensemble, as `gpnuts.load_state_dict` does."""
        from gpnuts.ensemble.state import load_state_dict  # it builds ensembles

        load_state_dict(self, state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return private_copy(self, memo=memo)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in extra_state(self).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # Reached when a module that holds this model, such as an acquisition function, loads.
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        self.load_state_dict(own)
        rest = {prefix + key: value for key, value in own.items() if key not in EXTRA_KEYS}
        super()._load_from_state_dict(rest, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        tensors = (*self._data, *self.parameters(), *self.buffers())
        if all(fn(tensor) is tensor for tensor in tensors):
            return self  # analytic acquisition functions call `to` at every step
        was_training = self.training
        for module in self.train().modules():
            original = original_of(module)
            for tensor in original.tensors.values() if original else ():
                tensor.data = fn(tensor.data)
        if self._given_noise is not None:
            self._given_noise = fn(self._given_noise)
        return super()._apply(fn, *args, **kwargs).train(was_training)

    @property
    def _supports_cache_root(self) -> bool:
        return layout_of(self).event_rank == 1 and getattr(super(), "_supports_cache_root", True)

    @property
    def _aug_batch_shape(self) -> Size:
        layout = layout_of(self)
        if self.train_targets is None:
            return Size((layout.size, *layout.batch))
        return self.train_targets.shape[: -layout.event_rank]

    @property
    def _input_batch_shape(self) -> Size:
        batch = self._aug_batch_shape
        return batch[:-1] if layout_of(self).outputs_in_batch else batch

    @property
    def _raw_inputs(self) -> tuple[Tensor, ...]:
        inputs = tuple(self.train_inputs or ())
        return (
            (self._original_train_inputs, *inputs[1:]) if self._has_transformed_inputs else inputs
        )

    def _set_transformed_inputs(self) -> None:
        if self._has_transformed_inputs or not self._is_botorch or self.train_inputs is None:
            return
        if hasattr(self, "input_transform"):
            raw, *others = self.train_inputs
            with torch.set_grad_enabled(torch.is_grad_enabled() and raw.requires_grad):
                transformed = self._transform_rows(self.input_transform.preprocess_transform, raw)
            self.train_inputs = (transformed, *others)
            self._original_train_inputs, self._has_transformed_inputs = raw, True

    def _revert_to_original_inputs(self) -> None:
        if self._has_transformed_inputs:
            self.train_inputs = self._raw_inputs
            self._original_train_inputs, self._has_transformed_inputs = None, False

    def _transform_rows(self, transform: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """Transform training rows, whose dimension for outputs the transform does not expect."""
        layout = layout_of(self)
        is_sampled = hasattr(self, "input_transform") and original_values(self.input_transform)
        if not (layout.outputs_in_batch and is_sampled):
            return transform(rows)
        return transform(layout.expand(rows, 2).movedim(-3, 0)).movedim(0, -3)
