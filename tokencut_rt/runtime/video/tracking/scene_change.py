"""Scene change detection that tolerates camera motion and exposure changes."""

import math
from typing import NamedTuple

import numpy as np

from tokencut_rt.runtime.structures.frame import Frame

_THUMBNAIL_SIZE = 32
_MAX_SHIFT = 10  # between consecutive frames, in thumbnail pixels
_MIN_STATIC_CORRELATION = 0.9  # with no shift; a higher one skips the search
_MIN_CONTRAST_LEVELS = 4  # a frame with a lower standard deviation does not identify a scene
# Between frames of one DAVIS sequence, up to four apart, the histogram overlap is at least 0.6.
# Between two sequences, 90% of the pairs are below both thresholds.
_MIN_CORRELATION = 0.6
_MIN_HISTOGRAM_OVERLAP = 0.55
_MIN_LOG_GAIN = 0.2  # of the mean level, for a change of exposure
_CHROMA_BINS = 12
_MAX_LOG_CHROMA = 0.6  # bounds log(red / green) and log(blue / green)


class SceneChange(NamedTuple):
    """How a frame differs from the previous one."""

    is_cut: bool = False
    shift: tuple[float, float] = (
        0.0,
        0.0,
    )  # the (x, y) translation, as fractions of the frame size
    changes_exposure: bool = False


class _Thumbnail(NamedTuple):
    rgb: np.ndarray
    standardised: np.ndarray  # grey, with a mean of 0 and a variance of 1
    level: float  # the mean grey level


class SceneChangeDetector:
    """Reports a cut if neither a frame's layout, at any shift, nor its colours match the last."""

    def __init__(self) -> None:
        self._previous: _Thumbnail | None = None

    def compare_frame(self, frame: Frame) -> SceneChange:
        current = frame.create_thumbnail(_THUMBNAIL_SIZE, 2 * _THUMBNAIL_SIZE)
        grey = np.einsum("yxc->yx", current) / np.float32(3)
        level = float(grey.sum()) / grey.size
        grey -= level
        contrast = math.sqrt(np.einsum("yx,yx->", grey, grey) / grey.size)
        if contrast < _MIN_CONTRAST_LEVELS:
            return SceneChange()
        previous, self._previous = self._previous, _Thumbnail(current, grey / contrast, level)
        if previous is None:
            return SceneChange()
        changes_exposure = abs(math.log(level / previous.level)) > _MIN_LOG_GAIN
        greys = previous.standardised, self._previous.standardised
        if np.einsum("yx,yx->", *greys) / grey.size >= _MIN_STATIC_CORRELATION:
            return SceneChange(changes_exposure=changes_exposure)
        correlation, (x, y) = _find_correlation_peak(*greys)
        if correlation >= _MIN_CORRELATION:
            return SceneChange(False, (x, y), changes_exposure)
        overlap = np.minimum(*map(_compute_chroma_histogram, (previous.rgb, current))).sum()
        is_cut = bool(overlap < _MIN_HISTOGRAM_OVERLAP)
        return SceneChange(is_cut, changes_exposure=changes_exposure and not is_cut)


def _find_correlation_peak(previous: np.ndarray, current: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the peak of two standardised thumbnails' cross-correlation, and its (x, y) shift."""
    padded_hw = (_THUMBNAIL_SIZE + _THUMBNAIL_SIZE // 2,) * 2
    first, second = np.fft.rfft2(np.stack([current, previous]), padded_hw)
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    overlap_areas = np.outer(_THUMBNAIL_SIZE - abs(shifts), _THUMBNAIL_SIZE - abs(shifts))
    sums = np.fft.irfft2(first * second.conj(), padded_hw)[np.ix_(shifts, shifts)]
    correlation = sums / (np.sqrt(overlap_areas) * _THUMBNAIL_SIZE)
    row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    return float(correlation.max()), shifts[[column, row]] / _THUMBNAIL_SIZE


def _compute_chroma_histogram(rgb: np.ndarray) -> np.ndarray:
    levels = rgb.reshape(-1, 3) + 8  # the offset damps the noisy channel ratios of dark pixels
    chroma = np.log(levels[:, ::2] / levels[:, 1:2]).clip(-_MAX_LOG_CHROMA, _MAX_LOG_CHROMA)
    limits = [(-_MAX_LOG_CHROMA - 1e-6, _MAX_LOG_CHROMA + 1e-6)] * 2
    return np.histogramdd(chroma, _CHROMA_BINS, limits)[0] / len(chroma)
