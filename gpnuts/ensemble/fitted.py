"""What every fitted model can do, whether it is an `Ensemble` or one of BoTorch's own classes."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NoReturn

from botorch.models.gpytorch import GPyTorchModel
from torch import Tensor

from gpnuts.ensemble.ownership import changing
from gpnuts.ensemble.payload import Saved, read_saved
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.handover import Adjustments


class Fitted(GPyTorchModel):
    """Comes before the user's class in the bases of a fitted model.

    The class and static methods take a model in any state, fitted or not.
    """

    hyperposterior: Hyperposterior
    num_mcmc_samples: Any
    train_inputs: Any
    train_targets: Any
    _original_train_inputs: Any
    _given_noise: Tensor | None = None

    def custom_fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse `fit_gpytorch_mll`, which would collapse all members onto one optimum."""
        raise GPNutsError(
            "This model is a fully Bayesian ensemble. Call gpnuts.unfit(model) before a MAP fit, "
            "or gpnuts.fit_fully_bayesian(model) to sample again."
        )

    @classmethod
    @abstractmethod
    def _install(
        cls,
        model: Any,
        positions: Tensor,
        hyperposterior: Hyperposterior,
        buffers: Mapping[str, Tensor],
        adjustments: Adjustments,
        data: Any,
    ) -> None:
        """Make a model the ensemble of these draws of a new fit."""

    @classmethod
    @abstractmethod
    def _restore(cls, model: Any, saved: Saved) -> None:
        """Make a model the ensemble that was saved."""

    @staticmethod
    @abstractmethod
    def _reset(model: Any) -> None:
        """Make a model an unfitted one of its current data."""

    @abstractmethod
    def _select(self, positions: Tensor) -> None:
        """Take these draws as the members, and change nothing else."""

    @abstractmethod
    def _member(self, member: int) -> Any:
        """Return one member as an ordinary model in eval mode."""

    def _load_own(self, state_dict: Any) -> None:
        with changing(self):
            self._kind._restore(self, read_saved(state_dict))

    @property
    def _kind(self) -> type["Fitted"]:
        """The class that gpnuts has put before the user's."""
        return next(cls for cls in type(self).__mro__[1:] if cls.__module__.startswith(__package__))

    @property
    def _raw_inputs(self) -> tuple[Tensor, ...]:
        inputs = tuple(self.train_inputs or ())
        if self._has_transformed_inputs:
            return self._original_train_inputs, *inputs[1:]
        return inputs
