"""Samples of all objects' 3D points, in flat arrays for the kernels."""

from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud
from tokencut_rt.runtime.depth.depth_map import DepthMap
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

DepthRange = tuple[float, float]

_MAX_SAMPLE_COUNT = 2000  # for each object


@dataclass(frozen=True, eq=False)
class ObjectPoints:
    """The m sampled points of the n objects that have depth."""

    indices: np.ndarray  # (n,): each object's index among all masks
    xyxy: np.ndarray  # (n, 4): the masks' boxes
    ranges: np.ndarray  # (n, 2): each object's start and end in the arrays of length m
    spacings: np.ndarray  # (n,): the metres between adjacent samples
    distances: np.ndarray  # (n,): the mean depth
    layers: np.ndarray  # (n, 2): the minimum and maximum depth that belongs to the object
    is_in_range: np.ndarray  # (n,)
    points: np.ndarray  # (m, 3) float32
    pixels: np.ndarray  # (m, 2) x and y
    flags: np.ndarray  # (m,): see `kernels.cpu.mask_sampling`

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def counts(self) -> np.ndarray:
        return self.ranges[:, 1] - self.ranges[:, 0]

    def get_cell_boxes(self, cloud: PointCloud) -> np.ndarray:
        return self.xyxy // cloud.stride + (0, 0, 1, 1)

    def compute_bounds(self, axes: np.ndarray, max_count: int = _MAX_SAMPLE_COUNT) -> np.ndarray:
        """Return the (n, k, 2) extremes along (n, k, 3) or (k, 3) `axes`, without outliers."""
        from tokencut_rt.kernels.cpu.point_sets import compute_trimmed_bounds

        per_object = np.empty((len(self), *axes.shape[-2:]), np.float32)
        per_object[:] = axes
        bounds = np.empty((*per_object.shape[:2], 2))
        compute_trimmed_bounds(self.points, self.ranges, per_object, max_count, bounds)
        return bounds

    def select_objects(self, selection: np.ndarray) -> "ObjectPoints":
        """Return the objects in `selection`, which share the arrays of points."""
        names = "indices", "xyxy", "ranges", "spacings", "distances", "layers", "is_in_range"
        return replace(self, **{name: getattr(self, name)[selection] for name in names})

    def select_points(self, keep: np.ndarray) -> "ObjectPoints":
        """Return only the points where (m,) `keep` is true, which must be some of each object's."""
        kept = np.flatnonzero(keep)
        arrays = {name: getattr(self, name).take(kept, 0) for name in ("points", "pixels", "flags")}
        return replace(self, ranges=np.searchsorted(kept, self.ranges), **arrays)


def sample_object_points(
    masks: PackedMasks, depth: DepthMap, depth_range: DepthRange | None
) -> ObjectPoints:
    """Sample the largest layer of depth under each mask, preferring a layer in `depth_range`."""
    from tokencut_rt.kernels.cpu.mask_sampling import OUT_OF_RANGE, sample_masks

    count, (near, far) = (
        len(masks.xyxy),
        map(float, (0, np.inf) if depth_range is None else depth_range),
    )
    capacity, focal_length = count * _MAX_SAMPLE_COUNT, depth.camera.fx
    pixels, depths = np.empty((capacity, 2), np.int32), np.empty(capacity, np.float32)
    flags, layers = np.empty(capacity, np.uint8), np.empty((count, 2))
    offsets, strides = np.zeros(count + 1, np.int64), np.empty(count, np.int64)
    outputs = pixels, depths, flags, offsets[1:], strides, layers
    sample_masks(
        masks.runs,
        masks.offsets,
        masks.xyxy,
        masks.areas,
        depth.metres,
        near,
        far,
        float(focal_length),
        *outputs,
    )

    indices, end = np.flatnonzero(offsets[1:] > offsets[:-1]), offsets[-1]
    starts, ends = offsets[indices], offsets[indices + 1]
    pixels, depths = pixels[:end].copy(), depths[:end]
    points = depth.camera.compute_rays(pixels[:, 0], pixels[:, 1])
    for axis in range(3):
        points[:, axis] *= depths
    distances = np.add.reduceat(depths, starts, dtype=float) / (ends - starts)
    spacings, is_in_range = (
        strides[indices] * distances / focal_length,
        flags[starts] & OUT_OF_RANGE == 0,
    )
    per_object = (
        indices,
        masks.xyxy[indices],
        np.column_stack([starts, ends]),
        spacings,
        distances,
        layers[indices],
    )
    return ObjectPoints(*per_object, is_in_range, points, pixels, flags[:end].copy())


def compute_occupancy(masks: PackedMasks, cloud: PointCloud) -> np.ndarray:
    """Return uint8 (layers, rows, columns) in which bit `i % 8` of layer `i // 8` is mask `i`."""
    from tokencut_rt.kernels.cpu.mask_sampling import paint_occupancy

    occupancy = np.zeros((len(masks.xyxy) // 8 + 1, *cloud.shape), np.uint8)
    paint_occupancy(masks.runs, masks.offsets, cloud.stride, occupancy)
    return occupancy
