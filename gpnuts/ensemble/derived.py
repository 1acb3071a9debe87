"""What a model's own code derives from a draw before it predicts."""

from collections.abc import Mapping
from typing import Any

import torch
from botorch.models.model import Model
from gpytorch.utils.grid import ScaleToBounds
from torch import Tensor

from gpnuts.ensemble.single import training_pass
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.inspection import learned_buffers, named_tensors
from gpnuts.modules.numerics import exact_numerics


def with_derived(model: Any, raw_members: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Add to the members the tensors that an unfitted model sets from them.

    `MultiTaskGP.eval` fills in the rows of unobserved tasks. A buffer that is learned in train
    mode, such as `Normalize`'s bounds after a `Warp`, is learned here unless the draws include it.
    """
    learns = learned_buffers(model)
    may_differ = any(path.startswith("input_transform.") for path in raw_members) or any(
        isinstance(module, ScaleToBounds) for module in model.modules()
    )
    learns = learns if may_differ and learns.isdisjoint(raw_members) else set()
    if not learns and type(model).eval in (Model.eval, torch.nn.Module.eval):
        return dict(raw_members)
    size, template = len(next(iter(raw_members.values()))), private_copy(model, in_double)

    @torch.no_grad()
    def derive(member: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        single = private_copy(template).train()
        tensors = named_tensors(single)
        for path, value in raw_members.items():
            tensors[path].data = value[member].to(tensors[path], copy=True)
        start = {path: value.detach().clone() for path, value in single.named_parameters()}
        if learns:
            with exact_numerics(on_host=False):
                training_pass(single)
        return start, named_tensors(single.eval())

    tried = [derive(member) for member in sorted({0, size // 2, size - 1})]
    changed = [
        path
        for path in (*dict(model.named_parameters()), *learns)
        if any(not new[path].equal(old.get(path, tried[0][1][path])) for old, new in tried)
    ]
    states = [derive(member)[1] for member in range(size)] if changed else []
    return {**raw_members, **{path: torch.stack([s[path] for s in states]) for path in changed}}
