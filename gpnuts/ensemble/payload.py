"""What an ensemble adds to its `state_dict()`. `docs/lifecycle.md` describes the format."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpnuts.ensemble.stacking import original_values
from gpnuts.errors import GPNutsError

FORMAT_VERSION = 1
VERSION_KEY = "_gpnuts_format"
PAYLOAD_KEY = "_gpnuts_payload"
EXTRA_KEYS = (VERSION_KEY, PAYLOAD_KEY)


def extra_state(model: Any) -> dict[str, Tensor]:
    """Return the entries that an ensemble adds to its `state_dict()`.

    They are tensors like all the others, because BoTorch and Ax assume so.
    """
    payload = {
        "hyperposterior": model.hyperposterior.state(),
        "unfitted": original_values(model),
        "data": _data_digest(model),
    }
    buffer = io.BytesIO()
    torch.save(payload, buffer)
    return {
        VERSION_KEY: torch.tensor(FORMAT_VERSION),
        PAYLOAD_KEY: torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8).clone(),
    }


def read_payload(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return what `extra_state` packed, if this version of gpnuts can read it."""
    version = int(state[VERSION_KEY])
    if version != FORMAT_VERSION:
        raise GPNutsError(
            f"The state has format version {version}, but this gpnuts reads version "
            f"{FORMAT_VERSION}. Load it with the gpnuts that saved it."
        )
    try:
        data = state[PAYLOAD_KEY].to("cpu", torch.uint8).numpy().tobytes()
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise GPNutsError(f"The state's {PAYLOAD_KEY} is damaged. Save the model again.") from error


def holds_saved_data(model: Any, payload: Mapping[str, Any]) -> bool:
    """Return whether a fitted model's data are those of the model that was saved."""
    saved, current = payload["data"], _data_digest(model)
    return saved.shape == current.shape and torch.allclose(saved, current, rtol=1e-6, atol=0.0)


def _data_digest(model: Any) -> Tensor:
    """Return the row count and weighted sums of the data, which rounding hardly changes."""
    sums = [float(model._num_rows)]
    for data in (*model._raw_inputs, model.train_targets):
        if data is not None:
            values = data.detach().to("cpu", torch.float64).flatten()
            weights = torch.linspace(1, 2, len(values), dtype=torch.float64)
            sums += [float(part @ weights) for part in (values.relu(), (-values).relu())]
    return torch.tensor(sums, dtype=torch.float64)
