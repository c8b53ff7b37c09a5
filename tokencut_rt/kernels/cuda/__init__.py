"""The kernels in CUDA C++, launched through CuPy on its current stream."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tokencut_rt.kernels import (
    Array,
    CrfTerms,
    DeviceArray,
    Eigenpair,
    KeyRows,
    count_words,
    pack_words,
)
from tokencut_rt.kernels.cuda.crf import FusedCrf
from tokencut_rt.kernels.cuda.lanczos import RECORD, LanczosSolver
from tokencut_rt.kernels.cuda.program import (
    AFFINITY_THREADS,
    MAX_STEPS,
    PRODUCT_THREADS,
    SOLVED,
    SPLAT_ONE,
    TILE,
    Program,
    count_blocks,
    get_main_source,
)

SOURCE_FIELDS = 8
_STEPS_BETWEEN_CHECKS = 16  # of a large graph's solve; each check synchronises the stream


def describe_source(
    address: int, pixels: Array, channels: tuple[int, int, int], resized_hw: tuple[int, int]
) -> tuple[int, ...]:
    """Return the fields of resize.cu's `Source`, for an image at `address` with the strides of `pixels`."""
    red, green, _ = channels
    row_stride, column_stride, stride = pixels.strides
    layout = row_stride, column_stride, (green - red) * stride
    return address + red * stride, *pixels.shape[:2], *layout, *resized_hw


class CudaKernels:
    """The `Kernels` protocol on the current GPU."""

    def __init__(self) -> None:
        self.program = Program(get_main_source())
        self.xp = self.program.xp
        self.launch = self.program.launch_kernel

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Allocate a new array. This is an `Allocate` that reuses no buffer."""
        return self.xp.empty(shape, dtype)

    def resize_into(self, source: Array, rgb: Array) -> None:
        """Resize the frame that the `Source` in `source` describes into uint8 (H, W, 3) `rgb`."""
        self._launch_elementwise("resize_frame", (rgb.size // 3,), source, rgb)

    def resize_and_pad(self, sources: Array, padding: tuple[float, ...], frames: Array) -> None:
        """Fill float32 (batch, H, W, 3) `frames`, with the RGB `padding` past each image."""
        batch, height, width, _ = frames.shape
        arguments = sources, *padding, frames, height, width
        self._launch_elementwise("resize_and_pad", (height * width, batch), *arguments)

    def crop_logits(
        self,
        scores: Array,
        logits: Array,
        min_score: Array,
        threshold: float,
        values: np.ndarray,
        layout: np.ndarray,
    ) -> None:
        """Crop the (batch, n, h, w) `logits` whose `scores` reach the float32 (1,) `min_score`.

        The kernel writes each image's `values` and `layout`, as `cpu/logit_crops.py` defines them,
        straight to these pinned host arrays of shape (batch, n * h * w) and (batch, n, 5).
        """
        batch, count, height, width = logits.shape
        addresses = np.uint64(values.ctypes.data), np.uint64(layout.ctypes.data)
        arguments = scores, logits, min_score, float(threshold), *addresses, height, width
        self.launch("crop_logits", (count, batch), 256, *arguments)

    def pack_affinity(self, keys: KeyRows, tau: float) -> tuple[Array, Array]:
        xp, nodes = self.xp, len(keys)
        bits, counts = xp.empty((count_words(nodes), nodes), np.uint32), xp.empty(nodes, np.int32)
        rows = xp.ascontiguousarray(keys[:], np.float32)
        self.pack_affinity_into(rows[None], tau, xp.empty(nodes, np.float32), bits, counts)
        return bits, counts

    def pack_affinity_into(
        self, keys: Array, tau: float, inverse_norms: Array, bits: Array, counts: Array
    ) -> None:
        batch, nodes, channels = keys.shape
        grid = (count_blocks(batch * nodes, 8),)
        self.launch(
            "measure_keys", grid, 8 * 32, keys, inverse_norms, counts, batch * nodes, channels
        )
        tiles = count_blocks(nodes, TILE)
        arguments = keys, inverse_norms, bits, counts, nodes, channels, float(tau)
        self.launch("pack_affinity", (tiles, tiles, batch), AFFINITY_THREADS, *arguments)

    def multiply_bits(self, bits: Array, vector: Array) -> Array:
        vector = self.xp.ascontiguousarray(vector, np.float32)
        output = self.xp.empty_like(vector)
        grid = (count_blocks(len(vector), PRODUCT_THREADS),)
        self.launch("bit_product", grid, PRODUCT_THREADS, bits, vector, output, len(vector))
        return output

    def isolate_nodes(self, bits: Array, kept: np.ndarray) -> tuple[Array, Array]:
        xp, nodes = self.xp, len(kept)
        words = xp.asarray(pack_words(kept))
        output, counts = xp.empty_like(bits), xp.empty(nodes, np.int32)
        self._launch_elementwise("isolate_nodes", (nodes,), bits, words, output, counts, nodes)
        return output, counts

    def solve_lanczos(self, bits: Array, counts: Array, start: np.ndarray) -> Eigenpair | None:
        xp, size = self.xp, RECORD.itemsize
        output = xp.empty(size + 4 * len(counts), np.uint8)  # one buffer, so one download
        records, vector = output[:size], output[size:].view(np.float32)
        solver = LanczosSolver(
            self.program, xp.ascontiguousarray(bits)[None], vector, records, self.allocate
        )
        solver.start_solve(counts, xp.asarray(start, np.float32), allow_isolated=True)
        step_count = MAX_STEPS if solver.single_launch else 0
        while True:
            if step_count < MAX_STEPS:
                solver.run_steps(range(step_count + 1, step_count + _STEPS_BETWEEN_CHECKS + 1))
                step_count += _STEPS_BETWEEN_CHECKS
            downloaded = xp.asnumpy(output)
            (record,), host_vector = (
                downloaded[:size].view(RECORD),
                downloaded[size:].view(np.float32),
            )
            if record["status"] == SOLVED:
                return Eigenpair(host_vector, float(record["eigenvalue"]), int(record["steps"]))
            if step_count == MAX_STEPS:
                return None

    def compute_distances(self, keys: Array) -> Array:
        xp = self.xp
        unit = keys / xp.sqrt((keys * keys).sum(1, keepdims=True))
        return xp.sqrt(xp.maximum(2 - 2 * (unit @ unit.T), 0))

    def resize_image(
        self, pixels: Array, channels: tuple[int, int, int], size_hw: tuple[int, int]
    ) -> Array:
        uploaded, rgb = self.xp.asarray(pixels), self.xp.empty((*size_hw, 3), np.uint8)
        source = describe_source(uploaded.data.ptr, uploaded, channels, size_hw)
        self.resize_into(self.xp.asarray(np.array(source, np.int64)), rgb)
        return rgb

    def build_bilateral_grid(self, rgb: Array, transforms: Array) -> tuple[Array, Array]:
        xp, (height, width, _) = self.xp, rgb.shape
        codes = xp.empty((len(transforms), height, width), np.int64)
        self._launch_elementwise(
            "locate_pixels", (height * width, len(codes)), rgb, transforms, codes, height, width
        )
        distinct, cells = xp.unique(codes.ravel(), return_inverse=True)
        neighbours = xp.empty((5, len(distinct) + 1, 2), np.int32)
        self._launch_elementwise(
            "link_cells", (len(distinct) + 1, 5, 2), distinct, neighbours, len(distinct)
        )
        return cells.astype(np.int32).reshape(codes.shape), neighbours

    def splat_values(self, cells: Array, values: Array, count: int) -> Array:
        sums = self.xp.zeros(count, np.int32)
        self._launch_elementwise(
            "splat", (values.size, len(cells)), cells, values, sums, values.size
        )
        return sums.astype(np.float32) / np.float32(SPLAT_ONE)

    def blur_cells(self, neighbours: Array, values: Array, centre: float) -> Array:
        output, count = self.xp.empty_like(values), len(values)
        self._launch_elementwise(
            "blur_cells", (count,), neighbours, values, output, count, len(neighbours), centre
        )
        return output

    def create_dense_crf(self, rgb: Array, terms: CrfTerms) -> Callable[[Array], Array]:
        crf = FusedCrf(self.program, terms, self.allocate)
        crf.build_grid(rgb)
        return lambda coarse: crf.infer_mask(self.xp.ascontiguousarray(coarse))

    def _launch_elementwise(self, name: str, counts: tuple[int, ...], *arguments: object) -> None:
        """Launch `counts[0]` threads along x; the other counts are the grid's y and z."""
        self.launch(name, (count_blocks(counts[0], 256), *counts[1:]), 256, *arguments)
