"""The dependent launch, as the real cuda-bindings structures hold it."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from tokencut_rt import TokenCutError
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.kernels.cuda.program import Launch


def test_dependent_launch_passes_its_configuration_and_arguments(monkeypatch):
    cuda, calls = pytest.importorskip("cuda.bindings.driver"), []

    def launch_kernel(config, function, parameters, extra):
        addresses = (ctypes.c_void_p * 3).from_address(parameters)
        types = ctypes.c_uint64, ctypes.c_int32, ctypes.c_float
        arguments = [t.from_address(a).value for t, a in zip(types, addresses, strict=True)]
        calls.append((config, int(function), arguments))
        return (cuda.CUresult(0 if int(config.hStream) else 400),)

    monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch_kernel)
    kernel = SimpleNamespace(kernel=SimpleNamespace(ptr=0x7F0000000010))
    array = SimpleNamespace(data=SimpleNamespace(ptr=0x7F0000000200))
    launch = Launch(kernel, (9, 8), 256, (array, np.int32(-3), np.float32(0.25)), 98_304)
    driver.prepare_dependent_launch(launch, 0x7F0000000030)()

    ((config, function, arguments),) = calls
    assert (function, arguments) == (0x7F0000000010, [0x7F0000000200, -3, 0.25])
    assert (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX) == (9, 8, 1, 256)
    assert (config.sharedMemBytes, int(config.hStream)) == (98_304, 0x7F0000000030)
    (attribute,) = config.attrs
    assert attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
    assert (config.numAttrs, attribute.value.programmaticStreamSerializationAllowed) == (1, 1)
    with pytest.raises(TokenCutError, match="CUDA_ERROR_INVALID_HANDLE"):
        driver.prepare_dependent_launch(launch, 0)()
