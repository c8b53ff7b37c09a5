"""Fitting an oriented 3D bounding box to each object's points."""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud, cross_rows
from tokencut_rt.runtime.depth.object_points import ObjectPoints
from tokencut_rt.runtime.depth.support import Supports

_MAX_SEARCH_POINTS = 399  # with one outlier at each end
_FACE_TRIPLES = np.random.default_rng(0).random((48, 3))
_FACE_TOLERANCE_FRACTION = 0.004  # of the distance from the camera
_MIN_FACE_INLIER_FRACTION = 0.3
_MAX_TILTED_VOLUME_RATIO = 0.7  # of the upright box's volume
_MIN_UPRIGHT_COSINE = np.cos(np.radians(8))
_MAX_HIDDEN_HEIGHT_RATIO = 3  # of the longest visible side; enough for a bottle viewed from above
_ANGLE_OFFSETS = (
    np.radians(np.arange(0, 90, 9)),
    np.radians([-6, -3, 0, 3, 6]),
    np.radians([-1, 0, 1]),
)


@dataclass(frozen=True, eq=False)
class OrientedBoxes:
    """An oriented 3D bounding box for each object, in metres in the camera's frame."""

    centre: np.ndarray
    """(n, 3) centres."""
    size: np.ndarray
    """(n, 3) length, width and height, along the box's axes."""
    rotation: np.ndarray
    """(n, 3, 3) axes as columns: x is the longer horizontal side, and z is up."""

    @property
    def quaternion(self) -> np.ndarray:
        """(n, 4) `rotation` as x, y, z, w."""
        return to_quaternions(self.rotation)

    @property
    def corners(self) -> np.ndarray:
        """(n, 8, 3) corners. Bits 2, 1 and 0 of a corner's index select the upper end of x, y and z."""
        signs = np.indices((2, 2, 2)).reshape(3, 8).T - 0.5
        return self.centre[:, None] + (signs * self.size[:, None]) @ self.rotation.swapaxes(1, 2)


def fit_boxes(objects: ObjectPoints, supports: Supports | None) -> tuple[OrientedBoxes, np.ndarray]:
    """Fit boxes that are upright, unless one aligned to a face is much smaller. Return which are upright."""
    normals, has_face = _find_largest_faces(objects)
    if supports is None:
        centres, sizes, rotations = _fit_boxes_about_axes(normals, objects)
        return _normalise_axes(centres, sizes, rotations, normals), np.zeros(len(objects), bool)
    up, count = supports.equations[:, :3], len(objects)
    slanted = np.flatnonzero(has_face & (np.abs((normals * up).sum(1)) < _MIN_UPRIGHT_COSINE))
    rows = np.append(np.arange(count), slanted)
    axes = np.concatenate([up, normals[slanted]])
    centres, sizes, rotations = _fit_boxes_about_axes(axes, objects.select_objects(rows))
    volumes = (sizes + 2 * _FACE_TOLERANCE_FRACTION * objects.distances[rows, None]).prod(1)
    is_smaller = volumes[count:] < _MAX_TILTED_VOLUME_RATIO * volumes[slanted]
    chosen = np.arange(count)
    chosen[slanted[is_smaller]] = count + np.flatnonzero(is_smaller)
    return _normalise_axes(centres[chosen], sizes[chosen], rotations[chosen], up), chosen < count


def extend_to_supports(
    boxes: OrientedBoxes,
    equations: np.ndarray,
    objects: ObjectPoints,
    cloud: PointCloud,
    occupancy: np.ndarray,
) -> OrientedBoxes:
    """Extend `boxes` down to their surroundings, over the sides that a view from above occludes.

    `equations` are the (n, 4) support planes, with NaN for a box to leave as it is. The upper quartile
    of the surroundings is used, so that an object stacked on a larger one ends at its top. On an uneven
    pile, nothing shows where an object ends, so its box contains only what is visible.
    """
    from tokencut_rt.kernels.cpu.point_sets import measure_surroundings

    bottoms = (boxes.centre * equations[:, :3]).sum(1) + equations[:, 3] - boxes.size[:, 2] / 2
    tolerances = _FACE_TOLERANCE_FRACTION * objects.distances
    limits = np.fmax(bottoms, 0) + 2 * tolerances
    grounds, cell_boxes = bottoms.copy(), objects.get_cell_boxes(cloud)
    scene = cloud.inverse_depth, cloud.rays, occupancy
    measure_surroundings(
        *scene, objects.indices, cell_boxes, equations, limits, tolerances, grounds
    )
    hidden = np.minimum(bottoms - grounds, _measure_gaps_below(boxes))
    hidden[~((hidden > 0) & (hidden < _MAX_HIDDEN_HEIGHT_RATIO * boxes.size.max(1)))] = 0
    centres = boxes.centre - boxes.rotation[:, :, 2] * hidden[:, None] / 2
    return OrientedBoxes(centres, boxes.size + np.outer(hidden, (0, 0, 1)), boxes.rotation)


def _measure_gaps_below(boxes: OrientedBoxes) -> np.ndarray:
    """Return the distance from each box's bottom to the highest box centred under it, or infinity.

    A narrow support, such as a can under a tray, is too small a fraction of the surroundings.
    """
    offsets = (
        boxes.centre - boxes.centre[:, None]
    ) @ boxes.rotation  # column's, in the row's frame
    drops = -offsets[..., 2] - boxes.size[:, 2:] / 2
    is_under = (drops > 0) & (np.abs(offsets[..., :2]) < boxes.size[:, None, :2] / 2).all(2)
    return np.where(is_under, drops - boxes.size[:, 2] / 2, np.inf).min(1, initial=np.inf)


def to_quaternions(rotations: np.ndarray) -> np.ndarray:
    """Convert (n, 3, 3) `rotations` to (n, 4) as x, y, z, w with w >= 0. NaN rows stay NaN."""
    # Row i of the symmetric matrix is 4 * q[i] * q, and the one with the largest q[i] is accurate.
    trace, products = np.trace(rotations, axis1=1, axis2=2), np.empty((len(rotations), 4, 4))
    transposed = rotations.swapaxes(1, 2)
    products[:, :3, :3] = rotations + transposed + (1 - trace)[:, None, None] * np.eye(3)
    products[:, 3, :3] = products[:, :3, 3] = (rotations - transposed)[:, (2, 0, 1), (1, 2, 0)]
    products[:, 3, 3] = 1 + trace
    rows = products[np.arange(len(products)), products.diagonal(0, 1, 2).argmax(1)]
    return rows / np.copysign(np.linalg.norm(rows, axis=1, keepdims=True), rows[:, 3:])


def _fit_boxes_about_axes(up: np.ndarray, objects: ObjectPoints) -> tuple[np.ndarray, ...]:
    """Return the centres, sizes and rotations of the boxes of minimum perimeter with z along `up`.

    Minimum area would be ambiguous: two visible sides of a box tie with their diagonal.
    """
    u = cross_rows(up, np.eye(3)[np.abs(up).argmin(1)])
    u /= np.linalg.norm(u, axis=1, keepdims=True)
    axes = np.stack([u, cross_rows(up, u)], axis=1)
    for offsets in _ANGLE_OFFSETS:  # coarse to fine
        cosines, sines = np.cos(offsets), np.sin(offsets)
        candidates = np.column_stack([cosines, sines, -sines, cosines]).reshape(-1, 2) @ axes
        bounds = objects.compute_bounds(candidates, _MAX_SEARCH_POINTS)
        lengths = bounds[..., 1] - bounds[..., 0]
        best = (lengths[:, ::2] + lengths[:, 1::2]).argmin(1)
        axes = candidates[np.arange(len(up))[:, None], 2 * best[:, None] + (0, 1)]
    axes = np.concatenate([axes, up[:, None]], axis=1)
    bounds = objects.compute_bounds(axes)
    low, high = bounds[..., 0], bounds[..., 1]
    return (((low + high) / 2)[:, None] @ axes)[:, 0], high - low, axes.swapaxes(1, 2)


def _normalise_axes(
    centres: np.ndarray, sizes: np.ndarray, rotations: np.ndarray, up: np.ndarray
) -> OrientedBoxes:
    """Permute and flip the axes to a canonical order, with z nearest `up`, for stability over time."""
    rows, cosines = np.arange(len(up)), (up[:, None] @ rotations)[:, 0]
    z, keys = np.abs(cosines).argmax(1), -sizes
    keys[rows, z] = np.inf
    order = keys.argsort(1)
    z_axes, x_axes = rotations[rows, :, z], rotations[rows, :, order[:, 0]]
    z_axes *= np.copysign(1, cosines[rows, z, None])
    x_axes *= np.copysign(1, x_axes[:, :1])
    rotations = np.stack([x_axes, cross_rows(z_axes, x_axes), z_axes], axis=2)
    return OrientedBoxes(centres, sizes[rows[:, None], order], rotations)


def _find_largest_faces(objects: ObjectPoints) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera-facing normal of each object's largest face, and whether it has one.

    Without a face, the normal is the direction in which all its points have the minimum variance.
    """
    from tokencut_rt.kernels.cpu.point_sets import find_largest_faces

    moments, has_face = np.zeros((len(objects), 4, 4)), np.empty(len(objects), bool)
    options = _MAX_SEARCH_POINTS, _FACE_TOLERANCE_FRACTION, _MIN_FACE_INLIER_FRACTION
    find_largest_faces(objects.points, objects.ranges, _FACE_TRIPLES, *options, moments, has_face)
    centroids = moments[:, 3, :3] / moments[:, 3, 3:].clip(1)
    normals = np.linalg.eigh(moments[:, :3, :3] - moments[:, :3, 3:] * centroids[:, None])[1][
        ..., 0
    ]
    return normals * -np.copysign(1, (normals * centroids).sum(1, keepdims=True)), has_face
