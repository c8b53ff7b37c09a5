"""PyTorch operators on CuPy's streams and arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.kernels.cuda.graphs import Enqueue, record_graph
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.torch_network import Forward


class TorchCuda:
    def __init__(self, torch: ModuleType, gpu: Gpu) -> None:
        if not torch.cuda.is_available():
            raise TokenCutError(f"torch {torch.__version__} cannot use CUDA: install a CUDA build")
        self._torch = torch
        with gpu.select_stream():
            self.device = torch.from_dlpack(gpu.cupy.empty(1)).device

    def bind_buffers(
        self, forward: Forward, inputs: list[DeviceArray], outputs: DeviceTensors, stream: Stream
    ) -> Enqueue:
        """Return a function that enqueues `forward(*inputs)` and copies its results to `outputs`."""
        with self._select_stream(stream):
            sources = [self._torch.from_dlpack(array) for array in inputs]
            targets = {name: self._torch.from_dlpack(array) for name, array in outputs.items()}

        def enqueue_forward() -> None:
            with self._select_stream(stream), self._torch.inference_mode():
                results = forward(*sources)
                for name, target in targets.items():
                    target.copy_(results[name])

        return enqueue_forward

    def capture_graph(self, enqueue: Enqueue, stream: Stream) -> Enqueue:
        """Capture through PyTorch, so that its allocator reserves the memory that the graph uses."""
        with self._select_stream(stream):
            self.release_memory()  # deleted graphs hold their memory until this call
            graph = self._torch.cuda.CUDAGraph()
            begin = partial(graph.capture_begin, capture_error_mode="relaxed")
            record_graph(begin, enqueue, graph.capture_end)

        def replay_graph() -> None:
            with self._select_stream(stream):
                graph.replay()

        return replay_graph

    def release_memory(self) -> None:
        self._torch.cuda.empty_cache()

    @contextmanager
    def _select_stream(self, stream: Stream) -> Iterator[None]:
        """Select `stream`, and disable inference mode: a first capture in it breaks all later ones."""
        external = self._torch.cuda.ExternalStream(stream.ptr, self.device)
        with self._torch.cuda.stream(external), self._torch.inference_mode(False):
            yield
