"""A Triton backend in Python that runs a model's `model.onnx` in ONNX Runtime. Triton imports it."""

from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        path = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        return [self.handle_request(request) for request in requests]

    def handle_request(self, request):
        names = list(request.requested_output_names())
        # Use DLPack, because this server's Python backend misreads NumPy 2 arrays.
        feeds = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
        outputs = self.session.run(names, feeds)
        return triton.InferenceResponse(list(map(triton.Tensor.from_dlpack, names, outputs)))
