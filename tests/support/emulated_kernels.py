"""CuPy's RawModule for a machine with no GPU: the same source, compiled by g++."""

import ctypes
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from tokencut_rt.host import get_cache_directory
from tokencut_rt.models.cache import Cache

HEADERS = "cuda_on_cpu.h", "tensor_cores_on_cpu.h"
LIBRARIES = Cache(get_cache_directory() / "tests")  # independent of the tests' temporary caches


def list_kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)


def build_library(source, sanitizer=None):
    headers = [Path(__file__).with_name(name).read_text() for name in HEADERS]
    text = "\n".join([*headers, source, *(f"EXPOSE({name})" for name in list_kernel_names(source))])
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-pthread"]
    flags += ["-fno-strict-aliasing", "-fno-gnu-unique"]  # each library keeps its own statics
    if sanitizer:
        flags += ["-g", f"-fsanitize={sanitizer}"]

    def build(path):
        subprocess.run(
            ["g++", *flags, "-x", "c++", "-", "-o", path],
            input=text.encode(),
            check=True,
            env=os.environ | {"LD_PRELOAD": ""},
        )

    return LIBRARIES.fetch_entry("kernels.so", [text, flags], build)


class EmulatedKernel:
    def __init__(self, library, name):
        self.name, self._launch = name, getattr(library, f"launch_{name}")
        self._launch.restype = ctypes.c_bool
        describe = getattr(library, f"signature_{name}")
        describe.restype = ctypes.c_char_p
        self._parameters = re.findall("..", describe().decode())

    def prepare(self, grid, block, arguments, shared_bytes=0):
        """Check a launch as strictly as C++ would, and return a function that runs it."""
        assert len(block) == 1, self.name
        assert block[0] in range(32, 1025, 32), self.name
        sizes = (*grid, 1, 1)[:3]
        assert min(sizes) >= 1, self.name
        assert max(sizes[1:]) <= 65535, self.name
        values = []
        for index, (kind, value) in enumerate(zip(self._parameters, arguments, strict=True)):
            description = f"argument {index} of {self.name}"
            if kind[0] == "=":
                assert isinstance(value, np.generic), description
                assert value.dtype.char == kind[1], description
                values.append(np.array(value))
            else:
                assert hasattr(value, "__cuda_array_interface__"), description
                assert value.flags.c_contiguous, description
                assert kind[1] in ("V", value.dtype.char), description
                values.append(np.array(value.data.ptr, np.uint64))

        def run(_keep_alive=arguments):
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            assert self._launch((ctypes.c_uint * 5)(*sizes, *block, shared_bytes), pointers), (
                f"{self.name} deadlocked"
            )

        return run


@cache
def load_kernels(source):
    library = ctypes.PyDLL(build_library(source, os.environ.get("TOKENCUT_SANITIZER")))
    return {name: EmulatedKernel(library, name) for name in list_kernel_names(source)}
