"""Compiled OpenVINO models in the cache, and the detector's head as such a model."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokencut_rt.models.cache import Cache
from tokencut_rt.models.detector import SEED_COUNT
from tokencut_rt.models.model import Model
from tokencut_rt.runtime.engines.base import describe_cpu
from tokencut_rt.runtime.engines.openvino_core import create_cpu_config, get_core, import_openvino
from tokencut_rt.runtime.engines.validation import PROBE_HW
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs, build_outputs

if TYPE_CHECKING:
    from openvino import CompiledModel, InferRequest

# Seeds beyond the patch count are padding, which would double the head's time on a small grid.
_MAX_SMALL_GRID_PATCHES = 128
_POOLING_OUTPUTS = "tokens", "colours", "descriptors"

Compile = Callable[[], "CompiledModel"]


class OpenVinoBuild(NamedTuple):
    request: "InferRequest"
    blob: object  # the compiled model reads its weights from this, so it must stay alive
    name: str


def load_cached_build(
    cache: Cache, name: str, cache_key: object, config: dict[str, object], compile_model: Compile
) -> OpenVinoBuild:
    """Memory-map the compiled model `name` from `cache`, calling `compile_model` on a miss."""

    def write_blob(path: Path) -> None:
        compile_model().export_model(blob := io.BytesIO())
        path.write_bytes(blob.getbuffer())

    def read_blob(path: Path) -> OpenVinoBuild:
        blob = import_openvino().Tensor(np.memmap(path, np.uint8, "c"), True)
        request = get_core().import_model(blob, "CPU", config).create_infer_request()
        return OpenVinoBuild(request, blob, path.name)

    platform = config["INFERENCE_PRECISION_HINT"], import_openvino().__version__, describe_cpu()
    return cache.load_entry(f"{name}.blob", [cache_key, *platform], write_blob, read_blob)


class OpenVinoHead:
    """The detector's head, decoding and pooling in float32, after a reduced-precision backbone."""

    def __init__(self, model: Model, threads: int | None) -> None:
        self._architecture, config = model.architecture, create_cpu_config("fp32", threads)
        shapes = model.output_shapes(1, PROBE_HW)
        names = [name for name in shapes if name not in ("keys", *_POOLING_OUTPUTS)]
        self._ranks = {name: len(shapes[name]) for name in names}

        def load_build(name: str, build_onnx: Callable[[], bytes]) -> OpenVinoBuild:
            def compile_model() -> "CompiledModel":
                return get_core().compile_model(get_core().read_model(build_onnx()), "CPU", config)

            return load_cached_build(
                model.cache, name, model.get_cache_key(), config, compile_model
            )

        def build_head(seed_count: int) -> bytes:
            from tokencut_rt.models.onnx.head_graph import build_head_onnx

            assert model.detector
            return build_head_onnx(model.detector, self._ranks, seed_count)

        def build_pooling() -> bytes:
            from tokencut_rt.models.onnx.descriptor_graph import build_descriptor_onnx

            return build_descriptor_onnx(model.architecture, len(model.taps))

        self._small, self._large = (
            load_build(f"openvino_head_{seed_count}", partial(build_head, seed_count))
            for seed_count in (_MAX_SMALL_GRID_PATCHES, SEED_COUNT)
        )
        self._pooling = load_build("openvino_pooling", build_pooling)

    def __call__(self, frames: np.ndarray, features: np.ndarray) -> EngineOutputs:
        """Run on `frames` and their (batch, patches, channels) `features`. It is not thread-safe."""
        build = self._small if features.shape[1] <= _MAX_SMALL_GRID_PATCHES else self._large
        grid_hw = self._architecture.get_grid_hw(*frames.shape[1:3])
        grid = features.reshape(len(features), *grid_hw, -1)
        outputs = build_outputs(
            self._ranks, build.request.infer([grid], share_inputs=True).to_tuple()
        )
        pooled = self._pooling.request.infer(
            [frames, features, outputs["masks"]], share_inputs=True
        )
        return outputs | build_outputs(_POOLING_OUTPUTS, pooled.to_tuple())
