"""Closed-form matting (Levin et al., 2008) in a band of pixels, and its transfer to full resolution."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel

STENCIL_SIDE = 5  # two pixels interact if a 3 x 3 window contains both
COEFFICIENT_COUNT = 10  # alpha's linear model (3 + 1), and the mean foreground and background


@compile_kernel
def accumulate_laplacian(
    image: np.ndarray,
    centres: np.ndarray,
    inverse_covariances: np.ndarray,
    unknown_indices: np.ndarray,
    stencils: np.ndarray,
) -> None:
    """Add the matting Laplacian of the 3 x 3 windows at (k, 2) `centres` to (n, 5, 5) `stencils`.

    `image` is float32 (H, W, 3). `unknown_indices` is (H, W), with each pixel's row in `stencils`, or -1.
    """
    offsets = np.empty((9, 3), np.float32)
    for window in range(len(centres)):
        top, left = centres[window, 0] - 1, centres[window, 1] - 1
        for channel in range(3):
            total = 0.0
            for i in range(9):
                total += image[top + i // 3, left + i % 3, channel]
            for i in range(9):
                offsets[i, channel] = image[top + i // 3, left + i % 3, channel] - total / 9
        inverse = inverse_covariances[window]
        for i in range(9):
            row = unknown_indices[top + i // 3, left + i % 3]
            if row < 0:
                continue
            r, g, b = offsets[i, 0], offsets[i, 1], offsets[i, 2]
            u = inverse[0, 0] * r + inverse[0, 1] * g + inverse[0, 2] * b
            v = inverse[1, 0] * r + inverse[1, 1] * g + inverse[1, 2] * b
            w = inverse[2, 0] * r + inverse[2, 1] * g + inverse[2, 2] * b
            stencils[row, 2, 2] += 1
            for j in range(9):
                affinity = (1 + u * offsets[j, 0] + v * offsets[j, 1] + w * offsets[j, 2]) / 9
                stencils[row, 2 + j // 3 - i // 3, 2 + j % 3 - i % 3] -= affinity


@compile_kernel
def apply_stencils(
    stencils: np.ndarray, positions: np.ndarray, values: np.ndarray, out: np.ndarray
) -> None:
    """Multiply (n, 5, 5) `stencils` with (H, W) `values` around their (n, 2) `positions`."""
    for row in range(len(stencils)):
        top, left, total = positions[row, 0] - 2, positions[row, 1] - 2, 0.0
        for y in range(STENCIL_SIDE):
            for x in range(STENCIL_SIDE):
                total += stencils[row, y, x] * values[np.uintp(top + y), np.uintp(left + x)]
        out[row] = total


@compile_kernel
def apply_matte(coefficients: np.ndarray, in_band: np.ndarray, rgba: np.ndarray) -> None:
    """Replace uint8 (H, W, 4) `rgba` with its foreground's colour and alpha.

    Float32 (h, w, 10) `coefficients` span the same area, and are interpolated where `in_band`.
    Elsewhere, their fourth channel is alpha. A pixel never becomes more opaque than it was.
    """
    height, width = in_band.shape
    local = np.empty(COEFFICIENT_COUNT, np.float32)
    scale_y, scale_x = height / rgba.shape[0], width / rgba.shape[1]
    xs = np.empty(rgba.shape[1])
    for column in range(len(xs)):
        xs[column] = min(max((column + 0.5) * scale_x - 0.5, 0.0), width - 1.0)
    for row in range(rgba.shape[0]):
        y = min(max((row + 0.5) * scale_y - 0.5, 0.0), height - 1.0)
        top, bottom, weight_y = int(y), min(int(y) + 1, height - 1), y - int(y)
        for column in range(rgba.shape[1]):
            left = int(xs[column])
            alpha = coefficients[top, left, 3]
            if not in_band[top, left] and alpha == 1 and rgba[row, column, 3]:
                continue
            if in_band[top, left]:
                right, weight_x = min(left + 1, width - 1), xs[column] - left
                for k in range(COEFFICIENT_COUNT):
                    upper, lower = coefficients[top, left, k], coefficients[bottom, left, k]
                    upper += weight_x * (coefficients[top, right, k] - upper)
                    lower += weight_x * (coefficients[bottom, right, k] - lower)
                    local[k] = upper + weight_y * (lower - upper)
                alpha = local[3]
                for channel in range(3):
                    alpha += local[channel] * rgba[row, column, channel]
            level = min(max(int(255 * alpha + 0.5), 0), 255)
            if 0 < level < 255 and rgba[row, column, 3] == 255 and in_band[top, left]:
                # Blur fusion (Forte and Pitié, 2021): give the foreground its part of the residual.
                gain = alpha / (alpha * alpha + (1 - alpha) * (1 - alpha))
                for channel in range(3):
                    foreground, background = local[4 + channel], local[7 + channel]
                    blend = alpha * foreground + (1 - alpha) * background
                    colour = foreground + gain * (rgba[row, column, channel] - blend)
                    rgba[row, column, channel] = min(max(int(colour + 0.5), 0), 255)
            rgba[row, column, 3] = min(level, rgba[row, column, 3])
            if not rgba[row, column, 3]:
                for channel in range(3):
                    rgba[row, column, channel] = 0
