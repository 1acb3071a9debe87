"""`export_predictor`: record, write, run and compare, and only then put the file in its place."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpnuts import __version__
from gpnuts.compiler.graph import Node
from gpnuts.errors import GPNutsError, import_extra
from gpnuts.export import onnx_file, torch_file
from gpnuts.export.capture import INPUT, OUTPUTS, Moments

_FORMATS = {".onnx": onnx_file, ".pt2": torch_file}
_POINTS = 12  # Of the training inputs, and as many between them.
# A file may be off by this share of the predictions' spread, and by so many of the model's own
# rounding errors.
_TOLERANCE, _ROUNDINGS = 1e-6, 10


def export_predictor(
    model: torch.nn.Module, path: str | os.PathLike[str], observation_noise: bool = False
) -> None:
    """Write a fitted model's predictions as a file that needs none of gpnuts, GPyTorch and BoTorch.

    The file takes `X`, `q x d` in the user's units. It returns the mixture's `mean` and `variance`,
    `q x m`, and `member_mean` and `member_variance`, `S x q x m`. All are float64. It contains the
    training inputs. A failure leaves no file, and an existing one as it was.

    Args:
        model: A fitted model, or a list that holds some. It stays as it is.
        path: Ends in `.onnx`, which needs the extra `onnx`, or in `.pt2`, for `torch.export.load`.
        observation_noise: Whether the variances include the noise.

    Raises:
        GPNutsError: If the model's Python branches on the test points, if the format lacks one of
            its operations, or if the file does not predict what the model does.
    """
    target = _target(path)
    if not isinstance(observation_noise, bool):
        raise GPNutsError(
            f"observation_noise must be True or False, not a {type(observation_noise).__name__}. "
            "Add known noise to the file's variances yourself."
        )
    suffix = Path(path).suffix.lower()
    with torch.inference_mode(False), torch.no_grad():
        moments = Moments(model, observation_noise)
        points = _valid_points(moments.rows)
        outputs = moments.graph(points[-1:])
        metadata = _metadata(outputs, moments, observation_noise)
        # In the same folder, because only there is a rename all or nothing.
        with tempfile.TemporaryDirectory(prefix=".gpnuts", dir=target.parent) as folder:
            draft = Path(folder, f"predictor{suffix}")
            _FORMATS[suffix].write(outputs, metadata, draft)
            _verify(_FORMATS[suffix].read(draft), moments, points)
            if target.exists():  # The file holds data, so one that was private stays so.
                draft.chmod(target.stat().st_mode)
            draft.replace(target)


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _FORMATS:
        raise GPNutsError(f"The path must end in .onnx or .pt2, but it is {path!r}.")
    target = Path(path).expanduser().resolve()
    if target.is_dir() or not target.parent.is_dir():
        problem = "is a folder" if target.is_dir() else "is in a folder that does not exist"
        raise GPNutsError(f"{path} {problem}. Name a file in an existing folder.")
    if Path(path).suffix.lower() == ".onnx":
        for module in "onnx", "onnxruntime":
            import_extra(module, "onnx")
    return target


def _valid_points(rows: Tensor) -> Tensor:
    """Return training inputs, and then points between them. Columns of labels keep their values."""
    if not len(rows):
        return torch.linspace(0.05, 0.95, 2 * _POINTS).double().outer(rows.new_ones(rows.shape[1]))
    chosen = rows[torch.linspace(0, len(rows) - 1, _POINTS).round().long()]
    is_label = (rows == rows.round()).all(0)
    return torch.cat([chosen, chosen.where(is_label, chosen.lerp(chosen.roll(5, 0), 0.37))])


def _metadata(outputs: Sequence[Node], moments: Moments, noise: bool) -> dict[str, Any]:
    def shape(node: Node) -> list[int | str]:
        *batch, rows, width = node.shape
        return [*batch, "q" if rows == 1 else f"{rows}*q", width]

    return {
        "version": __version__,
        "inputs": {INPUT: ["q", moments.rows.shape[1]]},
        "outputs": dict(zip(OUTPUTS, map(shape, outputs), strict=True)),
        "num_members": moments.num_members,
        "observation_noise": noise,
    }


def _verify(function: Callable[[Tensor], list[Tensor]], moments: Moments, points: Tensor) -> None:
    """Raise unless a file agrees with the model, at many points and at one."""
    expected = moments(points)
    means, variances = (x.nan_to_num(0.0, 0.0, 0.0) for x in expected[2:])
    spread = means.var(-2, keepdim=True) + variances.amax(-2, keepdim=True)
    scales = spread.amax(-3).sqrt(), spread.amax(-3), spread.sqrt(), spread
    allowed = [_TOLERANCE * scale for scale in scales]
    pairs = [(function(points), expected), (function(points[:1]), moments(points[:1]))]
    if _first_difference(pairs, allowed):
        # With a nearly singular covariance, the model's own rounding is larger than that.
        for limit, own, other in zip(allowed, expected, moments.nudged()(points), strict=True):
            limit += _ROUNDINGS * (own - other).abs().nan_to_num(0.0, 0.0).amax()
    if name := _first_difference(pairs, allowed):
        raise GPNutsError(
            f"The file's {name} differs from the model's, so it was not kept. The prediction at a "
            "point must not depend on the other test points or on their number."
        )


def _first_difference(pairs: list[Any], allowed: list[Tensor]) -> str | None:
    for pair in pairs:
        for name, actual, expected, limit in zip(OUTPUTS, *pair, allowed, strict=True):
            if actual.shape != expected.shape:
                return name
            is_same = actual.isclose(expected, rtol=1e-12, atol=0.0, equal_nan=True)
            if not (is_same | ((actual - expected).abs() <= limit)).all():
                return name
    return None
