"""Tests of what lies on top of each object.

An object's outline, viewed from above, is the polygon of its (k, 2) `bounds` along its (k, 3) `axes`.
Its box spans the (bottom, top) of its `levels` along its row of `ups`.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_MARGIN_METRES = 0.006  # for the error of an outline or a height
_MAX_POINTS = 600  # read from each upper object
_MIN_POINTS, _MIN_ABOVE_FRACTION = 3, 0.007
_MIN_CONTAINED_FRACTION = 0.5
_WINDOW_METRES = 0.05  # around an object's box in the image
_MIN_SCENE_AREA = 0.015**2  # square metres


@compile_kernel
def find_stacked_pairs(
    points: np.ndarray,
    ranges: np.ndarray,
    spheres: np.ndarray,
    undersides: np.ndarray,
    ups: np.ndarray,
    levels: np.ndarray,
    axes: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out[lower, upper]` for each pair in which `upper` lies on `lower` or inside it.

    An object has the `points` in its row of `ranges`, inside its (x, y, z, radius) of `spheres`.
    `undersides` are the lowest visible levels.
    """
    for lower in range(len(ranges)):
        up, bottom, top = ups[lower], levels[lower, 0], levels[lower, 1]
        margin, middle = _get_inner_margin(bounds[lower]), (bottom + top) / 2
        for upper in range(len(ranges)):
            distance = _get_outline_distance(axes[lower], bounds[lower], spheres[upper], 1.0)
            if upper == lower or distance > spheres[upper, 3] + _MARGIN_METRES:
                continue
            start, end, tilt = ranges[upper, 0], ranges[upper, 1], _compute_dot(up, ups[upper])
            count = inside_count = above_count = 0
            for point in points[start : end : (end - start - 1) // _MAX_POINTS + 1]:
                distance = _get_outline_distance(axes[lower], bounds[lower], point, 1.0)
                level = _compute_dot(up, point)
                count += 1
                if distance < -margin:
                    inside_count += level > bottom + _MARGIN_METRES
                    above_count += level > middle
                elif distance < 3 * _MARGIN_METRES and level > top + 2 * _MARGIN_METRES:
                    # The outline may continue under an object that hides it, unless that object
                    # is seen to reach down beside it.
                    underside = level - (_compute_dot(ups[upper], point) - undersides[upper]) * tilt
                    shadow = _get_outline_distance(axes[lower], bounds[lower], point, top / level)
                    above_count += underside > middle and shadow < 2 * _MARGIN_METRES
            is_smaller = spheres[upper, 3] < spheres[lower, 3]
            is_contained = is_smaller and inside_count > _MIN_CONTAINED_FRACTION * count
            is_above = above_count >= max(_MIN_POINTS, _MIN_ABOVE_FRACTION * count)
            out[lower, upper] = is_contained or is_above


@compile_kernel
def find_overhanging_cells(
    inverse_depth: np.ndarray,
    rays: np.ndarray,
    focal_length: float,
    cell_boxes: np.ndarray,
    distances: np.ndarray,
    ups: np.ndarray,
    levels: np.ndarray,
    axes: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out` for each object that has measured cells above its top, near its box in the image."""
    rows, columns = inverse_depth.shape
    for index in range(len(cell_boxes)):
        box, margin, area = cell_boxes[index], _get_inner_margin(bounds[index]), 0.0
        reach = _WINDOW_METRES * focal_length / distances[index]
        border = int(reach) if 0 <= reach < rows else rows
        for row in range(max(box[1] - border, 0), min(box[3] + border, rows)):
            for column in range(max(box[0] - border, 0), min(box[2] + border, columns)):
                ray, depth = rays[row, column], 1 / inverse_depth[row, column]
                if (
                    0 < depth < np.inf
                    and _compute_dot(ups[index], ray) * depth > levels[index, 1] + _MARGIN_METRES
                ):
                    is_inside = (
                        _get_outline_distance(axes[index], bounds[index], ray, depth) < -margin
                    )
                    area += is_inside * (depth / focal_length) ** 2
        out[index] = area >= _MIN_SCENE_AREA


@compile_subroutine
def _get_inner_margin(bounds: np.ndarray) -> float:
    margin = _MARGIN_METRES
    for index in range(len(bounds)):
        margin = min(margin, (bounds[index, 1] - bounds[index, 0]) / 4)
    return margin


@compile_subroutine
def _get_outline_distance(
    axes: np.ndarray, bounds: np.ndarray, point: np.ndarray, scale: float
) -> float:
    """Return the distance of `point` times `scale` outside the polygon, which is negative inside it."""
    distance = -np.inf
    for index in range(len(axes)):
        position = _compute_dot(axes[index], point) * scale
        distance = max(distance, max(bounds[index, 0] - position, position - bounds[index, 1]))
    return distance


@compile_subroutine
def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
