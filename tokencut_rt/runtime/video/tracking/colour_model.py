"""The colours of an object and of its surroundings, which are sampled more finely than the keys."""

import numpy as np

_LEVELS_PER_BIN = 32
_BIN_STRIDES = np.array([64, 8, 1], np.int32)
_BIN_COUNT = 512
_CONTEXT_MARGIN_CELLS = 4
_SMOOTHING = 0.002  # added to each bin's frequency
_MAX_LOG_RATIO = 2.0
_WEIGHT = 0.4  # of the log-likelihood ratio; chosen on DAVIS


def assign_colour_bins(colours: np.ndarray, cells_hw: tuple[int, int]) -> np.ndarray:
    """Return the (h, w) histogram bins of the engine's (h * w, 3) `colours`."""
    levels = colours.clip(0, 255).astype(np.int32) // _LEVELS_PER_BIN
    return np.einsum("nc,c->n", levels, _BIN_STRIDES).reshape(cells_hw)


def compute_histograms(bins: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the (2, bins) frequencies inside the bool `mask`, and in a margin around it."""
    from scipy.ndimage import maximum_filter

    context = maximum_filter(mask, 2 * _CONTEXT_MARGIN_CELLS + 1) & ~mask
    counts = np.array([np.bincount(bins[cells], minlength=_BIN_COUNT) for cells in (mask, context)])
    return counts / np.maximum(counts.sum(1, keepdims=True), 1)


def apply_colour_evidence(
    probabilities: np.ndarray, bins: np.ndarray, histograms: np.ndarray
) -> np.ndarray:
    """Multiply each cell's odds by the tempered likelihood ratio of its colour."""
    log_ratios = np.log((histograms[0] + _SMOOTHING) / (histograms[1] + _SMOOTHING))
    ratios = np.exp(_WEIGHT * log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO), dtype=np.float32)
    weighted = probabilities * ratios[bins]
    return weighted / (weighted + 1 - probabilities)
