"""The search for the rows that BoTorch's robust models give a noise of their own."""

from typing import Any

import numpy as np
import scipy.optimize
import torch
from botorch.models.likelihoods.sparse_outlier_noise import SparseOutlierNoise
from botorch.models.relevance_pursuit import backward_relevance_pursuit, get_posterior_over_support
from botorch.models.robust_relevance_pursuit_model import (
    FRACTIONS_OF_OUTLIERS,
    RobustRelevancePursuitMixin,
)
from botorch.optim.closures import NdarrayOptimizationClosure, get_loss_closure_with_grads
from botorch.optim.utils import get_parameters_and_bounds
from botorch.optim.utils.numpy_utils import get_bounds_as_ndarray
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import private_copy
from gpnuts.modules.handover import Adjustments, adjust
from gpnuts.modules.numerics import exact_numerics
from gpnuts.runtime.threads import blas_threads

_NOISE = "likelihood.noise_covar"


def find_outliers(model: Any) -> Adjustments:
    """Run the relevance pursuit of a MAP fit, unless the model has its outliers for these rows."""
    if not issubclass(type(model), RobustRelevancePursuitMixin):
        return {}
    noise, n = model.get_submodule(_NOISE), model.train_targets.shape[-1]
    if noise.support or model.bmc_support_sizes is not None:
        if max(noise.support, default=-1) < n:  # Rows may have been added since.
            return {f"{_NOISE}.dim": n}
        raise GPNutsError(
            f"The model's outliers are among {noise.dim} rows, but it has {n} now. Build it again."
        )
    if model.train_targets.dim() > 1:
        raise GPNutsError(
            "Relevance pursuit finds the outliers of one output. Fit a ModelListGP with a robust "
            "model for each."
        )
    trial = private_copy(model)
    adjust(trial, {f"{_NOISE}.dim": n})
    trial.custom_fit = _maximise
    with torch.enable_grad(), exact_numerics(), blas_threads.limit(1):
        _, trace = backward_relevance_pursuit(
            trial.get_submodule(_NOISE),
            ExactMarginalLogLikelihood(trial.likelihood, trial).train(),
            [int(share * n) for share in FRACTIONS_OF_OUTLIERS],
        )
        assert trace is not None
        _, weights = get_posterior_over_support(
            SparseOutlierNoise, trace, prior_mean_of_support=model.prior_mean_of_support
        )
    best: Any = trace[weights.argmax()].get_submodule(_NOISE)
    found = {"dim": n, "_support": best.support, "raw_rho": best.raw_rho.detach()}
    return {f"{_NOISE}.{name}": value for name, value in found.items()}


def _maximise(mll: ExactMarginalLogLikelihood, **_: Any) -> ExactMarginalLogLikelihood:
    """Stand in for `fit_gpytorch_mll`, which catches the warnings of all threads while it runs."""
    parameters, bounds = get_parameters_and_bounds(mll, requires_grad=True)
    loss = NdarrayOptimizationClosure(get_loss_closure_with_grads(mll, parameters), parameters)
    limits = get_bounds_as_ndarray(parameters, {**bounds})
    options = {"ftol": 1e-6}  # Enough to rank the supports. The sampler does the rest.
    best = scipy.optimize.minimize(
        loss, loss.state, jac=True, method="L-BFGS-B", bounds=limits, options=options
    )
    loss.state = np.asarray(best.x)
    return mll
