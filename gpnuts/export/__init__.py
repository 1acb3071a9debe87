"""A fitted model's predictions as a file that needs none of gpnuts, GPyTorch and BoTorch.

`writing` is the way in. `capture` records the model's own `posterior` at one point, and `guards`
judges the branches of its Python. `folding` computes all that does not depend on the point.
`onnx_file` and `torch_file` write the rest, to be run for any number of points.
"""

from gpnuts.export.writing import export_predictor

__all__ = ["export_predictor"]
