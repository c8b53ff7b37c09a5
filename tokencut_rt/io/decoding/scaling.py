"""Scaling of high-bit-depth pixels to 8 bits, for files, arrays and ROS images (see docs/input.md)."""

import math
from typing import NamedTuple

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Array

PixelRange = tuple[float, float]

LEVEL_COUNT = 256
_SAMPLE_PIXELS = 1 << 16
_TAIL_PERCENT = 0.5  # exceeds the hot and dead pixel rate of a working sensor
_FENCE_FACTOR = 0.5  # Tukey's fences, in multiples of the range between the percentiles
_MIN_SPAN_FRACTION = 1 / 4  # of the range; the image then has 64 levels
_MAX_STEP_FRACTION = 0.01  # of the range per frame: under 3 levels, so no visible flicker
_RESET_RATIO = 16  # reset the range at once if the image has 16 levels or fewer
_FLOAT_TOLERANCE = 1e-6  # relative; a few float32 ulps
_UNIT_TOLERANCE = 1e-3  # rounding error can put floats slightly outside [0, 1]


class _PixelStatistics(NamedTuple):
    """The distribution of an image's values."""

    low: float  # the extremes, excluding outliers
    high: float
    percentile_low: float
    percentile_high: float
    values: np.ndarray
    dtype: np.dtype


class PixelScaler:
    """Scales pixels of any bit depth to uint8. Use one instance for each image or stream.

    `fixed_range` gives the values that map to 0 and 255. Without it, the first frame sets the
    range, and later frames adjust it gradually, and only if they clip or underuse it.
    """

    def __init__(self, fixed_range: PixelRange | None = None) -> None:
        self._fixed_range = fixed_range
        self._current_range: PixelRange | None = None

    def __call__(self, pixels: Array) -> Array:
        """Scale host or GPU `pixels` of shape (H, W) or (H, W, C). A fourth channel is alpha."""
        if pixels.dtype == np.uint8:
            return pixels
        if pixels.dtype.kind not in "uif":
            raise TokenCutError(f"pixels must be integers or floats, got {pixels.dtype}")
        is_float = pixels.dtype.kind == "f"
        if is_float and not math.isfinite(float(pixels.min()) + float(pixels.max())):
            raise TokenCutError("pixels must be finite, got NaN or infinite values")
        has_alpha = pixels.ndim == 3 and pixels.shape[2] == 4
        colour = pixels[:, :, :3] if has_alpha else pixels
        bounds = self._fixed_range or self._update_range(_compute_statistics(colour))
        scaled = _quantise_pixels(pixels, bounds)
        if has_alpha:
            alpha = pixels[:, :, 3]
            opaque = _get_full_scale(float(alpha.max()), alpha.dtype)
            scaled[:, :, 3] = _quantise_pixels(alpha, (0, opaque))
        return scaled

    def _update_range(self, stats: _PixelStatistics) -> PixelRange:
        image_range = _compute_image_range(stats)
        if self._current_range is None or _needs_reset(stats, image_range, self._current_range):
            self._current_range = image_range
            return image_range
        low, high = self._current_range
        clips_low, clips_high = stats.percentile_low < low, stats.percentile_high > high
        if clips_low or clips_high:
            target = image_range[0] if clips_low else low, image_range[1] if clips_high else high
        elif stats.high - stats.low < _MIN_SPAN_FRACTION * (high - low):
            target = image_range
        else:
            return self._current_range
        limit = _MAX_STEP_FRACTION * (high - low)
        steps = np.clip(np.subtract(target, self._current_range), -limit, limit)
        self._current_range = low + float(steps[0]), high + float(steps[1])
        return self._current_range


def _compute_statistics(pixels: Array) -> _PixelStatistics:
    height, width = pixels.shape[:2]
    # An odd stride visits every colour of a Bayer mosaic.
    stride = math.ceil(math.sqrt(height * width / _SAMPLE_PIXELS)) | 1
    sample = pixels[::stride, ::stride]
    on_host = sample if isinstance(sample, np.ndarray) else sample.get()
    values = on_host.astype(np.float64).ravel()
    percents = _TAIL_PERCENT, 100 - _TAIL_PERCENT
    lower, upper = map(float, np.percentile(values, percents, method="nearest"))
    inliers = values
    if margin := _FENCE_FACTOR * (upper - lower):  # a flat background's outliers are the signal
        inliers = values[(values >= lower - margin) & (values <= upper + margin)]
    low, high = float(inliers.min()), float(inliers.max())
    return _PixelStatistics(low, high, lower, upper, values, pixels.dtype)


def _get_full_scale(maximum: float, dtype: np.dtype) -> float:
    """Return 1 for floats up to 1, and otherwise the smallest power of two above `maximum`.

    The power of two is at least `LEVEL_COUNT`.
    """
    if dtype.kind == "f" and maximum <= 1 + _UNIT_TOLERANCE:
        return 1.0
    return float(max(LEVEL_COUNT, 1 << int(maximum).bit_length()))


def _compute_image_range(stats: _PixelStatistics) -> PixelRange:
    """Return the pixel range for one image, ignoring earlier frames."""
    dtype = stats.dtype
    span = stats.high - stats.low
    full_scale = _get_full_scale(stats.high, dtype)
    # 8-bit values and floats in [0, 1] are never stretched, however dark the image is.
    is_standard = full_scale == (1 if dtype.kind == "f" else LEVEL_COUNT)
    if stats.low >= -_UNIT_TOLERANCE and (is_standard or span >= _MIN_SPAN_FRACTION * full_scale):
        return 0.0, full_scale
    # One integer step maps to at most one level, so the noise of a blank scene is not amplified.
    min_span = _FLOAT_TOLERANCE * max(1.0, abs(stats.high))
    if dtype.kind != "f":
        min_span = max(min_span, LEVEL_COUNT)
    padding = max(0.0, min_span - span) / 2
    return stats.low - padding, stats.high + padding


def _needs_reset(stats: _PixelStatistics, image_range: PixelRange, current: PixelRange) -> bool:
    """Return whether `current` would clip or flatten the image, as after a shutter or gain change."""
    low, high = current
    clipped = np.mean((stats.values < low) | (stats.values > high))
    return bool(clipped > 0.5) or _RESET_RATIO * (image_range[1] - image_range[0]) <= high - low


def _quantise_pixels(pixels: Array, bounds: PixelRange) -> Array:
    """Quantise to equal bins, so that 8-bit values that were shifted or scaled up round-trip."""
    low, high = bounds
    scaled = pixels.astype(np.result_type(pixels.dtype, np.float32))
    with np.errstate(over="ignore"):  # some files mark missing pixels with the largest float
        scaled -= low
        scaled *= LEVEL_COUNT / (high - low)
    return scaled.clip(0, LEVEL_COUNT - 1, out=scaled).astype(np.uint8)
