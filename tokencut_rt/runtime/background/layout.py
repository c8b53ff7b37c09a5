"""Detection of camera motion, by comparing the gradients of two thumbnails."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tokencut_rt.runtime.structures.frame import Frame

_GRID_SIZE = 48  # gradients along each side; a shift of up to one of them, 2%, is tolerated
_PADDED_HW = (64, 64)  # of the FFT
_SAMPLES_PER_SIDE = 512  # with 192, the fine texture of a belt aliases into a moving pattern
_BLACK_OFFSET = 24  # added to a pixel's channel sum, which damps the noise of dark pixels
_NOISE_GRADIENT = 0.05  # in log units; a weaker gradient counts for less
_MIN_RMS_GRADIENT = 0.1  # after normalisation; a scene with less has no layout to compare
# Measured on three fixed-camera clips, and on photos that were shifted by 5% or more, or rotated.
_MIN_CORRELATION = 0.15
_MAX_SHIFT_GAIN = 0.2  # by which the correlation at a shift may exceed that at no shift


@dataclass(frozen=True, eq=False)
class SceneLayout:
    """An image's coarse gradients, normalised so that they hardly depend on the lighting."""

    gradients: np.ndarray  # complex (_GRID_SIZE, _GRID_SIZE): x + iy

    @classmethod
    def from_frame(cls, frame: Frame) -> "SceneLayout":
        thumbnail = frame.create_thumbnail(_GRID_SIZE + 1, _SAMPLES_PER_SIDE)
        grey = np.log(thumbnail[..., 0] + thumbnail[..., 1] + thumbnail[..., 2] + _BLACK_OFFSET)
        row_sums, column_sums = grey[1:] + grey[:-1], grey[:, 1:] + grey[:, :-1]
        gradients = np.diff(row_sums, axis=1) + 1j * np.diff(column_sums, axis=0)
        gradients -= gradients.mean()
        magnitudes = np.abs(gradients)
        gradients /= magnitudes + _NOISE_GRADIENT + np.median(magnitudes)
        return cls(gradients - gradients.mean())

    @lru_cache(maxsize=64)  # noqa: B019 (a source reuses one layout for several frames)
    def matches_view(self, current: "SceneLayout") -> bool:
        """Return whether `current` still shows this layout at the same position.

        The correlation is relative to this layout's energy, so objects on plain areas do not lower it.
        """
        if self._energy < _MIN_RMS_GRADIENT**2 * self.gradients.size:
            return True
        correlation = np.fft.ifft2(current._spectrum * self._spectrum.conj()).real / self._energy
        unshifted = correlation[np.ix_((-1, 0, 1), (-1, 0, 1))].max()
        return bool(unshifted >= max(_MIN_CORRELATION, correlation.max() - _MAX_SHIFT_GAIN))

    def blend_with(self, other: "SceneLayout", weight: float) -> "SceneLayout":
        """Return the mean of both layouts, in which `other` has `weight`."""
        return SceneLayout(self.gradients + weight * (other.gradients - self.gradients))

    @cached_property
    def _energy(self) -> float:
        return float(np.square(np.abs(self.gradients)).sum())

    @cached_property
    def _spectrum(self) -> np.ndarray:
        return np.fft.fft2(self.gradients, _PADDED_HW)
