"""Measurements of many objects' 3D points.

Object `i` has `points[ranges[i, 0] : ranges[i, 1]]`, which is not empty.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_OUTLIER_FRACTION = 0.005  # of the points, at each end of an axis

_RING_CELLS = 3  # the width of an object's surroundings
_HEIGHT_BIN_COUNT = 256


@compile_kernel
def compute_trimmed_bounds(
    points: np.ndarray, ranges: np.ndarray, axes: np.ndarray, max_count: int, out: np.ndarray
) -> None:
    """Write to (n, k, 2) `out` the extremes along (n, k, 3) `axes`, without outliers.

    At most `max_count` evenly spaced points of each object are read.
    """
    extremes = np.empty((2, int(max_count * _OUTLIER_FRACTION) + 1), np.float32)
    sample, values = np.empty((3, max_count), np.float32), np.empty(max_count, np.float32)
    for index in range(len(ranges)):
        start, end, count = ranges[index, 0], ranges[index, 1], 0
        for point in range(start, end, (end - start - 1) // max_count + 1):
            for axis in range(3):
                sample[axis, count] = points[point, axis]
            count += 1
        last = int(count * _OUTLIER_FRACTION)
        for axis in range(axes.shape[1]):
            a, b, c = axes[index, axis, 0], axes[index, axis, 1], axes[index, axis, 2]
            for point in range(count):
                values[point] = a * sample[0, point] + b * sample[1, point] + c * sample[2, point]
            for rank in range(last + 1):
                extremes[0, rank] = extremes[1, rank] = np.inf
            low = high = np.float32(np.inf)
            for step in range(count):
                # Raster order is nearly sorted, which would insert at each step. Start from both ends.
                value = values[count - 1 - (step >> 1) if step & 1 else step >> 1]
                if value < low:
                    low = _insert_sorted(extremes[0], last, value)
                if -value < high:
                    high = _insert_sorted(extremes[1], last, -value)
            out[index, axis, 0], out[index, axis, 1] = low, -high


@compile_subroutine
def _insert_sorted(values: np.ndarray, last: int, value: float) -> float:
    """Insert `value` into ascending `values[: last + 1]`, and return the new last value."""
    rank = last
    while rank and values[rank - 1] > value:
        values[rank] = values[rank - 1]
        rank -= 1
    values[rank] = value
    return values[last]


@compile_kernel
def find_largest_faces(
    points: np.ndarray,
    ranges: np.ndarray,
    triples: np.ndarray,
    max_count: int,
    tolerance: float,
    min_fraction: float,
    moments: np.ndarray,
    has_face: np.ndarray,
) -> None:
    """Add to (n, 4, 4) `moments` those of (x, y, z, 1) over each object's best RANSAC plane.

    `triples` are (hypotheses, 3) random numbers in [0, 1), and `tolerance` is a fraction of the depth.
    A plane with under `min_fraction` of the points is not a face, and all the points are added instead.
    """
    sample, plane = np.ones((4, max_count), np.float32), np.zeros(4, np.float32)
    for index in range(len(ranges)):
        start, end, count, best_count = ranges[index, 0], ranges[index, 1], 0, 0
        for point in range(start, end, (end - start - 1) // max_count + 1):
            for axis in range(3):
                sample[axis, count] = points[point, axis]
            count += 1
        for triple in triples:
            a, b, c = int(triple[0] * count), int(triple[1] * count), int(triple[2] * count)
            ux, uy, uz = _subtract_points(sample, b, a)
            vx, vy, vz = _subtract_points(sample, c, a)
            x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
            scale = np.float32(1 / (tolerance * np.sqrt(x * x + y * y + z * z)))
            x, y, z = x * scale, y * scale, z * scale
            offset, inlier_count = x * sample[0, a] + y * sample[1, a] + z * sample[2, a], 0
            for point in range(count):
                height = x * sample[0, point] + y * sample[1, point] + z * sample[2, point]
                inlier_count += abs(height - offset) < sample[2, point]
            if inlier_count > best_count:
                best_count, plane[0], plane[1], plane[2], plane[3] = inlier_count, x, y, z, offset
        has_face[index] = best_count >= min_fraction * count
        for point in range(count):
            height = -plane[3]
            for axis in range(3):
                height += plane[axis] * sample[axis, point]
            if abs(height) < 1.001 * sample[2, point] or not has_face[index]:
                for row in range(4):
                    for column in range(4):
                        moments[index, row, column] += (
                            np.float64(sample[row, point]) * sample[column, point]
                        )


@compile_subroutine
def _subtract_points(sample: np.ndarray, a: int, b: int) -> tuple[float, float, float]:
    return sample[0, a] - sample[0, b], sample[1, a] - sample[1, b], sample[2, a] - sample[2, b]


@compile_kernel
def measure_surroundings(
    inverse_depth: np.ndarray,
    rays: np.ndarray,
    occupancy: np.ndarray,
    indices: np.ndarray,
    cell_boxes: np.ndarray,
    planes: np.ndarray,
    limits: np.ndarray,
    tolerances: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the upper quartile of the heights around each mask, among those under its entry of `limits`.

    Heights are above the (n, 4) `planes`, and at least 0. The quartile must be a level surface: a quarter
    of the heights are within `tolerances` of it. Otherwise the result is 0 if most heights are, and else
    `out` keeps its value. `indices` are the masks' bits in `occupancy`.
    """
    rows, columns = inverse_depth.shape
    histogram = np.empty(_HEIGHT_BIN_COUNT, np.int32)
    for index in range(len(indices)):
        layer, bit = occupancy[indices[index] >> 3], 1 << (indices[index] & 7)
        box, plane, count = cell_boxes[index], planes[index], 0
        for level in range(_HEIGHT_BIN_COUNT):
            histogram[level] = 0
        for row in range(max(box[1] - _RING_CELLS, 0), min(box[3] + _RING_CELLS, rows), 2):
            above, below = max(row - _RING_CELLS, 0), min(row + _RING_CELLS, rows - 1)
            for column in range(max(box[0] - _RING_CELLS, 0), min(box[2] + _RING_CELLS, columns)):
                left, right = max(column - _RING_CELLS, 0), min(column + _RING_CELLS, columns - 1)
                nearby = (
                    layer[above, column]
                    | layer[below, column]
                    | layer[row, left]
                    | layer[row, right]
                )
                if (
                    layer[row, column] & bit
                    or not nearby & bit
                    or not inverse_depth[row, column] > 0
                ):
                    continue
                projection = (
                    plane[0] * rays[row, column, 0] + plane[1] * rays[row, column, 1] + plane[2]
                )
                fraction = (projection / inverse_depth[row, column] + plane[3]) / limits[index]
                if fraction < 1:
                    histogram[int(fraction * _HEIGHT_BIN_COUNT) if fraction > 0 else 0] += 1
                    count += 1
        quartile, remaining = 0, 0.75 * count - histogram[0]
        while remaining > 0:
            quartile += 1
            remaining -= histogram[quartile]
        bin_height, level_count, floor_count = limits[index] / _HEIGHT_BIN_COUNT, 0, 0
        for level in range(_HEIGHT_BIN_COUNT):
            level_count += histogram[level] * (
                abs(level - quartile) * bin_height <= tolerances[index]
            )
            floor_count += histogram[level] * (level * bin_height <= tolerances[index])
        if level_count > count / 4:
            out[index] = quartile * bin_height
        elif floor_count > count / 2:
            out[index] = 0
