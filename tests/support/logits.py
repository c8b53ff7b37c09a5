"""Drawn mask logits, in place of the detector's."""

import numpy as np

CELLS_HW = 20, 28


def make_disc_logits(x, y, radius):
    rows, columns = np.indices(CELLS_HW, np.float32)
    return np.float32(radius) - np.hypot(columns - np.float32(x), rows - np.float32(y))


def make_blob_logits(seed, count=12):
    """Return the logits of overlapping, noisy pairs of discs. Some are empty or touch the border."""
    rng = np.random.default_rng(seed)
    discs = [make_disc_logits(*rng.uniform((0, 0, -4), (28, 20, 6))) for _ in range(2 * count)]
    logits = np.maximum(discs[:count], discs[count:])
    return 2 * logits + rng.standard_normal(logits.shape, np.float32)
