"""Writing the single-file model: as ONNX, as a TensorRT engine, and as a Triton model directory."""

import logging
import math
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx

from tokencut_rt.api.tokencut import TokenCut
from tokencut_rt.errors import SettingsError
from tokencut_rt.export import triton
from tokencut_rt.export.bundle import COMMAND
from tokencut_rt.export.constants import (
    check_exportable,
    get_cut_constants,
    get_selection_constants,
)
from tokencut_rt.export.graph.assembly import InputSpec, build_single_file
from tokencut_rt.export.metadata import write_metadata
from tokencut_rt.export.validation import validate_single_file
from tokencut_rt.io.sinks.outputs import OutputDirectory, OutputFile
from tokencut_rt.kernels.cuda import driver
from tokencut_rt.models.cache import Cache
from tokencut_rt.runtime.engines.device import Gpu
from tokencut_rt.runtime.engines.tensorrt import import_tensorrt
from tokencut_rt.runtime.engines.tensorrt_builder import BuildTarget, build_plan_from_onnx
from tokencut_rt.runtime.settings import PathLike, Settings, validate_setting
from tokencut_rt.runtime.structures.geometry import MAX_NODES, MAX_PIXELS, Geometry

log = logging.getLogger(__name__)

_REFERENCE_SETTINGS: dict[str, Any] = {"engine": "openvino", "precision": "fp32", "device": "cpu"}


class SingleFileWriter:
    """Writes the single-file model. The constructor validates the settings and the destinations."""

    def __init__(
        self,
        settings: Settings,
        input_spec: InputSpec,
        onnx_path: PathLike | None,
        plan_path: PathLike | None,
        triton_path: PathLike | None,
        overwrite: bool,
    ) -> None:
        check_exportable(settings)
        self.input_spec = input_spec
        self.onnx = OutputFile(onnx_path, COMMAND, overwrite) if onnx_path else None
        self.plan = OutputFile(plan_path, COMMAND, overwrite) if plan_path else None
        self.triton = OutputDirectory(triton_path, COMMAND, overwrite) if triton_path else None
        if self.onnx and self.plan and self.onnx.path.resolve() == self.plan.path.resolve():
            raise SettingsError(f"onnx and plan must be different files, but both are {onnx_path}")
        if self.triton:
            with self.triton:
                self.triton.check_writable([triton.CONFIG_PATH, triton.MODEL_PATH])
        if self.plan:
            import_tensorrt()
            gpu_count, index = len(driver.list_gpu_names()), settings.gpu_index
            exists = not index or index < gpu_count
            validate_setting("device", settings.device, exists, f"one of the {gpu_count} GPUs")

    def write(self, keywords: dict[str, Any]) -> list[Path]:
        """Export `TokenCut(**keywords)`, and return the paths. Write nothing if validation fails."""
        settings = Settings.from_preset(**keywords)
        with TokenCut(**keywords | _REFERENCE_SETTINGS) as cut:
            model = _build_validated_model(cut, self.input_spec, settings)
        data = model.SerializeToString()
        if self.onnx:
            with self.onnx.write_atomically() as temporary_path:
                temporary_path.write_bytes(data)
        if self.triton:
            with self.triton:
                with self.triton.write_atomically(triton.MODEL_PATH) as temporary_path:
                    temporary_path.write_bytes(data)
                self.triton.write_text(triton.CONFIG_PATH, triton.format_config(model))
        if self.plan:
            engine = _build_plan(data, cut.model.cache, settings.gpu_index)
            with self.plan.write_atomically() as temporary_path:
                temporary_path.write_bytes(engine)
        return [output.path for output in (self.onnx, self.triton, self.plan) if output]


def _build_validated_model(cut: TokenCut, spec: InputSpec, settings: Settings) -> onnx.ModelProto:
    geometry = Geometry.from_source_size(spec.size_hw, settings.size, cut.model.architecture.patch)
    # A batch is limited to the pixel count and the edge count of the largest single image.
    max_batch = min(MAX_PIXELS // math.prod(spec.size_hw), MAX_NODES**2 // geometry.node_count**2)
    expected = f"at most {max_batch} for size_wh={spec.size_hw[::-1]}"
    validate_setting("batch", spec.batch, spec.batch <= max_batch, expected)

    precision = "fp32" if settings.precision == "auto" else settings.precision
    int8 = precision == "int8"
    # TensorRT fuses attention only in float16, which a CPU has to emulate.
    float16 = precision == "fp16" or (int8 and settings.device != "cpu")
    constants = (
        get_selection_constants(cut.settings, geometry)
        if cut.pipeline.segmenter.predicts_instances
        else get_cut_constants(cut.pipeline.cut_segmenter, geometry)
    )
    model = build_single_file(cut.model, constants, spec, geometry.input_hw, int8, float16)
    write_metadata(model.onnx, cut, spec, precision)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "model.onnx")).write_bytes(model.onnx.SerializeToString())
        validate_single_file(path, model, spec, geometry, precision, cut)
    log.info("the %s model agrees with the Python runtime", precision)
    return model.onnx


def _build_plan(onnx_bytes: bytes, cache: Cache, gpu_index: int | None) -> bytes:
    target = BuildTarget.from_device(gpu_index or 0)
    log.info("building a TensorRT engine, which can take minutes")
    # GPU 0 is already the current device, so building for it does not need CuPy.
    with Gpu(gpu_index, target.gpu_name).select_stream() if gpu_index else nullcontext():
        return build_plan_from_onnx(import_tensorrt(), onnx_bytes, cache, target)
