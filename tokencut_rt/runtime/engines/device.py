"""One GPU, with its kernels, a private memory pool, and pinned host memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.kernels.cuda import CudaKernels, driver
from tokencut_rt.kernels.cuda.graphs import Stream

if TYPE_CHECKING:
    from cupy import cuda

Event: TypeAlias = "cuda.Event"
DeviceTensors = dict[str, DeviceArray]  # a model's inputs or outputs, by name


class GpuOutOfMemoryError(TokenCutError):
    """An allocation on the GPU failed, in any library."""


class Gpu:
    def __init__(self, index: int, name: str) -> None:
        self.index, self.name = index, name
        self.cupy = import_optional("cupy")
        self.pool = self.cupy.cuda.MemoryPool()  # separate from the application's default pool
        with self.select_device():
            self.stream = self.create_stream()
            self.kernels = CudaKernels()

    def create_stream(self) -> Stream:
        return self.cupy.cuda.Stream(non_blocking=True)

    @contextmanager
    def select_device(self) -> Iterator[None]:
        """Make this GPU current for this thread, and convert out-of-memory errors to one type.

        The previous device is restored only if the process already uses it. Selecting an unused
        GPU, as the exit from a CuPy `Device` block does, would allocate a context on it.
        """
        runtime = self.cupy.cuda.runtime
        previous = runtime.getDevice()
        try:
            runtime.setDevice(self.index)
            yield
        except (MemoryError, RuntimeError) as error:
            # CuPy, PyTorch and ONNX Runtime each raise a different exception type.
            if not re.search("out ?of ?memory|failed to allocate", repr(error), re.IGNORECASE):
                raise
            raise GpuOutOfMemoryError(
                f"GPU {self.index} ({self.name}) is out of memory: free some, or set a smaller `size`"
            ) from None
        finally:
            if previous != self.index and driver.is_in_use(previous):
                runtime.setDevice(previous)

    @contextmanager
    def select_stream(self, stream: "Stream | None" = None) -> Iterator[None]:
        """Make this GPU, its pool and `stream` (by default `self.stream`) current for this thread."""
        allocator = self.cupy.cuda.using_allocator(self.pool.malloc)
        with self.select_device(), stream or self.stream, allocator:
            yield

    def allocate_pinned(self, byte_count: int) -> np.ndarray:
        """Allocate page-locked host memory for asynchronous copies. It is freed with the array."""
        memory = self.cupy.cuda.PinnedMemory(byte_count)
        return np.frombuffer(self.cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, byte_count)

    def copy_async(self, destination: int, source: int, byte_count: int, stream: Stream) -> None:
        """Enqueue a copy between two addresses, each on the host or on the GPU."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(destination, source, byte_count, runtime.memcpyDefault, stream.ptr)

    def release_cached_memory(self) -> None:
        """Return the pool's unused blocks to the driver."""
        with self.select_device():
            self.pool.free_all_blocks()
