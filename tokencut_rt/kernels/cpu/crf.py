"""The dense CRF's mean-field iteration, built on the kernels in `refine`."""

import numpy as np

from tokencut_rt.kernels import CrfTerms
from tokencut_rt.kernels.cpu import refine
from tokencut_rt.kernels.cpu.jit import run_shards


class MeanFieldInference:
    """Inference on one image, whose bilateral grid is `cells` and `neighbours`."""

    def __init__(
        self, cells: np.ndarray, neighbours: np.ndarray, terms: CrfTerms, threads: int
    ) -> None:
        self._threads = threads
        self._cells, self._neighbours, self._terms = cells, neighbours, terms
        counts = self._splat_values(np.ones(cells.shape[1:], np.float32))
        self._scale = 1 / np.sqrt(np.maximum(self._blur_cells(counts), 1))
        self._weighted_scale = self._scale * np.float32(terms.weight)

    def __call__(self, coarse: np.ndarray) -> np.ndarray:
        """Return float32 (H, W) beliefs from -1 to 1, for the bool mask `coarse`."""
        terms, unary_belief = self._terms, np.float32(np.tanh(0.5))
        gaussian = terms.taps, terms.row_scale, terms.column_scale
        belief = coarse.astype(np.float32) * (2 * unary_belief) - unary_belief
        updated = np.empty_like(belief)
        for _ in range(terms.step_count):
            sums = self._splat_values(belief)
            messages = self._blur_cells(sums * self._scale) * self._weighted_scale
            arguments = belief, coarse, self._cells, messages, *gaussian, updated
            run_shards(refine.update_beliefs, self._threads, *arguments)
            belief, updated = updated, belief
        return belief

    def _splat_values(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros(self._neighbours.shape[1], np.float32)
        cells = self._cells.reshape(len(self._cells), -1)
        shard_count = min(self._threads, len(cells))
        run_shards(refine.splat_values, shard_count, cells, values.ravel(), sums)
        return sums

    def _blur_cells(self, values: np.ndarray) -> np.ndarray:
        """Apply a 1-2-1 blur along each axis in sequence. `values` is overwritten."""
        scratch = np.empty_like(values)
        for axis in range(len(self._neighbours)):
            refine.blur_cells(self._neighbours[axis : axis + 1], values, 2.0, scratch)
            values, scratch = scratch, values
        return values
