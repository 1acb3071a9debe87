"""The operations that are more than a fused loop.

Each file holds, for its primitives: the function that makes the node, the same operation in torch,
the forward and backward steps of the native backend, and the routines that those steps call.
"""

from gpnuts.compiler.primitives import cholesky, distance, gaussian, gram, matrices, sequences

PRIMITIVES = {
    name: primitive
    for module in (cholesky, distance, gaussian, gram, matrices, sequences)
    for name, primitive in module.PRIMITIVES.items()
}
