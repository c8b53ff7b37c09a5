"""The kernels for the CPU, compiled by Numba."""

from types import ModuleType

import numpy as np

from tokencut_rt.kernels import CrfTerms, Eigenpair, KeyRows, count_words, pack_words
from tokencut_rt.kernels.cpu import cosines, graph, refine
from tokencut_rt.kernels.cpu.crf import MeanFieldInference
from tokencut_rt.kernels.cpu.jit import run_shards
from tokencut_rt.kernels.cpu.resize import resize_by_area
from tokencut_rt.kernels.cpu.simd import allocate_aligned

# With less work than this, starting another thread costs more time than it saves.
_AFFINITY_NODES_PER_THREAD = 800
_PRODUCT_NODES_PER_THREAD = 6000
_PIXELS_PER_THREAD = 150_000
_WORDS_PER_CHUNK = 64


class CpuKernels:
    """The CPU implementation of `Kernels`, on at most `threads` threads."""

    def __init__(self, threads: int = 1) -> None:
        self.xp: ModuleType = np
        self.threads = threads

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def pack_affinity(self, keys: KeyRows, tau: float) -> tuple[np.ndarray, np.ndarray]:
        node_count, (panels, rounding_error, is_valid) = len(keys), _pack_unit_keys(keys)
        bits = np.empty((count_words(node_count), node_count), np.uint32)
        shards = min(self.threads, 1 + node_count // _AFFINITY_NODES_PER_THREAD)
        run_shards(cosines.fill_bits, shards, panels, rounding_error, float(tau), bits)
        return bits, graph.count_edges(bits) * is_valid

    def multiply_bits(self, bits: np.ndarray, vector: np.ndarray) -> np.ndarray:
        out = np.empty(len(bits) * 32, np.float32)
        shards = min(self.threads, 1 + len(vector) // _PRODUCT_NODES_PER_THREAD)
        vector = np.ascontiguousarray(vector, np.float32)
        run_shards(graph.multiply_bits, shards, bits, vector, out)
        return out[: len(vector)]

    def isolate_nodes(self, bits: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bits = (bits & pack_words(keep)[:, None]) * keep
        return bits, graph.count_edges(bits)

    def solve_lanczos(
        self, bits: np.ndarray, counts: np.ndarray, start: np.ndarray
    ) -> Eigenpair | None:
        return None  # a fused solver would only save kernel launches, which a CPU does not have

    def compute_distances(self, keys: np.ndarray) -> np.ndarray:
        panels = _pack_unit_keys(keys)[0]
        products = np.empty((len(panels) * 32,) * 2, np.int32)
        run_shards(cosines.fill_products, self.threads, panels, products)
        distances = np.empty((len(keys),) * 2, np.float32)
        cosines.fill_distances(products, distances)
        return distances

    def resize_image(
        self, pixels: np.ndarray, channels: tuple[int, int, int], size_hw: tuple[int, int]
    ) -> np.ndarray:
        return resize_by_area(pixels, channels, size_hw)

    def build_bilateral_grid(
        self, rgb: np.ndarray, transforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        codes = np.empty((len(transforms), *rgb.shape[:2]), np.int64)
        indices = np.empty(codes.shape, np.int32)
        shards = min(self._choose_thread_count(rgb), len(codes))
        run_shards(refine.compute_cell_codes, shards, rgb, transforms, codes)
        unique_codes = refine.find_unique_codes(codes.ravel(), indices.ravel())
        order = np.argsort(unique_codes)
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order))
        neighbours = np.empty((5, len(order) + 1, 2), np.int32)
        refine.link_neighbours(unique_codes[order], neighbours)
        return rank.take(indices), neighbours

    def splat_values(self, cells: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
        sums = np.zeros(count, np.float32)
        refine.splat_values(cells.reshape(len(cells), -1), values.ravel(), sums, 0, 1)
        return sums

    def blur_cells(self, neighbours: np.ndarray, values: np.ndarray, centre: float) -> np.ndarray:
        out = np.empty_like(values)
        refine.blur_cells(neighbours, values, centre, out)
        return out

    def create_dense_crf(self, rgb: np.ndarray, terms: CrfTerms) -> MeanFieldInference:
        cells, neighbours = self.build_bilateral_grid(rgb, terms.transforms)
        return MeanFieldInference(cells, neighbours, terms, self._choose_thread_count(rgb))

    def _choose_thread_count(self, rgb: np.ndarray) -> int:
        return min(self.threads, 1 + rgb.shape[0] * rgb.shape[1] // _PIXELS_PER_THREAD)


def _pack_unit_keys(keys: KeyRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `cosines` module's `panels` and `rounding_error`, and which keys are finite and nonzero."""
    node_count, channels = keys.shape
    panels = allocate_aligned((count_words(node_count), (channels + 1) // 2, 64), np.int16)
    rounding_error, is_valid = np.zeros(keys.shape, np.int16), np.empty(node_count, bool)
    for word in range(0, len(panels), _WORDS_PER_CHUNK):
        chunk = slice(32 * word, 32 * (word + _WORDS_PER_CHUNK))
        rows = np.ascontiguousarray(keys[chunk], np.float32)
        norms = np.sqrt(np.nan_to_num(np.einsum("nd,nd->n", rows, rows), posinf=0))
        cosines.fill_panels(rows, norms, panels[word:], rounding_error[chunk])
        is_valid[chunk] = norms > 0
    return panels, rounding_error, is_valid
