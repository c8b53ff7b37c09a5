"""Registration of a depth map to another camera."""

from functools import lru_cache

import numpy as np

from tokencut_rt.runtime.depth.camera import Camera, get_lens
from tokencut_rt.runtime.depth.depth_map import DepthMap


def register_depth(
    depth: DepthMap, camera: Camera, size_hw: tuple[int, int], transform: np.ndarray
) -> DepthMap:
    """Render `depth` as `camera` sees it in an image of `size_hw`.

    The 4 x 4 `transform` maps points, in metres, from the depth's frame to the camera's. The surfaces
    that only the camera sees are holes.
    """
    from tokencut_rt.kernels.cpu import lens as kernels

    camera = camera.scale_to_size(size_hw)
    rays = _get_corner_rays(depth.camera, depth.size_hw, tuple(transform[:3, :3].ravel()))
    lens, metres = get_lens(camera), np.full(size_hw, np.inf, np.float32)
    projection = lens.coefficients, lens.fisheye, lens.radii[-1], tuple(lens.homography.ravel())
    kernels.register_depth(depth.metres, rays, tuple(transform[:3, 3]), projection, metres)
    return DepthMap.from_array(metres, camera, size_hw, metres_per_unit=1)


@lru_cache(maxsize=4)
def _get_corner_rays(
    camera: Camera, size_hw: tuple[int, int], rotation: tuple[float, ...]
) -> np.ndarray:
    """Return the (H + 1, 3, W + 1) rays of the pixels' corners, after the row-major `rotation`."""
    rows, columns = np.indices((size_hw[0] + 1, size_hw[1] + 1)) - 0.5
    rays = camera.compute_rays(columns.ravel(), rows.ravel())
    matrix = np.array(rotation, np.float32).reshape(3, 3)
    return np.ascontiguousarray(matrix @ rays.reshape(*rows.shape, 3).swapaxes(1, 2))
