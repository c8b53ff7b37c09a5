"""Sampling the depth under run-length encoded masks, for all objects in one call.

`runs` and `offsets` are those of `runs.py`, and lie inside the image.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_MIN_METRES, _MAX_METRES = 5e-4, 2e3  # any other depth is a hole
_LAYER_GAP_FRACTION = 0.04  # the relative depth gap that separates an object from its background
_BIN_COUNT = int(np.log(_MAX_METRES / _MIN_METRES) / _LAYER_GAP_FRACTION) + 2
_MIN_BIN_FRACTION = 0.01  # of the largest bin: flying pixels must not connect two layers
# A stereo camera blurs a discontinuity into a ramp of flying pixels, which is nearly along the rays.
_MAX_SURFACE_SLOPE = 7  # the tangent of the angle between a surface's normal and the ray
_SURFACE_WEIGHT = 200  # of a sample in the histogram, relative to one on a ramp
_MIN_LAYER_FRACTION = 0.25  # of the largest layer, for one in the depth range to replace it
_EDGE_MARGIN_RADIANS = 0.012  # from a grasp to the mask's boundary, where depth is misaligned
_STRAIGHT_STEP, _DIAGONAL_STEP = 3, 4  # of the chamfer distance

OUT_OF_RANGE, INTERIOR, INTERPOLATED = 1, 2, 4


@compile_kernel
def paint_occupancy(runs: np.ndarray, offsets: np.ndarray, stride: int, out: np.ndarray) -> None:
    """Set bit `i % 8` of uint8 `out[i // 8]` in each cell of `stride` pixels whose centre is in mask `i`."""
    shift = stride - 1 - stride // 2
    for index in range(len(offsets) - 1):
        for run in runs[offsets[index] : offsets[index + 1]]:
            row = run[0] // stride
            if run[0] == row * stride + stride // 2 and row < out.shape[1]:
                cells = out[
                    index >> 3, row, (run[1] + shift) // stride : (run[2] + shift) // stride
                ]
                for column in range(len(cells)):
                    cells[column] |= 1 << (index & 7)


@compile_kernel
def sample_cell_centres(
    runs: np.ndarray, offsets: np.ndarray, height: int, width: int, out: np.ndarray
) -> None:
    """Set the cells of (n, rows, columns) `out`, which spans the image, whose centre is in each mask."""
    for index in range(len(out)):
        for run in runs[offsets[index] : offsets[index + 1]]:
            top, bottom = _find_cells(run[0], run[0] + 1, out.shape[1], height)
            for row in range(top, bottom):
                left, right = _find_cells(run[1], run[2], out.shape[2], width)
                for column in range(left, right):
                    out[index, row, column] = True


@compile_subroutine
def _find_cells(start: int, end: int, cell_count: int, length: int) -> tuple[int, int]:
    """Return the range of the cells whose centres are in pixels `start` to `end` of `length`."""
    first = (2 * start * cell_count + length - 1) // (2 * length)
    return first, (2 * end * cell_count + length - 1) // (2 * length)


@compile_kernel
def sample_masks(
    runs: np.ndarray,
    offsets: np.ndarray,
    boxes: np.ndarray,
    areas: np.ndarray,
    metres: np.ndarray,
    near: float,
    far: float,
    focal_length: float,
    pixels: np.ndarray,
    depths: np.ndarray,
    flags: np.ndarray,
    ends: np.ndarray,
    strides: np.ndarray,
    layers: np.ndarray,
) -> None:
    """Sample each mask's largest layer of depth on a regular grid, preferring one from `near` to `far`.

    Each object appends at most `len(depths) // len(boxes)` samples to `pixels`, `depths` and `flags`,
    up to its entry of `ends`. A sample is `INTERIOR` if it is the edge margin inside its mask, or half
    as far as the innermost. `strides` gets each grid's spacing, and `layers` each layer's depth bounds.
    """
    histogram, end = np.empty(_BIN_COUNT, np.int64), 0
    margin = _EDGE_MARGIN_RADIANS * focal_length
    for index in range(len(boxes)):
        capacity, box = len(depths) // len(boxes), boxes[index]
        width, height = box[2] - box[0], box[3] - box[1]
        mask = runs[offsets[index] : offsets[index + 1]]
        stride = (
            int(np.sqrt(1.25 * areas[index] / capacity)) + 1
        )  # with a margin for the grid's alignment
        while True:
            shape = (height + stride - 1) // stride + 2, (width + stride - 1) // stride + 2
            grid, distances = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
            measured_count = _read_grid(mask, box, metres, stride, grid, distances)
            if measured_count or stride == 1:
                break
            stride = 1  # the grid may have missed the few measured pixels
        peak = _fill_histogram(grid, _MAX_SURFACE_SLOPE * stride / focal_length, histogram)
        low, high, is_in_range = _choose_layer(grid, histogram, peak, near, far)
        layers[index, 0], layers[index, 1], strides[index] = low, high, stride
        _fill_row_holes(grid, distances, low, high)
        max_distance = _compute_distances(distances, grid)
        min_distance = min((margin / stride + 0.5) * _STRAIGHT_STEP, (max_distance + 1) // 2)
        limit = end + capacity
        for row in range(1, shape[0] - 1):
            for column in range(1, shape[1] - 1):
                if grid[row, column] != 0 and end < limit:
                    pixels[end, 0] = box[0] + (column - 1) * stride
                    pixels[end, 1] = box[1] + (row - 1) * stride
                    depths[end] = abs(grid[row, column])
                    flags[end] = (
                        OUT_OF_RANGE * (not is_in_range)
                        + INTERIOR * (distances[row, column] >= min_distance)
                        + INTERPOLATED * (grid[row, column] < 0)
                    )
                    end += 1
        ends[index] = end


@compile_subroutine
def _read_grid(
    runs: np.ndarray,
    box: np.ndarray,
    metres: np.ndarray,
    stride: int,
    grid: np.ndarray,
    inside: np.ndarray,
) -> int:
    """Write the mask to `inside` and its valid depths to `grid`, both padded by 1. Count the depths."""
    count = 0
    for run in range(len(runs)):
        y = runs[run, 0]
        row = (y - box[1]) // stride
        if y != box[1] + row * stride:
            continue
        first = (runs[run, 1] - box[0] + stride - 1) // stride
        for column in range(first, (runs[run, 2] - box[0] + stride - 1) // stride):
            inside[row + 1, column + 1] = 1
            if _MIN_METRES < metres[y, box[0] + column * stride] < _MAX_METRES:
                grid[row + 1, column + 1] = metres[y, box[0] + column * stride]
                count += 1
    return count


@compile_subroutine
def _fill_histogram(grid: np.ndarray, max_step: float, histogram: np.ndarray) -> int:
    """Count the log depths of the padded `grid`, and return the largest count.

    A sample is on a ramp if its relative difference from a neighbour exceeds `max_step`.
    """
    for index in range(_BIN_COUNT):
        histogram[index] = 0
    peak = 0
    for row in range(1, grid.shape[0] - 1):
        for column in range(1, grid.shape[1] - 1):
            depth, is_ramp = grid[row, column], False
            if depth > 0:
                for other in (
                    grid[row - 1, column],
                    grid[row + 1, column],
                    grid[row, column - 1],
                    grid[row, column + 1],
                ):
                    is_ramp |= (other > 0) & (abs(other - depth) > max_step * depth)
                index = int(np.log(depth * np.float32(1 / _MIN_METRES)) * (1 / _LAYER_GAP_FRACTION))
                histogram[index] += 1 if is_ramp else _SURFACE_WEIGHT
                peak = max(peak, histogram[index])
    return peak


@compile_subroutine
def _choose_layer(
    grid: np.ndarray, histogram: np.ndarray, peak: int, near: float, far: float
) -> tuple[float, float, bool]:
    """Return the bounds of a contiguous range of depths, and whether its mean is in `near` to `far`."""
    low, high, best_score, is_in_range, first, size = 0.0, 0.0, 0.0, False, 0, 0
    for index in range(_BIN_COUNT):
        if histogram[index] > 0 and histogram[index] >= _MIN_BIN_FRACTION * peak:
            size += histogram[index]
            continue
        if size > best_score * _MIN_LAYER_FRACTION:
            start = _MIN_METRES * np.exp(first * _LAYER_GAP_FRACTION) * (1 - 1e-5)
            end = _MIN_METRES * np.exp(index * _LAYER_GAP_FRACTION) * (1 + 1e-5)
            is_inside = near <= _compute_mean_depth(grid, start, end) <= far
            score = size if is_inside else size * _MIN_LAYER_FRACTION
            if score > best_score:
                low, high, best_score, is_in_range = start, end, score, is_inside
        first, size = index + 1, 0
    return low, high, is_in_range


@compile_subroutine
def _compute_mean_depth(grid: np.ndarray, low: float, high: float) -> float:
    total, count = 0.0, 0
    for row in range(grid.shape[0]):
        for column in range(grid.shape[1]):
            if low <= grid[row, column] <= high:
                total += grid[row, column]
                count += 1
    return total / count


@compile_subroutine
def _fill_row_holes(grid: np.ndarray, inside: np.ndarray, low: float, high: float) -> None:
    """Clear the depths outside `low` to `high`, and write interpolated holes as negative depths.

    A hole between two measurements of one object, such as a shiny lid, is not free space.
    """
    for row in range(grid.shape[0]):
        previous = 0
        for column in range(grid.shape[1]):
            depth = grid[row, column]
            if not inside[row, column] or (depth > 0 and not low <= depth <= high):
                grid[row, column] = previous = 0
            elif depth > 0:
                for hole in range(previous + 1 if previous else column, column):
                    weight = (hole - previous) / (column - previous)
                    grid[row, hole] = -1 / (weight / depth + (1 - weight) / grid[row, previous])
                previous = column


@compile_subroutine
def _compute_distances(distances: np.ndarray, grid: np.ndarray) -> int:
    """Replace a padded mask by its chamfer distances. Return their maximum where `grid` has a depth."""
    rows, columns = distances.shape
    maximum = 0
    for step in (1, -1):
        for y in range(1, rows - 1):
            for x in range(1, columns - 1):
                row, column = (y, x) if step > 0 else (rows - 1 - y, columns - 1 - x)
                if distances[row, column]:
                    above = distances[row - step]
                    straight = min(distances[row, column - step], above[column]) + _STRAIGHT_STEP
                    distance = min(
                        straight, min(above[column - 1], above[column + 1]) + _DIAGONAL_STEP
                    )
                    if step < 0:
                        distance = min(distance, distances[row, column])
                        maximum = max(maximum, distance if grid[row, column] > 0 else 0)
                    distances[row, column] = distance
    return maximum
