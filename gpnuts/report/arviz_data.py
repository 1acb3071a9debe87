"""Draws as ArviZ data, for `Hyperposterior` and `gpnuts.ppl` alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpnuts.errors import import_extra

# Independent problems are one chain on the product space: their energies and their work add up.
_OVER_PROBLEMS: dict[str, Any] = {
    "diverging": np.any,
    "energy": np.sum,
    "lp": np.sum,
    "n_steps": np.sum,
    "tree_depth": np.max,
}


def to_inference_data(
    draws: Mapping[str, Tensor | np.ndarray], sample_stats: Mapping[str, Tensor | np.ndarray]
) -> Any:
    """Return ArviZ data with the groups `posterior` and `sample_stats`.

    Dimensions of size one are dropped. Each other is named `<name>_dim_<k>`, but the last of a
    lengthscale, which is `<name>_input`.

    Args:
        draws: `{name: [chain, draw, *shape]}`.
        sample_stats: `{ArviZ name: [chain, draw]}` or `[chain, draw, problem]`.
    """
    arviz = import_extra("arviz", "arviz")
    posterior, dims = {}, {}
    for name, values in draws.items():
        shape = values.shape[2:]
        sizes = [size for size in shape if size != 1]
        posterior[name] = _array(values).reshape(*values.shape[:2], *sizes)
        dims[name] = [f"{name}_dim_{k}" for k in range(len(sizes))]
        if name.endswith("lengthscale") and sizes and shape[-1] != 1:
            dims[name][-1] = f"{name}_input"
    stats = {
        name: _OVER_PROBLEMS.get(name, np.mean)(np.atleast_3d(_array(values)), axis=-1)
        for name, values in sample_stats.items()
    }
    groups = {"posterior": posterior, "sample_stats": stats}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, dims=dims)
    return arviz.from_dict(groups, dims=dims)


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    return torch.as_tensor(values).numpy(force=True).copy()
