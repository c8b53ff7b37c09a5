"""Depth downsampled to the working size, as an organised point cloud."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tokencut_rt.runtime.depth.depth_map import Camera, DepthMap
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

_WORKING_PIXELS = 320 * 240
_EXPECTED_RUNS_PER_ROW = 16
_SMOOTHING_RADIUS = 2
_SURFACE_TOLERANCE = 0.015  # depths with a smaller relative difference may be averaged
_MIN_CREASE_FRACTION = 0.003  # smoothing preserves creases deeper than this times their distance


@dataclass(frozen=True, eq=False)
class PointCloud:
    """A grid with one cell for each `stride` x `stride` pixels of `depth`.

    It stores inverse depth, in which a plane is linear and a stereo camera's noise is uniform.
    """

    depth: DepthMap
    stride: int
    inverse_depth: np.ndarray  # (rows, columns) float32, smoothed; 0 in holes
    rays: np.ndarray  # (rows, columns, 3) float32

    @classmethod
    @lru_cache(maxsize=1)  # segmentation and placement use the same frame's cloud
    def from_depth(cls, depth: DepthMap) -> "PointCloud":
        """Downsample and smooth `depth`."""
        from tokencut_rt.kernels.cpu.surfaces import downsample_depth, smooth_depth

        height, width = depth.size_hw
        stride = min(max(1, round((height * width / _WORKING_PIXELS) ** 0.5)), height, width)
        raw, smoothed = np.empty((2, height // stride, width // stride), np.float32)
        downsample_depth(depth.metres, stride, _SURFACE_TOLERANCE, raw)
        padded, noise = pad_cells(raw, _SMOOTHING_RADIUS), estimate_noise(raw, _SMOOTHING_RADIUS)
        smooth_depth(padded, _SMOOTHING_RADIUS, _MIN_CREASE_FRACTION, noise, smoothed)
        return cls(depth, stride, smoothed, _compute_cell_rays(depth.camera, stride, raw.shape))

    @property
    def shape(self) -> tuple[int, int]:
        return self.inverse_depth.shape[0], self.inverse_depth.shape[1]

    @property
    def focal_length(self) -> float:
        """The focal length in cells."""
        return (self.depth.camera.fx + self.depth.camera.fy) / 2 / self.stride

    def upsample_labels(self, labels: np.ndarray, mask_count: int) -> PackedMasks:
        """Return int32 `labels` 1 to `mask_count` as masks of the image, bounded by depth discontinuities."""
        from tokencut_rt.kernels.cpu.runs import measure_runs
        from tokencut_rt.kernels.cpu.surfaces import upsample_labels

        arguments = labels, self.inverse_depth, self.depth.metres, self.stride, _SURFACE_TOLERANCE
        runs = np.empty((_EXPECTED_RUNS_PER_ROW * self.depth.size_hw[0], 4), np.int32)
        while (count := upsample_labels(*arguments, runs)) > len(runs):
            runs = np.empty((count, 4), np.int32)
        runs = runs.take(runs[:count, 3].argsort(kind="stable"), 0)
        offsets, runs = runs[:, 3].searchsorted(np.arange(1, mask_count + 2)), runs[:, :3].copy()
        boxes, areas = measure_runs(runs, offsets)
        return PackedMasks(runs, offsets, boxes, areas, self.depth.size_hw)


def estimate_noise(inverse_depth: np.ndarray, offset: int) -> float:
    """Return the robust standard deviation of second differences between cells `offset` apart."""
    from tokencut_rt.kernels.cpu.planes import MAD_TO_SIGMA

    differences = []
    for lines in (inverse_depth[::8], inverse_depth.T[::8]):
        left, centre = lines[:, : -2 * offset], lines[:, offset:-offset]
        right = lines[:, 2 * offset :]
        differences.append((left + right - 2 * centre)[(left > 0) & (centre > 0) & (right > 0)])
    magnitudes = np.abs(np.concatenate(differences))
    middle = len(magnitudes) // 2
    return (
        MAD_TO_SIGMA * float(np.partition(magnitudes, middle)[middle]) if len(magnitudes) else 0.0
    )


def cross_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the cross products of (n, 3) `a` and `b`, several times faster than `np.cross`."""
    return a.take((1, 2, 0), 1) * b.take((2, 0, 1), 1) - a.take((2, 0, 1), 1) * b.take((1, 2, 0), 1)


def pad_cells(cells: np.ndarray, margin: int) -> np.ndarray:
    """Surround 2D `cells` with `margin` zeros, several times faster than `np.pad`."""
    padded = np.zeros((cells.shape[0] + 2 * margin, cells.shape[1] + 2 * margin), cells.dtype)
    padded[margin:-margin, margin:-margin] = cells
    return padded


@lru_cache(maxsize=4)
def _compute_cell_rays(camera: Camera, stride: int, shape: tuple[int, int]) -> np.ndarray:
    rows, columns = np.indices(shape).reshape(2, -1) * stride + (stride - 1) / 2
    return camera.compute_rays(columns, rows).reshape(*shape, 3)
