"""The frame size that the export tests use, and functions that run ONNX graphs."""

import cv2
import numpy as np
import onnx
import pytest

from tokencut_rt.runtime.engines.onnxruntime_core import import_onnxruntime
from tokencut_rt.runtime.engines.openvino_core import create_cpu_config, get_core, open_onnx

SIZE_HW = 270, 360
SIZE_WH = SIZE_HW[::-1]
FRAME = "360x270"
SIZE = 224


def load_runner(path, engine="openvino"):
    """Return a function from `frames` to the outputs, in the file's order."""
    if engine == "openvino":
        run = open_onnx(path, None)
        return lambda frames: run({"frames": frames})
    if engine == "opencv":
        network = cv2.dnn.readNetFromONNX(str(path))
        names = [output.name for output in onnx.load(path).graph.output]

        def run_network(frames):
            network.setInput(cv2.Mat(frames, wrap_channels=False))  # three axes are not an image
            return network.forward(names)

        return run_network
    pytest.importorskip("onnxruntime")
    session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda frames: session.run(None, {"frames": frames})


def compile_graph(graph):
    """Return a function from the float inputs of a `GraphBuilder` to its outputs by name."""
    model = get_core().read_model(graph.model.SerializeToString())
    run = get_core().compile_model(model, "CPU", create_cpu_config("fp32", 1))
    return lambda *inputs: run([np.asarray(array, np.float32) for array in inputs])
