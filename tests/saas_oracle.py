"""BoTorch's fully Bayesian densities in SciPy, from the formulas of its NumPyro code."""

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

FLOOR = float(np.float32(1e-4))  # GPyTorch rounds the constraint's bound


def matern52(X, lengthscale):
    distance = np.sqrt(5) * cdist(X / lengthscale, X / lengthscale)
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def prior_moments(values, X, known_noise=None, tasks=None, linear=False, warped=None):
    """The mean, the covariance and the noise covariance at `X`."""
    if warped is not None:
        X = X.copy()
        inside = X[:, warped] * (1 - 2e-7) + 1e-7
        X[:, warped] = 1 - (1 - inside ** values["concentration1"]) ** values["concentration0"]

    mean = values["constant"]
    if linear:
        covariance = (X - 0.5) * np.sqrt(values["tau"] * values["local_scale"]) @ (X - 0.5).T
    elif "tau" in values:
        lengthscale = (values["tau"] * values["local_scale"]) ** -0.5
        covariance = values["outputscale"] * matern52(X, lengthscale)
    else:
        covariance = matern52(X, values["lengthscale"])
    if tasks is not None:
        covariance *= matern52(values["latent_features"][tasks], values["lengthscale"])
        mean = mean[tasks]
    return mean, covariance, np.eye(len(X)) * (known_noise or values["noise"])


def log_joint(values, X, y, **form):
    """The log density of `values`, which are keyed by the last part of their names."""
    d = X.shape[1]
    priors = {
        "constant": stats.norm(),
        "noise": stats.gamma(0.9, loc=FLOOR, scale=1 / 10),
        "outputscale": stats.gamma(2, scale=1 / 0.15),
        "tau": stats.halfcauchy(scale=0.1),
        "local_scale": stats.halfcauchy(),
        "lengthscale": stats.lognorm(3**0.5, scale=np.exp(2**0.5) * d**0.5),
        "concentration0": stats.lognorm(0.1**0.5),
        "concentration1": stats.lognorm(0.1**0.5),
        "latent_features": stats.norm(),
    }
    if "tasks" in form:
        priors["lengthscale"] = stats.gamma(6, scale=1 / 3)
    mean, covariance, noise = prior_moments(values, X, **form)
    log_prior = sum(priors[name].logpdf(value).sum() for name, value in values.items())
    return log_prior + stats.multivariate_normal(cov=covariance + noise).logpdf(y - mean)
