"""The `.onnx` format: standard operators, and the data inside the file."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpnuts.compiler.graph import Node
from gpnuts.errors import import_extra
from gpnuts.export.capture import INPUT, OUTPUTS
from gpnuts.export.folding import folded, rewritten
from gpnuts.export.formulas import in_basic_functions
from gpnuts.export.onnx_graph import Operators, Translation

OPSET, IR_VERSION = 18, 8

# Points are taken in chunks, so that memory does not grow with their number. A chunk's largest
# tensor should stay in the cache, but a matrix product wants several rows.
_CHUNK_ELEMENTS, _MIN_CHUNK = 2**18, 16


def write(outputs: Sequence[Node], metadata: dict[str, Any], path: Path) -> None:
    """Write the file that computes these functions of one point at each row of its input."""
    outputs = folded(rewritten(outputs, in_basic_functions))
    width = metadata["inputs"][INPUT][1]
    each = Translation(outputs, "points")
    results = {
        f"point_{name}": (each.whole(node), ["chunk", *node.shape])
        for name, node in zip(OUTPUTS, outputs, strict=True)
    }
    body = each.add.graph({"points": ["chunk", 1, width]}, results)

    add = Operators("")
    count = add("Shape", INPUT, end=1)
    chunks = _in_chunks(add, count, width, max(_MIN_CHUNK, _CHUNK_ELEMENTS // each.largest))
    stacked = add("Scan", chunks, body=body, num_scan_inputs=1, results=len(outputs))
    graph = add.graph(
        metadata["inputs"],
        {
            name: (_as_output(add, tensor, count, node.shape), metadata["outputs"][name])
            for name, tensor, node in zip(OUTPUTS, stacked, outputs, strict=True)
        },
    )
    helper = add.onnx.helper
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="gpnuts",
        producer_version=metadata["version"],
    )
    helper.set_model_props(model, {"gpnuts": json.dumps(metadata)})
    path.write_bytes(model.SerializeToString())


def read(path: Path) -> Callable[[Tensor], list[Tensor]]:
    """Return the file's function."""
    runtime = import_extra("onnxruntime", "onnx")
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda X: [*map(torch.from_numpy, session.run(OUTPUTS, {INPUT: X.numpy()}))]


def _in_chunks(add: Operators, count: str, width: int, limit: int) -> str:
    """Return the input as `chunks x size x 1 x d`, filled up with rows of zeros."""
    last = add("Sub", add("Max", count, [1]), [1])
    chunks = add("Add", add("Div", last, [limit]), [1])
    size = add("Add", add("Div", last, chunks), [1])
    missing = add("Sub", add("Mul", chunks, size), count)
    padded = add("Pad", INPUT, add("Mul", missing, [0, 0, 1, 0]))
    return add("Reshape", padded, add("Concat", chunks, [-1, 1, width], axis=0))


def _as_output(add: Operators, tensor: str, count: str, shape: Sequence[int]) -> str:
    """Turn `chunks x size x ... x rows x m` into `... x (q * rows) x m`."""
    *batch, rows, width = shape
    tensor = add("Reshape", tensor, [-1, *batch, rows * width])
    tensor = add("Slice", tensor, [0], count)
    if batch:
        tensor = add("Transpose", tensor, perm=[*range(1, len(batch) + 1), 0, len(batch) + 1])
    if rows > 1:
        tensor = add("Reshape", tensor, np.array([*batch, -1, width]))
    return tensor
