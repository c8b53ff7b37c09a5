"""Rendering of optical flow with the Middlebury colour wheel, as an input image for the backbone."""

from types import ModuleType

import numpy as np

from tokencut_rt.kernels import Array

MIN_MOTION_PIXELS = 0.5  # at the backbone's input size; sensor and compression noise stay below it
_MIN_SATURATING_SPEED_PIXELS = 2.0
_HUE_COUNT = 2048
# Red, yellow, green, cyan, blue, magenta and red, and the number of wheel steps between them.
_STOPS = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])
_STOP_POSITIONS = np.cumsum([0, 15, 6, 4, 11, 13, 6])
_HUE_POSITIONS = np.linspace(0, 54, _HUE_COUNT + 1)
_INVERTED_WHEEL = np.stack(
    [255 - 255 * np.interp(_HUE_POSITIONS, _STOP_POSITIONS, stops) for stops in _STOPS.T]
).astype(np.float32)


def draw_flow(flow: np.ndarray, xp: ModuleType = np) -> Array | None:
    """Render float32 (H, W, 2) `flow` as a uint8 RGB array of `xp`, normalised by its peak speed.

    Return None if the flow is static.
    """
    dx, dy = xp.ascontiguousarray(xp.asarray(flow).transpose(2, 0, 1))
    speed = xp.sqrt(dx * dx + dy * dy)
    if xp.count_nonzero(speed > MIN_MOTION_PIXELS) < 1e-3 * speed.size:
        return None
    speed /= xp.maximum(speed.max(), np.float32(_MIN_SATURATING_SPEED_PIXELS))
    angle = xp.arctan2(-dy, -dx) / np.float32(np.pi) + 1  # in units of pi
    hue = (angle * (_HUE_COUNT // 2)).astype(np.intp).clip(0, _HUE_COUNT)
    image = xp.empty((*speed.shape, 3), np.uint8)
    for channel, inverted_levels in enumerate(xp.asarray(_INVERTED_WHEEL)):
        image[:, :, channel] = np.float32(255.5) - speed * inverted_levels.take(hue)
    return image
