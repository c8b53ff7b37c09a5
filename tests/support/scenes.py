"""Ray-traced depth images of solids on a table, with ground-truth labels.

The world has z up, with the table at z = 0. A solid is a function from an origin and rays to the distance
along each ray, which is infinite for a miss.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from tokencut_rt.runtime.depth.depth_map import DepthMap


def create_rotation(axis, degrees):
    return cv2.Rodrigues(np.radians(degrees) * np.array(axis, float))[0]


def create_block(x, y, size, yaw=0, base=0.0, tilt=0):
    rotation, half_size = (
        create_rotation((0, 0, 1), yaw) @ create_rotation((0, 1, 0), tilt),
        np.array(size) / 2,
    )

    def trace_rays(origin, rays):
        start, directions = (origin - (x, y, base + half_size[2])) @ rotation, rays @ rotation
        t_low, t_high = (-half_size - start) / directions, (half_size - start) / directions
        near, far = np.minimum(t_low, t_high).max(-1), np.maximum(t_low, t_high).min(-1)
        return np.where((near <= far) & (near > 0), near, np.inf)

    return trace_rays


def create_cylinder(x, y, radius, height, base=0.0, lid=True):
    """Create an upright cylinder. With `lid=False`, it is an open cup."""

    def trace_rays(origin, rays):
        start = origin - (x, y, base)
        a, b = np.square(rays[..., :2]).sum(-1), rays[..., :2] @ start[:2]
        root = np.sqrt(b * b - a * (start[:2] @ start[:2] - radius**2))
        hits = [
            np.where(np.abs(start[2] + t * rays[..., 2] - height / 2) <= height / 2, t, np.inf)
            for t in ((-b - root) / a, (-b + root) / a)
        ]
        t = ((height if lid else 0.002) - start[2]) / rays[..., 2]
        in_disc = np.square(start[:2] + t[..., None] * rays[..., :2]).sum(-1) <= radius**2
        return np.min([*hits, np.where(in_disc, t, np.inf)], axis=0)

    return trace_rays


TABLE = create_block(0, 0, (4, 4, 0.04), base=-0.04)
ROOM = (
    create_block(0, 0, (0.6, 0.5, 0.04), base=-0.04),
    create_block(0, 0, (9, 9, 0.1), base=-0.8),
    create_block(0, 0.75, (9, 0.1, 3), base=-0.8),
)
BIN = (
    TABLE,
    *(create_block(x, 0, (0.01, 0.4, 0.15)) for x in (-0.25, 0.25)),
    *(create_block(0, y, (0.5, 0.01, 0.15)) for y in (-0.2, 0.2)),
)


@dataclass
class Scene:
    metres: np.ndarray
    labels: np.ndarray
    intrinsics: tuple
    axes: np.ndarray  # the camera's axes in the world frame, as columns
    origin: np.ndarray

    @property
    def depth(self):
        return DepthMap.from_array(self.metres, self.intrinsics, self.metres.shape)

    @property
    def masks(self):
        return self.labels == np.arange(1, self.labels.max() + 1)[:, None, None]

    def to_world(self, points):
        return points @ self.axes.T + self.origin


def render_scene(objects, ground=(TABLE,), pitch=45, size_wh=(320, 240), noise=0.0007, holes=0.0):
    """Render `objects` from 0.8 m, looking down by `pitch` degrees.

    `noise` is the depth's standard deviation in metres at 1 m, and `holes` the fraction of invalid pixels.
    """
    width, height = size_wh
    focal, cx, cy = 0.9 * width, (width - 1) / 2, (height - 1) / 2
    axes = create_rotation((1, 0, 0), -90 - pitch)
    origin = -0.8 * axes[:, 2]
    rows, columns = np.indices((height, width))
    rays = np.stack([(columns - cx) / focal, (rows - cy) / focal, np.ones(rows.shape)], -1) @ axes.T
    with np.errstate(all="ignore"):
        background = np.min([solid(origin, rays) for solid in ground], axis=0)
        distances = np.stack([background, *(solid(origin, rays) for solid in objects)])
    metres = np.nan_to_num(distances.min(0), posinf=0)
    rng = np.random.default_rng(0)
    metres += rng.normal(0, noise, metres.shape) * metres**2
    metres[rng.random(metres.shape) < holes] = 0
    return Scene(metres, distances.argmin(0), (focal, focal, cx, cy), axes, origin)
