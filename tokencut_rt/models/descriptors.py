"""The definition of a mask's descriptor, which the ONNX, PyTorch and NumPy code all follow.

A descriptor is the mean token under the mask, followed by the mask's colour histogram. It depends
on the backbone and the image, and not on the detector's weights. Gallery files store descriptors,
so a change here requires a new gallery format.

The tokens are those of the detector's last tap. Each is weighted by the square of the fraction of
its patch that the mask covers, which suppresses the patches that the background shares.

The histogram counts the centre pixel of each mask cell, softly assigned to bins. The bins are a
triangular lattice of chromaticities, which shading does not change, at two levels of lightness.
"""

from functools import cache

import numpy as np

COLOUR_OFFSET = 16.0  # added to each channel, so that the noise of dark pixels is nearly grey
MIN_TOTAL_WEIGHT = 1e-6  # the divisor for an empty mask, whose descriptor is 0

_LATTICE_DIVISIONS = 9  # a multiple of 3, so that grey is a bin
_MAX_LATTICE_INDEX = 6  # real surfaces rarely have a purer colour
_CHROMATICITY_SIGMA = 0.07  # about half the distance between bins, and between lemon and orange
_MID_CHANNEL_SUM = 300.0  # at which a pixel is half in the dark bins and half in the light ones
_LIGHTNESS_SLOPE = 4.0  # of the logit that separates them, per unit of log(channel sum)

_LATTICE = [
    (red, green, blue)
    for red in range(_MAX_LATTICE_INDEX + 1)
    for green in range(_MAX_LATTICE_INDEX + 1)
    if 0 <= (blue := _LATTICE_DIVISIONS - red - green) <= _MAX_LATTICE_INDEX
]
COLOUR_BIN_COUNT = 2 * len(_LATTICE)


@cache
def get_colour_bin_parameters() -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 (4, bins) weight and (bins,) bias of a pixel's softmax over the bins.

    With c = RGB + COLOUR_OFFSET, the input is c / sum(c) followed by log(sum(c)).
    """
    centres = np.tile(np.array(_LATTICE) / _LATTICE_DIVISIONS - 1 / 3, (2, 1))
    slopes = np.repeat([-_LIGHTNESS_SLOPE / 2, _LIGHTNESS_SLOPE / 2], len(_LATTICE))
    weight = np.vstack([centres.T / _CHROMATICITY_SIGMA**2, slopes])
    bias = -(centres**2).sum(1) / (2 * _CHROMATICITY_SIGMA**2) - slopes * np.log(_MID_CHANNEL_SUM)
    return weight.astype(np.float32, "C"), bias.astype(np.float32)
