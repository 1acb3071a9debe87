"""Members in BoTorch's own fully Bayesian classes, which build their modules from the draws."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.fully_bayesian import LinearPyroModel
from botorch.models.fully_bayesian_multitask import SaasFullyBayesianMultiTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms.input import ChainedInputTransform, Normalize, Warp
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor
from torch.nn import Parameter

from gpnuts.ensemble.fitted import Fitted
from gpnuts.ensemble.layout import one_data_set
from gpnuts.ensemble.observed import keep_observations
from gpnuts.ensemble.payload import METADATA_KEY, Saved, extra_state, is_ensemble_state
from gpnuts.ensemble.stacking import mix_in
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import clear_cache, private_copy, restored_on_failure
from gpnuts.modules.handover import Adjustments
from gpnuts.modules.inspection import fixed_noise_of
from gpnuts.modules.shapes import pick
from gpnuts.runtime.randomness import OwnGenerator

# How a name in `Hyperposterior.members` ends, and its key for `load_mcmc_samples`.
SAMPLE_KEYS = {
    "mean_module.constant": "mean",
    "noise_covar.noise": "noise",
    ".outputscale": "outputscale",
    "task_kernel.lengthscale": "task_lengthscale",
    ".lengthscale": "lengthscale",
    ".latent_features": "latent_features",
    ".variance": "weight_variance",
    ".concentration0": "c0",
    ".concentration1": "c1",
}


class Loaded(Fitted):
    """Comes before BoTorch's class in the bases of a model that gpnuts has fitted."""

    @property
    def hyperposterior(self) -> Hyperposterior:
        """What the fit found."""
        now = (*self._raw_inputs, self.train_targets)
        if not all(torch.equal(a.to(b), b) for a, b in zip(self._fitted_to, now, strict=True)):
            self._hyperposterior.stale = True
        return self._hyperposterior

    @hyperposterior.setter
    def hyperposterior(self, value: Hyperposterior) -> None:
        self._hyperposterior, self._fitted_to = value, (*self._raw_inputs, self.train_targets)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        keep_observations(self)

    def train(self, mode: bool = True, reset: bool = False) -> Self:
        """Switch modes and keep the members, whatever `reset` says."""
        own: Any = type(self).__bases__[1]
        return own.train(self, mode, reset=False)

    def load_mcmc_samples(self, mcmc_samples: dict[str, Tensor]) -> None:
        """Take draws from elsewhere, as BoTorch's fitter hands them over, in place of the fit."""
        unload(self).load_mcmc_samples(mcmc_samples)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Load a state that gpnuts or BoTorch has saved, in place of the fit."""
        if is_ensemble_state(state_dict):
            self._load_own(state_dict)
        else:
            with restored_on_failure([self]):
                unload(self).load_state_dict(state_dict, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            # As keys, these would make BoTorch's own `load_state_dict` refuse the state.
            destination._metadata[prefix[:-1]][METADATA_KEY] = extra_state(self)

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
        load_members(model, hyperposterior.with_members(positions))

    @classmethod
    def _restore(cls, model: Any, saved: Saved) -> None:
        load_members(model, saved.hyperposterior)
        saved.check_modules(model)
        GPyTorchModel.load_state_dict(model.train(), saved.tensors)  # its transforms, say
        model.hyperposterior = saved.hyperposterior_for(model)
        model.eval()

    @staticmethod
    def _reset(model: Any) -> None:
        unload(model)

    def _select(self, positions: Tensor) -> None:
        load_members(self, self.hyperposterior.with_members(positions))

    def _member(self, member: int) -> Any:
        """Take one entry of each module's batch. That leaves a model of BoTorch's plain class."""
        model: Any = private_copy(self).train()
        batch = model.covar_module.batch_shape
        for module in model.modules():
            for name, value in module._parameters.items():
                if value.shape[:1] == batch:
                    value = value[member].squeeze(0) if isinstance(module, Warp) else value[member]
                    module._parameters[name] = Parameter(
                        value.detach().clone(), requires_grad=False
                    )
            for name in {"batch_shape", "_batch_shape"} & vars(module).keys():
                vars(module)[name] = torch.Size()
        if (fixed := fixed_noise_of(model.likelihood)) is not None:
            fixed.noise = pick(fixed.noise, -2, member)
        model.train_inputs = tuple(pick(x, -3, member) for x in model.train_inputs)
        model.train_targets = pick(model.train_targets, -2, member)
        is_multitask = isinstance(model, SaasFullyBayesianMultiTaskGP)
        model.__class__ = MultiTaskGP if is_multitask else SingleTaskGP
        model._input_batch_shape = model._aug_batch_shape = model.train_targets.shape[:-1]
        del model.pyro_model, model._hyperposterior, model._fitted_to
        return model.train(False)


def load_members(model: Any, hyperposterior: Hyperposterior) -> None:
    """Load the members of an equivalent model, in place. A failure changes nothing."""
    samples = {}
    for name, values in hyperposterior.members.items():
        if keys := [key for ending, key in SAMPLE_KEYS.items() if name.endswith(ending)]:
            samples[keys[0]] = values.to(model.train_targets)
    with restored_on_failure([model]):
        pyro_model = unload(model).pyro_model
        model.pyro_model = copy.copy(pyro_model)
        # The multi-task class throws its warp away, so none was sampled.
        model.pyro_model.use_input_warping = "c0" in samples
        with OwnGenerator(0):  # New modules start from random values.
            model.load_mcmc_samples(samples)
        model.pyro_model = pyro_model
        mix_in(model, Loaded)
        model.hyperposterior = hyperposterior
        model.eval()


def unload(model: Any) -> Any:
    """Make a model what its constructor would build from its current data, whoever fitted it."""
    if isinstance(model, Loaded):
        model.__class__ = type(model).__bases__[1]
        del model._hyperposterior, model._fitted_to
    pyro_model = model.pyro_model = copy.copy(model.pyro_model)
    if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
        pyro_model.train_Yvar = one_data_set(model.likelihood.noise, 1).unsqueeze(-1)
    clear_cache(model.train(reset=True))
    inputs, targets = one_data_set(model.train_inputs[0], 2), one_data_set(model.train_targets, 1)
    model.train_inputs, model.train_targets = (inputs,), targets

    if (transform := _given_transform(getattr(model, "input_transform", None), pyro_model)) is None:
        model._modules.pop("input_transform", None)
    else:
        model.input_transform = transform
        inputs = transform.preprocess_transform(inputs).detach()
    if isinstance(model, SaasFullyBayesianMultiTaskGP):
        inputs = torch.cat(model._split_inputs(inputs), dim=-1)
    pyro_model.train_X, pyro_model.train_Y = inputs, targets.unsqueeze(-1)
    if pyro_model.train_Yvar is not None:
        pyro_model.train_Yvar = pyro_model.train_Yvar.to(targets)
    return model


def _given_transform(transform: Any, pyro_model: Any) -> Any:
    """Take off the transforms that each call of `load_mcmc_samples` has chained on."""
    if _was_loaded(transform, pyro_model):
        return None
    if isinstance(transform, ChainedInputTransform) and len(transform) > 1:
        given, *added = transform.values()
        if all(_was_loaded(step, pyro_model) for step in added):
            return _given_transform(given, pyro_model)
    return transform


def _was_loaded(transform: Any, pyro_model: Any) -> bool:
    if isinstance(transform, ChainedInputTransform):
        return all(_was_loaded(step, pyro_model) for step in transform.values())
    if isinstance(transform, Normalize) and isinstance(pyro_model, LinearPyroModel):
        return bool((transform.coefficient == 1).all() and (transform.offset == 0.5).all())
    return isinstance(transform, Warp) and bool(transform.batch_shape)
