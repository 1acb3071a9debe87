"""Random variables, the worlds that give them values, and a potential on flat coordinates."""

from gpnuts.world.densities import DenseNormal, without_validation
from gpnuts.world.flat import FlatPotential
from gpnuts.world.identifiers import RVIdentifier, factor, functional, param, random_variable
from gpnuts.world.initialization import init_from_prior, init_to_uniform
from gpnuts.world.plates import plate
from gpnuts.world.world import Variable, World

__all__ = [
    "DenseNormal",
    "FlatPotential",
    "RVIdentifier",
    "Variable",
    "World",
    "factor",
    "functional",
    "init_from_prior",
    "init_to_uniform",
    "param",
    "plate",
    "random_variable",
    "without_validation",
]
