"""Draws of the hyperparameters, loaded in place into a model that BoTorch sees as an ensemble."""

from gpnuts.ensemble import attaching, paths  # noqa: F401  (they register with torch and BoTorch)
from gpnuts.ensemble.as_one import as_single_model
from gpnuts.ensemble.conversion import (
    convert,
    install,
    is_ensemble,
    load_state_dict,
    sources_of,
    unfit,
)
from gpnuts.ensemble.lists import update_list_class
from gpnuts.ensemble.members import evenly_spaced, member_models, select_members
from gpnuts.ensemble.ownership import changing
from gpnuts.ensemble.payload import is_ensemble_state

__all__ = [
    "as_single_model",
    "changing",
    "convert",
    "evenly_spaced",
    "install",
    "is_ensemble",
    "is_ensemble_state",
    "load_state_dict",
    "member_models",
    "select_members",
    "sources_of",
    "unfit",
    "update_list_class",
]
