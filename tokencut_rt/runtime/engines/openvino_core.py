"""The import and configuration of OpenVINO, which every install has, and a loader for ONNX models."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.errors import import_optional

if TYPE_CHECKING:
    from openvino import Core

RunOnnx = Callable[[dict[str, np.ndarray]], list[np.ndarray]]  # inputs by name, outputs in order

_ELEMENT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_CONVERTER_MODULE = "openvino.tools.ovc"


@cache
def import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which sends telemetry at import time."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
    try:
        openvino = import_optional("openvino")
    finally:
        del sys.modules[_CONVERTER_MODULE]

    def import_converter(name: str) -> object:  # keeps `openvino.convert_model` usable
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return import_module(_CONVERTER_MODULE).convert_model

    openvino.__dict__.setdefault("__getattr__", import_converter)
    return openvino


@cache
def get_core() -> "Core":
    return import_openvino().Core()


def list_native_precisions() -> list[str]:
    """Return the floating-point precisions for which this CPU has instructions."""
    capabilities = get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [precision for precision in _ELEMENT_TYPES if precision.upper() in capabilities]


def create_cpu_config(precision: str, threads: int | None) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": _ELEMENT_TYPES[precision],
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads or 0,
        "ENABLE_CPU_PINNING": False,  # it would also pin the application's calling thread
        "CPU_RUNTIME_CACHE_CAPACITY": 200,  # bounds the kernels compiled for each frame size
    }


def open_onnx(path: Path, threads: int | None, extra_outputs: Sequence[str] = ()) -> RunOnnx:
    """Compile the ONNX model at `path` for float32 on the CPU.

    The intermediate tensors named in `extra_outputs` are returned after the model's outputs.
    """
    graph = get_core().read_model(path)
    graph.add_outputs(list(extra_outputs))
    compiled = get_core().compile_model(graph, "CPU", create_cpu_config("fp32", threads))
    return lambda inputs: list(compiled(inputs).to_tuple())
