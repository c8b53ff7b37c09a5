"""The TensorRT engine, which also runs on TensorRT-RTX. A "plan" is one serialised build."""

import logging
import math
import threading
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from tokencut_rt.errors import TokenCutError, import_optional
from tokencut_rt.kernels import DeviceArray
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines import tensorrt_builder as builder
from tokencut_rt.runtime.engines.base import MAX_FIXED_BUILDS, Enqueue, GpuEngine
from tokencut_rt.runtime.engines.device import DeviceTensors, Gpu, GpuOutOfMemoryError, Stream
from tokencut_rt.runtime.engines.tensorrt_builder import ShapeProfile
from tokencut_rt.runtime.engines.tensorrt_contexts import LoadedPlan, ScratchMemory
from tokencut_rt.runtime.engines.validation import run_unbatched
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs

log = logging.getLogger(__name__)

_FAILURE_ENTRY = "tensorrt_failed.txt"


def import_tensorrt() -> ModuleType:
    """Import TensorRT, or TensorRT-RTX if only that is installed."""
    if find_spec("tensorrt_rtx") and not find_spec("tensorrt"):
        return import_optional("tensorrt_rtx", "tensorrt-rtx")
    return import_optional("tensorrt")


class TensorRtEngine(GpuEngine):
    """Holds a plan for single frames, one for batches, and one for each warmed-up shape.

    Only the first is required: it is the fallback for any other plan that fails to build.
    """

    name = "tensorrt"
    modules = "tensorrt", "tensorrt_rtx"

    def __init__(self, model: Model, precision: str, threads: int | None, gpu: Gpu) -> None:
        super().__init__(model, precision, threads, gpu)
        self.require_precision("fp32", "fp16", "int8")
        self._trt = import_tensorrt()
        self.version = f"{self._trt.__name__} {self._trt.__version__}"
        self._plans: dict[ShapeProfile, LoadedPlan] = {}
        self._failures: dict[ShapeProfile, str] = {}
        self._scratch = ScratchMemory(gpu)
        self._min_validation_hw: tuple[int, int] | None = None
        self._lock = threading.RLock()
        with gpu.select_stream():
            self._runtime = self._trt.Runtime(builder.get_logger(self._trt))
            self._target = builder.BuildTarget.from_device(gpu.index)
            # The builder would try tactics that take all memory, which a Jetson shares with its CPU.
            self._workspace_bytes = gpu.cupy.cuda.runtime.memGetInfo()[1] // 4

    def bind_buffers(self, frames: DeviceArray, outputs: DeviceTensors, stream: Stream) -> Enqueue:
        plan = self._get_plan(self._select_profile(*frames.shape[:3]), frames.shape[1:3])
        return self._bind_plan(plan, frames, outputs, stream)

    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        self._min_validation_hw = self._min_validation_hw or size_hw
        self._get_plan(ShapeProfile.from_shape(1, *self.get_padded_hw(size_hw)), size_hw)

    def prepare_shape(self, batch_size: int, size_hw: tuple[int, int]) -> None:
        padded_hw = self.get_padded_hw(size_hw)
        profile = ShapeProfile(batch_size, *padded_hw, fixed=True)
        if self._try_load_plan(profile, padded_hw, "the slower dynamic-shape engine is used"):
            return
        if batch_size == 1:
            self.validate_outputs(size_hw)
        else:
            self.prepare_batch(batch_size, size_hw)

    def prepare_batch(self, batch_size: int, size_hw: tuple[int, int]) -> bool:
        profile = self._select_profile(batch_size, *self.get_padded_hw(size_hw))
        return profile.fixed or (
            super().prepare_batch(batch_size, size_hw)
            and self._try_load_plan(profile, size_hw, "batching is disabled")
        )

    def can_capture(self, frames: DeviceArray) -> bool:
        return not builder.is_rtx(self._trt) or self._select_profile(*frames.shape[:3]).fixed

    def release_memory(self) -> None:
        super().release_memory()
        with self._lock:
            self._scratch.buffers.clear()
            for plan in self._plans.values():
                plan.reset_scratch_size()

    def _select_profile(self, batch_size: int, height: int, width: int) -> ShapeProfile:
        fixed = ShapeProfile(batch_size, height, width, fixed=True)
        return fixed if fixed in self._plans else ShapeProfile.from_shape(batch_size, height, width)

    def _try_load_plan(self, profile: ShapeProfile, size_hw: tuple[int, int], effect: str) -> bool:
        """Load an optional plan, or log the failure with its `effect` and return False.

        The failure is cached for later processes, because a build can take minutes.
        """
        cache, key = self.model.cache, self._get_cache_key(profile)
        with self._lock:
            if profile in self._plans or profile in self._failures:
                return profile in self._plans
            if entry := cache.find_entry(_FAILURE_ENTRY, key):
                self._failures[profile] = entry.read_text("utf-8")
            try:
                self._get_plan(profile, size_hw)
                return True
            except TokenCutError as error:
                reason = self._failures[profile] = str(error)
                if not entry and not isinstance(error, GpuOutOfMemoryError):
                    with suppress(TokenCutError):  # the cache itself may be the cause
                        entry = cache.replace_entry(
                            _FAILURE_ENTRY, key, lambda path: path.write_text(reason, "utf-8")
                        )
            hint = f" To try again, delete {entry}." if entry else ""
            log.warning("the engine for %s failed, so %s: %s.%s", profile, effect, reason, hint)
            return False

    def _get_plan(self, profile: ShapeProfile, size_hw: tuple[int, int]) -> LoadedPlan:
        """Return the plan for `profile`. A new one is validated on frames of `size_hw`."""
        with self._lock:
            if profile in self._failures:
                raise TokenCutError(self._failures[profile])
            if profile not in self._plans:
                try:
                    with self.gpu.select_stream():
                        self._plans[profile] = self._load_plan(profile, size_hw)
                except GpuOutOfMemoryError:
                    raise
                except (TokenCutError, RuntimeError) as error:
                    self._failures[profile] = str(error)
                    raise TokenCutError(str(error)) from error
                same_kind = [other for other in self._plans if other.fixed == profile.fixed]
                for oldest in same_kind[:-MAX_FIXED_BUILDS]:
                    del self._plans[oldest]
            return self._plans[profile]

    def _load_plan(self, profile: ShapeProfile, size_hw: tuple[int, int]) -> LoadedPlan:
        cache, key = self.model.cache, self._get_cache_key(profile)
        arguments = self._trt, self.model, self.precision, profile, self._target
        build = partial(builder.build_plan, *arguments, workspace_bytes=self._workspace_bytes)
        read = partial(LoadedPlan, self._trt, self._runtime, self._scratch, cache, profile)
        plan = cache.load_entry(f"tensorrt_{self.precision}.engine", key, build, read)

        # Every build selects different kernels, so every build is validated.
        def run_plan(frames: np.ndarray) -> EngineOutputs:
            run = partial(self.run_with_binding, partial(self._bind_plan, plan))
            outputs = run_unbatched(run, frames) if profile.batch_size == 1 else run(frames)
            plan.store_kernels()
            return outputs

        if self._min_validation_hw and not profile.fixed:  # a small input tests other kernels
            size_hw = max(size_hw, self._min_validation_hw, key=math.prod)
        self.compare_with_reference(run_plan, size_hw, build=plan.name)
        fused = plan.has_fused_attention()
        self.attention_fused = fused and self.attention_fused is not False
        if not fused and self.precision != "fp32":  # TensorRT fuses attention only in float16
            log.warning("%s did not fuse attention for %s, and will be slow", self, profile)
        return plan

    def _get_cache_key(self, profile: ShapeProfile) -> list[object]:
        model_key = self.model.get_cache_key(self.precision)
        return [model_key, self._target, self.version, astuple(profile)]

    def _bind_plan(
        self, plan: LoadedPlan, frames: DeviceArray, outputs: DeviceTensors, stream: Stream
    ) -> Enqueue:
        inputs = {"frames": frames, "position": self.upload_position(frames, stream)}
        max_batch_size = min(plan.profile.batch_size, self.get_max_batch_size(frames.shape[1:3]))
        return plan.bind_buffers(inputs, outputs, stream, max(len(frames), max_batch_size))
