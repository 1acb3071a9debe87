"""Translates BoTorch's shapes for new rows into those of an ensemble's training data."""

from torch import Tensor

from gpnuts.ensemble.layout import Layout
from gpnuts.errors import GPNutsError


def inputs_inward(X: Tensor, Y: Tensor, layout: Layout) -> Tensor:
    """Put the member dimension of new inputs in its place, or insert one."""
    X = X.unsqueeze(-1) if X.dim() == 1 else X
    if X.dim() < -layout.of_data.dim(2):
        return X
    return layout.inward(X) if _has_member_dim(X, Y, layout.size) else layout.insert(X)


def outcomes_inward(tensor: Tensor, layout: Layout) -> Tensor:
    """Put the member dimension of new outcomes or of their noise in its place, if they have one."""
    if tensor.dim() < -layout.of_data.dim(2):
        return tensor.reshape(-1, 1) if tensor.dim() < 2 else tensor
    if tensor.shape[-3] not in (1, layout.size):
        raise GPNutsError(
            f"A batched tensor of shape {tuple(tensor.shape)} must have the ensemble's "
            f"{layout.size} members, or 1, in dimension -3. Try unsqueeze(-3)."
        )
    return layout.inward(tensor)


def _has_member_dim(X: Tensor, Y: Tensor, size: int) -> bool:
    """Tell `... x member x q x d` from the `... x q x d` that `Y` was predicted at."""
    if X.dim() != Y.dim() - 1:
        return X.dim() >= Y.dim()
    as_members, as_batch = X.shape[-3] in (1, size), X.shape[-3] == Y.shape[-4]
    if as_members and as_batch and not (X[..., :1, :, :] == X).all():
        raise GPNutsError(
            f"Dimension -3 of X, of shape {tuple(X.shape)}, could be the members or a t-batch. "
            "Give X as many dimensions as Y, with unsqueeze(-3) for a t-batch."
        )
    return as_members
