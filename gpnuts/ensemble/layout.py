"""Where the member dimension sits in an ensemble's tensors.

Inside the model it leads the batch: `... x member x *data_batch x [output] x n`, so that every
batched buffer of the unfitted model broadcasts unchanged. BoTorch wants it just before `q`:
`... x *data_batch x member x q x m`. The two agree unless the model holds a batch of data sets.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from torch import Tensor

from gpnuts.errors import GPNutsError
from gpnuts.modules.inspection import event_rank_of
from gpnuts.modules.latent.kinds import is_latent
from gpnuts.modules.shapes import expand_batch, pick

NO_SINGLE_DATA_SET = (
    "This model holds fantasies, or other data that differ from member to member, so it has no "
    "single data set. Use the model that it was conditioned from."
)


@dataclass(frozen=True)
class Layout:
    """The shapes of an ensemble. `trailing` always counts a tensor's dimensions after the batch.

    Attributes:
        size: The number of members.
        batch: The batch shape of the unfitted model's prior.
        outputs_in_batch: Whether the last batch dimension holds independent outputs.
        event_rank: 2 for a multitask prior over `n x tasks`, else 1.
    """

    size: int
    batch: tuple[int, ...]
    outputs_in_batch: bool
    event_rank: int

    @property
    def of_data(self) -> Layout:
        """The layout of tensors that have no batch dimension for outputs, such as test points."""
        if not self.outputs_in_batch:
            return self
        return replace(self, batch=self.batch[:-1], outputs_in_batch=False)

    def dim(self, trailing: int) -> int:
        """Return the member dimension, counted from the right."""
        return -1 - len(self.batch) - trailing

    def expand(self, tensor: Tensor, trailing: int) -> Tensor:
        """Broadcast a tensor over the members and the batch, without copying it."""
        return expand_batch(tensor, (self.size, *self.batch), trailing)

    def pick(self, tensor: Tensor, member: int, trailing: int) -> Tensor:
        """Return one member's part of a tensor that may be shared by all of them."""
        return pick(tensor, self.dim(trailing), member)

    def stack(self, tensors: Sequence[Tensor], trailing: int) -> Tensor:
        """Join one tensor from each member."""
        expanded = [expand_batch(tensor, self.batch, trailing) for tensor in tensors]
        return torch.stack(expanded, dim=self.dim(trailing))

    def insert(self, tensor: Tensor) -> Tensor:
        """Give a `... x q x k` tensor that all members share a member dimension of size 1."""
        data = self.of_data
        return expand_batch(tensor, data.batch, 2).unsqueeze(data.dim(2))

    def inward(self, tensor: Tensor) -> Tensor:
        """Move the member dimension of a `... x member x q x k` tensor to its place inside."""
        return tensor.movedim(-3, self.of_data.dim(2))

    def outward(self, tensor: Tensor) -> Tensor:
        """Undo `inward`."""
        return tensor.movedim(self.of_data.dim(2), -3)

    def as_targets(self, Y: Tensor) -> Tensor:
        """Turn BoTorch's `... x q x m` outcomes into the layout of GPyTorch's targets."""
        if self.event_rank == 2:
            return Y
        if self.outputs_in_batch:
            return Y.mT
        if Y.shape[-1] != 1:
            raise GPNutsError(f"Expected one column of outcomes, but got shape {tuple(Y.shape)}.")
        return Y.squeeze(-1)

    def as_outcomes(self, targets: Tensor) -> Tensor:
        """Undo `as_targets`."""
        if self.event_rank == 2:
            return targets
        return targets.mT if self.outputs_in_batch else targets.unsqueeze(-1)


def unfitted_layout(model: Any, size: int) -> Layout:
    """Return the layout that an unfitted model takes on with `size` members."""
    if is_latent(model):
        return Layout(size, (), False, 1)
    event_rank = event_rank_of(model)
    shapes = [x.shape[:-2] for x in model.train_inputs or ()]
    if model.train_targets is not None:
        shapes.append(model.train_targets.shape[:-event_rank])
    noise = getattr(getattr(model.likelihood, "noise_covar", None), "raw_noise", None)
    if noise is not None and event_rank == 1:
        shapes.append(noise.shape[:-1])
    outputs_in_batch = isinstance(model, BatchedMultiOutputGPyTorchModel) and model.num_outputs > 1
    return Layout(size, tuple(torch.broadcast_shapes(*shapes)), outputs_in_batch, event_rank)


def one_data_set(data: Tensor, rank: int) -> Tensor:
    """Drop the dimensions before the last `rank`, along which the data must only repeat."""
    first = data[(0,) * (data.dim() - rank)]
    if not torch.allclose(data, first, 0, 0, equal_nan=True):
        raise GPNutsError(NO_SINGLE_DATA_SET)
    return first
