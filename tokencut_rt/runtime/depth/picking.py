"""What prevents each object from being picked, and the order in which to pick the objects."""

from typing import Literal, get_args

import numpy as np

from tokencut_rt.runtime.depth.boxes import OrientedBoxes
from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.object_points import ObjectPoints

PickBlocker = Literal[
    "no_clearance", "too_wide", "covered", "low_resolution", "too_large", "out_of_range", "no_depth"
]
PICK_BLOCKERS: tuple[PickBlocker, ...] = get_args(PickBlocker)
"""By ascending severity. Picking the other objects may remove the first and the third."""


# Beyond these, an object is furniture or a person. A broom and a large carton are within them.
_MAX_LENGTH_METRES, MAX_BREADTH_METRES = 1.5, 0.45
_MIN_SPAN_FRACTION = 0.7  # of an oversized object's breadth; a narrower grasp holds only an edge
# Where a pixel is wider than a fifth of a finger, a narrow section is as likely noise as structure.
_MAX_PIXEL_METRES, _MIN_WIDTH_PIXELS = 0.004, 12
_OUTLINE_ANGLES = np.radians(np.arange(0, 180, 22.5))
_OUTLINE_DIRECTIONS = np.column_stack(
    [np.cos(_OUTLINE_ANGLES), np.sin(_OUTLINE_ANGLES), np.zeros(8)]
)
_MAX_OUTLINE_POINTS = 399


def is_too_large(boxes: OrientedBoxes) -> np.ndarray:
    """Return whether each box is too large for an object that a gripper can lift."""
    return (np.sort(boxes.size)[:, 1:] > (MAX_BREADTH_METRES, _MAX_LENGTH_METRES)).any(1)


def spans_object(widths: np.ndarray, boxes: OrientedBoxes) -> np.ndarray:
    """Return whether each grasp's width describes the whole of an object of moderate length."""
    _, breadths, lengths = np.sort(boxes.size).T
    return (widths >= _MIN_SPAN_FRACTION * breadths) & (lengths <= _MAX_LENGTH_METRES)


def has_low_resolution(widths: np.ndarray, pixel_sizes: np.ndarray) -> np.ndarray:
    """Return whether each grasp's width is too small to measure with pixels of `pixel_sizes` metres."""
    return (pixel_sizes > _MAX_PIXEL_METRES) & (widths < _MIN_WIDTH_PIXELS * pixel_sizes)


def find_covered_objects(
    objects: ObjectPoints, boxes: OrientedBoxes, cloud: PointCloud, occupancy: np.ndarray
) -> np.ndarray:
    """Return whether each object has another in it or on it, or anything unreported on it.

    Oversized objects are ignored, because their outlines and depths are unreliable.
    """
    from tokencut_rt.kernels.cpu.stacking import find_overhanging_cells, find_stacked_pairs

    is_covered, rows = np.zeros(len(objects), bool), np.flatnonzero(~is_too_large(boxes))
    objects, centres, sizes = objects.select_objects(rows), boxes.centre[rows], boxes.size[rows]
    ups = np.ascontiguousarray(boxes.rotation[rows, :, 2])
    axes = _OUTLINE_DIRECTIONS @ boxes.rotation[rows].swapaxes(1, 2)
    heights = ups @ centres.T
    levels = heights.diagonal()[:, None] + np.outer(sizes[:, 2], (-0.5, 0.5))
    shapes = ups, levels, axes, objects.compute_bounds(axes, _MAX_OUTLINE_POINTS)

    spheres = np.column_stack([centres, np.linalg.norm(sizes, axis=1) / 2])
    undersides = objects.compute_bounds(ups[:, None], _MAX_OUTLINE_POINTS)[:, 0, 0].copy()
    is_under, has_overhang = np.zeros((len(rows), len(rows)), bool), np.empty(len(rows), bool)
    find_stacked_pairs(objects.points, objects.ranges, spheres, undersides, *shapes, is_under)
    # Of two entangled objects, the higher one must be free to be picked first.
    is_under &= ~is_under.T | (heights > heights.diagonal()[:, None])
    scene = cloud.inverse_depth * ~occupancy.any(0), cloud.rays, cloud.focal_length
    cell_boxes = objects.get_cell_boxes(cloud)
    find_overhanging_cells(*scene, cell_boxes, objects.distances, *shapes, has_overhang)
    is_covered[rows] = is_under.any(1) | has_overhang
    return is_covered


def sort_for_picking(blockers: np.ndarray, boxes: OrientedBoxes) -> np.ndarray:
    """Order the objects by their most severe of (n, `PICK_BLOCKERS`) `blockers`, then the nearest first.

    Covered objects are ordered from the top down instead.
    """
    severity = (blockers * np.arange(1, len(PICK_BLOCKERS) + 1)).max(1)
    is_covered = blockers[:, PICK_BLOCKERS.index("covered")]
    up = boxes.rotation[is_covered, :, 2].sum(0)
    distances = np.where(is_covered, -boxes.centre @ up, boxes.centre[:, 2])
    return np.lexsort([distances, severity])
