"""A validated depth image with its camera."""

import logging
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.runtime.depth.camera import Camera, Intrinsics, to_flat_floats, undistort_pixels
from tokencut_rt.runtime.structures.boxes import Box

__all__ = ["MAX_METRES", "MIN_METRES", "Camera", "DepthMap", "Intrinsics", "validate_depth_unit"]

log = logging.getLogger(__name__)

MIN_METRES, MAX_METRES = 1e-3, 1e3
"""The range of a measurement. Values outside it are a filter's residue or a renderer's background."""
# Plausible median depths of a scene: from a wrist camera's minimum range to a lidar's street scene.
_MIN_MEDIAN_METRES, _MAX_MEDIAN_METRES = 0.03, 100.0
_SATURATED_VALUE = 65535  # written by 16-bit cameras beyond their range
_MAX_FLOAT16 = 65504.0  # the background of a half-precision rendering
_MAX_MICROMETRES = 1e8
# Halving or doubling the image size moves the principal point by at least 0.25 of the size.
_MAX_PRINCIPAL_OFFSET_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class DepthMap:
    """Distances along the optical axis, aligned to an image."""

    metres: np.ndarray  # (H, W) float32 from MIN_METRES to MAX_METRES; 0 in holes
    camera: Camera

    @classmethod
    def from_array(
        cls,
        depth: "ArrayLike | DepthMap",
        intrinsics: Intrinsics,
        size_hw: tuple[int, int],
        metres_per_unit: float | None = None,
        distortion: ArrayLike | None = None,
        fisheye: bool = False,
    ) -> "DepthMap":
        """Validate and copy the `depth` of an image of `size_hw`. A `DepthMap` is only validated.

        `metres_per_unit` defaults to the calibration's unit; without either, uint16 is millimetres
        and floats are metres. The camera's parameters are those of `Camera.of`.
        """
        if isinstance(depth, DepthMap):
            _check_shape(depth.metres.shape, size_hw)
            return depth
        values = np.ma.filled(depth, 0)
        if values.dtype.kind not in "uif":
            raise TokenCutError(f"depth must be an array of numbers, got dtype {values.dtype}")
        _check_shape(values.shape, size_hw)
        values = values.reshape(size_hw)
        camera = Camera.of(intrinsics, distortion, fisheye).scale_to_size(size_hw)
        if camera.size_hw is None and not _is_centred(camera, size_hw):
            _warn_off_centre(size_hw)
        metres = _scale_depth(values, _choose_unit(values, metres_per_unit, camera))
        if camera.distortion:
            metres.put(_get_ray_table(camera, size_hw)[1], 0)
        return cls(metres, camera)

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.metres.shape[0], self.metres.shape[1]

    def crop_to_box(self, xyxy: Box) -> "DepthMap":
        """Crop to `xyxy` and shift the principal point, so that 3D coordinates do not change."""
        left, top, right, bottom = xyxy
        metres = np.ascontiguousarray(self.metres[top:bottom, left:right])
        cx, cy, size_hw = self.camera.cx - left, self.camera.cy - top, (len(metres), len(metres.T))
        return DepthMap(metres, replace(self.camera, cx=cx, cy=cy, size_hw=size_hw))

    def unproject_pixels(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the pixels' (n, 3) points in metres: x right, y down, z forward."""
        if self.camera.distortion:
            table = _get_ray_table(self.camera, self.size_hw)[0]
            rays = table.take(np.multiply(rows, self.size_hw[1], dtype=np.intp) + columns, 0)
        else:
            rays = self.camera.compute_rays(columns, rows)
        return rays * self.metres[rows, columns, None]


def validate_depth_unit(metres_per_unit: object) -> float:
    """Return `metres_per_unit` as a float, or raise an error unless it is a positive number."""
    unit = to_flat_floats(metres_per_unit)
    if unit.shape != (1,) or not 0 < unit[0] < np.inf or isinstance(metres_per_unit, bool):
        raise SettingsError(f"metres_per_unit must be above 0, got {metres_per_unit!r}")
    return float(unit[0])


@lru_cache(maxsize=4)
def _get_ray_table(camera: Camera, size_hw: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H * W, 3) rays of all pixels, and the flat indices of the pixels that have none."""
    rows, columns = np.indices(size_hw).reshape(2, -1)
    rays, is_covered = undistort_pixels(camera, columns, rows)
    uncovered = np.flatnonzero(~is_covered)
    if len(uncovered):
        message = "the distortion model gives no ray for %d of %d pixels, whose depth is ignored"
        log.warning(message, len(uncovered), len(rays))
    return rays, uncovered


def _is_centred(camera: Camera, size_hw: tuple[int, int]) -> bool:
    offsets = (camera.cy + 0.5) / size_hw[0] - 0.5, (camera.cx + 0.5) / size_hw[1] - 0.5
    return max(map(abs, offsets)) <= _MAX_PRINCIPAL_OFFSET_FRACTION


@cache
def _warn_off_centre(size_hw: tuple[int, int]) -> None:
    log.warning(
        "the principal point of `intrinsics` is far from the centre of the %d x %d image: unless "
        "the image is cropped, the calibration is for another size, and needs its width and height",
        *size_hw[::-1],
    )


def _check_shape(shape: tuple[int, ...], size_hw: tuple[int, int]) -> None:
    height, width = size_hw
    if shape in ((height, width), (height, width, 1)):
        return
    if len(shape) == 3 and shape[2] in (3, 4):
        raise TokenCutError(
            f"depth has {shape[2]} channels, like a colourised depth image or a point cloud: "
            "expected one distance for each pixel"
        )
    actual = f"{shape[1]} x {shape[0]}" if len(shape) == 2 else f"of shape {shape}"
    raise TokenCutError(
        f"the depth is {actual} but the image is {width} x {height}: depth must be aligned to the "
        "image, at the same size (use the camera's depth-to-colour alignment)"
    )


def _choose_unit(values: np.ndarray, metres_per_unit: float | None, camera: Camera) -> float:
    """Return the metres in one unit of `values`. Raise an error if the unit is evidently wrong."""
    is_float = values.dtype.kind == "f"
    if metres_per_unit is not None:
        unit = validate_depth_unit(metres_per_unit)
        median = None if is_float else _compute_median_value(values)
        if median and not MIN_METRES <= median * unit <= MAX_METRES:
            raise TokenCutError(
                f"metres_per_unit={unit:g} puts the scene {median * unit:.3g} m away: "
                "expected the size of one count, such as 0.001 for millimetres"
            )
        return unit

    units = [camera.metres_per_unit] if camera.metres_per_unit else []
    if is_float:  # the caller may already have applied the calibration's unit
        units.append(1.0)
    elif not units and values.dtype.name == "uint16":
        units.append(1e-3)
    if not units:
        raise TokenCutError(
            f"the unit of {values.dtype} depth is ambiguous: pass uint16 millimetres or float "
            "metres, or set metres_per_unit"
        )
    median = _compute_median_value(values)
    if median is None:
        return units[0]
    for unit in units:
        if _MIN_MEDIAN_METRES <= median * unit <= _MAX_MEDIAN_METRES:
            return unit
    name = {1.0: "metres", 1e-3: "millimetres"}.get(units[0], f"units of {units[0]:g} m")
    raise TokenCutError(
        f"the depth's unit is implausible: {values.dtype} depth is read as {name}, which puts the "
        f"scene {median * units[0]:.3g} m away. Convert it, or set metres_per_unit (0.001 for "
        "millimetres)"
    )


def _compute_median_value(values: np.ndarray) -> float | None:
    """Return the median of a sample of the `values` that are measurements in some unit, or None."""
    stride = max(1, min(values.shape) // 24)
    with np.errstate(over="ignore", invalid="ignore"):
        sample = values[::stride, ::stride].astype(np.float32).ravel()
    for low, high in ((MIN_METRES, _MAX_FLOAT16), (_SATURATED_VALUE + 1, _MAX_MICROMETRES)):
        if len(measured := sample[(sample >= low) & (sample < high)]):
            return float(np.sort(measured)[len(measured) // 2])
    if ((sample <= -MIN_METRES) & (sample > -_MAX_FLOAT16)).mean() > 0.5:
        raise TokenCutError("depth is negative: expected distances in front of the camera")
    return None


def _scale_depth(values: np.ndarray, metres_per_unit: float) -> np.ndarray:
    """Return `values` in float32 metres, with 0 for invalid measurements."""
    from tokencut_rt.kernels.cpu.depth_units import scale_depth

    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(
            values, np.uint16 if values.dtype == np.uint16 else np.float32
        )
    metres = np.empty(values.shape, np.float32)
    limits = _SATURATED_VALUE, MIN_METRES, MAX_METRES
    scale_depth(values.ravel(), metres_per_unit, *limits, metres.ravel())
    return metres
