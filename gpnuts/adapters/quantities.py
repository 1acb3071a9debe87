"""What is recorded for each draw, and which functions of it the data can identify."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from gpytorch import kernels
from torch import Tensor, nn

from gpnuts.adapters.parameters import Hyperparameter, load
from gpnuts.adapters.priors.monotone import Values

NATURAL, SHOWN, DERIVED, COVARIANCE, BUFFER, LOG_LIKELIHOOD = range(6)
Key = tuple[int, str]
"""The kind of a quantity, and its name."""

# Where the interchangeable components of a mixture lie in its parameters.
_COMPONENT_AXES = {
    (kernels.SpectralMixtureKernel, "mixture_weights"): -1,
    (kernels.SpectralMixtureKernel, "mixture_means"): -3,
    (kernels.SpectralMixtureKernel, "mixture_scales"): -3,
    (kernels.SpectralDeltaKernel, "Z"): -2,
}


class Quantities:
    """The reports of a model's density.

    A module may list in `unidentified` parameters that convergence should not be judged on.

    Args:
        model: A private copy.
        probes: A valid value for each sampled parameter.
        buffers: The paths of buffers that the model learns from its sampled parameters.

    Attributes:
        keys: One for each report. `NATURAL`: a sampled parameter. `SHOWN`: its attribute, where
            that differs. `DERIVED`: named in a module's `derived_quantities`. `COVARIANCE`: a task
            covariance. `BUFFER`: one of `buffers`.
    """

    def __init__(self, model: nn.Module, probes: Values, buffers: list[str]) -> None:
        load(probes)
        self._readers: dict[Key, Callable[[], Tensor]] = {}
        self._hidden: set[str] = set()
        paths = {module: f"{path}.".lstrip(".") for path, module in model.named_modules()}
        for parameter in probes:
            self._readers[NATURAL, parameter.name] = partial(getattr, parameter, "natural")
            if parameter.reported() is not parameter.natural:
                self._readers[SHOWN, parameter.name] = parameter.reported
            owner = parameter.owner
            if parameter.attribute in getattr(owner, "unidentified", ()):
                self._hidden.add(parameter.name)
            elif isinstance(owner, kernels.IndexKernel):
                self._replace(parameter, f"{paths[owner]}covar_matrix", owner._eval_covar_matrix)
            elif parameter.attribute == "task_noise_covar_factor":
                reader = partial(getattr, owner, "task_noise_covar")
                self._replace(parameter, f"{paths[owner]}task_noise_covar", reader)
        for module, path in paths.items():
            for name in getattr(module, "derived_quantities", ()):
                self._readers[DERIVED, path + name] = partial(getattr, module, name)
        for path in buffers:
            self._readers[BUFFER, path] = partial(model.get_buffer, path)
        self.keys = [*self._readers, (LOG_LIKELIHOOD, "log likelihood")]
        axes = {p: _COMPONENT_AXES.get((type(p.owner), p.attribute)) for p in probes}
        self._mixtures = {p.name: axis for p, axis in axes.items() if axis is not None}
        self._twins = list(_twins(paths, list(probes)))

    def report(self, log_likelihood: Tensor) -> list[Tensor]:
        """The value of each key, at the parameters that the model holds now."""
        return [*(read() for read in self._readers.values()), log_likelihood]

    def identified(self, reports: list[np.ndarray], label: str) -> dict[str, np.ndarray]:
        """Quantities `[chain, draw, ...]` that no relabelling or rotation changes."""
        named = {
            name: report
            for (kind, name), report in zip(self.keys, reports, strict=True)
            if kind not in (SHOWN, BUFFER) and name not in self._hidden
        }
        for name, axis in self._mixtures.items():
            named[name] = np.sort(named[name], axis)
        for names in self._twins:
            if all(name in named for name in names):
                named.update(zip(names, np.sort([named[name] for name in names], 0), strict=True))
        return {label + name: value for name, value in named.items()}

    def _replace(self, parameter: Hyperparameter, name: str, read: Callable[[], Tensor]) -> None:
        self._hidden.add(parameter.name)
        self._readers[COVARIANCE, name] = read


def _twins(paths: dict[nn.Module, str], sampled: list[Hyperparameter]) -> Iterator[list[str]]:
    """Names of corresponding parameters in terms of a sum or product that could swap places."""
    for module in paths:
        if not isinstance(module, kernels.AdditiveKernel | kernels.ProductKernel):
            continue
        groups = defaultdict(list)
        for term in dict.fromkeys(module.kernels):
            form = tuple((type(m), str(getattr(m, "active_dims", None))) for m in term.modules())
            for parameter in sampled:
                if parameter.name.startswith(paths[term]):
                    local_name = parameter.name.removeprefix(paths[term])
                    groups[form, local_name, parameter.shape].append(parameter.name)
        yield from (names for names in groups.values() if len(names) > 1)
