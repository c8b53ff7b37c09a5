"""The OpenVINO engine, on the CPU."""

import copy
import logging
import threading
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines import openvino_builds, openvino_core, validation
from tokencut_rt.runtime.engines.base import MAX_FIXED_BUILDS, CpuEngine
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs

if TYPE_CHECKING:
    from openvino import CompiledModel, InferRequest

log = logging.getLogger(__name__)


class OpenVinoEngine(CpuEngine):
    name = "openvino"
    modules = ("openvino",)

    def __init__(self, model: Model, precision: str, threads: int | None) -> None:
        super().__init__(model, precision, threads)
        self.require_precision(*openvino_core.list_native_precisions(), "int8")
        self.version = openvino_core.import_openvino().__version__
        self._lock = threading.Lock()
        self._fixed_builds: dict[tuple[int, ...], openvino_builds.OpenVinoBuild] = {}
        # In int8, the layers that are not quantised run in the fastest floating-point precision.
        self._float_precision = self.get_auto_precisions()[0] if precision == "int8" else precision
        # OpenVINO applies one precision to an entire model, and the detector's head needs float32.
        self._backbone, self._head = model, None
        if model.detector and self._float_precision != "fp32":
            self._backbone = copy.copy(model)
            self._backbone.detector = None  # the backbone then outputs the head's input features
            self._head = openvino_builds.OpenVinoHead(model, threads)
        self._dynamic_build = self._load_build(None)

    @classmethod
    def get_auto_precisions(cls) -> tuple[str, ...]:
        return ("bf16", "fp32") if "bf16" in openvino_core.list_native_precisions() else ("fp32",)

    def run(self, frames: np.ndarray) -> EngineOutputs:
        with self._lock:
            build = self._fixed_builds.get(frames.shape, self._dynamic_build)
            return self._run_request(build.request, frames)

    def validate_outputs(self, size_hw: tuple[int, int]) -> None:
        if self.precision != "fp32":
            run = partial(validation.run_unbatched, self.run)
            self.compare_with_reference(run, validation.PROBE_HW, build=self._dynamic_build.name)

    def prepare_shape(self, batch_size: int, size_hw: tuple[int, int]) -> None:
        """Load a fixed-shape build for int8 with bfloat16, where it is a sixth faster for 90 MB."""
        shape, precisions = (batch_size, *size_hw, 3), (self.precision, self._float_precision)
        with self._lock:
            if precisions != ("int8", "bf16") or shape in self._fixed_builds:
                return
            try:
                self._fixed_builds[shape] = self._load_build(shape)
            except (TokenCutError, RuntimeError) as error:
                log.warning("%s uses its slower dynamic-shape build for %s: %s", self, shape, error)
            for oldest in list(self._fixed_builds)[:-MAX_FIXED_BUILDS]:
                del self._fixed_builds[oldest]

    def _run_request(self, request: "InferRequest", frames: np.ndarray) -> EngineOutputs:
        arrays = request.infer([frames, self.get_position(frames)]).to_tuple()
        if self._head:
            keys, features = arrays
            return {"keys": keys, **self._head(frames, features)}
        return build_outputs(self.get_output_shapes(frames), arrays)

    def _load_build(self, shape: tuple[int, ...] | None) -> openvino_builds.OpenVinoBuild:
        """Load the backbone's build for frames of `shape`, or its dynamic-shape build for None."""
        core = openvino_core.get_core()
        config = openvino_core.create_cpu_config(self._float_precision, self.threads)

        def compile_model() -> "CompiledModel":
            path = self._backbone.get_onnx_path("int8" if self.precision == "int8" else "fp32")
            graph = core.read_model(path)
            if not shape:
                return core.compile_model(graph, "CPU", config)
            probe = validation.create_probe_frames((shape[1], shape[2]))[: shape[0]]
            graph.reshape({"frames": list(shape), "position": list(self.get_position(probe).shape)})
            compiled = core.compile_model(graph, "CPU", config)
            # The reference is the dynamic-shape build, which has been validated against float32.
            actual = self._run_request(compiled.create_infer_request(), probe)
            expected = self._run_request(self._dynamic_build.request, probe)
            validation.compare_outputs(str(self), self.precision, actual, expected)
            return compiled

        name, cache = f"openvino_{self.precision}", self.model.cache
        cache_key = [self._backbone.get_cache_key(self.precision), shape]
        return openvino_builds.load_cached_build(cache, name, cache_key, config, compile_model)
