"""The CUDA sources as one program, and how its kernels are launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokencut_rt.kernels import (
    AFFINITY_EPSILON,
    CRF_LAYERS,
    GAUSSIAN_RADIUS,
    LANCZOS_BREAKDOWN_NORM,
    LANCZOS_TOLERANCE,
    MIN_EIGENVALUE,
    DeviceArray,
)

Allocate = Callable[[str, tuple[int, ...], DTypeLike], DeviceArray]
"""Returns an uninitialised device array for a buffer name, a shape and a dtype."""

MAX_STEPS = 64
SPLAT_ONE = 65536.0  # 1 in the fixed point of the bilateral grid's sums
TILE = 64
AFFINITY_THREADS = 256
PRODUCT_THREADS = 256
SOLVED, UNSOLVED, BAD_KEYS = 0, 1, 2

_FILES = (
    "block.cuh", "record.cuh", "ritz.cuh",
    "resize.cu", "affinity.cu", "product.cu", "lanczos.cu", "partition.cu",
    "prior.cu", "refine.cu", "crf.cu", "logit_crops.cu",
)  # fmt: skip
_CONSTANTS = {
    "AFFINITY_EPSILON": AFFINITY_EPSILON, "MIN_EIGENVALUE": MIN_EIGENVALUE,
    "LANCZOS_TOLERANCE": LANCZOS_TOLERANCE, "LANCZOS_BREAKDOWN_NORM": LANCZOS_BREAKDOWN_NORM,
    "MAX_STEPS": MAX_STEPS, "TILE": TILE, "AFFINITY_THREADS": AFFINITY_THREADS,
    "SOLVED": SOLVED, "UNSOLVED": UNSOLVED, "BAD_KEYS": BAD_KEYS,
    "GAUSSIAN_RADIUS": GAUSSIAN_RADIUS, "SPLAT_ONE": SPLAT_ONE, "CRF_LAYERS": CRF_LAYERS,
}  # fmt: skip
OPTIONS = ("-std=c++17",)


def get_main_source() -> str:
    """Return the source of the kernels that a pipeline runs after the engine."""
    return join_sources(_FILES, _CONSTANTS)


def join_sources(files: Sequence[str], constants: Mapping[str, float]) -> str:
    """Concatenate `constants` and `files`. CuPy keys its cache by this text, so #include is unusable."""
    parts = [f"constexpr {type(v).__name__} {name} = {v!r};" for name, v in constants.items()]
    for name in files:
        parts += [f'#line 1 "{name}"', (Path(__file__).parent / name).read_text("utf-8")]
    return "\n".join(parts)


def count_blocks(item_count: int, items_per_block: int) -> int:
    return -(-item_count // items_per_block)


def choose_block_size(nodes: int) -> int:
    """Return the smallest block that covers `nodes` with the minimum of nodes per thread."""
    thread_count = count_blocks(nodes, count_blocks(nodes, 1024))
    return max(64, 32 * count_blocks(thread_count, 32))


@dataclass(slots=True)
class Launch:
    """A kernel with its arguments. Calling it enqueues the kernel on the current stream."""

    kernel: Any
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Any, ...]
    shared_bytes: int

    def __call__(self) -> None:
        self.kernel(self.grid, (self.threads,), self.arguments, shared_mem=self.shared_bytes)


class Program:
    """A CUDA module, compiled for and loaded on the GPU that is current at construction."""

    def __init__(self, code: str) -> None:
        import cupy

        self.xp, self.code = cupy, code
        self._module = cupy.RawModule(code=code, options=OPTIONS)
        self._module.compile()
        self._kernels: dict[str, Any] = {}
        self._shared_memory: dict[str, int] = {}

    def prepare_launch(
        self,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: object,
        shared_bytes: int = 0,
    ) -> Launch:
        """Bind kernel `name` to its arguments. Python numbers become 32-bit, where CuPy would pass 64."""
        narrowed = tuple(
            np.int32(a) if isinstance(a, int) else np.float32(a) if isinstance(a, float) else a
            for a in arguments
        )
        return Launch(self._get_kernel(name), grid, threads, narrowed, shared_bytes)

    def launch_kernel(
        self,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: object,
        shared_bytes: int = 0,
    ) -> None:
        self.prepare_launch(name, grid, threads, *arguments, shared_bytes=shared_bytes)()

    def reserve_shared_memory(self, name: str) -> int:
        """Raise kernel `name`'s dynamic shared memory limit to the device's maximum, and return it."""
        if name not in self._shared_memory:
            runtime, kernel = self.xp.cuda.runtime, self._get_kernel(name)
            limit = runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin
            available_bytes = (
                runtime.deviceGetAttribute(limit, runtime.getDevice()) - kernel.shared_size_bytes
            )
            kernel.max_dynamic_shared_size_bytes = self._shared_memory[name] = available_bytes
        return self._shared_memory[name]

    def _get_kernel(self, name: str) -> Any:
        if name not in self._kernels:
            self._kernels[name] = self._module.get_function(name)
        return self._kernels[name]
