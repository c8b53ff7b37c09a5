"""The scene around the objects: which way is up, and the plane under each object."""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.object_points import ObjectPoints
from tokencut_rt.runtime.depth.planes import SAMPLE_STRIDE, Planes, find_planes

_MAX_SEARCH_POINTS = 400
_SUPPORT_TOLERANCE = 0.02  # how far an object may penetrate its support, relative to its distance
_MIN_PARALLEL_COSINE = np.cos(np.radians(20))
_MIN_RAISED_FRACTION = 0.3  # an object with fewer of its points off its support plane is flat
# Up is within 45 degrees of this, for any camera from level to looking straight down.
_TYPICAL_UP = np.array([0, -1, -1]) / 2**0.5
_MIN_ORIENTATION_WEIGHT = (
    0.05  # of a plane that faces another way, as the floor does for a rolled camera
)


@dataclass(frozen=True, eq=False)
class Supports:
    """The horizontal plane under each of n objects."""

    equations: (
        np.ndarray
    )  # (n, 4) upward normals and offsets; the offset is NaN if only up is known
    tolerances: np.ndarray  # (n,): see `Planes`

    def remove_inliers(self, objects: ObjectPoints) -> ObjectPoints:
        """Remove each object's points on its support, unless the object is flat."""
        # A point is raised if |height| >= tolerance * offset * z, which is two linear tests.
        margins = np.outer(self.tolerances * self.equations[:, 3], (0, 0, 1))
        is_raised = np.ones(len(objects.points), bool)
        for (start, end), equation, margin in zip(
            objects.ranges, self.equations, margins, strict=True
        ):
            normal = (equation[:3] - margin).astype(np.float32)
            above = objects.points[start:end] @ normal > np.float32(-equation[3])
            if np.count_nonzero(above) >= _MIN_RAISED_FRACTION * (end - start):
                is_raised[start:end] = above
        return objects.select_points(is_raised)


def find_supports(
    objects: ObjectPoints, cloud: PointCloud, occupancy: np.ndarray
) -> Supports | None:
    """Find the nearest horizontal plane under each object. Return None if the scene has no such plane.

    All objects share one direction of up, so that a wall beside an object is not taken for its support.
    """
    planes = find_planes(cloud, ~occupancy[:, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].any(0))
    equations = planes.to_equations()
    bounds = objects.compute_bounds(equations[:, :3], _MAX_SEARCH_POINTS) + equations[:, 3:]
    tolerances = _SUPPORT_TOLERANCE * objects.distances[:, None]
    is_below = bounds[..., 0] > -tolerances
    if not is_below.any():
        return None
    gaps = np.where(is_below, np.maximum(bounds[..., 0], tolerances), np.inf)
    up = equations[_choose_ground(planes, gaps, objects), :3]
    gaps[:, equations[:, :3] @ up < _MIN_PARALLEL_COSINE] = np.inf
    nearest = gaps.argmin(1)
    is_supported = np.isfinite(gaps).any(1)[:, None]
    return Supports(
        np.where(is_supported, equations[nearest], (*up, np.nan)), planes.tolerances[nearest]
    )


def _choose_ground(planes: Planes, gaps: np.ndarray, objects: ObjectPoints) -> int:
    """Return the plane that is large, plausibly oriented, and close under the most objects."""
    sizes = objects.spacings * np.sqrt(objects.counts)
    votes = (1 / (1 + gaps / sizes[:, None])).sum(0)
    orientation = (planes.to_equations()[:, :3] @ _TYPICAL_UP).clip(
        0
    ) ** 2 + _MIN_ORIENTATION_WEIGHT
    return int((votes * orientation * np.sqrt(planes.fractions)).argmax())
