"""OpenCV's lens distortion models, their inverse, and depth registration.

Points are normalised: (x / z, y / z). `coefficients` is (k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4),
or starts with (k1, k2, k3, k4) if `fisheye`.
"""

import math

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_MAX_NEWTON_STEPS = 20
_MAX_RESIDUAL = 1e-7  # 0.0001 pixels at a focal length of 1000
_DERIVATIVE_STEP = 1e-6
# A footprint is enlarged by this many pixels, so that depth noise opens no gaps between neighbours.
_FOOTPRINT_MARGIN = 0.05
_MAX_FOOTPRINT_PIXELS = 32  # a wider footprint belongs to a point that almost touches the lens


Coefficients = tuple[float, ...]


@compile_subroutine
def _distort_fisheye(x: float, y: float, k: Coefficients) -> tuple[float, float]:
    radius = math.sqrt(x * x + y * y)
    angle = math.atan(radius)
    a2 = angle * angle
    series = 1 + a2 * (k[0] + a2 * (k[1] + a2 * (k[2] + a2 * k[3])))
    scale = angle * series / radius if radius > 0 else 1.0
    return x * scale, y * scale


@compile_subroutine
def _distort_rational(x: float, y: float, k: Coefficients) -> tuple[float, float]:
    r2 = x * x + y * y
    numerator = 1 + r2 * (k[0] + r2 * (k[1] + r2 * k[4]))
    scale = numerator / (1 + r2 * (k[5] + r2 * (k[6] + r2 * k[7])))
    return (
        x * scale + 2 * k[2] * x * y + k[3] * (r2 + 2 * x * x) + r2 * (k[8] + r2 * k[9]),
        y * scale + 2 * k[3] * x * y + k[2] * (r2 + 2 * y * y) + r2 * (k[10] + r2 * k[11]),
    )


@compile_subroutine
def _distort_point(x: float, y: float, k: Coefficients, fisheye: bool) -> tuple[float, float]:
    return _distort_fisheye(x, y, k) if fisheye else _distort_rational(x, y, k)


@compile_kernel
def distort_points(x: np.ndarray, y: np.ndarray, coefficients: Coefficients, fisheye: bool) -> None:
    """Distort n points in place. Each model has a loop, so that the rational one is vectorised."""
    if fisheye:
        for i in range(len(x)):
            x[i], y[i] = _distort_fisheye(x[i], y[i], coefficients)
    else:
        for i in range(len(x)):
            x[i], y[i] = _distort_rational(x[i], y[i], coefficients)


@compile_kernel
def undistort_points(
    distorted: np.ndarray,
    coefficients: Coefficients,
    fisheye: bool,
    max_radius: float,
    points: np.ndarray,
    converged: np.ndarray,
) -> None:
    """Refine the (n, 2) estimates `points` by Newton's method, until they distort to `distorted`.

    A point that has no solution within `max_radius` keeps its estimate. OpenCV's fixed-point
    iteration is not used, because it diverges near the corners of a wide lens.
    """
    h = _DERIVATIVE_STEP
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        converged[index] = False
        for _ in range(_MAX_NEWTON_STEPS):
            if not x * x + y * y <= max_radius * max_radius:
                break
            u, v = _distort_point(x, y, coefficients, fisheye)
            error_u, error_v = distorted[index, 0] - u, distorted[index, 1] - v
            if abs(error_u) + abs(error_v) < _MAX_RESIDUAL:
                points[index, 0], points[index, 1], converged[index] = x, y, True
                break
            u_x, v_x = _distort_point(x + h, y, coefficients, fisheye)
            u_y, v_y = _distort_point(x, y + h, coefficients, fisheye)
            u_x, v_x, u_y, v_y = u_x - u, v_x - v, u_y - u, v_y - v
            scale = h / (u_x * v_y - u_y * v_x)
            x += scale * (v_y * error_u - u_y * error_v)
            y += scale * (u_x * error_v - v_x * error_u)


@compile_kernel
def _project_row(
    metres: np.ndarray,
    rays: np.ndarray,
    offset: int,
    translation: tuple[float, ...],
    lens: tuple[Coefficients, bool, float, tuple[float, ...]],
    out: np.ndarray,
) -> None:
    """Write (3, W) `out`: the pixel and depth of each point in another camera, or NaN and its depth.

    Point i has the depth `metres[i]` and the ray `rays[:, offset + i]`.
    """
    coefficients, fisheye, max_radius, m = lens
    u, v, z = out[0], out[1], out[2]
    ray_x, ray_y, ray_z = rays[0][offset:], rays[1][offset:], rays[2][offset:]
    for i in range(len(metres)):
        depth = ray_z[i] * metres[i] + translation[2]
        x = (ray_x[i] * metres[i] + translation[0]) / depth
        y = (ray_y[i] * metres[i] + translation[1]) / depth
        is_visible = (metres[i] > 0) & (depth > 0) & (x * x + y * y <= max_radius * max_radius)
        u[i], v[i], z[i] = x if is_visible else math.nan, y, depth
    distort_points(u, v, coefficients, fisheye)
    for i in range(len(metres)):
        x, y = u[i], v[i]
        scale = 1 / (m[6] * x + m[7] * y + m[8])
        u[i], v[i] = (m[0] * x + m[1] * y + m[2]) * scale, (m[3] * x + m[4] * y + m[5]) * scale


@compile_kernel
def register_depth(
    metres: np.ndarray,
    corner_rays: np.ndarray,
    translation: tuple[float, ...],
    lens: tuple[Coefficients, bool, float, tuple[float, ...]],
    out: np.ndarray,
) -> None:
    """Render (H, W) `metres` into another camera's `out`, keeping the minimum of each pixel.

    `corner_rays` is (H + 1, 3, W + 1): the rays of the pixels' corners, rotated to the other camera's
    axes. `lens` is that camera's coefficients, fisheye flag, maximum radius and row-major homography.
    Each pixel fills its entire footprint, so that `out` has no gaps where its resolution is higher.
    """
    first, last = np.empty((3, metres.shape[1])), np.empty((3, metres.shape[1]))
    for row in range(metres.shape[0]):
        _project_row(metres[row], corner_rays[row], 0, translation, lens, first)  # top left
        _project_row(metres[row], corner_rays[row + 1], 1, translation, lens, last)  # bottom right
        for i in range(metres.shape[1]):
            u, v = (first[0, i] + last[0, i]) / 2, (first[1, i] + last[1, i]) / 2
            # This is half of the bounding box of a square with that diagonal, at any roll angle.
            radius = max(abs(last[0, i] - u), abs(last[1, i] - v)) + _FOOTPRINT_MARGIN
            if not (  # false for NaN, which must not become an index
                2 * radius <= _MAX_FOOTPRINT_PIXELS
                and -radius <= u < out.shape[1] + radius
                and -radius <= v < out.shape[0] + radius
            ):
                continue
            left, right = max(math.ceil(u - radius), 0), min(math.ceil(u + radius), out.shape[1])
            top, bottom = max(math.ceil(v - radius), 0), min(math.ceil(v + radius), out.shape[0])
            depth = np.float32((first[2, i] + last[2, i]) / 2)
            for y in range(top, bottom):
                for x in range(left, right):
                    out[y, x] = min(out[y, x], depth)
