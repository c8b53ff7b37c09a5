"""The engine interface, and its base classes for the CPU and for a GPU."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.host import search_file
from tokencut_rt.kernels import Array, DeviceArray
from tokencut_rt.kernels.cuda import graphs
from tokencut_rt.kernels.cuda.graphs import Enqueue
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines import validation
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, Stream
from tokencut_rt.runtime.engines.onnx_runner import open_onnx
from tokencut_rt.runtime.engines.openvino_core import RunOnnx
from tokencut_rt.runtime.engines.search_cache import SearchEffort
from tokencut_rt.runtime.engines.tensorrt_builder import MAX_BATCH_SIZE, MAX_BATCHED_SIDE
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs

Bind = Callable[[DeviceArray, DeviceTensors, Stream], Enqueue]

MAX_FIXED_BUILDS = 4  # each build holds a separate copy of the weights
_MAX_BATCH_PATCHES = MAX_BATCH_SIZE * 1600  # enough to saturate the largest GPU
_MAX_POSITION_CACHE_BYTES = 128 << 20


class Engine(ABC):
    """A model, loaded by one inference library on one device. Threads may share an instance.

    The constructor or `validate_outputs` raises if the engine cannot run.

    Attributes:
        name: The value of the `engine` setting that selects this class.
        version: The version of the inference library.
        precision: "fp32", "fp16", "bf16" or "int8".
        gpu: The GPU that the engine runs on, or None on the CPU.
        needs_calibration: Whether int8 reads its activation ranges from a calibration file.
        attention_fused: Whether every build so far runs attention as one kernel, or None if the
            library does not report that.
        candidate_timings: The milliseconds of each engine that `auto` compared on this device.
        modules: The optional modules that the engine imports.
        loads_slowly: Whether opening the engine takes longer than a first use may spend on a search.
    """

    name: ClassVar[str]
    version: str
    gpu: Gpu | None = None
    needs_calibration: ClassVar[bool] = True
    attention_fused: bool | None = None
    modules: ClassVar[tuple[str, ...]] = ()
    loads_slowly: ClassVar[bool] = False

    def __init__(self, model: Model, precision: str, threads: int | None) -> None:
        self.model, self.precision, self.threads = model, precision, threads
        self.candidate_timings: dict[str, float] = {}

    @classmethod
    def get_auto_precisions(cls) -> tuple[str, ...]:
        """Return the precisions that `precision="auto"` tries, fastest first."""
        return ("fp32",)

    @classmethod
    def is_auto_candidate(cls, settings: Settings) -> bool:
        """Return whether `engine="auto"` tries this engine on this machine."""
        return True

    @property
    def device(self) -> str:
        """The device's name: "cpu", or "cuda:" and the GPU's index."""
        return f"cuda:{self.gpu.index}" if self.gpu else "cpu"

    def __str__(self) -> str:
        return f"{self.name} {self.precision} on {self.device}"

    @abstractmethod
    def run(self, frames: np.ndarray) -> EngineOutputs:
        """Run the model on a batch.

        Args:
            frames: uint8 RGB of shape (batch, H, W, 3), already resized to the backbone's input size.

        Returns:
            A float32 host array for each of the model's outputs, by name, with the batch axis first.
            "keys", of shape (batch, patches, channels), is always among them.
        """

    @abstractmethod
    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        """Raise unless the outputs match the float32 reference. A GPU is tested at `size_hw`."""

    def prepare_shape(self, batch_size: int, size_hw: tuple[int, int]) -> None:  # noqa: B027
        """Prepare for exactly this input shape, with a fixed-shape build if that is faster."""

    def tune_kernels(self, batch_size: int, size_hw: tuple[int, int], effort: SearchEffort) -> None:  # noqa: B027
        """Time the variants of this engine's own kernels on that input shape, and keep the fastest."""

    def describe_kernels(self) -> list[str]:
        """Return a line for each choice that `tune_kernels` has made, with its timing."""
        return []

    def prepare_timed_run(self, frames: np.ndarray) -> Callable[[], object]:
        """Return a function that runs the model on `frames` as a pipeline does, and waits for it."""
        return partial(self.run, frames)

    def compute_keys(self, frames: np.ndarray) -> np.ndarray:
        """Return the float32 (batch, patches, channels) keys of uint8 (batch, H, W, 3) `frames`."""
        return self.run(frames)["keys"]

    def open_onnx(self, path: Path) -> RunOnnx:
        """Load another ONNX model, such as optical flow, with inputs and outputs on the host."""
        return open_onnx(path, self.threads)

    def compare_with_reference(
        self, run: Callable[[np.ndarray], EngineOutputs], size_hw: tuple[int, int], build: object
    ) -> None:
        """Raise unless `run` matches the float32 reference on two probe frames of `size_hw`.

        A success is cached for this `build`, which identifies the compiled code, and this hardware.
        """

        def write_report(path: Path) -> None:
            expected = validation.load_reference_outputs(self.model, size_hw)
            actual = run(validation.create_probe_frames(size_hw))
            error = validation.compare_outputs(str(self), self.precision, actual, expected)
            path.write_text(f"{self}: relative error {error:.5f} at {size_hw[::-1]}\n")

        hardware = self.gpu.name if self.gpu else describe_cpu()
        software = [self.name, self.version, self.precision, build]
        model = self.model.get_cache_key(self.precision if self.needs_calibration else "fp32")
        self.model.cache.fetch_entry("checked.txt", [model, software, hardware], write_report)

    def get_output_shapes(self, frames: Array) -> dict[str, tuple[int, ...]]:
        return self.model.output_shapes(len(frames), frames.shape[1:3])

    def get_position(self, frames: Array) -> np.ndarray:
        return self.model.position(self.model.architecture.get_grid_hw(*frames.shape[1:3]))

    def require_precision(self, *supported: str) -> None:
        if self.precision not in supported:
            raise TokenCutError(
                f"precision must be {' or '.join(supported)} on {self.device}, got {self.precision!r}"
            )


class CpuEngine(Engine):
    """An engine on the CPU. A subclass implements `run`."""

    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        if self.precision != "fp32":
            self.compare_with_reference(self.run, validation.PROBE_HW, build=None)


class GpuEngine(Engine):
    """An engine on a GPU. A subclass implements `bind_buffers`."""

    gpu: Gpu

    def __init__(self, model: Model, precision: str, threads: int | None, gpu: Gpu) -> None:
        super().__init__(model, precision, threads)
        self.gpu = gpu
        self._positions: dict[tuple[int, int], DeviceArray] = {}

    @classmethod
    def get_auto_precisions(cls) -> tuple[str, ...]:
        return ("fp16", "fp32")

    @abstractmethod
    def bind_buffers(self, frames: DeviceArray, outputs: DeviceTensors, stream: Stream) -> Enqueue:
        """Return a function that enqueues on `stream` the computation of `outputs` from `frames`.

        `frames` is float32 (batch, H, W, 3), from 0 to 255. Drop the function, once `stream` is
        idle, before binding other buffers, so that its resources can be reused.
        """

    def run(self, frames: np.ndarray) -> EngineOutputs:
        return self.run_with_binding(self.bind_buffers, frames)

    def run_with_binding(self, bind: Bind, frames: np.ndarray) -> EngineOutputs:
        """Upload `frames`, run the function that `bind` returns, and download the outputs."""
        xp, shapes = self.gpu.cupy, self.get_output_shapes(frames)
        with self.gpu.select_stream():
            uploaded = xp.asarray(frames.astype(np.float32))
            outputs = {name: xp.empty(shape, np.float32) for name, shape in shapes.items()}
            enqueue = bind(uploaded, outputs, self.gpu.stream)
            enqueue()
            return build_outputs(outputs, map(xp.asnumpy, outputs.values()))

    def prepare_timed_run(self, frames: np.ndarray) -> Callable[[], object]:
        with self.gpu.select_device():
            xp, stream = self.gpu.cupy, self.gpu.create_stream()
        with self.gpu.select_stream(stream):
            uploaded = xp.asarray(self.pad_frames(frames))
            outputs = {
                n: xp.empty(s, np.float32) for n, s in self.get_output_shapes(frames).items()
            }
            enqueue = bound = self.bind_buffers(uploaded, outputs, stream)
            enqueue()
            if self.can_capture(uploaded):
                enqueue = self.capture_graph(bound, stream)

        def run_model(_keep_alive: object = (bound, uploaded, outputs)) -> None:
            with self.gpu.select_stream(stream):
                enqueue()
                stream.synchronize()

        return run_model

    def pad_frames(self, frames: np.ndarray) -> np.ndarray:
        """Convert `frames` to float32, padded to whole patches with the colour that normalises to 0."""
        height, width = frames.shape[1:3]
        padded = np.empty((len(frames), *self.get_padded_hw((height, width)), 3), np.float32)
        padded[:] = 255 * np.array(self.model.architecture.mean)
        padded[:, :height, :width] = frames
        return padded

    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        # The patch count selects the kernels, so each size is a separate build.
        self.compare_with_reference(self.run, size_hw, build=size_hw)

    def prepare_shape(self, batch_size: int, size_hw: tuple[int, int]) -> None:
        self.tune_kernels(batch_size, size_hw, SearchEffort.WARMUP)
        self.validate_outputs(size_hw)

    def get_max_batch_size(self, size_hw: tuple[int, int]) -> int:
        """Return the largest batch size for inputs of `size_hw`."""
        if max(self.get_padded_hw(size_hw)) > MAX_BATCHED_SIDE:
            return 1
        rows, columns = self.model.architecture.get_grid_hw(*size_hw)
        return max(1, min(MAX_BATCH_SIZE, _MAX_BATCH_PATCHES // (rows * columns)))

    def prepare_batch(self, batch_size: int, size_hw: tuple[int, int]) -> bool:
        """Build what a batch of several frames requires, and return whether the batch can run."""
        return batch_size <= self.get_max_batch_size(size_hw)

    def can_capture(self, frames: DeviceArray) -> bool:
        """Return whether a CUDA graph can capture the work that is bound to `frames`."""
        return True

    def capture_graph(self, enqueue: Enqueue, stream: Stream) -> Enqueue:
        """Record `enqueue` as a CUDA graph, and return a function that replays it."""
        return graphs.capture_graph(enqueue, stream)

    def release_memory(self) -> None:
        """Release the GPU memory that is cached for later bindings."""
        self._positions = {}

    def get_padded_hw(self, size_hw: tuple[int, int]) -> tuple[int, int]:
        """Round `size_hw` up to a multiple of the patch size."""
        architecture = self.model.architecture
        rows, columns = architecture.get_grid_hw(*size_hw)
        return rows * architecture.patch, columns * architecture.patch

    def upload_position(self, frames: DeviceArray, stream: Stream) -> DeviceArray:
        """Upload the position embedding of `frames`, once for each grid. Any stream may read it."""
        grid_hw = self.model.architecture.get_grid_hw(*frames.shape[1:3])
        if (position := self._positions.get(grid_hw)) is None:
            position = self.gpu.cupy.asarray(self.get_position(frames))
            stream.synchronize()
            if sum(p.nbytes for p in list(self._positions.values())) > _MAX_POSITION_CACHE_BYTES:
                self._positions = {}
            self._positions[grid_hw] = position
        return position


@cache
def describe_cpu() -> list[str | None]:
    """Return the CPU's model and instruction sets, by which libraries select their kernels."""
    fields = "model name", "flags", "CPU part", "Features"  # the last two are Arm's
    values = [search_file("/proc/cpuinfo", rf"^{field}\s*: (.*)") for field in fields]
    return [platform.machine(), *(values if any(values) else [platform.processor()])]


def get_cpu_flags() -> list[str]:
    """Return an x86 CPU's instruction sets under Linux, and otherwise an empty list."""
    return (search_file("/proc/cpuinfo", r"^flags\s*: (.*)") or "").split()
