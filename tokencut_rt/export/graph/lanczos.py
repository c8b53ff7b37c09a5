"""The cut's eigenvector by a fixed number of Lanczos steps, as ONNX operators.

Vectors are (batch, 1, nodes), and scalars are (batch, 1, 1).
"""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.kernels import LANCZOS_BREAKDOWN_NORM
from tokencut_rt.models.onnx.graph_builder import GraphBuilder

STEP_COUNT = 20  # on 447 photos, 16 steps left residuals of up to 4e-4, and 20 of up to 2e-6
MAX_RESIDUAL = 1e-4  # bounds the vector's error by 3% at the smallest spectral gap seen on photos
# For any gap, the power 2^16 bounds the tridiagonal problem's residual by 2 / (e 2^16).
_SQUARING_COUNT = 16


@dataclass(frozen=True)
class EigenpairTensors:
    vector: str  # y of (D - W) y = lambda D y
    value: str  # 1 - lambda
    residual: str


def add_lanczos(graph: GraphBuilder, affinity: str, start_vector: np.ndarray) -> EigenpairTensors:
    """Solve for the second eigenpair of a (batch, nodes, nodes) `affinity`, from a guess at y."""
    op, transpose = graph.add_op, graph.add_transpose
    sqrt_degrees = op("Sqrt", graph.add_row_sum(affinity))
    scale = op("Reciprocal", sqrt_degrees)
    matrix = op("Mul", op("Mul", affinity, scale), transpose(scale))
    sqrt_degrees = transpose(sqrt_degrees)

    # The basis starts with the trivial eigenvector D^1/2 1, which deflates it.
    basis, _ = _normalise_vector(graph, sqrt_degrees)
    vector = op("Mul", sqrt_degrees, graph.add_floats(start_vector))
    vector, _ = _orthonormalise_vector(graph, vector, basis)
    products, norms = [], []
    for _ in range(STEP_COUNT):
        basis = op("Concat", basis, vector, axis=1)
        products.append(op("MatMul", vector, matrix))
        vector, norm = _orthonormalise_vector(graph, products[-1], basis)
        norms.append(norm)

    basis = graph.add_slice(basis, 1, 1)
    diagonal = graph.add_row_sum(op("Mul", op("Concat", *products, axis=1), basis))
    tridiagonal = _build_tridiagonal(graph, diagonal, op("Concat", *norms, axis=1))
    coefficients = _find_dominant_eigenvector(graph, tridiagonal)
    return EigenpairTensors(
        vector=op("Div", op("MatMul", coefficients, basis), sqrt_degrees),
        value=op("MatMul", op("MatMul", coefficients, tridiagonal), transpose(coefficients)),
        # The Lanczos estimate: an explicit residual would measure the engine's rounding error.
        residual=op("Mul", norms[-1], graph.add_slice(coefficients, 2, STEP_COUNT - 1)),
    )


def _orthonormalise_vector(graph: GraphBuilder, vector: str, basis: str) -> tuple[str, str]:
    """Project out the rows of `basis` twice, to remove the rounding error, and then normalise."""
    op, columns = graph.add_op, graph.add_transpose(basis)
    for _ in range(2):
        vector = op("Sub", vector, op("MatMul", op("MatMul", vector, columns), basis))
    return _normalise_vector(graph, vector)


def _normalise_vector(graph: GraphBuilder, vector: str) -> tuple[str, str]:
    """Return the unit vector and the norm. After a Lanczos breakdown, the vector is zero."""
    op = graph.add_op
    norm = op("ReduceL2", vector, graph.add_ints(2))
    is_breakdown = op("Less", norm, graph.add_floats(LANCZOS_BREAKDOWN_NORM))
    scale = op("Where", is_breakdown, graph.add_floats(0), op("Reciprocal", norm))
    return op("Mul", vector, scale), norm


def _build_tridiagonal(graph: GraphBuilder, diagonal: str, off_diagonal: str) -> str:
    op = graph.add_op
    upper = op("Mul", off_diagonal, graph.add_floats(np.eye(STEP_COUNT, k=1)))
    main = op("Mul", diagonal, graph.add_floats(np.eye(STEP_COUNT)))
    return op("Add", main, op("Add", upper, graph.add_transpose(upper)))


def _find_dominant_eigenvector(graph: GraphBuilder, tridiagonal: str) -> str:
    """Use repeated squaring, because ONNX has no eigensolver."""
    op = graph.add_op
    # The shift makes every eigenvalue and entry positive, so the eigenvector is positive too.
    power = op("Add", tridiagonal, graph.add_floats(np.eye(STEP_COUNT)))
    for _ in range(_SQUARING_COUNT):
        power = op("MatMul", power, power)
        power = op("Div", power, op("ReduceMax", power, graph.add_ints(1, 2)))
    return _normalise_vector(graph, op("ReduceSum", power, graph.add_ints(1)))[0]
