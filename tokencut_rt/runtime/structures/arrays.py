"""Conversion of other libraries' arrays, on the host or on a GPU, to NumPy."""

from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from tokencut_rt.errors import import_optional

T = TypeVar("T")
_PROTOCOLS = "__dlpack_device__", "__cuda_array_interface__"
_DLPACK_CPU = 1


def get_array_module(array: object) -> ModuleType:
    """Return CuPy for a GPU `array`, and otherwise NumPy."""
    return import_optional("cupy") if hasattr(array, "__cuda_array_interface__") else np


def to_host(array: T) -> T | np.ndarray:
    """Convert an `array` of CuPy, PyTorch, JAX or another DLPack library to NumPy.

    Any other value is returned unchanged. NumPy has no bfloat16, so that becomes float32.
    """
    if isinstance(array, np.ndarray) or not any(hasattr(array, name) for name in _PROTOCOLS):
        return array
    return _convert_to_numpy(array)


def _convert_to_numpy(array: Any) -> np.ndarray:
    """Use the method that the array's library has. They share none that also downloads."""
    is_bfloat16 = "bfloat16" in str(getattr(array, "dtype", ""))
    if hasattr(array, "cpu"):  # PyTorch
        tensor = (array.detach() if getattr(array, "requires_grad", False) else array).cpu()
        return np.asarray(tensor.float() if is_bfloat16 else tensor)
    if hasattr(array, "get"):  # CuPy
        return array.get()
    if hasattr(array, "__array__"):  # JAX
        return np.asarray(array, np.float32 if is_bfloat16 else None)
    if hasattr(array, "__cuda_array_interface__"):
        return import_optional("cupy").asnumpy(array)
    is_on_host = array.__dlpack_device__()[0] == _DLPACK_CPU
    return np.from_dlpack(array) if is_on_host else import_optional("cupy").from_dlpack(array).get()
