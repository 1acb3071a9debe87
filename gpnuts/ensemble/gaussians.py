"""The Gaussian over the latent function that each member of a latent GP holds.

It follows from the member's hyperparameters and the data, as an exact GP's does. So it is worked
out when it is first needed, and is no part of the model's state.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from botorch.models import PairwiseGP
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor

from gpnuts.ensemble.single import caches_in_training, model_members, refresh, take_member
from gpnuts.ensemble.stacking import layout_of
from gpnuts.errors import GPNutsError, warn
from gpnuts.modules.copying import in_double
from gpnuts.modules.dense import make_kernels_dense
from gpnuts.modules.latent.kinds import log_likelihoods, variational_gp
from gpnuts.modules.latent.propagation import propagate
from gpnuts.modules.latent.tilting import find_peaks
from gpnuts.modules.latent.whitening import Design
from gpnuts.predict.predictor import Predictor, prior_blocks
from gpnuts.predict.projected import ProjectedPredictor
from gpnuts.world import without_validation

_UNSETTLED = 0.1  # In standard deviations of a latent value.


class Gaussian(NamedTuple):
    """Over the whitened values v at the anchors, in float64.

    Attributes:
        anchors: `[m, d]`, transformed.
        jitter: What was added to their variances.
        basis: The inverse of the Cholesky factor of their covariance.
        information: The precision of v less the identity.
        pulls: The precision of v times its mean, `[1, m]`.
    """

    anchors: Tensor
    jitter: Tensor
    basis: Tensor
    information: Tensor
    pulls: Tensor


@torch.no_grad()
def gaussians_of(ensemble: Any, members: range) -> list[Gaussian]:
    """Return those of some members of a private copy in float64, which is in eval mode."""
    targets, found, peaks = ensemble.train_targets, [], None
    design = Design(ensemble, ensemble._raw_inputs[0], targets, ensemble._num_fitted_rows)
    guess = (
        targets if design.pairs is None else ensemble.train_inputs[0].new_zeros(len(design.pairs))
    )
    with without_validation:
        for member in members:
            model = take_member(ensemble, member, in_double)
            make_kernels_dense(model)
            if caches_in_training(ensemble):
                refresh(model)
            rows = layout_of(ensemble).pick(ensemble.train_inputs[0], member, 2)
            prior = design.whiten(model.train(False), rows)
            if not prior.factor.isfinite().all():
                raise GPNutsError(
                    f"The covariance of member {member} is not positive definite at the model's "
                    "data. Check the data for NaN, and any values that you have set by hand."
                )
            log_likelihood = partial(log_likelihoods, model, guess)
            peaks = find_peaks(log_likelihood, guess) if peaks is None else peaks
            factors, move = propagate(prior, design, log_likelihood, peaks)
            if not move < _UNSETTLED:
                warn(
                    "A member's Gaussian over the latent function has not settled, so its "
                    "predictions are rough. The data may allow two functions that are far apart."
                )
            precisions, pulls = map(design.by_site, factors)
            identity = torch.eye(design.size).to(rows)
            basis = torch.linalg.solve_triangular(prior.factor, identity, upper=False)
            pulls = (pulls - precisions * prior.offset).unsqueeze(0) @ prior.features
            information = (prior.features.mT * precisions) @ prior.features
            found.append(Gaussian(prior.anchors, prior.jitter, basis, information, pulls))
    return found


def latent_predictor(ensemble: Any) -> Predictor:
    """Return the predictor of a private copy in float64, which is in eval mode."""
    gaussians = gaussians_of(ensemble, range(ensemble.num_mcmc_samples))
    anchors, _, basis, information, pulls = map(torch.stack, zip(*gaussians, strict=True))
    anchors = anchors[0] if (anchors == anchors[0]).all() else anchors
    members = model_members(ensemble, training=False)
    return ProjectedPredictor(members, prior_blocks, [anchors], information, pulls, basis)


@torch.no_grad()
def give_gaussian(model: Any, gaussian: Gaussian) -> None:
    """Make an ordinary model with a member's hyperparameters predict from its Gaussian."""
    anchors, jitter, basis, information, pulls = gaussian
    covariance = torch.linalg.inv(information + torch.eye(len(anchors)).to(information))
    mean = (pulls @ covariance).squeeze(0)
    if isinstance(model, PairwiseGP):
        _as_laplace(model, gaussian, mean)
        return
    gp, distribution = variational_gp(model), CholeskyVariationalDistribution(len(anchors)).double()
    distribution.variational_mean.copy_(mean)
    distribution.chol_variational_covar.copy_(torch.linalg.cholesky(covariance))
    strategy = VariationalStrategy(gp, anchors, distribution, jitter_val=float(jitter))
    strategy.variational_params_initialized.fill_(1)
    gp.variational_strategy = strategy.to(gp.variational_strategy.inducing_points).eval()


def _as_laplace(model: Any, gaussian: Gaussian, mean: Tensor) -> None:
    """Set what `PairwiseGP` predicts from: the utility at its points, and the data's curvature."""
    points, basis = model.transform_inputs(model.datapoints), gaussian.basis
    model._update_covar(points)
    # It has merged nearly equal points, so each anchor goes to the nearest that is left.
    nearest = torch.cdist(gaussian.anchors, points.double()).argmin(-1)
    shares = torch.nn.functional.one_hot(nearest, len(points)).double()
    weights = (shares.mT @ basis.mT @ mean).to(points)
    model.utility = model.mean_module(points) + model.covar_chol @ (model.covar_chol.mT @ weights)
    merged = basis @ shares
    model.likelihood_hess = (merged.mT @ gaussian.information @ merged).to(points)
    model.pred_cov_fac_need_update = True
