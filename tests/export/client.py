"""Runs each file in a folder as a stranger would: `python client.py folder suffix`."""

import sys
from pathlib import Path

import numpy as np


def run(path, X):
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, {"X": X}), strict=True))
    import torch

    outputs = torch.export.load(path).module()(torch.from_numpy(X))
    return {name: value.numpy() for name, value in outputs.items()}


if __name__ == "__main__":
    folder, suffix = sys.argv[1:]
    absent = ["gpnuts", "gpytorch", "botorch", "linear_operator", *["torch"] * (suffix == ".onnx")]
    sys.modules.update(dict.fromkeys(absent))
    for path in Path(folder).glob(f"*{suffix}"):
        np.savez(path.with_suffix(".npz"), **run(path, np.load(path.with_suffix(".npy"))))
