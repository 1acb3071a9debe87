"""Draws of the hyperparameters, loaded in place into a model that BoTorch sees as an ensemble."""

from gpnuts.ensemble import attaching, paths  # noqa: F401  (they register with torch and BoTorch)
from gpnuts.ensemble.conversion import convert, is_ensemble, unfit
from gpnuts.ensemble.members import evenly_spaced, member_models, select_members
from gpnuts.ensemble.state import is_ensemble_state, load_state_dict
from gpnuts.modules.copying import restored_on_failure

__all__ = [
    "convert",
    "evenly_spaced",
    "is_ensemble",
    "is_ensemble_state",
    "load_state_dict",
    "member_models",
    "restored_on_failure",
    "select_members",
    "unfit",
]
