"""The build of a TensorRT plan from ONNX, for TensorRT 10.3 to 11 and for TensorRT-RTX."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.models.cache import Cache
from tokencut_rt.models.model import Model

if TYPE_CHECKING:
    from tensorrt import ILogger

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 16
# Lengths of a frame's sides, in pixels.
_BASE_SIDE = 640
_SIDE_STEP = 320
_SIDE_PADDING = 4  # a patch size of 14 rounds 640 up to 644
MAX_BATCHED_SIDE = _BASE_SIDE + _SIDE_PADDING  # the limit of the default profile


@dataclass(frozen=True)
class ShapeProfile:
    """The largest input shape of a plan or, if `fixed`, its only one, which makes it faster."""

    batch_size: int = 1
    height: int = _BASE_SIDE
    width: int = _BASE_SIDE
    fixed: bool = False

    @classmethod
    def from_shape(cls, batch_size: int, height: int, width: int) -> "ShapeProfile":
        """Round a shape up to a profile that many shapes share, since a build can take minutes."""
        steps = (-(-(side - _SIDE_PADDING) // _SIDE_STEP) for side in (height, width))
        height, width = (max(_BASE_SIDE, count * _SIDE_STEP) for count in steps)
        return cls(1 if batch_size == 1 else MAX_BATCH_SIZE, height, width)

    def get_shape_range(self) -> list[tuple[int, int, int, int]]:
        """Return the minimum, optimum and maximum shape of the "frames" input."""
        if self.fixed:
            return [(self.batch_size, self.height, self.width, 3)] * 3
        optimum = self.batch_size, self.height * 3 // 4, self.width * 3 // 4, 3
        maximum = self.batch_size, self.height + _SIDE_PADDING, self.width + _SIDE_PADDING, 3
        return [(1, 1, 1, 3), optimum, maximum]

    def __str__(self) -> str:
        frames = "single frames" if self.batch_size == 1 else f"batches of {self.batch_size}"
        return f"{frames} {'at' if self.fixed else 'up to'} {self.width} x {self.height}"


@cache
def get_logger(trt: ModuleType) -> "ILogger":
    """Return the process's logger. TensorRT keeps the first one it gets, so it must stay alive."""

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        last_error = "no error was logged"

        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: int, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
            log.debug("TensorRT: %s", message)

    return Logger()


def is_rtx(trt: ModuleType) -> bool:
    return trt.__name__.startswith("tensorrt_rtx")


class BuildTarget(NamedTuple):
    """The GPU that a plan is built for. The default suits TensorRT-RTX, which builds without one."""

    gpu_name: str = "no GPU"
    compute_capability: int | None = None

    @classmethod
    def from_device(cls, index: int) -> "BuildTarget":
        """Describe the GPU at `index`, or return the default if the driver shows none."""
        names = driver.list_gpu_names()
        return cls(names[index], driver.get_compute_capability(index)) if names else cls()


def build_plan(
    trt: ModuleType,
    model: Model,
    precision: str,
    profile: ShapeProfile,
    target: BuildTarget,
    output_path: Path,
    workspace_bytes: int | None = None,
) -> None:
    """Build the plan of `model` for the shapes of `profile`, and write it to `output_path`."""
    log.info("building a %s TensorRT engine for %s (first use only)", precision, profile)
    frames, architecture = profile.get_shape_range(), model.architecture
    grids = [architecture.get_grid_hw(*shape[1:3]) for shape in frames]
    positions = [(1, rows * columns, architecture.key_width) for rows, columns in grids]
    onnx = model.get_onnx_path(precision, on_gpu=True).read_bytes()
    ranges: dict[str, Sequence[tuple[int, ...]]] = {"frames": frames, "position": positions}
    arguments = trt, onnx, model.cache, target, ranges, workspace_bytes
    output_path.write_bytes(build_plan_from_onnx(*arguments, capturable=True))


def build_plan_from_onnx(
    trt: ModuleType,
    onnx: bytes,
    cache: Cache,
    target: BuildTarget,
    shape_ranges: Mapping[str, Sequence[tuple[int, ...]]] | None = None,
    workspace_bytes: int | None = None,
    capturable: bool = False,
) -> bytes:
    """Build a strongly typed plan, which computes in the precisions that `onnx` specifies.

    Args:
        trt: The `tensorrt` or `tensorrt_rtx` module.
        onnx: The serialised ONNX model.
        cache: Holds the builder's timing cache.
        target: The GPU that the plan is for.
        shape_ranges: The minimum, optimum and maximum shape of each input with dynamic axes.
        workspace_bytes: The limit on a layer's temporary memory, or None for TensorRT's default.
        capturable: Forbid TensorRT-RTX to allocate at run time, so that a CUDA graph can capture
            the plan. Its contexts must then be given their memory.
    """
    logger = get_logger(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx):
        raise TokenCutError(f"TensorRT cannot parse the model: {parser.get_error(0)}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would truncate the float32 mantissa
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # shows whether attention fused
    if workspace_bytes:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    if shape_ranges:
        profile = builder.create_optimization_profile()
        for name, shapes in shape_ranges.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
        # Without this feature, which 10.3 lacks, every shape takes the largest shape's scratch memory.
        feature = getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)
        if feature is not None:
            config.set_preview_feature(feature, True)
    if is_rtx(trt) and target.compute_capability == 75:  # a default plan leaves Turing out
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)

    timings, timings_entry = None, ("tensorrt.timings", [target, trt.__version__])
    if not is_rtx(trt):  # TensorRT-RTX times no tactics during a build
        stored = cache.find_entry(*timings_entry)
        timings = config.create_timing_cache(stored.read_bytes() if stored else b"")
        config.set_timing_cache(timings, False)
    elif capturable:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)

    if (plan := builder.build_serialized_network(network, config)) is None:
        raise TokenCutError(
            f"TensorRT could not build the engine for {target.gpu_name}: {logger.last_error}"
        )
    if timings is not None:
        cache.replace_entry(*timings_entry, lambda path: path.write_bytes(timings.serialize()))
    return bytes(plan)
