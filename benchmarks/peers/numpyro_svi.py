"""The models of `benchmarks.variational` in NumPyro."""

import time

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide

from benchmarks import variational_data as data


def coin():
    def model():
        numpyro.sample(
            "flips", dist.Bernoulli(numpyro.sample("bias", dist.Beta(10, 10))), obs=data.FLIPS
        )

    def guide():
        counts = jnp.exp(numpyro.param("counts", jnp.log(jnp.array([15.0, 15.0]))))
        numpyro.sample("bias", dist.Beta(*counts))

    return model, guide


def logistic(rows=data.FEW_ROWS, minibatch=None, kind=autoguide.AutoDiagonalNormal, **options):
    x, y = map(jnp.array, data.regression(rows))

    def model():
        weights = numpyro.sample("weights", dist.Normal(jnp.zeros(10), 1.0).to_event(1))
        with numpyro.plate("rows", rows, subsample_size=minibatch) as chosen:
            inputs, labels = (x[chosen], y[chosen]) if minibatch else (x, y)
            numpyro.sample("labels", dist.Bernoulli(logits=inputs @ weights), obs=labels)

    return model, kind(model, **options)


MODELS = {
    "coin": coin,
    "logistic": logistic,
    "subsampled": lambda: logistic(data.MANY_ROWS, data.MINIBATCH),
    "flow": lambda: logistic(kind=autoguide.AutoIAFNormal, hidden_dims=data.HIDDEN),
}


def run(name, seconds):
    svi = SVI(*MODELS[name](), numpyro.optim.Adam(0.01), Trace_ELBO())
    start = time.perf_counter()
    result = svi.run(jax.random.PRNGKey(0), data.FIRST_STEPS, progress_bar=False)
    state = jax.block_until_ready(result.state)
    first, times = time.perf_counter() - start, []

    def compiled(steps):
        scan = jax.jit(lambda state: jax.lax.scan(lambda x, _: svi.update(x), state, length=steps))
        return scan.lower(state).compile()

    trial, start = compiled(200), time.perf_counter()
    jax.block_until_ready(trial(state))
    steps = max(400, int(200 * seconds / (time.perf_counter() - start)))
    scan = compiled(steps)
    for _ in range(data.REPEATS):
        start = time.perf_counter()
        state, losses = jax.block_until_ready(scan(state))
        times.append((time.perf_counter() - start) / steps)
    return {"first": first, "steps": times, "loss": float(losses[-2000:].mean())}
