"""A list of models that holds an ensemble, whose posterior is a mixture as well."""

from typing import Any, cast

import torch
from botorch.models.deterministic import MatheronPathModel, PosteriorMeanModel
from botorch.models.gpytorch import ModelListGPyTorchModel
from botorch.models.model import ModelList
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.utils.transforms import is_ensemble
from torch import Size, Tensor

from gpnuts.ensemble.fitted import Fitted
from gpnuts.ensemble.stacking import mix_in
from gpnuts.errors import GPNutsError
from gpnuts.modules.latent.kinds import has_other_outcomes
from gpnuts.predict.joined import joined, joined_normals
from gpnuts.predict.mixture import is_normal


class EnsembleList:
    """Comes before the list's own class in its bases, for as long as it holds an ensemble."""

    models: Any

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
        **kwargs: Any,
    ) -> Posterior:
        """Return the mixture. Its member s holds member s of each ensemble, and all other models.

        The arguments are those of `ModelList.posterior`.
        """
        models = self._models_of(output_indices)
        if len(sizes := set().union(*map(member_counts, models))) > 1:
            raise GPNutsError(
                f"The models of this list have different numbers of members, {sorted(sizes)}. "
                f"Call gpnuts.select_members(model, {min(sizes)}) on the list."
            )
        if output_indices is not None:  # a subclass's `posterior` may take neither
            kwargs["output_indices"] = output_indices
        if observation_noise is not False:
            kwargs["observation_noise"] = observation_noise
        own: Any = super()
        ensembles = [*map(is_ensemble, models)]
        joins_normals = own.posterior.__func__ is ModelListGPyTorchModel.posterior
        has_labels = observation_noise is not False and any(map(has_other_outcomes, models))
        if joins_normals and any(ensembles) and (has_labels or not all(ensembles)):
            # BoTorch would take all parts for normal, and line the members up with the batch of an
            # ordinary model's fantasies.
            parts: Any = ModelList.posterior(cast(Any, self), X, **kwargs)
            posterior: Any = joined_normals(parts)
        else:
            posterior = own.posterior(X, **kwargs)
        if is_normal(posterior) and not any(ensembles):
            posterior = GPyTorchPosterior(posterior.distribution)  # BoTorch calls it a mixture
        return joined(posterior, posterior_transform, X)

    def condition_on_observations(self, X: Any, Y: Tensor, **kwargs: Any) -> Any:
        """Return a copy that also holds new rows, as the list's own class does."""
        if Y.dim() > 2 and is_partly_ensemble(self):
            raise GPNutsError(
                "Not every model of this list has members, so it takes only `q x m` outcomes. Use "
                "fantasize, or fit all of it with gpnuts.fit_fully_bayesian(model)."
            )
        own: Any = super()
        return own.condition_on_observations(X, Y, **kwargs)

    @property
    def batch_shape(self) -> Size:
        """The batch shape of the posterior at `q x d` points. The members come last."""
        own: Any = super()
        shapes = [model.batch_shape for model in self.models if is_ensemble(model)]
        return torch.broadcast_shapes(*shapes) if shapes else own.batch_shape

    def _models_of(self, output_indices: list[int] | None) -> list[Any]:
        if output_indices is None:
            return list(self.models)
        owners = [model for model in self.models for _ in range(model.num_outputs)]
        return [owners[index] for index in output_indices]


def member_counts(model: Any) -> set[int]:
    """Return the sizes of the ensembles that gpnuts has fitted and that a model predicts with."""
    if isinstance(model, Fitted):
        return {model.num_mcmc_samples}  # type: ignore[arg-type]
    if isinstance(model, ModelList):
        return set().union(*map(member_counts, model.models))
    if isinstance(model, PosteriorMeanModel | MatheronPathModel):
        return member_counts(model.model)
    return set()


def is_partly_ensemble(model: Any) -> bool:
    """Return whether a model is a list of both ensembles and ordinary models."""
    return isinstance(model, EnsembleList) and len({*map(is_ensemble, model.models)}) > 1


def update_list_class(model: Any, children: Any = None) -> None:
    """Make a list, and each list inside it, an `EnsembleList` if it holds an ensemble and else not.

    Args:
        model: Any model. Only lists are changed.
        children: The list's models, if it does not have them yet.
    """
    if not isinstance(model, ModelList):
        return
    children = model.models if children is None else children
    for child in children:
        update_list_class(child)
    holds_ensemble = any(map(member_counts, children))
    if holds_ensemble and not isinstance(model, EnsembleList):
        mix_in(model, EnsembleList)
    elif isinstance(model, EnsembleList) and not holds_ensemble:
        model.__class__ = type(model).__bases__[1]
