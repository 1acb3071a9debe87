"""Members in BoTorch's own fully Bayesian classes, which build their modules from the draws."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from botorch.models.fully_bayesian import AbstractFullyBayesianSingleTaskGP, LinearPyroModel
from botorch.models.fully_bayesian_multitask import SaasFullyBayesianMultiTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms.input import ChainedInputTransform, Normalize, Warp
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpnuts.ensemble.model import Ensemble
from gpnuts.ensemble.payload import extra_state
from gpnuts.ensemble.stacking import mix_in
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.copying import clear_cache, private_copy, restored_on_failure

METADATA_KEY = "gpnuts"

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


class Loaded(GPyTorchModel):
    """Comes before BoTorch's class in the bases of a model that gpnuts has fitted."""

    train_inputs: Any
    train_targets: Any
    _original_train_inputs: Any
    custom_fit = Ensemble.custom_fit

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

    def train(self, mode: bool = True, reset: bool = False) -> Self:
        """Switch modes and keep the members, whatever `reset` says."""
        own: Any = type(self).__bases__[1]
        return own.train(self, mode, reset=False)

    def load_mcmc_samples(self, mcmc_samples: dict[str, Tensor]) -> None:
        """Take draws from elsewhere, as BoTorch's fitter hands them over, in place of the fit."""
        unload(self).load_mcmc_samples(mcmc_samples)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Load a state that gpnuts or BoTorch has saved, in place of the fit."""
        from gpnuts.ensemble.state import is_ensemble_state, load_state_dict  # it imports this

        with restored_on_failure([self]):
            if is_ensemble_state(state_dict):
                load_state_dict(self, state_dict)
            else:
                unload(self).load_state_dict(state_dict, *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            # As keys, these would make BoTorch's own `load_state_dict` refuse the state.
            destination._metadata[prefix[:-1]][METADATA_KEY] = extra_state(self)

    @property
    def _raw_inputs(self) -> tuple[Tensor, ...]:
        return (self._original_train_inputs,) if self._has_transformed_inputs else self.train_inputs

    @property
    def _num_rows(self) -> int:
        return self.train_targets.shape[-1]


def is_botorch_bayesian(model: Any) -> bool:
    """Return whether the model is of a class that `fit_fully_bayesian_model_nuts` takes."""
    return isinstance(model, AbstractFullyBayesianSingleTaskGP | SaasFullyBayesianMultiTaskGP)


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
        model.load_mcmc_samples(samples)
        model.pyro_model = pyro_model
        mix_in(model, Loaded)
        model.hyperposterior = hyperposterior
        model.eval()


def restore(model: Any, state: Mapping[str, Tensor], hyperposterior: Hyperposterior) -> None:
    """Load a saved model's members, and then the rest of its state, such as its transforms."""
    load_members(model, hyperposterior)
    GPyTorchModel.load_state_dict(model.train(), state)
    model.hyperposterior = hyperposterior
    model.eval()


def with_metadata(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state's entries, and those that `Loaded` models have left in its metadata."""
    return dict(state) | {
        f"{path}.{key}".lstrip("."): value
        for path, metadata in getattr(state, "_metadata", {}).items()
        for key, value in metadata.get(METADATA_KEY, {}).items()
    }


def unload(model: Any) -> Any:
    """Make a model what its constructor would build from its current data, whoever fitted it."""
    if isinstance(model, Loaded):
        model.__class__ = type(model).__bases__[1]
        del model._hyperposterior, model._fitted_to
    pyro_model = model.pyro_model = copy.copy(model.pyro_model)
    if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
        pyro_model.train_Yvar = _shared(model.likelihood.noise, 1).unsqueeze(-1)
    clear_cache(model.train(reset=True))
    inputs, targets = _shared(model.train_inputs[0], 2), _shared(model.train_targets, 1)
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


def current_pyro_model(model: Any) -> Any:
    """Return a copy of the model's `PyroModel` that holds its current, transformed data."""
    return unload(private_copy(model)).pyro_model


def _given_transform(transform: Any, pyro_model: Any) -> Any:
    """Take off the transforms that each call of `load_mcmc_samples` has chained on."""
    if _was_loaded(transform, pyro_model):
        return None
    if isinstance(transform, ChainedInputTransform) and len(transform) > 1:
        given, *added = transform.values()
        if all(_was_loaded(link, pyro_model) for link in added):
            return _given_transform(given, pyro_model)
    return transform


def _was_loaded(transform: Any, pyro_model: Any) -> bool:
    if isinstance(transform, ChainedInputTransform):
        return all(_was_loaded(link, pyro_model) for link in transform.values())
    if isinstance(transform, Normalize) and isinstance(pyro_model, LinearPyroModel):
        return bool((transform.coefficient == 1).all() and (transform.offset == 0.5).all())
    return isinstance(transform, Warp) and bool(transform.batch_shape)


def _shared(data: Tensor, rank: int) -> Tensor:
    """Drop the dimensions along which conditioning has repeated the data."""
    first = data[(0,) * (data.dim() - rank)]
    if data.dim() > rank and not (data == first).all():
        raise GPNutsError(
            "This model holds data that differ from member to member, so it has no single data "
            "set. Use the model that it was conditioned from."
        )
    return first
