"""An `ExactGP` whose targets have a member dimension: its data, its cache and its conditioning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from botorch.models.utils.assorted import fantasize
from gpytorch import settings
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from torch import Tensor
from torch.nn import Parameter

from gpnuts.ensemble.normals import flat_normal
from gpnuts.ensemble.single import model_members
from gpnuts.ensemble.stacking import layout_of
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import as_double, in_double, private_copy, restored_on_failure
from gpnuts.modules.dense import dense_moments, with_given_noise
from gpnuts.modules.inspection import check_tasks, fixed_noise_of, noise_inputs
from gpnuts.modules.shapes import concatenate, expand_batch
from gpnuts.predict.predictor import Predictor

Inputs = Tensor | Sequence[Tensor]


class StackedExactGP(ExactGP):
    """Comes after the user's class in an ensemble's bases, so that their overrides still run.

    Training inputs keep their shape, and targets and fixed noise are views with a member dimension.
    New inputs are always untransformed, whichever mode the model is in.

    Attributes:
        prediction_strategy: The `Predictor` and the numbers that it was built from.
    """

    hyperposterior: Any
    prediction_strategy: tuple[Predictor, Tensor] | None
    _given_noise: Tensor | None  # for each row, NaN where the likelihood supplies it
    # For each conditioning: the number of its rows, and whether they are fantasies.
    _added_rows: tuple[tuple[int, bool], ...] = ()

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

    def _predictor(self, kwargs: dict[str, Any]) -> Predictor:
        data = self._data
        if settings.detach_test_caches.off() and any(tensor.requires_grad for tensor in data):
            return self._build_predictor(as_double, kwargs)
        if kwargs:
            return self._build_predictor(in_double, kwargs)
        # Setters write through `.data`, which no version counter sees, so compare the values.
        with torch.no_grad():
            numbers = torch.cat([t.reshape(-1).double() for t in (*data, *self.parameters())])
            numbers = numbers.view(torch.int64)  # as bits, among which NaN equals itself
        cached = self.prediction_strategy
        if cached is None or not torch.equal(cached[1], numbers):
            self.prediction_strategy = None  # free the old factors first
            with torch.inference_mode(False):  # a later call may need gradients
                cached = self.prediction_strategy = (self._build_predictor(in_double, {}), numbers)
        return cached[0]

    def _build_predictor(self, convert: Any, kwargs: dict[str, Any]) -> Predictor:
        self._check_row_counts()
        model = private_copy(self, lambda x: convert(x.detach() if isinstance(x, Parameter) else x))
        model._revert_to_original_inputs()
        members = model_members(model.eval(), training=False)
        if model.train_targets is None or not model._num_rows:
            return Predictor(members, [], torch.empty(0), model._with_noise, kwargs)
        targets = model.train_targets.flatten(-layout_of(self).event_rank)
        return Predictor(members, model.train_inputs, targets, model._with_noise, kwargs)

    def _with_noise(self, mean: Tensor, latent: Tensor) -> Tensor:
        """Add the noise of the data to a private copy's prior covariance.

        The rows of the fit get the noise that the fit gave them, which takes train mode. Rows that
        conditioning has added get that of test points.
        """
        event_rank, rows = layout_of(self).event_rank, self._num_rows
        fitted = rows if fixed_noise_of(self.likelihood) else self._num_fitted_rows
        tasks, noisy = mean.shape[-1] // rows, latent
        inputs = [
            expand_batch(x, mean.shape[:-1], 2) for x in noise_inputs(self, self.train_inputs)
        ]
        for start, stop in (0, fitted), (fitted, rows):
            if start < stop:
                own = slice(tasks * start, tasks * stop)
                prior = flat_normal(mean[..., own], latent[..., own, own], stop - start, event_rank)
                for module in self.likelihood.modules():
                    module.training = stop == fitted
                marginal = self.likelihood(prior, *(x[..., start:stop, :] for x in inputs))
                block = dense_moments(marginal)[1]
                if stop - start == rows:
                    noisy = block
                else:
                    noisy = expand_batch(noisy, block.shape[:-2], 2).clone()
                    noisy[..., own, own] = block
        given = self._given_noise
        return noisy if given is None else with_given_noise(latent, noisy, given)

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


def as_matrices(inputs: Inputs) -> list[Tensor]:
    """Return the inputs of a model's `forward`, each with a dimension for the columns."""
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    return [x.unsqueeze(-1) if x.dim() == 1 else x for x in tensors]
