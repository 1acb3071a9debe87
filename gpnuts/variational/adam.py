"""The state of the compiled Adam, which can stand in for a `torch.optim.Adam`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.backends.eager import as_point
from gpnuts.variational.loop import UPDATES

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam:
    """What `loop.run` needs to update `size` numbers; the attributes are its arguments."""

    def __init__(self, size: int) -> None:
        self.settings = (0.0, 0.9, 0.999, 1e-8)
        self.moments, self.clock = np.zeros((2, size)), np.zeros(3, dtype=np.int64)
        self.average = np.zeros(size)

    def read(self, optimizer: torch.optim.Optimizer, params: Sequence[Tensor]) -> bool:
        """Take over an optimiser's settings and state, if it is plain Adam on all the params."""
        if type(optimizer) is not torch.optim.Adam or len(optimizer.param_groups) > 1:
            return False
        (group,) = optimizer.param_groups
        is_other = any(group[key] for key in ("weight_decay", "amsgrad", "maximize"))
        if is_other or [*map(id, group["params"])] != [*map(id, params)]:
            return False
        first, second = map(float, group["betas"])
        self.settings = float(group["lr"]), first, second, float(group["eps"])
        if states := [optimizer.state[x] for x in params if optimizer.state[x]]:
            self.clock[UPDATES] = int(states[0]["step"])
            self.moments[:] = [as_point([state[key] for state in states]) for key in _MOMENTS]
        return True

    def write(self, optimizer: torch.optim.Optimizer, params: Sequence[Tensor]) -> None:
        """Give the state back."""
        moments = (shaped_like(params, row.copy()) for row in self.moments)
        for x, *own in zip(params, *moments, strict=True):
            step = torch.tensor(float(self.clock[UPDATES]))
            optimizer.state[x] = dict(zip(_MOMENTS, own, strict=True), step=step)


def shaped_like(params: Sequence[Tensor], flat: np.ndarray) -> list[Tensor]:
    """Return views of `flat` in the shapes of the params, which it holds end to end."""
    parts = torch.from_numpy(flat).split([x.numel() for x in params])
    return [part.view(x.shape) for part, x in zip(parts, params, strict=True)]
