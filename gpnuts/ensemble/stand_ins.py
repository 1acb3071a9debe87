"""What a BoTorch class is given in place of a model that it would misread."""

from typing import Any

from botorch.models.model import Model, ModelList
from botorch.posteriors import Posterior
from botorch.utils.transforms import is_ensemble
from torch import Size, Tensor
from torch.nn import Module

from gpnuts.ensemble.model import Ensemble
from gpnuts.predict.mixture import has_members
from gpnuts.predict.pooled import pooled


class StandIn(Module):
    """Passes for a model, and leaves to it all that a subclass does not define."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.original = model

    def __getattr__(self, name: str) -> Any:
        if name == "original" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.original, name)


class Pooled(StandIn):
    """Predicts an ensemble's mixture as an ordinary model would. Its fantasies are ensembles."""

    def posterior(self, X: Tensor, output_indices: Any = None, **kwargs: Any) -> Posterior:
        """Return a posterior with no dimension for the members."""
        if output_indices is not None:  # they may all belong to ordinary models of a list
            posterior = self.original.posterior(X, output_indices=output_indices, **kwargs)
            return pooled(posterior) if has_members(posterior) else posterior
        posterior = self.original.posterior(X, **kwargs)
        return pooled(posterior) if is_ensemble(self.original) else posterior

    @property
    def batch_shape(self) -> Size:
        """The model's batch shape without the members."""
        shape = self.original.batch_shape
        return shape[:-1] if is_ensemble(self.original) else shape


class Untransformed(StandIn):
    """For a caller that transforms inputs before it hands them to the model, which does so too."""

    def transform_inputs(self, X: Tensor) -> Tensor | list[Tensor]:
        """Return the inputs as the model's `condition_on_observations` takes them."""
        if not isinstance(self.original, ModelList):
            return X
        # A list hands them to `get_fantasy_model`, where only an ensemble transforms them.
        return [X if isinstance(m, Ensemble) else m.transform_inputs(X) for m in self.models]
