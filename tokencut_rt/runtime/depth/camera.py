"""The camera model: a calibration's matrix, distortion, image size and depth unit."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tokencut_rt.errors import TokenCutError

_DISTORTION_LENGTHS = 4, 5, 8, 12, 14  # of OpenCV's models
_MIN_FOCAL_PIXELS = 5  # a smaller focal length is normalised by the image's size, or in metres
# A depth along the optical axis does not locate a point that is almost 90 degrees from that axis.
_MAX_RAY_DEGREES = 89


class Lens(NamedTuple):
    """A camera in the form that the kernels of `kernels.cpu.lens` take."""

    coefficients: tuple[float, ...]  # 12 of them
    fisheye: bool
    homography: np.ndarray  # (3, 3), from distorted points to pixels: the sensor's tilt, then K
    # The radial distortion, sampled over the range in which it increases and so has an inverse.
    radii: np.ndarray
    distorted_radii: np.ndarray


@dataclass(frozen=True)
class Camera:
    """A camera's calibration. Build one with `Camera.of`.

    Attributes:
        fx: The horizontal focal length, in pixels.
        fy: The vertical focal length, in pixels.
        cx: The principal point's x, in pixels.
        cy: The principal point's y, in pixels.
        distortion: OpenCV's distortion coefficients; empty for a rectified image.
        fisheye: Whether `distortion` is for OpenCV's fisheye model.
        skew: The camera matrix's entry in row 0 and column 1, in pixels.
        size_hw: The height and width of the calibrated image, or None if they are unknown.
        metres_per_unit: The unit of the camera's raw depth values, or None if it is unknown.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    fisheye: bool = False
    skew: float = 0.0
    size_hw: tuple[int, int] | None = None
    metres_per_unit: float | None = None

    @classmethod
    def of(
        cls, intrinsics: "Intrinsics", distortion: ArrayLike | None = None, fisheye: bool = False
    ) -> "Camera":
        """Validate a calibration and build its camera.

        Args:
            intrinsics: (fx, fy, cx, cy) in pixels, the 3 x 3 camera matrix, or a `Camera`.
            distortion: 4, 5, 8, 12 or 14 coefficients in OpenCV's order, or None for a rectified
                image. It replaces the distortion of a `Camera`.
            fisheye: Whether `distortion` is the 4 coefficients of OpenCV's fisheye model.

        Returns:
            The camera, which can be passed as `intrinsics`.

        Raises:
            TokenCutError: `intrinsics` is missing, transposed or not in pixels, or `distortion` is invalid.

        Example:
            ```python
            found = cut(rgb, depth=depth, intrinsics=Camera.of(matrix, distortion))
            ```
        """
        camera = intrinsics if isinstance(intrinsics, Camera) else _parse_pinhole(intrinsics)
        if distortion is None and not fisheye:
            return camera
        coefficients = to_flat_floats(() if distortion is None else distortion)
        if not (fisheye or coefficients.any()):
            return replace(camera, distortion=(), fisheye=False)
        lengths = (4,) if fisheye else _DISTORTION_LENGTHS
        if len(coefficients) not in lengths or not np.isfinite(coefficients).all():
            raise TokenCutError(
                f"distortion must be {' or '.join(map(str, lengths))} coefficients in OpenCV's "
                f"order, got {distortion!r}"
            )
        return replace(camera, distortion=tuple(coefficients.tolist()), fisheye=bool(fisheye))

    def scale_to_size(self, size_hw: tuple[int, int]) -> "Camera":
        """Return the camera of an image of `size_hw`, which must have the calibration's aspect ratio."""
        if self.size_hw is None or self.size_hw == size_hw:
            return self
        (height, width), (calibrated_height, calibrated_width) = size_hw, self.size_hw
        scale_x, scale_y = width / calibrated_width, height / calibrated_height
        # Resizing rounds the short side by less than a pixel.
        if abs(scale_x - scale_y) * min(self.size_hw) >= 1:
            raise TokenCutError(
                f"the calibration is for an image size of {calibrated_width} x {calibrated_height}, "
                f"but the image is {width} x {height}, which has another aspect ratio: use the "
                "calibration of this camera mode"
            )
        return replace(
            self,
            fx=self.fx * scale_x,
            fy=self.fy * scale_y,
            cx=(self.cx + 0.5) * scale_x - 0.5,  # integer coordinates are the pixels' centres
            cy=(self.cy + 0.5) * scale_y - 0.5,
            skew=self.skew * scale_x,
            size_hw=size_hw,
        )

    def compute_rays(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Unproject n pixels to finite float32 (n, 3) points at depth 1, with the distortion removed."""
        if self.distortion:
            return undistort_pixels(self, columns, rows)[0]
        rays = np.ones((len(columns), 3), np.float32)
        rays[:, 1] = y = (rows - self.cy) / self.fy
        rays[:, 0] = (columns - (self.cx + self.skew * y if self.skew else self.cx)) / self.fx
        return rays

    def project_points(self, points: ArrayLike) -> np.ndarray:
        """Project (n, 3) points to (n, 2) pixels: NaN behind the camera or outside the lens model."""
        from tokencut_rt.kernels.cpu.lens import distort_points

        x, y, z = np.asarray(points, float).reshape(-1, 3).T
        with np.errstate(divide="ignore", invalid="ignore"):
            x, y = (np.where(z > 0, coordinate / z, np.nan) for coordinate in (x, y))
        if not self.distortion:
            return np.stack([self.fx * x + self.skew * y + self.cx, self.fy * y + self.cy], 1)
        lens = get_lens(self)
        x[np.hypot(x, y) > lens.radii[-1]] = np.nan
        distort_points(x, y, lens.coefficients, lens.fisheye)
        pixels = np.stack([x, y], 1) @ lens.homography[:, :2].T + lens.homography[:, 2]
        return pixels[:, :2] / pixels[:, 2:]


Intrinsics = ArrayLike | Camera | None


def to_flat_floats(values: object) -> np.ndarray:
    """Convert `values` to a flat float array, or to [NaN] if they are not numbers."""
    try:
        return np.asarray(values, float).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.array([np.nan])


def undistort_pixels(
    camera: Camera, columns: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 (n, 3) rays of n pixels, and whether the lens model covers each pixel.

    A polynomial that was fitted near the image's centre can fold back before its corners. The pixels
    beyond the fold have no ray, and get the outermost valid one.
    """
    from tokencut_rt.kernels.cpu.lens import undistort_points

    lens = get_lens(camera)
    x, y, w = (a * columns + b * rows + c for a, b, c in np.linalg.inv(lens.homography))
    distorted, radii = np.stack([x / w, y / w], 1), np.sqrt(x * x + y * y) / np.abs(w)
    scales = np.interp(radii, lens.distorted_radii, lens.radii) / np.maximum(radii, 1e-12)
    points, is_covered = distorted * scales[:, None], np.empty(len(radii), bool)
    undistort_points(distorted, lens.coefficients, lens.fisheye, lens.radii[-1], points, is_covered)
    rays = np.ones((len(points), 3), np.float32)
    rays[:, :2] = points
    return rays, is_covered


@lru_cache(maxsize=16)
def get_lens(camera: Camera) -> Lens:
    """Return the cached kernel arguments of `camera`."""
    from tokencut_rt.kernels.cpu.lens import distort_points

    coefficients = np.pad(np.array(camera.distortion, float), (0, 14 - len(camera.distortion)))
    matrix = np.array([[camera.fx, camera.skew, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]])
    homography = matrix @ _compute_tilt_matrix(*coefficients[12:])

    radial = coefficients[:12].copy()
    if not camera.fisheye:
        radial[2:4] = radial[8:] = 0
    radii = np.tan(np.radians(np.linspace(0, _MAX_RAY_DEGREES, 1024)))
    distorted = radii.copy()
    distort_points(distorted, np.zeros_like(radii), tuple(radial.tolist()), camera.fisheye)
    count, terms = _count_increasing_samples(distorted), tuple(coefficients[:12].tolist())
    return Lens(terms, camera.fisheye, homography, radii[:count], distorted[:count])


def _count_increasing_samples(values: np.ndarray) -> int:
    is_increasing = np.append(values[1:] > values[:-1], False)
    return 1 + int(np.argmin(is_increasing))


def _compute_tilt_matrix(tau_x: float, tau_y: float) -> np.ndarray:
    """Return the homography of a tilted sensor, as in the documentation of OpenCV's calib3d."""
    cos_x, sin_x, cos_y, sin_y = np.cos(tau_x), np.sin(tau_x), np.cos(tau_y), np.sin(tau_y)
    about_x = np.array([[1, 0, 0], [0, cos_x, sin_x], [0, -sin_x, cos_x]])
    r = np.array([[cos_y, 0, -sin_y], [0, 1, 0], [sin_y, 0, cos_y]]) @ about_x
    return np.array([[r[2, 2], 0, -r[0, 2]], [0, r[2, 2], -r[1, 2]], [0, 0, 1]]) @ r


def _parse_pinhole(intrinsics: ArrayLike | None) -> Camera:
    values = to_flat_floats(intrinsics)
    if len(values) == 9:
        if values[6:8].any():
            raise TokenCutError(
                f"intrinsics is transposed: its last row must be 0, 0, 1, got {values[6:]}"
            )
        if values[3] or values[8] not in (0, 1):
            raise TokenCutError(
                "intrinsics must have the form [[fx, skew, cx], [0, fy, cy], [0, 0, 1]], "
                f"got {values.reshape(3, 3).tolist()}"
            )
        values, skew = values[[0, 4, 2, 5]], float(values[1])
    else:
        skew = 0.0
    is_finite = np.isfinite(values).all() and np.isfinite(skew)
    if len(values) != 4 or not is_finite or min(values[:2]) < _MIN_FOCAL_PIXELS:
        raise TokenCutError(
            "depth needs `intrinsics`: a calibrated 3 x 3 camera matrix, or (fx, fy, cx, cy), "
            f"in pixels; got {intrinsics!r}"
        )
    fx, fy, cx, cy = values.tolist()
    return Camera(fx, fy, cx, cy, skew=skew)
