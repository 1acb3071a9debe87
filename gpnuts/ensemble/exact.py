"""An `ExactGP` whose targets have a member dimension: its data and its conditioning."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from botorch.models.utils.assorted import fantasize
from gpytorch import settings
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpnuts.ensemble.caching import Caching, Inputs, as_matrices
from gpnuts.ensemble.normals import flat_normal
from gpnuts.ensemble.single import features_of, model_members
from gpnuts.ensemble.stacking import layout_of
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import private_copy, restored_on_failure
from gpnuts.modules.dense import dense_moments, with_given_noise
from gpnuts.modules.inspection import check_tasks, fixed_noise_of, noise_inputs
from gpnuts.modules.shapes import concatenate, expand_batch
from gpnuts.predict.predictor import Predictor
from gpnuts.predict.projected import low_rank_predictor


class StackedExactGP(Caching, ExactGP):
    """Comes after the user's class in an ensemble's bases, so that their overrides still run.

    Training inputs keep their shape, and targets and fixed noise are views with a member dimension.
    New inputs are always untransformed, whichever mode the model is in.
    """

    def __call__(self, *args: Tensor, **kwargs: Any) -> Any:
        if self.training:
            return super().__call__(*args, **kwargs)
        inputs = as_matrices(args)
        if settings.prior_mode.on():
            return self.forward(*inputs, **kwargs)
        check_tasks(self, inputs[0])
        moments = self._predictor(kwargs)(inputs)
        return flat_normal(*moments, inputs[0].shape[-2], layout_of(self).event_rank)

    def set_train_data(
        self, inputs: Inputs | None = None, targets: Tensor | None = None, strict: bool = True
    ) -> None:
        """Replace the data and keep the members, which marks the hyperposterior as stale."""
        with restored_on_failure([self]):
            self._revert_to_original_inputs()
            self._added_rows = ()
            super().set_train_data(inputs, self._for_members(targets), strict)
            self.train(self.training)
        self._given_noise = None
        self.hyperposterior = replace(self.hyperposterior, stale=True)

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **kwargs: Any) -> Any:
        """Return a copy that also holds new rows, given in the layout of the training data."""
        layout = layout_of(self)
        inputs, noise = as_matrices(inputs), kwargs.get("noise")
        model = private_copy(self, torch.clone)
        model._revert_to_original_inputs()
        targets = self._for_members(targets)
        if model.train_inputs is not None:
            pairs = zip(model.train_inputs, inputs, strict=True)
            inputs = [concatenate(old, new, -2) for old, new in pairs]
            targets = concatenate(model.train_targets, targets, -layout.event_rank)
        # Each fantasy's inputs may lack batch dimensions, but its targets have them all.
        model.train_inputs = tuple(inputs)
        model.train_targets = expand_batch(targets, inputs[0].shape[:-2], layout.event_rank)
        count = inputs[0].shape[-2] - self._num_rows
        model._added_rows = (*self._added_rows, (count, fantasize.on()))
        model._append_noise(noise, count)
        model._check_row_counts()
        model.hyperposterior = replace(self.hyperposterior, stale=True)
        return model.eval()

    def _append_noise(self, noise: Tensor | None, count: int) -> None:
        fixed = fixed_noise_of(self.likelihood)
        noises = self.likelihood.modules()
        if noise is None and any(isinstance(module, FixedGaussianNoise) for module in noises):
            raise GPNutsError(
                "This model has fixed observation noise, so conditioning needs the noise of the "
                "new rows too. Pass noise=..., shaped like Y."
            )
        if noise is None and self._given_noise is None:
            return
        unknown = self.train_targets.new_full((self._num_rows,), torch.nan)
        new = unknown[:count] if noise is None else expand_batch(noise, [count], 0)
        if fixed is not None:
            floor = settings.min_fixed_noise.value(new.dtype)
            fixed.noise = concatenate(fixed.noise, new.clamp_min(floor), -1)
        elif layout_of(self).event_rank == 2:
            raise GPNutsError("A multitask likelihood takes no noise for new rows. Leave it out.")
        else:
            old = unknown[count:] if self._given_noise is None else self._given_noise
            self._given_noise = concatenate(old, new, -1)

    def _for_members(self, targets: Any) -> Any:
        if targets is None:
            return None
        layout = layout_of(self)
        try:
            return layout.expand(targets, layout.event_rank)
        except RuntimeError:
            raise GPNutsError(
                f"Targets of shape {tuple(targets.shape)} do not fit this model. Give them the "
                f"layout of the unfitted model's train_targets: batch shape {layout.batch}, then "
                f"{'n' if layout.event_rank == 1 else 'n x tasks'}."
            ) from None

    def _build_predictor(self, kwargs: dict[str, Any]) -> Predictor:
        self._check_row_counts()
        members = model_members(self, training=False)
        if self.train_targets is None or not self._num_rows:
            return Predictor(members, [], torch.empty(0), self._with_noise, kwargs)
        targets = self.train_targets.flatten(-layout_of(self).event_rank)
        if not kwargs and (count := features_of(self)) is not None:
            return low_rank_predictor(members, self.train_inputs, targets, self._noise, count)
        return Predictor(members, self.train_inputs, targets, self._with_noise, kwargs)

    def _with_noise(self, mean: Tensor, latent: Tensor) -> Tensor:
        """Add the noise of the data to a private copy's prior covariance."""
        noisy = latent
        for own, marginal in self._marginals(mean, lambda own: latent[..., own, own]):
            block = dense_moments(marginal)[1]
            if block.shape[-1] == latent.shape[-1]:
                noisy = block
            else:
                noisy = expand_batch(noisy, block.shape[:-2], 2).clone()
                noisy[..., own, own] = block
        given = self._given_noise
        return noisy if given is None else with_given_noise(latent, noisy, given)

    def _noise(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the noise variances of a private copy's data, where they are independent."""
        parts = [
            marginal.lazy_covariance_matrix.diagonal() - variance[..., own]
            for own, marginal in self._marginals(
                mean, lambda own: DiagLinearOperator(variance[..., own])
            )
        ]
        noise, given = reduce(partial(concatenate, dim=-1), parts), self._given_noise
        return noise if given is None else noise.where(given.isnan(), given)

    def _marginals(
        self, mean: Tensor, block: Callable[[slice], Any]
    ) -> Iterator[tuple[slice, Any]]:
        """Apply the likelihood to blocks of the prior, and yield each with its place.

        The rows of the fit get the noise that the fit gave them, which takes train mode. Rows that
        conditioning has added get that of test points.
        """
        event_rank, rows = layout_of(self).event_rank, self._num_rows
        fitted = rows if fixed_noise_of(self.likelihood) else self._num_fitted_rows
        tasks = mean.shape[-1] // rows
        inputs = [
            expand_batch(x, mean.shape[:-1], 2) for x in noise_inputs(self, self.train_inputs)
        ]
        for start, stop in (0, fitted), (fitted, rows):
            if start < stop:
                own = slice(tasks * start, tasks * stop)
                prior = flat_normal(mean[..., own], block(own), stop - start, event_rank)
                for module in self.likelihood.modules():
                    module.training = stop == fitted
                yield own, self.likelihood(prior, *(x[..., start:stop, :] for x in inputs))

    def _check_row_counts(self) -> None:
        if self.train_inputs is None or self.train_targets is None:
            return
        targets = self.train_targets.shape[-layout_of(self).event_rank]
        counts = {"inputs": self._num_rows, "targets": targets}
        if (fixed := fixed_noise_of(self.likelihood)) is not None:
            counts["fixed noise values"] = fixed.noise.shape[-1]
        if len(set(counts.values())) > 1:
            raise GPNutsError(
                "The data have unequal numbers of rows: "
                f"{', '.join(f'{count} {name}' for name, count in counts.items())}. After "
                "set_train_data, set fixed noise with `model.likelihood.noise = ...`."
            )
