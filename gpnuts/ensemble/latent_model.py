"""What differs in the ensemble of a variational GP or a preference model: its data and calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from botorch.models import PairwiseGP
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from torch import Size, Tensor

from gpnuts.ensemble.caching import Caching, Inputs, as_matrices
from gpnuts.ensemble.gaussians import gaussians_of, give_gaussian, latent_predictor
from gpnuts.ensemble.model import Ensemble
from gpnuts.ensemble.normals import normal
from gpnuts.ensemble.outputs import Unsupported
from gpnuts.ensemble.single import take_member
from gpnuts.errors import GPNutsError
from gpnuts.modules.copying import in_double, private_copy
from gpnuts.modules.latent.rows import Rows, as_rows, check_comparisons, check_rows, release_rows
from gpnuts.predict.predictor import Predictor


class LatentEnsemble(Ensemble, Caching):
    """An `Ensemble` whose members share their targets, and predict from `gaussians`."""

    def __call__(self, X: Tensor, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        if kwargs:
            raise Unsupported(f"The ensemble of a latent GP takes no keyword {next(iter(kwargs))}.")
        (X,) = as_matrices(X)
        if isinstance(self, PairwiseGP):  # It is the one class that transforms in this call.
            X = self.eval().transform_inputs(X)
        if prior or settings.prior_mode.on():
            return self.forward(X)
        return normal(*self._predictor({})([X]), 1)

    @property
    def num_outputs(self) -> int:
        """The number of outputs."""
        return 1

    def set_train_data(self, inputs: Any = None, targets: Any = None, **kwargs: Any) -> None:
        """Replace the data and keep the members, which marks the hyperposterior as stale."""
        inputs = kwargs.get("datapoints", inputs)
        inputs = inputs[0] if isinstance(inputs, list | tuple) else inputs
        targets = kwargs.get("comparisons", targets)
        inputs = self._raw_inputs[0] if inputs is None else inputs
        self._hold(self._as_rows(inputs, self.train_targets if targets is None else targets), ())

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """Return a copy that also holds new rows. The members keep their hyperparameters.

        Args:
            X: `q x d`.
            Y: `q x 1` observations, or `c x 2` comparisons among those points.
            noise: Must be `None`.
            kwargs: Are ignored.
        """
        X, Y = self._as_rows(X, Y)
        if self._is_botorch and hasattr(self, "outcome_transform"):
            Y = self.eval().outcome_transform(Y.unsqueeze(-1), X=X)[0].squeeze(-1)
        return self.get_fantasy_model(X, Y, noise=noise)

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **kwargs: Any) -> Self:
        """Return a copy that also holds new rows, with targets like `train_targets`."""
        if kwargs.get("noise") is not None:
            raise GPNutsError("A latent GP's likelihood takes no noise for new rows. Leave it out.")
        (X, Y), (old,) = self._as_rows(as_matrices(inputs)[0], targets), self._raw_inputs
        Y = Y + len(old) if isinstance(self, PairwiseGP) else Y
        rows = Rows(
            torch.cat([old, X.to(old)]), torch.cat([self.train_targets, Y.to(self.train_targets)])
        )
        model = private_copy(self)
        model._hold(rows, (*self._added_rows, (len(X), False)))
        return model.eval()

    def fantasize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: each fantasy would need Gaussians of its own, and labels have no gradient."""
        raise Unsupported(
            "The ensemble of a latent GP has no fantasies. Use an acquisition function that needs "
            "none, such as qLogNoisyExpectedImprovement or qExpectedUtilityOfBestOption."
        )

    def _as_rows(self, X: Any, Y: Any) -> Rows:
        if not isinstance(self, PairwiseGP):
            rows = as_rows(self, X, Y)
        else:
            rows = Rows(as_matrices(X)[0], Y.long())
            check_comparisons(rows.targets, len(rows.inputs))
        if rows.inputs.shape[1:] != (columns := self._raw_inputs[0].shape[1:]):
            raise GPNutsError(
                f"The inputs have shape {list(rows.inputs.shape)}, but must be n x {columns[0]}."
            )
        return rows

    def _hold(self, rows: Rows, added_rows: tuple) -> None:
        check_rows(take_member(self, 0, in_double), rows)
        was_training = self.training
        self.train()
        if isinstance(self, PairwiseGP):  # BoTorch's functions read its own copies of the data.
            single = take_member(self, 0)
            single.set_train_data(*rows, update_model=False)
            self._buffers |= single._buffers | {"utility": None}
            self.n, self.m = single.n, single.m
        self.train_inputs, self.train_targets = (rows.inputs,), rows.targets
        self._added_rows, self.hyperposterior = added_rows, replace(self.hyperposterior, stale=True)
        self.train(was_training)

    def _build_predictor(self, kwargs: dict[str, Any]) -> Predictor:
        return latent_predictor(self)

    def _member(self, member: int) -> Any:
        model = take_member(self, member)
        release_rows(model.train(False) if isinstance(self, PairwiseGP) else model)
        (gaussian,) = gaussians_of(self._private(in_double), range(member, member + 1))
        give_gaussian(model.train(False), gaussian)
        return model

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        inputs, targets = map(fn, (self._raw_inputs[0], self.train_targets))
        if inputs is not self._raw_inputs[0] or targets is not self.train_targets:
            was_training = self.training
            super()._apply(fn, *args, **kwargs).train()
            self.train_inputs, self.train_targets = (inputs,), targets
            return self.train(was_training)
        return super()._apply(fn, *args, **kwargs)

    @property
    def _aug_batch_shape(self) -> Size:
        return Size([self.num_mcmc_samples])
