"""Named, grow-only device and pinned buffers, so that a repeated size causes no allocation."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from tokencut_rt.kernels import DeviceArray
from tokencut_rt.runtime.engines.device import Gpu

_Malloc = Callable[[int], np.ndarray]


class Buffers:
    """An array is valid until its name is requested again. Use it inside `gpu.select_stream()`.

    `sizes` holds the most bytes that each name has required. Instances that alternate on one
    workload share it, so that each grows in one step to the size that another has reached.
    """

    def __init__(self, gpu: Gpu, sizes: dict[str, int]) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._memory: dict[str, np.ndarray] = {}
        self._constants: dict[str, DeviceArray] = {}

    def get_device_array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, headroom: float = 1
    ) -> DeviceArray:
        """Return an uninitialised array, in a buffer at least `headroom` times as large."""
        return cast(DeviceArray, self._get_view(name, shape, dtype, headroom, self._allocate_bytes))

    def get_pinned_array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, headroom: float = 1
    ) -> np.ndarray:
        """Return such an array in page-locked host memory, for asynchronous copies."""
        return self._get_view(f"pinned {name}", shape, dtype, headroom, self._gpu.allocate_pinned)

    def upload_constant(self, name: str, values: np.ndarray) -> DeviceArray:
        """Upload `values` on the first call for `name`, which must always have the same values."""
        if name not in self._constants:
            self._constants[name] = self._gpu.cupy.asarray(values)
        return self._constants[name]

    def _get_view(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, headroom: float, malloc: _Malloc
    ) -> np.ndarray:
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        capacity = max(round(byte_count * headroom), self._sizes.get(name, 1))
        if name not in self._memory or len(self._memory[name]) < capacity:
            self._memory.pop(name, None)  # free the old buffer first, to lower the peak
            self._memory[name] = malloc(capacity)
        self._sizes[name] = capacity
        return self._memory[name][:byte_count].view(dtype).reshape(shape)

    def _allocate_bytes(self, byte_count: int) -> DeviceArray:
        self._gpu.release_cached_memory()  # the pool would otherwise keep the replaced buffer
        return self._gpu.cupy.empty(byte_count, np.uint8)
