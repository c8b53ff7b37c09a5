"""The dense CRF for one image size, with no allocation or host-side branch, for graph capture."""

import numpy as np

from tokencut_rt.kernels import CRF_LAYERS, Array, CrfTerms
from tokencut_rt.kernels.cuda.program import Allocate, Program, count_blocks

_THREADS = 256
_MAX_BLOCKS = 1024  # enough to fill any GPU; each thread then takes several items


class FusedCrf:
    """Call `build_grid` once for each image, then `infer_mask` for each mask, which fills `levels`."""

    def __init__(self, program: Program, terms: CrfTerms, allocate: Allocate) -> None:
        self._program, self._terms = program, terms
        self._size_hw = size_hw = len(terms.row_scale), len(terms.column_scale)
        self._pixels = size_hw[0] * size_hw[1]
        self._capacity = capacity = CRF_LAYERS * self._pixels  # the worst case: a cell per pixel
        self._slots = 1 << (capacity + capacity // 4).bit_length()  # at most 80% full

        xp = program.xp
        self._transforms = xp.asarray(terms.transforms)
        self._gaussian = [xp.asarray(t) for t in (terms.taps, terms.row_scale, terms.column_scale)]
        self._table = allocate("crf table", (self._slots,), np.uint64)
        self._cell_of_slot = allocate("crf cell of slot", (self._slots,), np.int32)
        self._count = allocate("crf count", (1,), np.int32)
        self._codes = allocate("crf codes", (capacity,), np.uint64)
        self._cells = allocate("crf cells", (capacity,), np.int32)
        self._neighbours = allocate("crf neighbours", (10, capacity), np.int32)
        self._sums = allocate("crf sums", (capacity,), np.int32)
        self._scale, self._partial, self._message = allocate(
            "crf values", (3, capacity), np.float32
        )
        self._beliefs = list(allocate("crf beliefs", (2, *size_hw), np.float32))
        self._coarse = allocate("crf coarse", size_hw, bool)
        self.levels = allocate("crf levels", size_hw, np.uint8)

    def build_grid(self, rgb: Array) -> None:
        self._launch_grid_stride("crf_clear", self._slots, self._table, self._slots, self._count)
        grid = self._table, self._cell_of_slot, self._slots, self._count, self._codes, self._cells
        image = rgb, self._transforms, *self._size_hw
        self._launch_grid_stride("crf_find_cells", self._capacity, *image, *grid, self._sums)
        links = self._neighbours, self._capacity, self._sums
        self._launch_grid_stride("crf_link_cells", self._capacity, *grid, *links)
        self._blur_grid(normalising=True)

    def upsample_patches(self, patches: Array, row_ranges: Array, column_ranges: Array) -> Array:
        """Upsample a patch mask. Each int32 (2, pixels) range holds a pixel's first and last patch."""
        arguments = patches, patches.shape[1], row_ranges, column_ranges, self._coarse
        self._launch_grid_stride("upsample_patches", self._pixels, *arguments, *self._size_hw)
        return self._coarse

    def infer_mask(self, coarse: Array) -> Array:
        """Return the final belief, from -1 to 1, for a bool mask. The next call overwrites it."""
        belief, updated = self._beliefs
        height, width = self._size_hw
        tiles = count_blocks(width, 32), count_blocks(height, 8)
        pixels = self._pixels
        self._launch_grid_stride(
            "crf_initialise", pixels, coarse, self._cells, pixels, belief, self._sums
        )
        for step in range(1, self._terms.step_count + 1):
            self._blur_grid(normalising=False)
            inputs = belief, coarse, self._cells, self._message, *self._gaussian, height, width
            outputs = updated, self._sums, self.levels, step == self._terms.step_count
            self._program.launch_kernel("crf_step", tiles, _THREADS, *inputs, *outputs)
            belief, updated = updated, belief
        return belief

    def _blur_grid(self, normalising: bool) -> None:
        grid = self._count, self._neighbours, self._capacity
        arguments = *grid, self._sums, self._scale, self._partial, normalising
        self._launch_grid_stride("crf_blur_colour", self._capacity, *arguments)
        self._launch_grid_stride(
            "crf_blur_position", self._capacity, *arguments, self._terms.weight, self._message
        )

    def _launch_grid_stride(self, name: str, max_item_count: int, *arguments: object) -> None:
        blocks = min(_MAX_BLOCKS, count_blocks(max_item_count, _THREADS))
        self._program.launch_kernel(name, (blocks,), _THREADS, *arguments)
