"""Resampling of position embeddings, as DINO does it."""

import numpy as np

_CUBIC_A = -0.75  # the parameter of PyTorch's bicubic kernel


def resample_positions(table: np.ndarray, grid_hw: tuple[int, int]) -> np.ndarray:
    """Resample a (g, g, width) `table` to `grid_hw`, and return it as (1, rows * columns, width)."""
    if grid_hw != table.shape[:2]:
        for count in reversed(grid_hw):
            table = _resample_first_axis(table.swapaxes(0, 1), count)
    return np.ascontiguousarray(table).reshape(1, -1, table.shape[2])


def _resample_first_axis(table: np.ndarray, count: int) -> np.ndarray:
    # DINO scales by (count + 0.1) / g. Resizing to `count`, as timm does, changes half the masks.
    centres = (np.arange(count) + 0.5) * len(table) / (count + 0.1) - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centres[:, None])
    weights = np.where(
        distance <= 1,
        ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance**2 + 1,
        _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4),
    )
    rows = table[taps.clip(0, len(table) - 1)]
    return np.einsum("ot,otjc->ojc", weights.astype(np.float32), rows)
