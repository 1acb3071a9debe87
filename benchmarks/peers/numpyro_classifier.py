"""The posterior of a default `SingleTaskVariationalGP` classifier, whitened, in NumPyro."""

import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.infer import MCMC, NUTS

from benchmarks.problems import labels

CHAINS, WARMUP, DRAWS = 2, 256, 256


def classifier(x, y):
    n, d = x.shape
    prior = dist.TruncatedNormal(math.sqrt(2) + math.log(d) / 2, math.sqrt(3), low=math.log(0.025))
    scaled = x / jnp.exp(numpyro.sample("log_lengthscale", prior.expand([d])))
    squares = jnp.square(scaled).sum(-1)
    covariance = jnp.exp(scaled @ scaled.T - (squares[:, None] + squares) / 2) + 1e-8 * jnp.eye(n)
    z = numpyro.sample("z", dist.Normal(jnp.zeros(n), 1.0))
    f = numpyro.sample("mean", dist.Normal(0.0, 2.0)) + jnp.linalg.cholesky(covariance) @ z
    numpyro.factor("y", log_ndtr((2 * y - 1) * f).sum())


def run(n: int, d: int, seeds: list[int]) -> list[dict]:
    """Compilation is left out of the times."""
    numpyro.enable_x64()
    numpyro.set_host_device_count(CHAINS)
    mcmc = MCMC(NUTS(classifier), num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)

    def chain(key, x, y):
        mcmc.run(key, x, y)
        return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

    chains, compiled, results = jax.pmap(chain, in_axes=(0, None, None)), None, []
    for seed in seeds:
        arguments = jax.random.split(jax.random.PRNGKey(seed), CHAINS), *labels(n, d, seed)
        compiled = compiled or chains.lower(*arguments).compile()
        start = time.perf_counter()
        draws, diverging = jax.block_until_ready(compiled(*arguments))
        results.append(
            {
                "seconds": time.perf_counter() - start,
                "divergences": int(diverging.sum()),
                "draws": np.dstack([draws["log_lengthscale"], draws["mean"]]),
            }
        )
    return results
