"""The models of `benchmarks.variational` in `gpnuts.ppl`."""

import time

import torch
import torch.distributions as dist

import gpnuts.ppl as bm
from benchmarks import variational_data as data


def coin():
    bias = bm.random_variable(lambda: dist.Beta(10.0, 10.0))
    flips = bm.random_variable(lambda: dist.Bernoulli(bias()))
    counts = bm.param(lambda: torch.tensor([15.0, 15.0]).log())
    guide = bm.random_variable(lambda: dist.Beta(*counts().exp()))
    return lambda: bm.vi.VariationalInfer({bias(): guide()}, {flips(): data.FLIPS})


def logistic(rows=data.FEW_ROWS, minibatch=None, kind=bm.vi.ADVI):
    x, y = map(torch.tensor, data.regression(rows))
    weights = bm.random_variable(lambda: dist.Normal(torch.zeros(10), 1.0))

    @bm.random_variable
    def labels():
        with bm.plate("rows", rows, subsample_size=minibatch) as chosen:
            return dist.Bernoulli(logits=x[chosen] @ weights())

    return lambda: kind([weights()], {labels(): y})


MODELS = {
    "coin": coin,
    "logistic": logistic,
    "subsampled": lambda: logistic(data.MANY_ROWS, data.MINIBATCH),
    "flow": lambda: logistic(kind=bm.vi.AutoregressiveFlow),
}


def run(models, lengths):
    return [timed(MODELS[model](), steps) for model, steps in zip(models, lengths, strict=True)]


def timed(make, steps):
    """A first call with all its setting up, then the time that further steps add to a call."""

    def seconds(count):
        start = time.perf_counter()
        fit.infer(count, show_progress_bar=False)
        return time.perf_counter() - start

    start = time.perf_counter()
    fit = make()
    seconds(data.FIRST_STEPS)
    first = time.perf_counter() - start
    assert fit.backend == "native"
    fixed = min(seconds(0) for _ in range(3))  # The Pareto k.
    times = [(seconds(steps) - fixed) / steps for _ in range(data.REPEATS)]
    return {"first": first, "steps": times, "loss": fit.losses[-2000:].mean().item()}
