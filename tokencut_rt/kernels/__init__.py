"""The kernels' interface. The `cpu` and `cuda` packages both implement `Kernels`.

A graph of n nodes is the bit matrix `bits`, uint32 (ceil(n / 32), n): bit b of `bits[w, i]` is the edge
between nodes i and 32 w + b. Words are the first axis so that a GPU's reads are coalesced.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np


class DevicePointer(Protocol):
    ptr: int


class DeviceHandle(Protocol):
    id: int


class DeviceArray(np.ndarray):
    """The static type of a CuPy array, which has NumPy's interface and ships no type stubs.

    It exists only for annotations, and is never instantiated.
    """

    data: DevicePointer  # type: ignore[assignment]
    device: DeviceHandle  # type: ignore[assignment]
    get: Callable[[], np.ndarray]


Array: TypeAlias = np.ndarray | DeviceArray
"""An array on the host or on a GPU. Use `np.ndarray` or `DeviceArray` where only one is valid."""
CellAxis: TypeAlias = tuple[float, int, int]
"""How a grid maps to pixels: pixels per cell, the pixel at which cell 0 starts, and the end pixel."""

AFFINITY_EPSILON = 1e-5  # the weight of an edge whose bit is 0
LANCZOS_TOLERANCE = 1e-6  # the residual at convergence, as a fraction of the spectral gap
LANCZOS_BREAKDOWN_NORM = 1e-6  # a shorter Krylov vector means that the subspace is invariant
MIN_EIGENVALUE = 1e-5  # a smaller eigenvalue indicates a complete graph, which has no cut
GAUSSIAN_RADIUS = 8  # of the CRF's smoothness term, in pixels
CRF_LAYERS = 2  # bilateral grids, offset by half a cell


def count_words(node_count: int) -> int:
    """Return the number of uint32 words that hold one bit for each node."""
    return -(-node_count // 32)


def pack_words(flags: np.ndarray) -> np.ndarray:
    """Pack bool (n,) `flags` into uint32 words, in the layout of one node's column of `bits`."""
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view("<u4")


class KeyRows(Protocol):
    """(n, channels) float32 keys that are read in slices of rows: an array, or a lazy equivalent."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


class CrfTerms(NamedTuple):
    """A dense CRF's pairwise terms for one image size, in host arrays."""

    transforms: np.ndarray  # the bilateral term's grids; see `Kernels.build_bilateral_grid`
    weight: float  # of each grid
    taps: np.ndarray  # the smoothness term's 1D Gaussian, times the square root of its weight
    row_scale: np.ndarray  # the Gaussian's normaliser for each row
    column_scale: np.ndarray
    step_count: int


class Eigenpair(NamedTuple):
    """The second-smallest solution of (D - W) y = lambda D y."""

    vector: np.ndarray  # y, on the host; all zero for a graph with no cut
    value: float  # 1 - lambda: near 1 for a clean cut, 0 for a complete graph
    step_count: int


class Kernels(Protocol):
    """The operations on one device. Arrays are on that device unless typed `np.ndarray`."""

    xp: ModuleType  # NumPy or CuPy

    def to_host(self, array: Array) -> np.ndarray:
        """Return `array` as a NumPy array."""

    def pack_affinity(self, keys: KeyRows, tau: float) -> tuple[Array, Array]:
        """Return the bit matrix of cosine > `tau` between `keys`, and each node's count of set bits."""

    def multiply_bits(self, bits: Array, vector: Array) -> Array:
        """Multiply the bit matrix by a float32 (n,) `vector`."""

    def isolate_nodes(self, bits: Array, keep: np.ndarray) -> tuple[Array, Array]:
        """Return new bits and counts, with only the edges between nodes that are set in `keep`."""

    def solve_lanczos(self, bits: Array, counts: Array, start: np.ndarray) -> Eigenpair | None:
        """Run Lanczos from `start` in one kernel. Return None if unsupported or not converged."""

    def compute_distances(self, keys: Array) -> Array:
        """Return the float32 (n, n) Euclidean distances between the normalised `keys`."""

    def resize_image(
        self, pixels: Array, channels: tuple[int, int, int], size_hw: tuple[int, int]
    ) -> Array:
        """Area-resize uint8 (H, W, C) `pixels`, on the host or this device, to RGB of `size_hw`."""

    def build_bilateral_grid(self, rgb: Array, transforms: Array) -> tuple[Array, Array]:
        """Return each pixel's cell, (layers, H, W), and the cells' neighbours, (5 axes, cells + 1, 2).

        Each layer's int32 (5, 6) transform maps (y, x, red, green, blue, 1) to five coordinates from 0
        to 1022, with 16 fractional bits. Only occupied cells exist; the index of a missing neighbour is
        that of the extra last cell.
        """

    def splat_values(self, cells: Array, values: Array, count: int) -> Array:
        """Sum float32 (H, W) `values`, from -1 to 1, into each of `count` cells."""

    def blur_cells(self, neighbours: Array, values: Array, centre: float) -> Array:
        """Return `centre` times each cell's value, plus the values of its neighbours."""

    def create_dense_crf(self, rgb: Array, terms: CrfTerms) -> Callable[[Array], Array]:
        """Return mean-field inference on `rgb`, from a bool mask to float32 beliefs from -1 to 1."""
