"""CuPy and one GPU, emulated for a machine that has neither.

As on a GPU, a stream's work is deferred until something synchronises with it, device and host
arrays do not mix, new memory is uninitialised, and allocation or synchronisation during capture
raises. Where CuPy is installed, each name and call signature is checked against it.
"""

import ctypes
import inspect
import re
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import cache, reduce, wraps
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.support.emulated_kernels import load_kernels
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.runtime.engines import selection

try:
    import cupy as real_cupy
except ImportError:
    real_cupy = None

_ALLOCATED = weakref.WeakValueDictionary()
STREAMS = weakref.WeakValueDictionary()
EVENTS = weakref.WeakValueDictionary()
STATIC_SHARED_BYTES = 34 << 10
_EXECUTION_LOCK = threading.RLock()  # threads that wait for one stream must not reorder its work


class _ThreadContext(threading.local):
    """The stacks whose last items are one thread's current stream and memory pool."""

    def __init__(self, default_stream, default_pool):
        self.streams, self.pools = [default_stream], [default_pool]


class GpuState:
    """The emulator's state, which tests may read and set."""

    def __init__(self):
        self.counts = Counter()
        self.used_bytes = 0  # allocated from the driver, by all pools
        self.memory_limit = float("inf")
        self.max_download_bytes = 0
        self.nvtx_ranges = []
        self.device = 0
        self.compute_capability = 87
        self.shared_memory_bytes = 99 << 10  # of a block, as on an RTX card
        self.devices_in_use = set()
        self.context = None  # a `_ThreadContext`, set by `reset_gpu`
        self.runs_kernels = True  # if False, kernels are skipped and new memory is zero


@cache
def _get_real_signature(path):
    target = reduce(getattr, path.split("."), real_cupy)
    try:
        return inspect.signature(target)
    except (TypeError, ValueError):  # Cython embeds the signature in the docstring
        match = re.match(r"[\w.]+\((.*)\)", (target.__doc__ or "").partition("\n")[0])
        if not match:
            return None
        parameters = re.sub(
            r"(^|, )(?:[\w.]+ )+(\w+)",
            r"\1\2",
            re.sub(r"=[^,]+|: [^,=]+", lambda m: "=0" * (m[0][0] == "="), match[1]),
        )
        return inspect.signature(eval(f"lambda {parameters}: 0"))


def check_signature(path):
    """Decorate a function so that its arguments must fit the signature of `cupy.<path>`."""

    def wrap_function(function):
        @wraps(function)
        def call_checked(*arguments, **keywords):
            if real_cupy and (signature := _get_real_signature(path)):
                constructor = function.__name__ == "__init__" and "self" not in signature.parameters
                signature.bind(*arguments[constructor:], **keywords)
            return function(*arguments, **keywords)

        return call_checked

    return wrap_function


class Stream:
    @check_signature("cuda.Stream")
    def __init__(self, non_blocking=False):
        self.ptr, self.pending, self.captured = id(self), [], None
        STREAMS[self.ptr] = self

    def __enter__(self):
        gpu.context.streams.append(self)
        return self

    def __exit__(self, *exception):
        gpu.context.streams.pop()

    def enqueue_work(self, work):
        gpu.counts["enqueued"] += 1
        (self.pending if self.captured is None else self.captured).append(work)

    def run_pending(self):
        if self.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        with _EXECUTION_LOCK:
            while self.pending:
                self.pending.pop(0)()

    @check_signature("cuda.Stream.synchronize")
    def synchronize(self):
        gpu.counts["synchronised"] += 1
        self.run_pending()

    @check_signature("cuda.Stream.wait_event")
    def wait_event(self, event):
        self.pending.append(event.stream.run_pending)

    @check_signature("cuda.Stream.begin_capture")
    def begin_capture(self):
        assert self is not gpu.context.streams[0], "the default stream cannot be captured"
        self.captured = []

    @check_signature("cuda.Stream.end_capture")
    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph


class Graph:
    def __init__(self, work):
        self.work = work

    @check_signature("cuda.Graph.launch")
    def launch(self, stream):
        gpu.counts["replayed"] += 1
        stream.pending += self.work


class Event:
    @check_signature("cuda.Event")
    def __init__(self, disable_timing=False):
        self.ptr, self.time = id(self), None
        EVENTS[self.ptr] = self

    def set_time(self):
        self.time = time.perf_counter()

    @check_signature("cuda.Event.record")
    def record(self, stream):
        self.stream, self.time = stream, None
        if stream.captured is None:  # an event recorded during capture gets no timestamp
            stream.pending.append(self.set_time)


def record_in_graph(event, stream):
    assert STREAMS[stream].captured is not None
    STREAMS[stream].captured.append(EVENTS[event].set_time)


class Device:
    pci_bus_id = "0000:01:00.0"

    @check_signature("cuda.Device")
    def __init__(self, device):
        self.id = device


def _set_device(device):
    gpu.device = device
    gpu.devices_in_use.add(device)  # since CUDA 12, cudaSetDevice creates the context


class OutOfMemoryError(MemoryError):
    pass


class MemoryPool:
    """CuPy's pool, without block splitting. Each stream has a separate free list."""

    def __init__(self):
        self._gpu, self._used_bytes, self._free_blocks = gpu, 0, []

    def malloc(self, size):
        """Return a block, as (stream pointer, size in bytes)."""
        size, stream, gpu = -(-size // 512) * 512, self._gpu.context.streams[-1].ptr, self._gpu
        gpu.counts["allocated"] += 1
        block = min((b for b in self._free_blocks if b[0] == stream and b[1] >= size), default=None)
        if block:
            self._free_blocks.remove(block)
        else:
            if gpu.used_bytes + size > gpu.memory_limit:
                self.free_all_blocks()
            if gpu.used_bytes + size > gpu.memory_limit:
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            gpu.counts["cudaMalloc"] += 1
            gpu.used_bytes += size
            block = stream, size
        self._used_bytes += block[1]
        return block

    def release_block(self, block):
        self._gpu.counts["freed"] += 1
        self._used_bytes -= block[1]
        self._free_blocks.append(block)

    @check_signature("cuda.MemoryPool.used_bytes")
    def used_bytes(self):
        return self._used_bytes

    @check_signature("cuda.MemoryPool.total_bytes")
    def total_bytes(self):
        return self._used_bytes + sum(size for _, size in self._free_blocks)

    @check_signature("cuda.MemoryPool.free_all_blocks")
    def free_all_blocks(self):
        while self._free_blocks:
            self._gpu.counts["cudaFree"] += 1
            self._gpu.used_bytes -= self._free_blocks.pop()[1]


class RawKernel:
    def __init__(self, kernel):
        self.kernel = kernel
        self.shared_size_bytes = STATIC_SHARED_BYTES if "lanczos" in kernel.name else 0
        self.max_dynamic_shared_size_bytes = (48 << 10) - self.shared_size_bytes

    def __call__(self, grid, block, arguments, *, shared_mem=0):
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert (
            self.max_dynamic_shared_size_bytes + self.shared_size_bytes <= gpu.shared_memory_bytes
        )
        gpu.counts[self.kernel.name] += 1
        run = self.kernel.prepare(grid, block, arguments, shared_mem)
        gpu.context.streams[-1].enqueue_work(lambda: gpu.runs_kernels and run())


class RawModule:
    @check_signature("RawModule")
    def __init__(self, *, code, options):
        self.code = code

    @check_signature("RawModule.compile")
    def compile(self):
        self.kernels = load_kernels(self.code)

    @check_signature("RawModule.get_function")
    def get_function(self, name):
        return RawKernel(self.kernels[name])


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, memory):
        self.memory, self.device = memory, SimpleNamespace(id=gpu.device)
        self.data = SimpleNamespace(ptr=memory.ctypes.data)
        self.__cuda_array_interface__ = memory.__array_interface__

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return _make_device_function(getattr(ufunc, method))(*inputs, **keywords)

    def __getattr__(self, name):
        if name.startswith("__") or (real_cupy and not hasattr(real_cupy.ndarray, name)):
            raise AttributeError(name)
        member = getattr(self.memory, name)
        return (
            _make_device_function(member)
            if callable(member)
            else _wrap_array(member)
            if name == "T"
            else member
        )

    def __getitem__(self, index):
        return _make_device_function(self.memory.__getitem__)(index)

    def __setitem__(self, index, value):
        _make_device_function(self.memory.__setitem__)(index, value)

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __dlpack__(self, **keywords):
        return self.memory.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def tolist(self):
        return self.get().tolist()

    def get(self):
        gpu.context.streams[-1].synchronize()
        gpu.max_download_bytes = max(gpu.max_download_bytes, self.memory.nbytes)
        return self.memory.copy()


def _unwrap_array(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap_array, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.memory if isinstance(value, DeviceArray) else value


def _wrap_array(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap_array, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    memory = np.asarray(value)
    if memory.base is None and id(memory) not in _ALLOCATED:
        pool = gpu.context.pools[-1]
        weakref.finalize(memory, pool.release_block, pool.malloc(memory.nbytes))
        _ALLOCATED[id(memory)] = memory
        gpu.devices_in_use.add(gpu.device)
    return DeviceArray(memory)


def _make_device_function(function):
    def call_on_device(*arguments, **keywords):
        gpu.context.streams[-1].run_pending()
        return _wrap_array(
            function(
                *_unwrap_array(arguments), **{k: _unwrap_array(v) for k, v in keywords.items()}
            )
        )

    return call_on_device


def _allocate_uninitialised(shape, dtype=float):
    if not gpu.runs_kernels:
        return np.zeros(shape, dtype)
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8).fill(1 if memory.dtype == bool else 0xFF)
    return memory


def _upload_array(values, dtype=None):
    if isinstance(values, DeviceArray):
        return _make_device_function(np.asarray)(values, dtype)
    stream, pool = gpu.context.streams[-1], gpu.context.pools[-1]
    stream.run_pending()
    contents = np.array(values, dtype, order="C")
    memory, block = np.asarray(contents.data), pool.malloc(contents.nbytes)

    def release_memory():
        """Keep the contents readable for work already on the stream, as CuPy's pool does."""
        pool.release_block(block)
        stream.pending.append(lambda: contents)

    weakref.finalize(memory, release_memory)
    gpu.devices_in_use.add(gpu.device)
    return DeviceArray(memory)


def _enqueue_copy(destination, source, size, kind, stream):
    gpu.counts["copied bytes"] += size
    STREAMS[stream].enqueue_work(lambda: ctypes.memmove(destination, source, size))


@contextmanager
def _select_allocator(allocator):
    gpu.context.pools.append(allocator.__self__)
    try:
        yield
    finally:
        gpu.context.pools.pop()


def _allocate_pinned(size):
    memory = np.full(size, 0xFF, np.uint8)
    gpu.counts["cudaHostAlloc"] += 1
    weakref.finalize(memory, gpu.counts.update, ["cudaFreeHost"])
    return memory


def _create_namespace(path, **members):
    for name, member in members.items():
        if real_cupy:
            reduce(getattr, f"{path}.{name}".split("."), real_cupy)
        if inspect.isfunction(member):
            members[name] = check_signature(f"{path}.{name}")(member)
    return SimpleNamespace(**members)


_ARRAY_FUNCTIONS = {
    "asarray": _upload_array,
    "asnumpy": lambda array: array.get(),
    "empty": _make_device_function(_allocate_uninitialised),
    "empty_like": _make_device_function(
        lambda array: _allocate_uninitialised(array.shape, array.dtype)
    ),
    "from_dlpack": lambda array: DeviceArray(np.from_dlpack(array.fake_array)),
}


def _get_array_function(name):
    if name.startswith("_") or (real_cupy and not hasattr(real_cupy, name)):
        raise AttributeError(name)
    function = _ARRAY_FUNCTIONS.get(name) or _make_device_function(getattr(np, name))
    return (
        function
        if isinstance(getattr(np, name, None), np.ufunc)
        else check_signature(name)(function)
    )


cupy = ModuleType("cupy")
cupy.__getattr__ = _get_array_function
cupy.ndarray, cupy.RawModule = DeviceArray, RawModule
cupy.cuda = _create_namespace(
    "cuda",
    Device=Device,
    Event=Event,
    MemoryPool=MemoryPool,
    PinnedMemory=_allocate_pinned,
    PinnedMemoryPointer=lambda memory, offset: memory,
    Stream=Stream,
    get_current_stream=lambda: gpu.context.streams[-1],
    get_elapsed_time=lambda start, end: (end.time - start.time) * 1e3,
    using_allocator=_select_allocator,
    nvtx=_create_namespace(
        "cuda.nvtx", RangePush=lambda name: gpu.nvtx_ranges.append(name), RangePop=lambda: None
    ),
    runtime=_create_namespace(
        "cuda.runtime",
        cudaDevAttrMaxSharedMemoryPerBlockOptin=97,
        cudaDevAttrMultiProcessorCount=16,
        deviceGetAttribute=lambda attrib, device: {97: gpu.shared_memory_bytes, 16: 8}[attrib],
        getDevice=lambda: gpu.device,
        setDevice=_set_device,
        memcpyAsync=_enqueue_copy,
        memcpyDefault=4,
        memGetInfo=lambda: (2**33 - gpu.used_bytes, 2**33),
    ),
)


def reset_gpu():
    global gpu
    gpu = GpuState()
    gpu.context = _ThreadContext(Stream(), MemoryPool())
    return gpu


def install_emulator(monkeypatch):
    """Replace CuPy and the CUDA driver, and return the emulated GPU's state."""
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(driver, "list_gpu_names", lambda: ["Emulated GPU", "Second emulated GPU"])
    monkeypatch.setattr(driver, "get_compute_capability", lambda index: gpu.compute_capability)
    monkeypatch.setattr(driver, "is_in_use", lambda index: index in gpu.devices_in_use)
    monkeypatch.setattr(driver, "record_in_graph", record_in_graph)
    monkeypatch.setattr(selection, "CAMERA_HW", (48, 64))  # small, since validation runs on the CPU
    return reset_gpu()


gpu = reset_gpu()
