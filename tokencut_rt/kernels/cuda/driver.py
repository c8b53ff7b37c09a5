"""Driver calls that CuPy lacks (through cuda-bindings), or that must work with no extra (ctypes)."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.kernels.cuda.program import Launch


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def list_gpu_names() -> list[str]:
    """List the names of the CUDA devices, in device order."""
    try:
        cuda = _load_driver()
    except OSError:
        return []
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for index in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return names


def get_compute_capability(index: int) -> int:
    """Return that GPU's compute capability, as 75 for 7.5."""
    cuda = _load_driver()
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    return 10 * major.value + minor.value


def is_in_use(index: int) -> bool:
    """Return whether this process has a primary context, and so holds memory, on that GPU."""
    cuda = _load_driver()
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def record_in_graph(event: int, stream: int) -> None:
    """During capture, make every replay record `event`. A plain record only orders the graph."""
    cuda = _import_bindings()
    flags = cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
    _check_status(*cuda.cuEventRecordWithFlags(event, stream, int(flags)))


def prepare_dependent_launch(launch: Launch, stream: int) -> Callable[[], None]:
    """Return a function that enqueues `launch` on `stream` as a programmatic dependent launch.

    The kernel may then start before its predecessor ends, so it must call `griddepcontrol_wait`.
    This needs compute capability 9.0.
    """
    cuda = _import_bindings()
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    words = [
        a.view(np.uint32) if isinstance(a, np.generic) else a.data.ptr for a in launch.arguments
    ]
    values = np.array(words, np.uint64)
    addresses = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
    function, parameters = cuda.CUfunction(launch.kernel.kernel.ptr), addresses.ctypes.data

    def enqueue_launch(_keep_alive: object = (launch, values, addresses)) -> None:
        _check_status(*cuda.cuLaunchKernelEx(config, function, parameters, 0))

    return enqueue_launch


@cache
def _import_bindings() -> ModuleType:
    return import_optional("cuda.bindings.driver")


def _check_status(status: int) -> None:
    if status:
        raise TokenCutError(f"a CUDA driver call failed with {status!r}")
