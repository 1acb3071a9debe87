"""An ensemble as one ordinary model, for code that knows nothing of members."""

from typing import Any, Self

import torch
from botorch.models.model import Model, ModelList
from botorch.sampling.pathwise import SamplePath, draw_matheron_paths
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.utils.transforms import is_ensemble
from torch import Size, Tensor
from torch.nn import Module, ModuleList

from gpnuts.ensemble.lists import member_counts, update_list_class
from gpnuts.ensemble.members import member_models
from gpnuts.ensemble.stand_ins import Pooled
from gpnuts.errors import GPNutsError


def as_single_model(model: Model) -> "SingleModel":
    """Return a view of a fitted model whose posterior has no dimension for the members.

    Its `mean` and `variance` are the mixture's, `... x q x m`, and each sample comes from one
    member. So a Monte Carlo acquisition function shares its samples out among the members.

    Args:
        model: A fitted model, or a list that holds some. The view follows any change to it.
    """
    if isinstance(model, SingleModel):
        return model
    if not member_counts(model):
        raise GPNutsError(
            f"This {type(model).__name__} has no members. Call gpnuts.fit_fully_bayesian(model) "
            "first, or use it as it is."
        )
    update_list_class(model)
    return SingleModel(model)


class SingleModel(Pooled, Model):  # type: ignore[misc]  # Their `posterior`s differ in keywords.
    """What `as_single_model` returns.

    Its kernel, mean and likelihood are copies that hold the median of each parameter.

    Attributes:
        original: The fitted model.
    """

    original: Any

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name == "models":
            return [as_single_model(x) if member_counts(x) else x for x in value]
        if name in ("train_inputs", "train_targets") and is_ensemble(self.original):
            return getattr(self.original._member(0), name)
        if name != "original" and isinstance(value, Module) and [*value.parameters()]:
            return _median([getattr(member, name) for member in member_models(self.original)])
        return value

    @property
    def num_outputs(self) -> int:
        """The number of outputs."""
        return self.original.num_outputs

    def condition_on_observations(self, X: Tensor, Y: Tensor, **kwargs: Any) -> "SingleModel":
        """Return a view of a copy whose members all hold the new rows too."""
        if Y.dim() > 2:
            size = max(member_counts(self.original))
            X = X.expand(*Y.shape[Y.dim() - X.dim() : -2], -1, -1)
            X, Y = (x.unsqueeze(-3).expand(*x.shape[:-2], size, -1, -1) for x in (X, Y))
            if (noise := kwargs.get("noise")) is not None:
                kwargs["noise"] = noise.unsqueeze(-3)
        inputs: Any = [X] * self.num_outputs if isinstance(self.original, ModelList) else X
        return SingleModel(self.original.condition_on_observations(inputs, Y, **kwargs))

    def fantasize(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse: a fantasy from one member would teach all the others."""
        raise GPNutsError(
            "as_single_model has no fantasies. Give the fitted model itself to the knowledge "
            "gradient classes in gpnuts.acquisition, or call its own fantasize."
        )

    def transform_inputs(self, X: Tensor, input_transform: Module | None = None) -> Tensor:
        """Apply the input transform, with the median of any parameters that it has."""
        transform = input_transform or getattr(self, "input_transform", None)
        return X if transform is None else transform(X)

    def train(self, mode: bool = True) -> Self:
        """Switch the fitted model's mode, which keeps its members."""
        self.training = mode
        self.original.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to eval mode."""
        return self.train(False)


class _PathForEachSample(SamplePath):
    def __init__(self, paths: list[Any], sample_shape: Size) -> None:
        super().__init__()
        self.paths, self.sample_shape = ModuleList(paths), sample_shape

    def forward(self, x: Tensor) -> Tensor:
        # As in BoTorch's paths, the samples broadcast against the batch of the points.
        batch = torch.broadcast_shapes(x.shape[:-2], self.sample_shape)
        points = x.expand(*batch, -1, -1).reshape(-1, len(self.paths), *x.shape[-2:])
        values = [path(points[:, k]) for k, path in enumerate(self.paths)]
        return torch.stack(values, 1).view(*batch, -1)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        pass


@DrawMatheronPaths.register(SingleModel)
def _draw_paths(model: SingleModel, *, sample_shape: Size, **kwargs: Any) -> SamplePath:
    if model.num_outputs > 1 or model.batch_shape:
        raise GPNutsError("For paths of several outputs, use the fitted model itself.")
    members = member_models(model.original)
    chosen = torch.randint(len(members), (sample_shape.numel(),)).tolist()
    paths = [draw_matheron_paths(members[k], Size(), **kwargs) for k in chosen]
    return _PathForEachSample(paths, sample_shape)


@torch.no_grad()
def _median(modules: list[Module]) -> Module:
    for first, *others in zip(*(module.parameters() for module in modules), strict=True):
        first.copy_(torch.stack([first, *others]).median(0).values)
    return modules[0]
