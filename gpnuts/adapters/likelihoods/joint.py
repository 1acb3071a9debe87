"""The joint density of a latent GP's data and its function, on coordinates that suit NUTS.

The sampler's *scores* are the function's coefficients, standardised by their posterior under
Gaussian factors that stand for the data. Any factors give the same posterior. Good ones leave the
scores close to standard normal whatever the hyperparameters are, so that there is no funnel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from gpnuts.adapters.likelihoods.term import DataTerm
from gpnuts.errors import GPNutsError
from gpnuts.modules.latent.kinds import log_likelihoods, prior_of, strategy_of
from gpnuts.modules.latent.propagation import Factors, condition, marginals, propagate
from gpnuts.modules.latent.rows import Rows, check_rows
from gpnuts.modules.latent.tilting import find_peaks
from gpnuts.modules.latent.whitening import Design, Whitened
from gpnuts.modules.numerics import exact_numerics, lazy_kernels
from gpnuts.world import without_validation

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_ROUGH = 0.05  # The factors need be no better than this, in standard deviations.


class _Known(Distribution):
    """A distribution whose density at the observations has been worked out already."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(self, log_density: Tensor) -> None:
        self.log_density = log_density
        super().__init__(validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


class Joint(DataTerm):
    """The density of a latent GP's observations, given its hyperparameters and the scores.

    With inducing points, each log likelihood is averaged over what they leave unexplained.

    Attributes:
        design: Which points carry the function.
        factors: They stand for the data.
        sharpness: Returns what the factors are raised to, at the present hyperparameters.
        gives_bound: Whether to ignore the scores, and give the variational bound of the factors.
    """

    def __init__(self, model: Any) -> None:
        (inputs,), targets = model.train_inputs, model.train_targets
        self.design = design = Design(model, inputs, targets)
        if (strategy := strategy_of(model)) is not None:
            del strategy._variational_distribution  # The scores take its place.
            if not design.is_sparse:
                strategy.inducing_points.requires_grad_(False)
        self.num_scores, self.gives_bound = design.size, False
        self.observations = targets if design.pairs is None else inputs.new_zeros(len(design.pairs))
        self.is_observed = torch.ones_like(self.observations, dtype=torch.bool)
        self.factors = Factors(*torch.zeros(2, len(self.observations), dtype=torch.float64))
        self.sharpness: Callable[[], Tensor] | None = None
        self._log_likelihoods = partial(log_likelihoods, model, self.observations)
        super().__init__(model)
        with torch.no_grad(), without_validation:
            self._peaks = find_peaks(self._log_likelihoods, self.observations)
        # Behind a link, the function has no units.
        self.least_deviation = 0.0 if self._peaks.equal(self.observations) else 1.0
        self.function_values = self._peaks

    def distribution(self, *scores: Tensor) -> Distribution:
        """Return the density of `observations`. Its mean over normal scores is their evidence."""
        return _Known(self._bound() if self.gives_bound else self._log_weight(*scores))

    def moments(self) -> list[Tensor]:
        """Return the prior's mean and features, and the likelihood at that mean."""
        prior = self._prior()
        at_mean = self._log_likelihoods(self.design.by_observation(prior.offset))
        return [prior.offset, prior.features, at_mean]

    @torch.no_grad()
    def best_factors(self) -> tuple[Factors, Tensor]:
        """Return factors for the present hyperparameters, and the variances that they leave."""
        prior, start = self._prior()._replace(unexplained=None), self._sharpened()
        with without_validation:
            found, _ = propagate(
                prior, self.design, self._log_likelihoods, self._peaks, start, _ROUGH
            )
        return found, marginals(prior, self.design, *condition(prior, self.design, found))[1]

    def _log_weight(self, scores: Tensor) -> Tensor:
        prior, design = self._prior(), self.design
        root, centre = condition(prior, design, self._sharpened())
        white = torch.linalg.solve_triangular(root.mT, centre + scores.unsqueeze(-1), upper=True)
        values = design.by_observation(prior.offset + (prior.features @ white).squeeze(-1))
        if prior.unexplained is None:
            fit = self._log_likelihoods(values).sum()
        else:
            fit = self._expected_fit(values, prior.unexplained)
        return (
            fit + (scores.square().sum() - white.square().sum()) / 2 - root.diagonal().log().sum()
        )

    def _bound(self) -> Tensor:
        prior = self._prior()
        root, centre = condition(prior, self.design, self._sharpened())
        mean, variance = marginals(prior, self.design, root, centre)
        variance = variance if prior.unexplained is None else variance + prior.unexplained
        inverse = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
        squares = (inverse.mT @ centre).square().sum() + inverse.square().sum() - len(root)
        return self._expected_fit(mean, variance) - squares / 2 - root.diagonal().log().sum()

    def _expected_fit(self, mean: Tensor, variance: Tensor) -> Tensor:
        nodes, weights = (
            torch.tensor(x).unsqueeze(-1) for x in (_NODES, _WEIGHTS / _WEIGHTS.sum())
        )
        return (self._log_likelihoods(mean + variance.sqrt() * nodes) * weights).sum()

    def _sharpened(self) -> Factors:
        if self.sharpness is None:
            return self.factors
        power = self.sharpness()
        return Factors(*(power * x for x in self.factors))

    def _inputs(self) -> Tensor:
        """Transform the rows in train mode, and leave the model itself to take them as they are."""
        self.model.training, (inputs,) = False, self.model.train_inputs
        with exact_numerics():
            return getattr(self.model, "transform_inputs", lambda x: x)(inputs)

    def _prior(self) -> Whitened:
        return self.design.whiten(self.model, self._inputs())

    def _checked(self) -> list[Tensor]:
        model, name = self.model, type(self.model).__name__
        shape = list(model.train_inputs[0].shape)
        try:
            with exact_numerics(), lazy_kernels():  # So that each kernel first sees just the rows.
                prior = prior_of(model, inputs := self._inputs())
                covariance = prior.lazy_covariance_matrix
                (covariance.diagonal if self.design.is_sparse else covariance.to_dense)()
            points = strategy.inducing_points if (strategy := strategy_of(model)) else inputs
            if points.shape[-1] != inputs.shape[-1]:
                raise GPNutsError(
                    f"The inputs have {inputs.shape[-1]} columns, and the inducing points of "
                    f"{name} have {points.shape[-1]}. Build the model for these inputs."
                )
            if list(prior.mean.shape) == shape[:1]:
                check_rows(model, Rows(model.train_inputs[0], model.train_targets))
                self._check_likelihood()
                return self.moments()
        except GPNutsError:
            raise
        except Exception as error:
            raise GPNutsError(
                f"{name} fails on its training inputs, of shape {shape}, with "
                f"{type(error).__name__}: {error}\nCheck that its forward and its likelihood work "
                "on them in float64."
            ) from error
        raise GPNutsError(
            f"{name} has latent values of shape {list(prior.mean.shape)} at {shape[0]} points, and "
            "gpnuts samples one latent function. Fit a list, with a model for each output."
        )

    def _check_likelihood(self) -> None:
        targets, name = self.observations, type(self.model.likelihood).__name__
        values = torch.linspace(-0.5, 0.5, len(targets), dtype=torch.float64)
        terms = self._log_likelihoods(values)
        is_even = torch.arange(len(targets)) % 2 == 0
        moved = self._log_likelihoods(torch.stack([values, values + is_even]))
        is_alone = terms.shape == values.shape and moved.shape == (2, len(values))
        if not is_alone or not moved.allclose(terms.where(~is_even, moved), equal_nan=True):
            raise GPNutsError(
                f"{name} does not give each observation a density of its own latent value alone, "
                "for any batch of such values. Write this model in gpnuts.ppl."
            )
