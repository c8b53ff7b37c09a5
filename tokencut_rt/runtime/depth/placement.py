"""The 3D points, oriented boxes, grasps and pick order of detected objects."""

from dataclasses import fields
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.runtime.depth import picking
from tokencut_rt.runtime.depth.boxes import OrientedBoxes, extend_to_supports, fit_boxes
from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.depth_map import DepthMap, Intrinsics
from tokencut_rt.runtime.depth.grasps import Grasps, plan_grasps
from tokencut_rt.runtime.depth.object_points import (
    DepthRange,
    ObjectPoints,
    compute_occupancy,
    sample_object_points,
)
from tokencut_rt.runtime.depth.picking import PICK_BLOCKERS, PickBlocker
from tokencut_rt.runtime.depth.support import find_supports
from tokencut_rt.runtime.settings import validate_picking_settings
from tokencut_rt.runtime.structures.drawing import Wireframes
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.result import JsonObject

RowsT = TypeVar("RowsT", OrientedBoxes, Grasps)

_BOX_EDGES = np.array([(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit])
# Two fingers, the palm and the wrist, in the gripper's frame: y in grasp widths, and z in metres.
_GRIPPER_SEGMENTS = np.array([
    [(0, -0.5, 0.01), (0, -0.5, -0.02)], [(0, 0.5, 0.01), (0, 0.5, -0.02)],
    [(0, -0.5, -0.02), (0, 0.5, -0.02)], [(0, 0, -0.02), (0, 0, -0.04)],
])  # fmt: skip


class Placement:
    """The objects in the camera's optical frame, in metres: x right, y down, z forward.

    Each attribute is computed on first access, and has a row for each object. The row is NaN if the
    object has no valid depth.

    Example:
        ```python
        placement = cut(rgb, depth=depth, intrinsics=(fx, fy, cx, cy)).placement
        for index in placement.pick_order:
            print(placement.grasp.position[index], placement.pick_blockers[index])
        ```
    """

    def __init__(
        self,
        masks: PackedMasks,
        depth: DepthMap,
        depth_range: DepthRange | None = None,
        gripper_width: float | None = None,
    ) -> None:
        validate_picking_settings(depth_range, gripper_width)
        self._masks, self._depth = masks, depth
        self._depth_range, self._gripper_width = depth_range, gripper_width

    def __len__(self) -> int:
        return len(self._masks.xyxy)

    @cached_property
    def points(self) -> list[np.ndarray]:
        """For each object, the float32 (m, 3) points of the largest depth layer under its mask."""
        points = [np.empty((0, 3), np.float32) for _ in range(len(self))]
        for index, (low, high) in zip(self._samples.indices, self._samples.layers, strict=True):
            left, top, right, bottom = self._masks.xyxy[index]
            metres = self._depth.metres[top:bottom, left:right]
            is_in_layer = (metres >= low) & (metres <= high)
            rows, columns = np.nonzero(self._masks.unpack_crop(index) & is_in_layer)
            points[index] = self._depth.unproject_pixels(columns + left, rows + top)
        return points

    @property
    def centre(self) -> np.ndarray:
        """(n, 3) centre of the visible surface's axis-aligned box."""
        return self._bounds.mean(2)

    @property
    def extent(self) -> np.ndarray:
        """(n, 3) size of the visible surface along the camera's axes."""
        return self._bounds[..., 1] - self._bounds[..., 0]

    @cached_property
    def box(self) -> OrientedBoxes:
        """Each object's oriented bounding box."""
        return self._expand_fields(self._fitted[1])

    @cached_property
    def grasp(self) -> Grasps:
        """Each object's grasp, or NaN if it has none that is measurable and within the settings."""
        grasps, blockers = self._expand_fields(self._planned[0]), self._grasp_blockers
        blocked = blockers["too_wide"] | blockers["low_resolution"] | blockers["out_of_range"]
        blocked |= blockers["too_large"] & ~picking.spans_object(grasps.width, self.box)
        for values in (grasps.position, grasps.rotation, grasps.yaw, grasps.width):
            values[blocked] = np.nan
        grasps.pixel[blocked] = -1
        return grasps

    @cached_property
    def pick_order(self) -> np.ndarray:
        """(n,) indices of all objects: the pickable ones first, from the nearest, then the blocked ones."""
        return picking.sort_for_picking(self._blockers, self.box)

    @property
    def is_pickable(self) -> np.ndarray:
        """(n,) whether each object has no entry in `pick_blockers`."""
        return ~self._blockers.any(1)

    @property
    def pick_blockers(self) -> list[tuple[PickBlocker, ...]]:
        """For each object, the reasons why it cannot be picked now. It is empty for a pickable one.

        - "covered": something lies on it or in it, or a higher object hides part of its outline.
        - "no_clearance": the camera sees no free space for a finger.
        - "too_wide": no grasp is within `gripper_width`.
        - "low_resolution": the object is too far away for its width to be measured.
        - "too_large": it has the size of furniture or of a person.
        - "out_of_range": it is outside `depth_range`.
        - "no_depth": its mask has no valid depth.
        """
        return [tuple(PICK_BLOCKERS[i] for i in np.flatnonzero(row)) for row in self._blockers]

    def to_dicts(self) -> list[JsonObject]:
        """Convert the boxes and grasps for JSON.

        Returns:
            For each object, "box_3d", "grasp" and "pick_blockers". The first two may be None.
        """
        boxes = _to_records(self.box, "centre", "size", "quaternion")
        names = "position", "pixel", "approach", "yaw", "width", "quaternion"
        rows = zip(boxes, _to_records(self.grasp, *names), self.pick_blockers, strict=True)
        return [
            {"box_3d": box, "grasp": grasp, "pick_blockers": list(blockers)}
            for box, grasp, blockers in rows
        ]

    def project_wireframes(self) -> Wireframes:
        """Project the boxes and grasps into the image, for `Detections.plot`.

        Returns:
            The line segments of each box, unless the object is too large, and of each gripper.
        """
        boxes = self.box.corners[:, _BOX_EDGES]
        boxes[self._grasp_blockers["too_large"]] = np.nan
        grasp = self.grasp
        scales = np.column_stack([grasp.width, grasp.width, np.ones(len(self))])
        axes = (grasp.rotation * scales[:, None]).swapaxes(1, 2)
        grippers = grasp.position[:, None, None] + _GRIPPER_SEGMENTS @ axes[:, None]
        projected = (
            self._depth.camera.project_points(points.reshape(-1, 3)).reshape(*points.shape[:3], 2)
            for points in (boxes, grippers)
        )
        return Wireframes(next(projected), next(projected), self.is_pickable)

    @cached_property
    def _samples(self) -> ObjectPoints:
        return sample_object_points(self._masks, self._depth, self._depth_range)

    @cached_property
    def _bounds(self) -> np.ndarray:
        return self._expand_rows(self._samples.compute_bounds(np.eye(3)))

    @cached_property
    def _occupancy(self) -> np.ndarray:
        return compute_occupancy(self._masks, PointCloud.from_depth(self._depth))

    @cached_property
    def _fitted(self) -> tuple[ObjectPoints, OrientedBoxes]:
        """The samples without those on the support planes, and the boxes of the objects with depth."""
        cloud, objects = PointCloud.from_depth(self._depth), self._samples
        supports = find_supports(objects, cloud, self._occupancy)
        if supports is None:
            return objects, fit_boxes(objects, None)[0]
        objects = supports.remove_inliers(objects)
        boxes, is_upright = fit_boxes(objects, supports)
        equations = np.where(is_upright[:, None], supports.equations, np.nan)
        return objects, extend_to_supports(boxes, equations, objects, cloud, self._occupancy)

    @cached_property
    def _planned(self) -> tuple[Grasps, np.ndarray]:
        cloud = PointCloud.from_depth(self._depth)
        return plan_grasps(*self._fitted, cloud, self._occupancy, self._gripper_width)

    @cached_property
    def _grasp_blockers(self) -> dict[PickBlocker, np.ndarray]:
        """A bool for each object, for every blocker except "covered", which `grasp` does not need."""
        (objects, boxes), (grasps, is_clear) = self._fitted, self._planned
        is_too_large = picking.is_too_large(boxes) | (grasps.width > picking.MAX_BREADTH_METRES)
        pixel_sizes = objects.distances / self._depth.camera.fx
        is_unresolved = objects.is_in_range & picking.has_low_resolution(grasps.width, pixel_sizes)
        is_measured = objects.is_in_range & ~is_unresolved
        is_too_wide = is_measured & ~(grasps.width < (self._gripper_width or np.inf))
        return {
            "no_clearance": self._expand_rows(
                is_measured & ~(is_too_large | is_too_wide | is_clear)
            ),
            "too_wide": self._expand_rows(is_too_wide),
            "low_resolution": self._expand_rows(is_unresolved),
            "too_large": self._expand_rows(is_too_large),
            "out_of_range": self._expand_rows(~objects.is_in_range),
            "no_depth": ~self._expand_rows(np.ones(len(objects), bool)),
        }

    @cached_property
    def _blockers(self) -> np.ndarray:
        scene = PointCloud.from_depth(self._depth), self._occupancy
        is_covered = self._expand_rows(picking.find_covered_objects(*self._fitted, *scene))
        columns = self._grasp_blockers | {"covered": is_covered}
        return np.column_stack([columns[name] for name in PICK_BLOCKERS])

    def _expand_rows(self, values: np.ndarray) -> np.ndarray:
        """Insert a row of NaN, -1 or False into `values` for each object without depth."""
        filler = {"f": np.nan, "i": -1, "b": False}[values.dtype.kind]
        expanded = np.full((len(self), *values.shape[1:]), filler)
        expanded[self._samples.indices] = values
        return expanded

    def _expand_fields(self, rows: RowsT) -> RowsT:
        return type(rows)(*(self._expand_rows(getattr(rows, field.name)) for field in fields(rows)))


def _to_records(arrays: OrientedBoxes | Grasps, *names: str) -> list[JsonObject | None]:
    """Return a dict of the attributes `names` for each object, or None where its rotation is NaN."""
    columns = [np.round(getattr(arrays, name), 5).tolist() for name in names]
    rows = zip(np.isnan(arrays.rotation[:, 0, 0]), *columns, strict=True)
    return [None if is_missing else dict(zip(names, row, strict=True)) for is_missing, *row in rows]


def locate_objects(
    masks: PackedMasks,
    depth: ArrayLike | DepthMap,
    intrinsics: Intrinsics = None,
    metres_per_unit: float | None = None,
    distortion: ArrayLike | None = None,
    *,
    depth_range: DepthRange | None = None,
    gripper_width: float | None = None,
) -> Placement:
    """Compute the placement of `masks`. See `DepthMap.from_array` for the depth's arguments."""
    depth_map = DepthMap.from_array(depth, intrinsics, masks.size_hw, metres_per_unit, distortion)
    return Placement(masks, depth_map, depth_range, gripper_width)
