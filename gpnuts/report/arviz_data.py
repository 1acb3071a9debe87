"""Draws as ArviZ data, for `Hyperposterior` and `gpnuts.ppl` alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import import_extra

Variables = Mapping[str, Tensor | np.ndarray]

_WITHOUT_DRAWS = ("observed_data", "constant_data")
# Independent problems are one chain on the product space: their energies and their work add up.
_OVER_PROBLEMS: dict[str, Any] = {
    "diverging": np.any,
    "energy": np.sum,
    "lp": np.sum,
    "n_steps": np.sum,
    "tree_depth": np.max,
}


def to_inference_data(
    draws: Variables,
    sample_stats: Variables,
    groups: Mapping[str, Variables] | None = None,
    dims: Mapping[str, Mapping[str, Sequence]] | None = None,
) -> Any:
    """Return ArviZ data with the groups `posterior`, `sample_stats` and any others.

    Unless `dims` names them, a variable's dimensions of size one are dropped. Each other is named
    `<name>_dim_<k>`, but the last of a lengthscale, which is `<name>_input`.

    Args:
        draws: `{name: [chain, draw, *shape]}`.
        sample_stats: `{ArviZ name: [chain, draw]}` or `[chain, draw, problem]`.
        groups: By ArviZ's name, such as `log_likelihood` or `prior`, variables like `draws`. Those
            of `observed_data` and `constant_data` are `[*shape]`. An empty group is left out.
        dims: For some variables, `{dimension: labels}` in order. A group may lack the last ones.
    """
    arviz, xarray = (import_extra(module, "arviz") for module in ("arviz", "xarray"))
    stats = {
        name: _OVER_PROBLEMS.get(name, np.mean)(np.atleast_3d(_array(values)), axis=-1)
        for name, values in sample_stats.items()
    }
    datasets = {}
    for group, variables in {"posterior": draws, "sample_stats": stats, **(groups or {})}.items():
        leading = () if group in _WITHOUT_DRAWS else ("chain", "draw")
        arrays = {
            name: xarray.DataArray(*_labelled(name, _array(x), leading, (dims or {}).get(name)))
            for name, x in variables.items()
        }
        if arrays:
            datasets[group] = xarray.Dataset(arrays)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _labelled(
    name: str, values: np.ndarray, leading: tuple[str, ...], own: Mapping[str, Sequence] | None
) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """Return the values, and each of their dimensions with its labels."""
    labels = [*zip(leading, map(range, values.shape), strict=False)]
    shape = values.shape[len(leading) :]
    if own is None:
        sizes = [size for size in shape if size != 1]
        names = [f"{name}_dim_{k}" for k in range(len(sizes))]
        if name.endswith("lengthscale") and sizes and shape[-1] != 1:
            names[-1] = f"{name}_input"
        own = dict(zip(names, map(range, sizes), strict=True))
        values = values.reshape((*values.shape[: len(leading)], *sizes))
    return values, [(dim, np.array(x)) for dim, x in [*labels, *own.items()][: values.ndim]]


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    return torch.as_tensor(values).numpy(force=True).copy()
