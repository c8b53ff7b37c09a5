"""PyTorch's streams and graphs on the emulated GPU. Its tensors stay CPU tensors."""

import inspect

from tests.support import fake_cupy
from tokencut_rt.runtime.engines.torch_cuda import TorchCuda


def install_emulator(monkeypatch):
    import timm  # noqa: F401  (must be imported before torch.cuda is patched)
    import torch

    begin_signature = inspect.signature(torch.cuda.CUDAGraph.capture_begin)
    external_signature = inspect.signature(torch.cuda.ExternalStream)

    class CUDAGraph:
        def capture_begin(self, **keywords):
            begin_signature.bind(self, **keywords)
            assert not torch.is_inference_mode_enabled(), (
                "inference mode would break later captures"
            )
            fake_cupy.gpu.context.streams[-1].begin_capture()

        def capture_end(self):
            self.graph = fake_cupy.gpu.context.streams[-1].end_capture()

        def replay(self):
            self.graph.launch(fake_cupy.gpu.context.streams[-1])

    def get_external_stream(pointer, device):
        external_signature.bind(pointer, device)
        return fake_cupy.STREAMS[pointer]

    def bind_buffers(self, forward, inputs, outputs, stream, real_bind=TorchCuda.bind_buffers):
        work = real_bind(self, forward, inputs, outputs, stream)
        return lambda: stream.enqueue_work(work)  # on a GPU, the operators would be deferred too

    assert all(hasattr(torch.cuda.CUDAGraph, name) for name in ("capture_end", "replay"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", CUDAGraph)
    monkeypatch.setattr(torch.cuda, "ExternalStream", get_external_stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(TorchCuda, "bind_buffers", bind_buffers)
