"""Fully Bayesian GPs for the price of a MAP fit, on the model you already have."""

import importlib
from typing import TYPE_CHECKING, Any

from gpnuts.errors import GPNutsError, GPNutsWarning

if TYPE_CHECKING:
    from gpnuts.ensemble import (
        as_single_model,
        load_state_dict,
        member_models,
        select_members,
        unfit,
    )
    from gpnuts.ensemble.additive import predict_components
    from gpnuts.ensemble.scoring import log_predictive_density
    from gpnuts.export import export_predictor
    from gpnuts.fit import compile_potential, fit_fully_bayesian, to_world
    from gpnuts.models import SaasGP
    from gpnuts.predict.compiled import compile_acquisition

__version__ = "0.1.0"

__all__ = [
    "GPNutsError",
    "GPNutsWarning",
    "SaasGP",
    "as_single_model",
    "compile_acquisition",
    "compile_potential",
    "export_predictor",
    "fit_fully_bayesian",
    "load_state_dict",
    "log_predictive_density",
    "member_models",
    "predict_components",
    "select_members",
    "to_world",
    "unfit",
]

# Loaded on first use, so that `import gpnuts` costs nothing and extras stay optional.
_MODULE_OF = {
    "SaasGP": "models",
    "as_single_model": "ensemble",
    "compile_acquisition": "predict.compiled",
    "compile_potential": "fit",
    "export_predictor": "export",
    "fit_fully_bayesian": "fit",
    "load_state_dict": "ensemble",
    "log_predictive_density": "ensemble.scoring",
    "member_models": "ensemble",
    "predict_components": "ensemble.additive",
    "select_members": "ensemble",
    "to_world": "fit",
    "unfit": "ensemble",
}
_SUBMODULES = ("acquisition", "ax", "plots", "ppl")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"gpnuts.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"gpnuts.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'gpnuts' has no attribute {name!r}")


def __dir__() -> list[str]:
    # `help` loads all that is listed, and `ax` needs its extra.
    return [*__all__, "__version__", *(name for name in _SUBMODULES if name != "ax")]
