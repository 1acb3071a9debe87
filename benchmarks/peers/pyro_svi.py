"""The models of `benchmarks.variational` in Pyro."""

import timeit
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide

from benchmarks import variational_data as data


def coin():
    flips = torch.tensor(data.FLIPS)

    def model():
        bias = pyro.sample("bias", dist.Beta(10.0, 10.0))
        pyro.sample("flips", dist.Bernoulli(bias).expand([len(flips)]).to_event(1), obs=flips)

    def guide():
        pyro.sample(
            "bias", dist.Beta(*pyro.param("counts", torch.tensor([15.0, 15.0]).log()).exp())
        )

    return model, guide


def logistic(rows=data.FEW_ROWS, minibatch=None, kind=autoguide.AutoDiagonalNormal):
    x, y = map(torch.tensor, data.regression(rows))

    def model():
        weights = pyro.sample("weights", dist.Normal(torch.zeros(10), 1.0).to_event(1))
        with pyro.plate("rows", rows, subsample_size=minibatch) as chosen:
            pyro.sample("labels", dist.Bernoulli(logits=x[chosen] @ weights), obs=y[chosen])

    return model, kind(model)


IAF = partial(autoguide.AutoIAFNormal, hidden_dim=data.HIDDEN, num_transforms=3)
MODELS = {
    "coin": coin,
    "logistic": logistic,
    "subsampled": lambda: logistic(data.MANY_ROWS, data.MINIBATCH),
    "flow": lambda: logistic(kind=IAF),
}


def run(names, steps):
    """The seconds of a step, for each model."""
    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    times = []
    for name in names:
        pyro.clear_param_store()
        svi = SVI(*MODELS[name](), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
        svi.step()
        times.append([x / steps for x in timeit.repeat(svi.step, number=steps, repeat=3)])
    return times
