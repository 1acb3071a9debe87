"""The one engine behind `fit_fully_bayesian` and `gpnuts.ppl`: densities in, checked draws out."""

from gpnuts.sampling.convergence import diagnostics
from gpnuts.sampling.engine import finite_start, sample
from gpnuts.sampling.types import Hierarchy, Options, Problem, Result

__all__ = ["Hierarchy", "Options", "Problem", "Result", "diagnostics", "finite_start", "sample"]
