"""The PyTorch engines, built from timm's blocks. This module imports PyTorch only on use."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.base import CpuEngine, Engine, Enqueue, GpuEngine
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.torch_cuda import TorchCuda
from tokencut_rt.runtime.engines.torch_network import TorchNetwork
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs

if TYPE_CHECKING:
    from torch import Tensor


class TorchCpuEngine(CpuEngine):
    name = "torch"
    modules = "torch", "timm"
    loads_slowly = True  # importing PyTorch takes seconds, and it rarely wins on a CPU

    def __init__(self, model: Model, precision: str, threads: int | None) -> None:
        super().__init__(model, precision, threads)
        self._torch = _import_torch(self)
        self.version = str(self._torch.__version__)
        self._network = TorchNetwork(self._torch, model, precision, self._torch.device("cpu"))

    def run(self, frames: np.ndarray) -> EngineOutputs:
        torch = self._torch
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(self.threads or previous_threads)
        try:
            position = self._network.to_tensor(self.get_position(frames))
            with torch.inference_mode():
                outputs = self._network(torch.tensor(frames), position)
            names = self.get_output_shapes(frames)
            return build_outputs(names, (outputs[name].float().numpy() for name in names))
        finally:
            torch.set_num_threads(previous_threads)


class TorchGpuEngine(GpuEngine):
    name = "torch"
    modules = "torch", "timm"

    def __init__(self, model: Model, precision: str, threads: int | None, gpu: Gpu) -> None:
        super().__init__(model, precision, threads, gpu)
        torch = _import_torch(self)
        self.version = str(torch.__version__)
        self._cuda = TorchCuda(torch, gpu)
        self._network = TorchNetwork(torch, model, precision, self._cuda.device)

    def bind_buffers(self, frames: DeviceArray, outputs: DeviceTensors, stream: Stream) -> Enqueue:
        # Exclude cuDNN's attention, the default on an H100: it recompiles for each sequence length.
        attention = import_module("torch.nn.attention")
        backends = attention.SDPBackend
        allowed = [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]

        def run_network(*inputs: "Tensor") -> dict[str, "Tensor"]:
            with attention.sdpa_kernel(allowed):
                return self._network(*(tensor.to(self._network.dtype) for tensor in inputs))

        inputs = [frames, self.upload_position(frames, stream)]
        return self._cuda.bind_buffers(run_network, inputs, outputs, stream)

    def capture_graph(self, enqueue: Enqueue, stream: Stream) -> Enqueue:
        return self._cuda.capture_graph(enqueue, stream)

    def release_memory(self) -> None:
        super().release_memory()
        self._cuda.release_memory()


def _import_torch(engine: Engine) -> ModuleType:
    """Import PyTorch, after checking that it supports the precision and the model of `engine`."""
    engine.require_precision("fp32", "fp16", "bf16")
    if engine.model.class_attention:
        raise TokenCutError("engine='torch' does not output the class attention that `method` uses")
    return import_optional("torch", "torch")
