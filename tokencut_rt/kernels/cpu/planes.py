"""Sequential RANSAC for planes in inverse depth, where a plane is `a * x + b * y + c` along ray (x, y, 1)."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

MAD_TO_SIGMA = 1.4826  # for a normal distribution
_MIN_INLIER_FRACTION = 0.06  # of the cells with depth
_MIN_SUPPORT = 12
_BASELINE_CELLS = 8  # between the three points of a hypothesis
_SEARCH_TOLERANCE, _MIN_TOLERANCE = 0.01, 0.003  # fractions of the distance
_REFINEMENT_STEPS = 5
_BIN_COUNT = 512  # of the histogram that gives the median residual


@compile_kernel
def fit_planes(
    inverse_depth: np.ndarray,
    rays: np.ndarray,
    cell_weights: np.ndarray,
    stride: int,
    draws: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write (a, b, c, inlier tolerance, inlier fraction) to the rows of `out`, and return their count.

    Every `stride`th cell is sampled, with its entry of the equally subsampled `cell_weights`. `draws` has
    a row of ascending random numbers in [0, 1) for each row of `out`, one for each hypothesis.
    """
    capacity, count = cell_weights.size, 0
    samples, cells = np.empty((4, capacity), np.float32), np.empty((capacity, 2), np.int32)
    x, y, values, weights = samples[0], samples[1], samples[2], samples[3]
    for row in range(0, inverse_depth.shape[0], stride):
        for column in range(0, inverse_depth.shape[1], stride):
            if inverse_depth[row, column] > 0:
                x[count], y[count] = rays[row, column, 0], rays[row, column, 1]
                values[count] = inverse_depth[row, column]
                weights[count] = cell_weights[row // stride, column // stride]
                cells[count, 0], cells[count, 1] = row, column
                count += 1
    min_support = max(_MIN_INLIER_FRACTION * count, _MIN_SUPPORT)
    sums, histogram = np.empty((3, 4)), np.empty(_BIN_COUNT, np.int32)
    inliers = np.empty(count, np.bool_)
    for index in range(len(out)):
        total = 0.0
        for sample in range(count):
            total += weights[sample]
        if not total >= min_support:
            return index
        best, best_support, seed, passed = (0.0, 0.0, 0.0), 0.0, 0, 0.0
        for draw in draws[index]:
            while seed < count - 1 and passed + weights[seed] <= draw * total:
                passed += weights[seed]
                seed += 1
            plane = _fit_tangent_plane(inverse_depth, rays, cells[seed, 0], cells[seed, 1], sums)
            a, b, c, votes = np.float32(plane[0]), np.float32(plane[1]), np.float32(plane[2]), 0
            for sample in range(count):  # integer votes let the loop vectorise
                residual = abs(a * x[sample] + b * y[sample] + c - values[sample])
                is_inlier = residual < np.float32(_SEARCH_TOLERANCE) * values[sample]
                votes += int(np.int32(weights[sample] * np.float32(256))) if is_inlier else 0
            if votes > best_support:
                best, best_support = plane, votes
        for sample in range(count):
            residual = _compute_residual(best, samples, sample)
            inliers[sample] = residual < _SEARCH_TOLERANCE * values[sample]
        best, tolerance = _refine_plane(samples, inliers, sums, histogram)
        support = 0.0
        for sample in range(count):
            support += weights[sample] if inliers[sample] else 0
            if _compute_residual(best, samples, sample) < 2 * tolerance:
                weights[sample] = 0
        if not support >= min_support:
            return index
        out[index, 0], out[index, 1], out[index, 2] = best
        out[index, 3], out[index, 4] = tolerance, support / count
    return len(out)


@compile_kernel
def compute_residuals(
    inverse_depth: np.ndarray,
    rays: np.ndarray,
    planes: np.ndarray,
    units: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each cell's signed residual from each of (n, 3) `planes`, divided by its entry of `units`."""
    values, directions = inverse_depth.ravel(), rays.ravel()
    for index in range(len(planes)):
        a, b, c = (
            np.float32(planes[index, 0]),
            np.float32(planes[index, 1]),
            np.float32(planes[index, 2]),
        )
        scale, residuals = np.float32(1 / units[index]), out[index].ravel()
        for cell in range(len(values)):
            x, y = directions[np.uint64(3 * cell)], directions[np.uint64(3 * cell + 1)]
            residuals[cell] = (values[cell] - (a * x + b * y + c)) * scale


@compile_subroutine
def _compute_residual(plane: tuple[float, float, float], samples: np.ndarray, index: int) -> float:
    prediction = plane[0] * samples[0, index] + plane[1] * samples[1, index] + plane[2]
    return abs(prediction - samples[2, index])


@compile_subroutine
def _fit_tangent_plane(
    inverse_depth: np.ndarray, rays: np.ndarray, row: int, column: int, rows: np.ndarray
) -> tuple[float, float, float]:
    """Return the plane through a cell and two others near it, or NaN if one of them is a hole."""
    for index in range(3):
        y = min(abs(row - _BASELINE_CELLS * (index == 1)), inverse_depth.shape[0] - 1)
        x = min(abs(column - _BASELINE_CELLS * (index == 2)), inverse_depth.shape[1] - 1)
        rows[index, 0], rows[index, 1], rows[index, 2] = rays[y, x, 0], rays[y, x, 1], 1
        rows[index, 3] = inverse_depth[y, x] if inverse_depth[y, x] > 0 else np.nan
    return _solve_system(rows)


@compile_subroutine
def _refine_plane(
    samples: np.ndarray, inliers: np.ndarray, sums: np.ndarray, histogram: np.ndarray
) -> tuple[tuple[float, float, float], float]:
    """Alternate between a weighted least-squares fit and selecting `inliers`. Return the tolerance too."""
    plane, tolerance = (np.nan, np.nan, np.nan), np.nan
    for _ in range(_REFINEMENT_STEPS):
        xx = xy = yy = sx = sy = total = xv = yv = sv = 0.0
        count = 0
        for index in range(len(inliers)):
            if inliers[index] and samples[3, index] > 0:
                x, y, value = samples[0, index], samples[1, index], samples[2, index]
                weight = np.float64(samples[3, index])
                xx, xy, yy = xx + weight * x * x, xy + weight * x * y, yy + weight * y * y
                sx, sy, total = sx + weight * x, sy + weight * y, total + weight
                xv, yv, sv = xv + weight * x * value, yv + weight * y * value, sv + weight * value
                count += 1
        sums[0, 0], sums[0, 1], sums[0, 2], sums[0, 3] = xx, xy, sx, xv
        sums[1, 0], sums[1, 1], sums[1, 2], sums[1, 3] = xy, yy, sy, yv
        sums[2, 0], sums[2, 1], sums[2, 2], sums[2, 3] = sx, sy, total, sv
        plane, mean = _solve_system(sums), sv / total
        # A larger median would exceed the maximum tolerance anyway.
        bin_width = _SEARCH_TOLERANCE * mean / (2 * _BIN_COUNT)
        for level in range(_BIN_COUNT):
            histogram[level] = 0
        for index in range(len(inliers)):
            position = _compute_residual(plane, samples, index) / bin_width
            if inliers[index] and samples[3, index] > 0 and 0 <= position < _BIN_COUNT:
                histogram[int(position)] += 1
        level, remaining = 0, count // 2
        while level < _BIN_COUNT and remaining >= 0:
            remaining -= histogram[level]
            level += 1
        sigma = MAD_TO_SIGMA * (level - 0.5) * bin_width
        tolerance = min(max(3 * sigma, _MIN_TOLERANCE * mean), 2 * _SEARCH_TOLERANCE * mean)
        for index in range(len(inliers)):
            inliers[index] = _compute_residual(plane, samples, index) < tolerance
    return plane, tolerance


@compile_subroutine
def _solve_system(rows: np.ndarray) -> tuple[float, float, float]:
    """Solve the (3, 4) augmented matrix `rows` by Cramer's rule. A singular one gives no finite result."""
    scale = 1 / _compute_determinant(rows, 0, 1, 2)
    return (
        scale * _compute_determinant(rows, 3, 1, 2),
        scale * _compute_determinant(rows, 0, 3, 2),
        scale * _compute_determinant(rows, 0, 1, 3),
    )


@compile_subroutine
def _compute_determinant(rows: np.ndarray, a: int, b: int, c: int) -> float:
    return (
        rows[0, a] * (rows[1, b] * rows[2, c] - rows[1, c] * rows[2, b])
        - rows[0, b] * (rows[1, a] * rows[2, c] - rows[1, c] * rows[2, a])
        + rows[0, c] * (rows[1, a] * rows[2, b] - rows[1, b] * rows[2, a])
    )
