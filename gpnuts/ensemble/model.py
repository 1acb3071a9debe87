"""What a fitted model is to BoTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from botorch import settings as botorch_settings
from botorch.models.model import Model
from botorch.models.utils.assorted import fantasize as fantasize_flag
from botorch.posteriors import Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Size, Tensor
from torch.nn import Module, Parameter

from gpnuts.ensemble import membership, overridden
from gpnuts.ensemble.conditioning import inputs_inward, outcomes_inward
from gpnuts.ensemble.fitted import Fitted
from gpnuts.ensemble.looped import loop_parts
from gpnuts.ensemble.normals import flat_normal
from gpnuts.ensemble.observed import keep_observations
from gpnuts.ensemble.outputs import Unsupported, mixture_posterior
from gpnuts.ensemble.ownership import take_ownership
from gpnuts.ensemble.payload import EXTRA_KEYS, Saved, extra_state
from gpnuts.ensemble.single import model_members
from gpnuts.ensemble.stacking import (
    StackedParameter,
    layout_of,
    original_of,
    original_values,
    record_of,
)
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import clear_cache, private_copy
from gpnuts.modules.handover import Adjustments
from gpnuts.modules.inspection import fixed_noise_of
from gpnuts.modules.shapes import concatenate, expand_batch
from gpnuts.predict.mapping import Recordings
from gpnuts.predict.predictor import prior


class Ensemble(Fitted):
    """Comes before the user's class in the bases of a model whose modules hold the members.

    Attributes:
        hyperposterior: What the fit found.
    """

    _is_ensemble = True
    _is_fully_bayesian = True
    _supports_batched_models = False

    get_fantasy_model: Any
    input_transform: Any
    outcome_transform: Any
    _added_rows: Any
    _data: Any
    _num_fitted_rows: Any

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

    def posterior(  # type: ignore[override]  # BoTorch's other models have this signature
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
        **kwargs: Any,
    ) -> Posterior:
        """Return the mixture of the members' posteriors.

        Args:
            X: `... x q x d` points, or `q` points in one dimension. A tuple of such tensors if the
                model's `forward` takes several.
            output_indices: The outputs to return. All of them by default.
            observation_noise: Whether to add the model's noise, or `... x q x m` variances to add,
                on the scale of the transformed outcomes.
            posterior_transform: A BoTorch `PosteriorTransform`.
            kwargs: Passed on to the model's own `posterior`.

        Returns:
            A `GaussianMixturePosterior` whose `mean` is `... x member x q x m`, or a
            `TransformedMixturePosterior` under a nonlinear outcome transform.
        """
        if isinstance(X, list | tuple) and all(isinstance(x, Tensor | np.ndarray) for x in X):
            inputs = [self._for_all_members(x, place) for place, x in enumerate(X)]
        else:
            inputs = [self._for_all_members(X)]
        if isinstance(observation_noise, Tensor):
            observation_noise = self._noise_for_members(observation_noise, inputs[0].shape[-2])
        return mixture_posterior(
            self, inputs, output_indices, observation_noise, posterior_transform, kwargs
        )

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Return a copy that also holds new rows. The members are kept, and not reweighted.

        Args:
            X: `q x d`, or `... x q x d` as passed to `posterior`, or `... x member x q x d`.
            Y: `q x m`, or `... x member x q x m` as sampled from `posterior`.
            noise: Variances that broadcast against `Y`, on the scale of the transformed outcomes.
            kwargs: Passed on to `get_fantasy_model`.
        """
        self.eval()
        layout = layout_of(self)
        X, Y = inputs_inward(X, Y, layout), outcomes_inward(Y, layout)
        if self._is_botorch and hasattr(self, "outcome_transform"):
            Y, _ = self.outcome_transform(Y, X=X)
        if layout.outputs_in_batch:
            X = expand_batch(X.unsqueeze(-3), layout.batch[-1:], 2)
        if noise is not None:
            kwargs["noise"] = layout.as_targets(outcomes_inward(noise, layout))
        return self.get_fantasy_model(X, layout.as_targets(Y), **kwargs)

    def fantasize(
        self, X: Tensor, sampler: Any, observation_noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Condition each member on its own samples at `X`.

        Args:
            X: `... x q x d`.
            sampler: Draws the fantasies.
            observation_noise: `... x q x m` variances. By default the inferred noise, or the mean
                of the fixed noise.
            kwargs: `propagate_grads`, and keywords of `condition_on_observations`.

        Returns:
            An ensemble of batch shape `fantasies x ... x member`.
        """
        layout, inputs = layout_of(self), self._for_all_members(X)
        noise = observation_noise
        if noise is not None:
            noise = self._noise_for_members(noise, X.shape[-2])
        elif fixed_noise_of(self.likelihood) is not None:
            noise = self.likelihood.noise.mean(dim=-1, keepdim=True)
            noise = layout.as_outcomes(layout.expand(noise, 1))
        propagate = botorch_settings.propagate_grads(kwargs.pop("propagate_grads", False))
        with fantasize_flag():
            if X.shape[-2] == 0:
                shape = layout.outward(inputs).shape[:-1]
                Y = X.new_empty(*sampler.sample_shape, *shape, self.num_outputs)
            else:
                with propagate:
                    noisy = True if noise is None else noise
                    Y = sampler(mixture_posterior(self, [inputs], None, noisy, None, {}))
            noise = None if noise is None else layout.outward(noise)
            return self.condition_on_observations(X, Y, noise=noise, **kwargs)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.training and overridden.any_of(record_of(self).cls, "__call__"):
            return overridden.call(self, inputs, kwargs)
        return super().__call__(*inputs, **kwargs)

    def forward(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        """Return every member's prior. The batch of the inputs broadcasts against the members."""
        mean, covariance = prior(model_members(self, self.training), inputs, kwargs)
        dtype = next((x.dtype for x in inputs if x.is_floating_point()), mean.dtype)
        rows, event_rank = inputs[0].shape[-2], layout_of(self).event_rank
        return flat_normal(mean.to(dtype), covariance.to(dtype), rows, event_rank)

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
            if mode and (original := original_of(module)) is not None:
                original.recordings = Recordings()
        if mode:
            self._revert_to_original_inputs()
        else:
            self._set_transformed_inputs()
        return self

    def eval(self) -> Self:
        """Switch to eval mode."""
        return self.train(False)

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
        self._load_own(state_dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return private_copy(self, memo=memo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickle forgets the parameters' class. One of format 1 may also have batched its parts.
        super().__setstate__({name: x for name, x in state.items() if name != "_loops_forward"})
        for module in self.modules():
            for name in original.tensors if (original := original_of(module)) else ():
                if isinstance(stacked := getattr(module, name), Parameter):
                    stacked.__class__ = StackedParameter
        loop_parts(self)
        take_ownership(self)
        keep_observations(self)

    @classmethod
    def _install(
        cls,
        model: Any,
        positions: Tensor,
        hyperposterior: Hyperposterior,
        buffers: Mapping[str, Tensor],
        adjustments: Adjustments,
        data: Any,
    ) -> None:
        membership.install(model, cls, positions, hyperposterior, buffers, adjustments, data)

    @classmethod
    def _restore(cls, model: Any, saved: Saved) -> None:
        membership.restore(model, cls, saved)

    @staticmethod
    def _reset(model: Any) -> None:
        membership.reset(model)

    def _select(self, positions: Tensor) -> None:
        membership.select(self, self._kind, positions)

    def _member(self, member: int) -> Any:
        return membership.member_model(self, member)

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
    def _is_botorch(self) -> bool:
        # A plain model may have attributes named like BoTorch's transforms, and apply them itself.
        return issubclass(record_of(self).cls, Model)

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

    def _for_all_members(self, X: Any, place: int = 0) -> Tensor:
        like = self._raw_inputs[place] if self.train_inputs is not None else None
        if not isinstance(X, Tensor):
            X = torch.tensor(np.asarray(X)) if like is None else like.new_tensor(np.asarray(X))
        if X.dim() == 1:
            X = X.unsqueeze(0 if like is not None and like.shape[-1] > 1 else -1)
        return expand_batch(layout_of(self).insert(X), self._input_batch_shape, 2)

    def _noise_for_members(self, noise: Tensor, rows: int) -> Tensor:
        noise = noise.reshape(-1, 1) if noise.dim() < 2 else noise
        return layout_of(self).insert(noise.expand(*noise.shape[:-2], rows, -1))

    def _set_transformed_inputs(self) -> None:
        """Transform the rows of the fit as training rows, and added ones as test points."""
        if self._has_transformed_inputs or not self._is_botorch or self.train_inputs is None:
            return
        if hasattr(self, "input_transform"):
            raw, *others = self.train_inputs
            fitted, *added = raw.split(
                [self._num_fitted_rows, *(n for n, _ in self._added_rows)], -2
            )
            with torch.set_grad_enabled(torch.is_grad_enabled() and raw.requires_grad):
                rows = self._transform_rows(self.input_transform.preprocess_transform, fitted)
                for new, (_, is_fantasy) in zip(added, self._added_rows, strict=True):
                    rows = concatenate(rows, self._transform_added(new, is_fantasy), -2)
            self.train_inputs = (rows, *others)
            self._original_train_inputs, self._has_transformed_inputs = raw, True

    def _transform_added(self, rows: Tensor, is_fantasy: bool) -> Tensor:
        transform = self.input_transform
        if transform.is_one_to_many and not is_fantasy:  # Each row has only one outcome.
            return self._transform_rows(transform.preprocess_transform, rows)
        with fantasize_flag(is_fantasy):
            return self._transform_rows(transform, rows)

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
