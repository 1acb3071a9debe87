"""Bean Machine's vocabulary, on the same World, compiler and NUTS as `fit_fully_bayesian`."""

from gpnuts.ppl import gp, vi
from gpnuts.ppl.distributions import Flat, Ordered, Truncated
from gpnuts.ppl.inference import GlobalNoUTurnSampler, VerboseLevel, seed
from gpnuts.ppl.predictive import simulate
from gpnuts.ppl.samples import MonteCarloSamples
from gpnuts.world import (
    RVIdentifier,
    World,
    factor,
    functional,
    init_from_prior,
    init_to_uniform,
    param,
    plate,
    random_variable,
)

__all__ = [
    "Flat",
    "GlobalNoUTurnSampler",
    "MonteCarloSamples",
    "Ordered",
    "RVIdentifier",
    "Truncated",
    "VerboseLevel",
    "World",
    "factor",
    "functional",
    "gp",
    "init_from_prior",
    "init_to_uniform",
    "param",
    "plate",
    "random_variable",
    "seed",
    "simulate",
    "vi",
]
