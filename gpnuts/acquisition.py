"""Acquisition functions for ensembles, in place of those of BoTorch's that refuse one.

The subclasses take the arguments of their BoTorch parents, and work on ordinary models too.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from botorch import acquisition, generation
from botorch.acquisition import AcquisitionFunction, input_constructors, joint_entropy_search
from botorch.acquisition.multi_objective import utils
from botorch.generation import gen_candidates_scipy, sampling
from botorch.models.model import Model, ModelList
from botorch.optim.initializers import gen_one_shot_kg_initial_conditions
from botorch.utils.safe_math import logmeanexp
from botorch.utils.transforms import is_ensemble
from torch import Size, Tensor

from gpnuts.ensemble import member_models
from gpnuts.ensemble.attaching import check_optima
from gpnuts.ensemble.stand_ins import Pooled, Untransformed
from gpnuts.errors import GPNutsError

__all__ = [
    "ConstrainedMaxPosteriorSampling",
    "MaxPosteriorSampling",
    "MemberAverage",
    "qJointEntropySearch",
    "qKnowledgeGradient",
    "qMultiFidelityKnowledgeGradient",
    "qMultiStepLookahead",
    "sample_optimal_points",
]


class MemberAverage(AcquisitionFunction):
    """Any acquisition function, built for each member on its own and averaged over them.

    This is for those that BoTorch cannot evaluate on an ensemble, such as max-value entropy search.
    Logarithms, such as LogEI's, give the logarithm of the mean.

    Args:
        model: A fitted model, or a list that holds some.
        build: Takes an ordinary model and returns an acquisition function.

    Example:
        >>> MemberAverage(model, lambda member: qMaxValueEntropy(member, candidate_set))
    """

    def __init__(self, model: Model, build: Callable[[Model], AcquisitionFunction]) -> None:
        super().__init__(model)
        self.members: Any = torch.nn.ModuleList(build(member) for member in member_models(model))
        if isinstance(self.members[0], acquisition.OneShotAcquisitionFunction):
            raise GPNutsError(
                "MemberAverage cannot optimise the fantasy points of a one-shot acquisition "
                "function. For knowledge gradient, use the classes in gpnuts.acquisition."
            )
        self._log = getattr(self.members[0], "_log", False)
        self.X_pending: Any = getattr(self.members[0], "X_pending", None)

    def set_X_pending(self, X_pending: Tensor | None = None) -> None:
        """Tell every member's acquisition function about pending points, `k x d`."""
        for member in self.members:
            member.set_X_pending(X_pending)
        self.X_pending = X_pending

    def forward(self, X: Tensor) -> Tensor:
        """Return one value for each t-batch of `... x q x d` candidates."""
        values = torch.stack([member(X) for member in self.members])
        return logmeanexp(values, dim=0) if self._log else values.mean(dim=0)


class _AveragedOnce:
    """For a parent that averages over the members again after its value function has done so."""

    def forward(self, X: Tensor) -> Tensor:
        """Return one value for each t-batch of `... x (q + fantasy points) x d` points."""
        # The second average takes the last t-batch dimension. So the parent gets a spare one, and
        # is called without its shape check, which would forbid that.
        parent: Any = super()
        return parent.forward.__wrapped__(self, X.unsqueeze(-3)).reshape(X.shape[:-2] or 1)


class qKnowledgeGradient(_AveragedOnce, acquisition.qKnowledgeGradient):
    """Knowledge gradient. All members share each fantasy's recommended point."""

    def evaluate(self, X: Tensor, bounds: Tensor, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Return the value of `b x q x d` candidates, with the best fantasy points in `bounds`."""
        parent: Any = super()
        if not is_ensemble(self.model):
            return parent.evaluate(X, bounds=bounds, **kwargs)
        q, sizes = X.shape[-2], (kwargs.get("num_restarts", 20), kwargs.get("raw_samples", 1024))
        starts: Any = gen_one_shot_kg_initial_conditions(
            self, bounds, q, *sizes, options=kwargs.get("options")
        )

        def best_value(candidates: Tensor) -> Tensor:
            def value(points: Tensor) -> Tensor:
                return self(torch.cat([candidates.expand(len(points), -1, -1), points], dim=1))

            options = kwargs.get("scipy_options")
            _, values = gen_candidates_scipy(
                starts[:, q:], cast(Any, value), bounds[0], bounds[1], options=options
            )
            return values.max()

        values = [best_value(candidates) for candidates in X.detach().reshape(-1, *X.shape[-2:])]
        return torch.stack(values).view(X.shape[:-2] or 1)


class qMultiFidelityKnowledgeGradient(
    qKnowledgeGradient, acquisition.qMultiFidelityKnowledgeGradient
):
    """Multi-fidelity knowledge gradient. All members share each fantasy's recommended point."""


class qMultiStepLookahead(_AveragedOnce, acquisition.qMultiStepLookahead):
    """Multi-step look-ahead. All members share each fantasy's later candidates."""


class qJointEntropySearch(joint_entropy_search.qJointEntropySearch):
    """Joint entropy search that is right under input transforms, which its parent applies twice.

    For an ensemble, `optimal_inputs` is `optima x member x d` and `optimal_outputs` is
    `optima x member x 1`, as `get_optimal_samples` returns them.
    """

    def __init__(self, model: Model, optimal_inputs: Tensor, *args: Any, **kwargs: Any) -> None:
        check_optima(optimal_inputs, model)
        super().__init__(cast(Model, Untransformed(model)), optimal_inputs, *args, **kwargs)
        self.model = model


class MaxPosteriorSampling(generation.MaxPosteriorSampling):
    """Thompson sampling over a finite set. Each sample comes from a member drawn at random."""

    def forward(self, X: Tensor, num_samples: int = 1, observation_noise: bool = False) -> Tensor:
        """Return `... x num_samples x d` points of the `... x N x d` candidates."""
        samples = _sample(self.model, X, num_samples, observation_noise, self.posterior_transform)
        return self.maximize_samples(X, samples, num_samples)


class ConstrainedMaxPosteriorSampling(sampling.ConstrainedMaxPosteriorSampling):
    """Constrained Thompson sampling. Each sample comes from a member drawn at random."""

    def forward(self, X: Tensor, num_samples: int = 1, observation_noise: bool = False) -> Tensor:
        """Return `... x num_samples x d` points of the `... x N x d` candidates."""
        outcomes = _sample(self.model, X, num_samples, observation_noise, self.posterior_transform)
        constraints = _sample(self.constraint_model, X, num_samples, observation_noise)
        scores = self._convert_samples_to_scores(outcomes, constraints)
        return self.maximize_samples(X, scores, num_samples)


def sample_optimal_points(
    model: Model, bounds: Tensor, num_samples: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Return Pareto sets and fronts of sample paths, each of a member drawn at random.

    The arguments and the results are those of BoTorch's function of this name.
    """
    members = member_models(model) if is_ensemble(model) else [model]
    samples = [
        utils.sample_optimal_points(members[member], bounds, 1, *args, **kwargs)
        for member in torch.randint(len(members), (num_samples,)).tolist()
    ]
    sets, fronts = map(torch.cat, zip(*samples, strict=True))
    return sets, fronts


def _sample(model: Any, X: Tensor, count: int, noise: bool, transform: Any = None) -> Tensor:
    """Return `count x ... x N x m` joint samples of the mixture."""
    if isinstance(model, ModelList) and transform is None:
        return torch.cat([_sample(child, X, count, noise) for child in model.models], dim=-1)
    posterior = Pooled(model).posterior(X, observation_noise=noise, posterior_transform=transform)
    return posterior.rsample(Size([count]))


REPLACEMENTS: dict[type, type] = {
    acquisition.qKnowledgeGradient: qKnowledgeGradient,
    acquisition.qMultiFidelityKnowledgeGradient: qMultiFidelityKnowledgeGradient,
    joint_entropy_search.qJointEntropySearch: qJointEntropySearch,
}
for _parent, _replacement in REPLACEMENTS.items():  # Ax builds acquisition functions through these
    _constructors = input_constructors.ACQF_INPUT_CONSTRUCTOR_REGISTRY
    _constructors[_replacement] = _constructors[_parent]
