"""The data of a latent GP, which each class keeps in a way of its own, or not at all.

During a fit and as an ensemble, each holds them as an `ExactGP` does: untransformed `train_inputs`,
and `train_targets` after any outcome transform.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from botorch.models import PairwiseGP
from botorch.models.model import Model
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.latent.kinds import in_support, is_latent, strategy_of, variational_gp
from gpnuts.modules.numerics import exact_numerics

_LENT = "_holds_rows_for_gpnuts"


class Rows(NamedTuple):
    """Inputs `[n, d]`, with targets `[n]` or comparisons `[c, 2]`."""

    inputs: Tensor
    targets: Tensor


def holds_rows(model: Any) -> bool:
    """Return whether a latent GP has data of its own."""
    holders = (model, variational_gp(model))
    return any(getattr(holder, "train_targets", None) is not None for holder in holders)


def keeps_no_rows(model: Any) -> bool:
    """Return whether a fitted model has its data from `data`, so that one built alike has none."""
    gp = variational_gp(model)
    return _LENT in vars(model) and (gp is model or not hasattr(gp, "train_targets"))


def rows_of(model: Any, data: Any = None) -> Rows:
    """Return the data of a latent GP, fitted or not.

    Args:
        model: If there are `data`, its outcome transform learns from them.
        data: `(X, Y)` in the user's units, which replace the model's own.
    """
    if data is not None:
        return _given(model, data)
    if not holds_rows(model):
        fix = "Pass data=(X, Y) to fit_fully_bayesian"
        fix = "Call its set_train_data" if isinstance(model, PairwiseGP) else fix
        raise GPNutsError(f"{type(model).__name__} holds no training data. {fix}.")
    if isinstance(model, PairwiseGP):
        own: Any = model.unconsolidated_datapoints, model.unconsolidated_comparisons
        return Rows(*own)
    holder = model if hasattr(model, "train_targets") else variational_gp(model)
    inputs = getattr(holder, "train_inputs", None)
    inputs = inputs[0] if isinstance(inputs, list | tuple) else inputs
    if getattr(holder, "_has_transformed_inputs", False):
        inputs = holder._original_train_inputs
    rows = as_rows(model, inputs, holder.train_targets)
    return rows if holder is model else rows._replace(inputs=_untransformed(model, rows.inputs))


def as_rows(model: Any, X: Any, Y: Any) -> Rows:
    """Return a variational GP's data as floats on its device, in the shapes of `Rows`."""
    like = strategy_of(model).inducing_points
    try:
        X, Y = (torch.as_tensor(x, device=like.device).detach() for x in (X, Y))
    except (TypeError, ValueError, RuntimeError) as error:
        raise GPNutsError(f"The data must be tensors or arrays of numbers: {error}") from error
    X = X if X.is_floating_point() else X.to(like)
    inputs = X.unsqueeze(-1) if X.dim() == 1 else X
    targets = Y.squeeze(-1) if Y.dim() == 2 else Y
    if inputs.dim() != 2 or targets.shape != inputs.shape[:1]:
        raise GPNutsError(
            f"A latent GP takes n x d inputs and n targets, but these have the shapes "
            f"{list(X.shape)} and {list(Y.shape)}. For several outputs or data sets, fit one model "
            "for each."
        )
    return Rows(inputs, targets if targets.is_floating_point() else targets.to(inputs))


def hold_rows(model: Any, rows: Rows) -> None:
    """Give an unfitted latent GP data as an `ExactGP` has them, and put it in train mode."""
    model.train()
    if not hasattr(model, "train_targets"):
        vars(model)[_LENT] = True
    model.train_inputs, model.train_targets = (rows.inputs,), rows.targets


def release_rows(model: Any) -> None:
    """Undo `hold_rows`. A model that keeps data elsewhere gets the present ones there."""
    if is_latent(model):
        vars(model).pop("prediction_strategy", None)
    if vars(model).pop(_LENT, False):
        (inputs,), targets = model.train_inputs, model.train_targets
        del model.train_inputs, model.train_targets
        if (gp := variational_gp(model)) is not model:
            gp.train_inputs, gp.train_targets = [_transformed(model, inputs)], targets


@torch.no_grad()
def check_rows(model: Any, rows: Rows) -> None:
    """Raise unless the likelihood of an unfitted model in float64 can have given these data."""
    if not all(x.isfinite().all() for x in rows):
        raise GPNutsError("The data hold NaN or infinite values. Drop those rows.")
    if isinstance(model, PairwiseGP):
        check_comparisons(rows.targets, len(rows.inputs))
        return
    targets = rows.targets.double()
    with exact_numerics(on_host=False):
        distribution = model.likelihood(torch.zeros_like(targets))
        if (is_valid := in_support(distribution, targets)).all():
            is_valid = distribution.log_prob(targets).isfinite()
    if len(wrong := (~is_valid).nonzero()):
        row = int(wrong[0, -1])
        raise GPNutsError(
            f"{len(wrong)} of the targets are outside the support of "
            f"{type(model.likelihood).__name__}, such as {float(targets[row]):g} in row {row}. "
            "Labels must be 0 or 1, counts whole and not negative, and proportions strictly "
            "between 0 and 1. Correct them, and leave out any outcome transform."
        )


def check_comparisons(comparisons: Tensor, count: int) -> None:
    """Raise unless each of the comparisons names two different ones of `count` points."""
    if comparisons.dim() != 2 or comparisons.shape[-1] != 2:
        raise GPNutsError(
            f"Comparisons must have the shape [c, 2], not {list(comparisons.shape)}. For a batch "
            "of data sets, fit one model for each."
        )
    is_missing = ((comparisons < 0) | (comparisons >= count)).any(-1)
    faults = {
        f"names a missing point: there are {count}, numbered from 0": is_missing,
        "compares a point with itself": comparisons[:, 0] == comparisons[:, 1],
    }
    for fault, is_wrong in faults.items():
        if is_wrong.any():
            first = int(is_wrong.nonzero()[0])
            raise GPNutsError(
                f"Comparison {first}, {comparisons[first].tolist()}, {fault}. Correct or drop it."
            )


def _given(model: Any, data: Any) -> Rows:
    if not isinstance(data, list | tuple) or len(data) != 2:
        raise GPNutsError(f"data must be a pair (X, Y), but it is a {type(data).__name__}.")
    inputs, targets = as_rows(model, *data)
    if isinstance(model, Model) and (transform := getattr(model, "outcome_transform", None)):
        targets = transform.train()(targets.unsqueeze(-1), X=inputs)[0].squeeze(-1)
    return Rows(inputs, targets)


@torch.no_grad()
def _transformed(model: Any, inputs: Tensor) -> Tensor:
    transform = getattr(model, "input_transform", None)
    return inputs if transform is None else transform.preprocess_transform(inputs)


@torch.no_grad()
def _untransformed(model: Any, stored: Tensor) -> Tensor:
    """BoTorch's variational GP keeps its inputs only as its transform has left them."""
    if not hasattr(model, "input_transform"):
        return stored
    transform, candidates = private_copy(model.input_transform, in_double).eval(), [stored.double()]
    with suppress(NotImplementedError):
        candidates.insert(0, transform.untransform(stored.double()))
    for inputs in candidates:
        with suppress(RuntimeError, IndexError):
            again = transform.preprocess_transform(inputs)
            if again.shape == stored.shape and again.allclose(stored.double(), equal_nan=True):
                return inputs.to(stored)
    raise GPNutsError(
        f"{type(model).__name__} keeps only transformed inputs, and its "
        f"{type(transform).__name__} cannot be undone. Pass data=(X, Y) to fit_fully_bayesian."
    )
