"""A private float64 copy of a model, which the fit may rewrite as it likes."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributions import Distribution

from gpnuts.ensemble.stacking import original_of
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import Copier, in_double

Model = TypeVar("Model", bound=nn.Module)


def host_copy(model: Model) -> tuple[Model, list[Any]]:
    """Copy a model to float64 on the CPU, with the tensors that `Module.to` misses.

    Returns:
        The copy, and every tensor, module and prior in it.
    """
    copier = _StrictCopier(model, lambda tensor: in_double(tensor.cpu()))
    copy = copier.copy(model)
    pieces = list({id(piece): piece for piece in copier.copies.values()}.values())
    for piece in pieces:
        if isinstance(piece, Distribution):
            piece._validate_args = False
    return copy, pieces


def parameter_paths(model: nn.Module) -> dict[Tensor, str]:
    """The path of each parameter that a closure may have captured, before a fit or after one."""
    paths: dict[Tensor, str] = {parameter: path for path, parameter in model.named_parameters()}
    for prefix, module in model.named_modules():
        if (original := original_of(module)) is not None:
            for name, tensor in original.tensors.items():
                paths.setdefault(tensor, f"{prefix}.{name}".lstrip("."))
    return paths


class _StrictCopier(Copier):
    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if self.inside_prior and tensor.grad_fn is not None:
            source, is_unchanged = self.parameter_behind(tensor)
            if source is not None and not is_unchanged:
                raise GPNutsError(
                    "A prior was built from a value computed once from "
                    f"{parameter_paths(self.model)[source]}, so it cannot follow that parameter. "
                    "For a fixed prior, detach the value. For a hierarchical one, put the "
                    "parameter in the closure: lambda m: m.lengthscale / m.scale."
                )
        return super().copy_tensor(tensor)
