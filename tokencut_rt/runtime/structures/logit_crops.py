"""The detector's mask logits, stored only around each object."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MIN_WINDOW_LOGIT = -4.0
"""A window contains every cell above this logit: refinement can still add those to the mask."""
BACKGROUND_LOGIT = -8.0
"""The logit of the cells outside a window."""


@dataclass(frozen=True, eq=False)
class LogitCrops:
    """The logits of n masks on a grid of `cells_hw`, each cropped to a window.

    A cell is in a mask if its logit is positive. A window ends at the grid's edge or with a line of
    cells that are not in the mask, so interpolation gives the same mask as it would on the whole grid.
    """

    values: np.ndarray  # float32: the windows, each in row-major order
    layout: np.ndarray  # int32 (n, 5): a window's offset in `values`, left, top, right and bottom
    cells_hw: tuple[int, int]

    @classmethod
    def from_dense(cls, logits: np.ndarray, indices: np.ndarray | None = None) -> "LogitCrops":
        """Crop (n, h, w) `logits`, or only those at `indices`."""
        from tokencut_rt.kernels.cpu.logit_crops import crop_logits

        indices = np.arange(len(logits)) if indices is None else indices
        logits = np.ascontiguousarray(logits, np.float32)
        values, layout = crop_logits(logits, indices, np.float32(MIN_WINDOW_LOGIT))
        return cls(values, layout, logits.shape[1:])

    @classmethod
    def from_windows(
        cls, windows: Sequence[tuple[np.ndarray, tuple[int, int]]], cells_hw: tuple[int, int]
    ) -> "LogitCrops":
        """Collect 2D logits, each paired with its (left, top) on the grid, without cropping them."""
        layout, offset = np.empty((len(windows), 5), np.int32), 0
        for row, (crop, (left, top)) in zip(layout, windows, strict=True):
            row[:] = offset, left, top, left + crop.shape[1], top + crop.shape[0]
            offset += crop.size
        crops = [np.zeros(0), *(crop.ravel() for crop, _ in windows)]
        return cls(np.concatenate(crops, dtype=np.float32), layout, cells_hw)

    @property
    def count(self) -> int:
        return len(self.layout)

    @property
    def boxes(self) -> np.ndarray:
        """(n, 4) bounding boxes of the masks in cells. An empty mask has zeros."""
        return self._measurements[0]

    @property
    def areas(self) -> np.ndarray:
        """(n,) numbers of cells in the masks."""
        return self._measurements[1]

    def get_window(self, index: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Return a 2D view of the logits of mask `index`, and its (left, top) on the grid."""
        offset, left, top, right, bottom = self.layout[index].tolist()
        shape = bottom - top, right - left
        return self.values[offset : offset + shape[0] * shape[1]].reshape(shape), (left, top)

    def select_objects(self, indices: np.ndarray) -> "LogitCrops":
        """Return a copy of the masks at `indices`, which must be in range."""
        from tokencut_rt.kernels.cpu.logit_crops import gather_crops

        values, layout = gather_crops(self.values, self.layout, indices)
        return LogitCrops(values, layout, self.cells_hw)

    def sum_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the (n,) sums of `weights`, of shape `cells_hw`, over the masks."""
        from tokencut_rt.kernels.cpu.logit_crops import sum_weights

        assert weights.shape == self.cells_hw
        return sum_weights(self.values, self.layout, np.ascontiguousarray(weights, np.float32))

    def count_intersections(self, others: "LogitCrops") -> np.ndarray:
        """Return the (n, m) numbers of cells that these masks share with `others` on the same grid."""
        from tokencut_rt.kernels.cpu.logit_crops import count_intersections

        return count_intersections(self.values, self.layout, others.values, others.layout)

    def to_dense(self) -> np.ndarray:
        """Return the logits as float32 (n, h, w)."""
        dense = np.full((self.count, *self.cells_hw), BACKGROUND_LOGIT, np.float32)
        for index in range(self.count):
            crop, (left, top) = self.get_window(index)
            dense[index, top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        return dense

    @cached_property
    def _measurements(self) -> tuple[np.ndarray, np.ndarray]:
        from tokencut_rt.kernels.cpu.logit_crops import measure_masks

        return measure_masks(self.values, self.layout)
