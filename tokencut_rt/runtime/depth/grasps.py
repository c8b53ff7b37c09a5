"""A parallel-jaw grasp for each object, from its geometry and the free space around it."""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.runtime.depth.boxes import OrientedBoxes, to_quaternions
from tokencut_rt.runtime.depth.cloud import PointCloud, cross_rows
from tokencut_rt.runtime.depth.object_points import ObjectPoints

_MIN_VIEW_COSINE = 0.3  # at a more grazing view, too little of a side is visible to measure it
# With no `gripper_width`, a clear grasp replaces a narrower obstructed one only up to this width.
_TYPICAL_OPENING_METRES = 0.1
_MAX_ROUND_SILHOUETTE_FRACTION = 0.88  # of the box's silhouette, which a cuboid fills


@dataclass(frozen=True, eq=False)
class Grasps:
    """A parallel-jaw grasp for each object. `Placement.pick_blockers` says which ones are usable."""

    position: np.ndarray
    """(n, 3) point on the object's surface, midway between the fingers, in metres."""
    pixel: np.ndarray
    """(n, 2) x and y of `position` in the image, or -1 without a grasp."""
    rotation: np.ndarray
    """(n, 3, 3) gripper axes as columns: the fingers close along y, and z is the approach."""
    yaw: np.ndarray
    """(n,) radians about the approach, from the camera's x axis to the closing direction."""
    width: np.ndarray
    """(n,) width of the object between the fingers, in metres."""

    @property
    def approach(self) -> np.ndarray:
        """(n, 3) unit vector along which the gripper approaches."""
        return self.rotation[:, :, 2]

    @property
    def quaternion(self) -> np.ndarray:
        """(n, 4) `rotation` as x, y, z, w."""
        return to_quaternions(self.rotation)


def plan_grasps(
    objects: ObjectPoints,
    boxes: OrientedBoxes,
    cloud: PointCloud,
    occupancy: np.ndarray,
    gripper_width: float | None,
) -> tuple[Grasps, np.ndarray]:
    """Return each object's best grasp, which may exceed `gripper_width`, and whether its fingers are clear.

    A grasp approaches the box's top. It approaches the front if the camera cannot confirm the width
    from above, because the top is hidden, unmeasured or seen at a grazing angle.
    """
    from tokencut_rt.kernels.cpu.grasps import CLEAR, SHELL, UNSEEN, find_grasps

    def search_grasps(
        rows: np.ndarray, axes: np.ndarray, depths: np.ndarray, is_frontal: bool
    ) -> np.ndarray:
        geometry = objects.ranges[rows], np.ascontiguousarray(axes), objects.spacings[rows], depths
        scene = cloud.inverse_depth, cloud.rays, occupancy, objects.indices[rows]
        out = np.empty((len(rows), 4))
        find_grasps(objects.points, objects.flags, *geometry, is_frontal, opening, *scene, out)
        return out

    opening = float(gripper_width or _TYPICAL_OPENING_METRES)
    view = (boxes.centre[:, None] @ boxes.rotation)[:, 0]
    top_view = view + boxes.size * (0, 0, 0.5)  # more grazing than the view of the centre
    view /= np.linalg.norm(view, axis=1, keepdims=True)
    top_cosines = -top_view[:, 2] / np.linalg.norm(top_view, axis=1)
    front_cosines = np.abs(view[:, :2]).max(1)
    has_front = front_cosines > _MIN_VIEW_COSINE
    frames = boxes.rotation.copy()
    frames[:, :, 2] *= np.copysign(1, view[:, 2:])
    found = np.full((len(objects), 4), float(SHELL))
    rows = np.flatnonzero((top_cosines > _MIN_VIEW_COSINE) | ~has_front)
    found[rows] = search_grasps(rows, frames[rows], boxes.size[rows, 2], False)

    rows = np.flatnonzero((found[:, 3] >= UNSEEN) & has_front)
    if len(rows):
        box = boxes.rotation[rows], boxes.size[rows]
        front_frames = _choose_frontal_frames(objects.select_objects(rows), *box, view[rows])
        front_found = search_grasps(rows, front_frames, boxes.size[rows, 1], True)
        is_better = (front_found[:, 3] < found[rows, 3]) | (front_cosines > top_cosines)[rows]
        rows = rows[is_better]
        frames[rows], found[rows] = front_frames[is_better], front_found[is_better]

    indices, angles, approach = found[:, 0].astype(int), found[:, 1:2], frames[:, :, 2]
    yaw, closing = _compute_yaw(
        frames[:, :, 0] * np.cos(angles) + frames[:, :, 1] * np.sin(angles), approach
    )
    rotation = np.stack([cross_rows(closing, approach), closing, approach], axis=2)
    grasps = Grasps(objects.points[indices], objects.pixels[indices], rotation, yaw, found[:, 2])
    return grasps, found[:, 3] == CLEAR


def _choose_frontal_frames(
    objects: ObjectPoints, rotations: np.ndarray, sizes: np.ndarray, view: np.ndarray
) -> np.ndarray:
    """Return (n, 3, 3) axes with y up and z into the front. `view` is in the boxes' frames.

    The front is the box's side that faces the camera. A round object has no sides, and its whole width
    is visible only across the line of sight, so that line is its approach.
    """
    level_view = view * (1, 1, 0) / np.hypot(view[:, :1], view[:, 1:2])
    across = level_view[:, (1, 0, 2)] * (1, -1, 0)
    low, high = objects.compute_bounds((rotations @ across[..., None]).swapaxes(1, 2))[:, 0].T
    is_round = high - low < _MAX_ROUND_SILHOUETTE_FRACTION * (np.abs(across) * sizes).sum(1)
    side = np.eye(3)[np.abs(level_view).argmax(1)] * np.copysign(1, level_view)
    approach = (rotations @ np.where(is_round[:, None], level_view, side)[..., None])[..., 0]
    up = rotations[:, :, 2]
    return np.stack([cross_rows(up, approach), up, approach], axis=2)


def _compute_yaw(closing: np.ndarray, approach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the angles about `approach` from the camera's x axis to `closing`, and `closing`.

    `closing` is negated if necessary, to keep the angles between -pi / 2 and pi / 2.
    """
    closing = closing * np.copysign(1, closing[:, :1])
    sines = closing[:, 1] * approach[:, 2] - closing[:, 2] * approach[:, 1]
    return np.arctan2(sines, closing[:, 0]), closing
