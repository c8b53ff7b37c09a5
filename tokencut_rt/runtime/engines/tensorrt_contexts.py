"""A deserialised TensorRT plan, its pool of execution contexts, and their scratch memory."""

import re
import weakref
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.models.cache import Cache
from tokencut_rt.runtime.engines.base import Enqueue
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.tensorrt_builder import ShapeProfile, get_logger, is_rtx

if TYPE_CHECKING:
    from tensorrt import IExecutionContext, IRuntimeCache, IRuntimeConfig, Runtime

FUSED_ATTENTION = re.compile(r"_mha_v\d|fmha", re.IGNORECASE)  # as in the layer "_gemm_mha_v2"
_KERNELS_ENTRY = "tensorrt_rtx.kernels"


class ScratchMemory:
    """Activation memory: one grow-only buffer for each stream, shared by all plans."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.buffers: weakref.WeakKeyDictionary[Stream, DeviceArray] = weakref.WeakKeyDictionary()

    def get_buffer(self, stream: Stream, byte_count: int) -> DeviceArray:
        if stream is self._gpu.stream:  # only validation runs on it, so its buffer is not cached
            return self._gpu.cupy.empty(byte_count, "uint8")
        if stream not in self.buffers or self.buffers[stream].nbytes < byte_count:
            self.buffers.pop(stream, None)
            self._gpu.release_cached_memory()
            self.buffers[stream] = self._gpu.cupy.empty(byte_count, "uint8")
        return self.buffers[stream]


class LoadedPlan:
    """A plan and its contexts, which are pooled because creating and first running one is slow.

    Call every method inside `gpu.select_stream()`. The constructor raises RuntimeError for a plan
    that was built for another GPU or TensorRT version.
    """

    def __init__(
        self,
        trt: ModuleType,
        runtime: "Runtime",
        scratch: ScratchMemory,
        cache: Cache,
        profile: ShapeProfile,
        path: Path,
    ) -> None:
        self._trt, self._logger, self._scratch, self._cache = trt, get_logger(trt), scratch, cache
        self.name, self.profile = path.name, profile
        self._engine = runtime.deserialize_cuda_engine(path.read_bytes())
        if self._engine is None:
            raise RuntimeError(f"TensorRT cannot load {path.name}: {self._logger.last_error}")
        self._idle_contexts: list[IExecutionContext] = []
        self._measured_shapes: set[tuple[int, ...]] = set()
        self._scratch_bytes = 1  # the maximum over all shapes so far

        # By default a context allocates the memory for its profile's maximum shape.
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels: IRuntimeCache | None = None
        self._kernels_stored = False
        self._context_options = self._create_rtx_config(strategy) if is_rtx(trt) else strategy

    def has_fused_attention(self) -> bool:
        inspector = self._engine.create_engine_inspector()
        layers = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        return bool(FUSED_ATTENTION.search(layers))

    def bind_buffers(
        self, inputs: DeviceTensors, outputs: DeviceTensors, stream: Stream, max_batch_size: int
    ) -> Enqueue:
        """Return a function that enqueues the plan, and that holds a context until it is dropped.

        The scratch memory is sized for `max_batch_size` frames.
        """
        try:
            context = self._idle_contexts.pop()
        except IndexError:
            context = self._create_context()
        try:
            scratch = self._assign_scratch(context, inputs, stream, max_batch_size)
            for name, array in outputs.items():
                matches = tuple(context.get_tensor_shape(name)) == array.shape
                self._check_status(matches, f"output {name!r} with shape {array.shape}")
            for name, array in (inputs | outputs).items():
                self._check_status(context.set_tensor_address(name, array.data.ptr), f"bind {name}")
        except BaseException:
            self._idle_contexts.append(context)
            raise

        def enqueue_plan(_keep_alive: object = (inputs, outputs, scratch)) -> None:
            self._check_status(context.execute_async_v3(stream.ptr), "run the frame")

        weakref.finalize(enqueue_plan, self._idle_contexts.append, context)
        return enqueue_plan

    def reset_scratch_size(self) -> None:
        """Size the scratch memory of later bindings without regard to earlier shapes."""
        self._scratch_bytes = 1
        self._measured_shapes.clear()

    def store_kernels(self) -> None:
        """Cache the kernels that TensorRT-RTX has compiled at run time, for the next process."""
        if self._kernels is not None:
            blob = self._kernels.serialize()
            with suppress(TokenCutError):  # with a read-only cache, each process compiles them
                self._cache.replace_entry(_KERNELS_ENTRY, self.name, lambda p: p.write_bytes(blob))
            self._kernels_stored = True

    def _assign_scratch(
        self, context: "IExecutionContext", inputs: DeviceTensors, stream: Stream, batch_size: int
    ) -> DeviceArray:
        """Set the input shapes of `context`, and give it scratch memory for `batch_size` frames."""
        shapes = {name: array.shape for name, array in inputs.items()}
        max_shape, byte_count = (batch_size, *shapes["frames"][1:]), self._scratch_bytes
        if max_shape not in self._measured_shapes:
            byte_count = max(byte_count, self._set_shapes(context, shapes | {"frames": max_shape}))
        byte_count = max(byte_count, self._set_shapes(context, shapes))
        scratch = self._scratch.get_buffer(stream, byte_count)
        self._scratch_bytes = byte_count
        self._measured_shapes.add(max_shape)
        context.set_device_memory(scratch.data.ptr, scratch.nbytes)
        return scratch

    def _create_rtx_config(self, allocation_strategy: object) -> "IRuntimeConfig":
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation_strategy)
        # A lazy context runs fallback kernels until its specialised ones are compiled, and a CUDA
        # graph would keep the fallbacks. An eager context blocks on each new shape.
        strategies = self._trt.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if self.profile.fixed else strategies.LAZY
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        kernels = self._kernels = config.create_runtime_cache()
        if stored := self._cache.find_entry(_KERNELS_ENTRY, self.name):
            self._kernels_stored = kernels.deserialize(stored.read_bytes())  # fails on a new driver
        config.set_runtime_cache(kernels)
        return config

    def _create_context(self) -> "IExecutionContext":
        context = self._engine.create_execution_context(self._context_options)
        self._check_status(context, "create an execution context")
        context.nvtx_verbosity = self._trt.ProfilingVerbosity.NONE  # layer names slow each enqueue
        if not self._kernels_stored:
            self.store_kernels()
        return context

    def _set_shapes(self, context: "IExecutionContext", shapes: dict[str, tuple[int, ...]]) -> int:
        """Set the input shapes, and return the bytes of scratch memory that they require."""
        for name, shape in shapes.items():
            self._check_status(context.set_input_shape(name, shape), f"set {name} to shape {shape}")
        return int(context.update_device_memory_size_for_shapes())

    def _check_status(self, succeeded: object, action: str) -> None:
        if not succeeded:
            raise TokenCutError(f"TensorRT could not {action}: {self._logger.last_error}")
