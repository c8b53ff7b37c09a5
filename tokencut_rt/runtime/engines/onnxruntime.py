"""The ONNX Runtime engines: on the CPU, and on CUDA with I/O binding."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from tokencut_rt.errors import TokenCutError, get_install_hint
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.base import CpuEngine, Enqueue, GpuEngine
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.onnxruntime_core import CUDA, import_onnxruntime, open_session
from tokencut_rt.runtime.engines.openvino_core import RunOnnx
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs


class OrtCpuEngine(CpuEngine):
    name = "onnxruntime"
    modules = ("onnxruntime",)

    def __init__(self, model: Model, precision: str, threads: int | None) -> None:
        super().__init__(model, precision, threads)
        self.require_precision("fp32", "fp16", "int8")
        self.version = import_onnxruntime().__version__
        self._session = open_session(
            model.get_onnx_path(precision, onnxruntime_attention=True), threads
        )

    def run(self, frames: np.ndarray) -> EngineOutputs:
        names = list(self.get_output_shapes(frames))
        outputs = self._session.run(
            names, {"frames": frames, "position": self.get_position(frames)}
        )
        return build_outputs(names, outputs)

    def open_onnx(self, path: Path) -> RunOnnx:
        return partial(open_session(path, self.threads).run, None)


class OrtGpuEngine(GpuEngine):
    name = "onnxruntime"
    modules = ("onnxruntime",)

    def __init__(self, model: Model, precision: str, threads: int | None, gpu: Gpu) -> None:
        super().__init__(model, precision, threads, gpu)
        self.require_precision("fp32", "fp16")
        onnxruntime = import_onnxruntime()
        self.version = onnxruntime.__version__
        if CUDA not in onnxruntime.get_available_providers():
            hint = get_install_hint("onnxruntime-gpu")
            raise TokenCutError(f"this build has no {CUDA}: uninstall onnxruntime, and {hint}")
        if hasattr(onnxruntime, "preload_dlls"):  # since 1.21
            with redirect_stdout(sys.stderr):  # it prints the libraries that it cannot find
                onnxruntime.preload_dlls()  # the CUDA and cuDNN wheels are on no library path
        path = model.get_onnx_path(precision, onnxruntime_attention=True, on_gpu=True)
        self._session = open_session(path, threads, gpu.index)
        if CUDA not in self._session.get_providers():
            raise TokenCutError(f"{CUDA} failed to load: check the CUDA and cuDNN versions")

    def bind_buffers(self, frames: DeviceArray, outputs: DeviceTensors, stream: Stream) -> Enqueue:
        inputs = {"frames": frames, "position": self.upload_position(frames, stream)}
        binding = self._session.io_binding()
        for name, array in (inputs | outputs).items():
            bind = binding.bind_input if name in inputs else binding.bind_output
            bind(name, "cuda", self.gpu.index, array.dtype.type, array.shape, array.data.ptr)

        def enqueue_model(_keep_alive: object = (inputs, outputs)) -> None:
            stream.synchronize()
            self._session.run_with_iobinding(binding)

        return enqueue_model

    def can_capture(self, frames: DeviceArray) -> bool:
        return False  # ONNX Runtime runs on an internal stream, and synchronises it

    def open_onnx(self, path: Path) -> RunOnnx:
        return partial(open_session(path, self.threads, self.gpu.index).run, None)
