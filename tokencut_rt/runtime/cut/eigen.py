"""Solvers for the second-smallest eigenvector y of (D - W) y = lambda D y.

Both find z, the largest non-trivial eigenvector of D^-1/2 W D^-1/2, and return y = D^-1/2 z. Matrix
products are written as sums, to avoid BLAS and its busy-waiting threads.
"""

from functools import lru_cache

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import LANCZOS_BREAKDOWN_NORM, LANCZOS_TOLERANCE, MIN_EIGENVALUE, Array
from tokencut_rt.kernels import Eigenpair as Eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph

MAX_LANCZOS_STEPS = 256
MAX_LOBPCG_STEPS = 2000
_LOBPCG_TOLERANCE = 1e-6  # on the true residual norm, so slightly above float32's rounding error


def solve_eigenpair(
    graph: PatchGraph, solver: str = "lanczos", initial_vector: np.ndarray | None = None
) -> Eigenpair:
    """Return y and 1 - lambda for `graph`, or zeros if it is complete and so has no cut.

    `initial_vector` is an estimate of y that only reduces the number of steps. It must have a
    non-zero component along every eigenvector.
    """
    pair = graph.eigenpair
    if pair is None and graph.node_count > 1:
        start = get_start_vector(graph.node_count) if initial_vector is None else initial_vector
        if solver == "lanczos":
            pair = graph.kernels.solve_lanczos(graph.bits, graph.counts, start)
        if pair is None:
            pair = _solve_with_array_operations(graph, solver, start)
    if pair is None or pair.value < MIN_EIGENVALUE:
        step_count = pair.step_count if pair else 0
        return Eigenpair(np.zeros(graph.node_count, np.float32), 0.0, step_count)
    return pair._replace(value=min(pair.value, 1.0))


def _solve_with_array_operations(graph: PatchGraph, solver: str, start: np.ndarray) -> Eigenpair:
    scale = graph.inverse_sqrt_degrees
    z, _ = _orthogonalise_vector(graph.xp.asarray(start) / scale, graph.trivial_eigenvector[None])
    run_solver = {"lanczos": _run_lanczos, "lobpcg": _run_lobpcg}[solver]
    z, eigenvalue, step_count = run_solver(graph, _normalise_vector(z))
    return Eigenpair(graph.kernels.to_host(z * scale), eigenvalue, step_count)


@lru_cache(maxsize=64)
def get_start_vector(node_count: int) -> np.ndarray:
    """Return a random vector with a fixed seed, so that results are reproducible."""
    return np.random.RandomState(0).standard_normal(node_count).astype(np.float32)


def _run_lanczos(graph: PatchGraph, start: Array) -> tuple[Array, float, int]:
    xp = graph.xp
    basis = xp.empty((32, graph.node_count), np.float32)
    basis[0], basis[1] = graph.trivial_eigenvector, start
    tridiagonal = np.zeros((MAX_LANCZOS_STEPS + 1, MAX_LANCZOS_STEPS + 1))
    for step in range(1, MAX_LANCZOS_STEPS + 1):
        product = graph.multiply_normalised(basis[step])
        residual, coefficients = _orthogonalise_vector(product, basis[: step + 1])
        norm = float((residual * residual).sum()) ** 0.5
        tridiagonal[step - 1 : step + 1, step - 1] = float(coefficients[step]), norm
        ritz_values, ritz_vectors = np.linalg.eigh(tridiagonal[:step, :step])

        gap = ritz_values[-1] - ritz_values[-2] if step > 1 else 0.0
        is_invariant = norm < LANCZOS_BREAKDOWN_NORM or step == graph.node_count - 1
        if is_invariant or norm * abs(ritz_vectors[-1, -1]) <= LANCZOS_TOLERANCE * gap:
            weights = xp.asarray(ritz_vectors[:, -1], np.float32)
            return _combine_rows(weights, basis[1 : step + 1]), float(ritz_values[-1]), step
        if step + 1 == len(basis):
            basis = xp.concatenate([basis, xp.empty_like(basis)])
        basis[step + 1] = residual / norm
    raise _make_convergence_error("lanczos", MAX_LANCZOS_STEPS)


def _run_lobpcg(graph: PatchGraph, start: Array) -> tuple[Array, float, int]:
    # The basis holds the trivial eigenvector, the iterate, the search direction and the residual.
    xp, basis = graph.xp, graph.xp.stack([graph.trivial_eigenvector, start])
    for step in range(1, MAX_LOBPCG_STEPS + 1):
        product = graph.multiply_normalised(basis[1])
        residual, coefficients = _orthogonalise_vector(product, basis[:2])
        if float((residual * residual).sum()) ** 0.5 <= _LOBPCG_TOLERANCE:
            return basis[1], float(coefficients[1]), step

        basis = _extend_basis(graph, basis, residual)
        products = xp.stack([product, *map(graph.multiply_normalised, basis[2:])])
        # Use float64: the last steps improve the eigenvalue by less than float32's precision.
        projected = (basis[1:, None].astype(np.float64) * products).sum(2)
        weights = np.linalg.eigh(graph.kernels.to_host(projected))[1][:, -1]
        direction = _combine_rows(xp.asarray(weights[1:], np.float32), basis[2:])
        iterate = _normalise_vector(basis[1] * float(weights[0]) + direction)
        basis = _extend_basis(graph, xp.stack([graph.trivial_eigenvector, iterate]), direction)
    raise _make_convergence_error("lobpcg", MAX_LOBPCG_STEPS)


def _extend_basis(graph: PatchGraph, basis: Array, vector: Array) -> Array:
    """Append the component of `vector` that is orthogonal to `basis`, unless it is negligible."""
    residual, _ = _orthogonalise_vector(_normalise_vector(vector), basis)
    if float((residual * residual).sum()) < 1e-8:
        return basis
    return graph.xp.concatenate([basis, _normalise_vector(residual)[None]])


def _orthogonalise_vector(vector: Array, basis: Array) -> tuple[Array, Array]:
    """Return `vector` minus its projection on the rows of `basis`, and the projection coefficients.

    A second Gram-Schmidt pass removes the rounding error of the first.
    """
    coefficients = (basis * vector).sum(1)
    vector = vector - _combine_rows(coefficients, basis)
    corrections = (basis * vector).sum(1)
    return vector - _combine_rows(corrections, basis), coefficients + corrections


def _combine_rows(weights: Array, rows: Array) -> Array:
    return (weights[:, None] * rows).sum(0)


def _normalise_vector(vector: Array) -> Array:
    return vector / ((vector * vector).sum() + np.float32(1e-37)) ** np.float32(0.5)


def _make_convergence_error(solver: str, step_count: int) -> TokenCutError:
    return TokenCutError(
        f"solver={solver!r} did not converge in {step_count} steps, because the graph's spectral "
        "gap is too small; try the other solver or a different tau"
    )
