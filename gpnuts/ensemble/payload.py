"""What an ensemble adds to its `state_dict()`. `docs/lifecycle.md` describes the format."""

import hashlib
import inspect
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from gpnuts.ensemble.stacking import adjustments_of, original_values
from gpnuts.errors import GPNutsError
from gpnuts.hyperposterior import Hyperposterior
from gpnuts.modules.latent.rows import keeps_no_rows

FORMAT_VERSION = 1
VERSION_KEY = "_gpnuts_format"
PAYLOAD_KEY = "_gpnuts_payload"
EXTRA_KEYS = (VERSION_KEY, PAYLOAD_KEY)
METADATA_KEY = "gpnuts"


@dataclass
class Saved:
    """The state of one fitted model, unpacked.

    Attributes:
        tensors: The entries that the unfitted model's state has too.
        payload: The dictionary under `PAYLOAD_KEY`.
    """

    tensors: dict[str, Tensor]
    payload: dict[str, Any]
    hyperposterior: Hyperposterior

    def check_modules(self, model: Any) -> None:
        """Raise unless the model's kernels and means are of the saved classes and options."""
        if (saved := self.payload.get("modules")) is not None:
            own = _describe_modules(model)
            pairs = [(path, saved.get(path), own.get(path)) for path in sorted({*saved, *own})]
        else:  # Without that entry, the warm start still tells the classes of sampled modules.
            warm = self.hyperposterior.warm if self.payload["unfitted"] else None
            lines = (warm or {}).get("structure", ())
            kinds = {line.split()[0].rpartition(".")[0]: line.split()[-1] for line in lines}
            modules = dict(model.named_modules())
            pairs = [
                (path, kind, type(modules[path]).__name__)
                for path, kind in kinds.items()
                if isinstance(modules.get(path), Kernel | Mean)
            ]
        for path, theirs, ours in pairs:
            if theirs != ours:
                raise mismatch(
                    f"its {path} is {theirs or 'absent'}, and this one's {ours or 'absent'}"
                )

    def hyperposterior_for(self, model: Any) -> Hyperposterior:
        """Return the hyperposterior, which is stale unless a fitted model holds the saved data."""
        saved, current = self.payload["data"], _data_digest(model)
        floats = (x.dtype for x in self.payload["unfitted"].values() if x.is_floating_point())
        dtype = next(floats, None)
        is_same_kind = model.train_targets is not None and model.train_targets.dtype == dtype
        rounding = 1e-12 if is_same_kind and dtype == torch.float64 else 1e-6
        is_fresh = saved.shape == current.shape and torch.allclose(saved, current, rounding, 0.0)
        if is_same_kind and "inputs" in self.payload:
            is_fresh = is_fresh and self.payload["inputs"] == _hash_inputs(model)
        return replace(self.hyperposterior, stale=self.hyperposterior.stale or not is_fresh)


def extra_state(model: Any) -> dict[str, Tensor]:
    """Return the entries that an ensemble adds to its `state_dict()`.

    They are tensors like all the others, because BoTorch and Ax assume so.
    """
    payload = {
        "hyperposterior": model.hyperposterior.state(),
        "unfitted": original_values(model),
        "data": _data_digest(model),
        "inputs": _hash_inputs(model),
        "modules": _describe_modules(model),
        "adjusted": adjustments_of(model),
    }
    if keeps_no_rows(model):
        payload["rows"] = [x.detach().clone() for x in (*model._raw_inputs, model.train_targets)]
    buffer = io.BytesIO()
    torch.save(payload, buffer)
    return {
        VERSION_KEY: torch.tensor(FORMAT_VERSION),
        PAYLOAD_KEY: torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8).clone(),
    }


def with_metadata(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state's entries, and those that BoTorch's own classes keep in its metadata."""
    return dict(state) | {
        f"{path}.{key}".lstrip("."): value
        for path, metadata in getattr(state, "_metadata", {}).items()
        for key, value in metadata.get(METADATA_KEY, {}).items()
    }


def is_ensemble_state(state: Any) -> bool:
    """Return whether this is the state of an ensemble, or of a list that holds one."""
    return isinstance(state, Mapping) and any(
        key.endswith(VERSION_KEY) for key in with_metadata(state)
    )


def require_ensemble_state(state: Any) -> None:
    """Raise unless `is_ensemble_state`."""
    if not is_ensemble_state(state):
        raise GPNutsError(
            "This is not the state_dict() of a model that gpnuts has fitted. To load an ordinary "
            "model's state, call gpnuts.unfit(model) and then model.load_state_dict(state)."
        )


def read_saved(state: Any) -> Saved:
    """Unpack the state of one fitted model, if this version of gpnuts can read it."""
    require_ensemble_state(state)
    if VERSION_KEY not in (state := with_metadata(state)):
        raise mismatch("it was saved from a list of models or from a module that holds a model")
    if (version := int(state[VERSION_KEY])) != FORMAT_VERSION:
        raise GPNutsError(
            f"The state has format version {version}, but this gpnuts reads version "
            f"{FORMAT_VERSION}. Load it with the gpnuts that saved it."
        )
    try:
        data = state[PAYLOAD_KEY].to("cpu", torch.uint8).numpy().tobytes()
        payload = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise GPNutsError(f"The state's {PAYLOAD_KEY} is damaged. Save the model again.") from error
    tensors = {key: value for key, value in state.items() if key not in EXTRA_KEYS}
    return Saved(tensors, payload, Hyperposterior.from_state(payload["hyperposterior"]))


def mismatch(reason: str) -> GPNutsError:
    """Return the error for a state of another model."""
    return GPNutsError(
        f"The saved state does not fit this model: {reason}. Build the model with the class and "
        "the arguments of the one that was saved."
    )


def _describe_modules(model: Any) -> dict[str, str]:
    """Return each kernel's and mean's class and options, such as `MaternKernel(nu=2.5)`."""
    descriptions = {}
    for path, module in model.named_modules():
        if isinstance(module, Kernel | Mean):
            own = inspect.signature(type(module).__init__).parameters.keys() & vars(module).keys()
            values = ((name, vars(module)[name]) for name in sorted(own))
            options = [f"{name}={x}" for name, x in values if type(x) in (int, float, str, bool)]
            descriptions[path] = f"{type(module).__name__}({', '.join(options)})"
    return descriptions


def _hash_inputs(model: Any) -> str:
    """Return a hash of the training inputs. Sums miss a change that is small beside their size."""
    arrays = (x.detach().to("cpu", torch.float64).numpy() for x in model._raw_inputs)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def _data_digest(model: Any) -> Tensor:
    """Return the row count and weighted sums of the data, which rounding hardly changes."""
    sums = [float(model._raw_inputs[0].shape[-2] if model._raw_inputs else 0)]
    for data in (*model._raw_inputs, model.train_targets):
        if data is not None:
            values = data.detach().to("cpu", torch.float64).flatten().nan_to_num(0.0)
            weights = torch.linspace(1, 2, len(values), dtype=torch.float64)
            sums += [float(part @ weights) for part in (values.relu(), (-values).relu())]
    return torch.tensor(sums, dtype=torch.float64)
