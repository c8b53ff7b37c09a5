"""Any ONNX model in float32 on the CPU."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tokencut_rt.runtime.engines import onnxruntime_core, openvino_core


def open_onnx(path: Path, threads: int | None) -> openvino_core.RunOnnx:
    """Load the model with OpenVINO or, in a checkout that runs uninstalled, with ONNX Runtime."""
    if find_spec("openvino") is None and find_spec("onnxruntime"):
        return partial(onnxruntime_core.open_session(path, threads).run, None)
    return openvino_core.open_onnx(path, threads)
