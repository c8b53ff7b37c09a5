"""Assembly of the single-file model: input, resize, backbone, and the cut or the detector."""

from dataclasses import dataclass

import numpy as np
import onnx
from safetensors.numpy import load_file

from tokencut_rt.export.graph.constant_folding import fold_constants
from tokencut_rt.export.graph.cut import CutConstants, add_cut
from tokencut_rt.export.graph.lowering import lower_operators
from tokencut_rt.export.graph.objects import SelectionConstants, add_object_selection
from tokencut_rt.export.graph.recognition import add_matching
from tokencut_rt.export.graph.resize import add_resize
from tokencut_rt.models.model import Model
from tokencut_rt.models.onnx.engine_graph import add_network
from tokencut_rt.models.onnx.graph_builder import GraphBuilder
from tokencut_rt.models.onnx.vit_graph import GraphOptions


@dataclass(frozen=True)
class InputSpec:
    """The shape and layout of the `frames` input."""

    batch: int
    size_hw: tuple[int, int]
    channels_first: bool = False  # float32 (batch, 3, H, W) from 0 to 1, not uint8 (batch, H, W, 3)

    def convert_frames(self, rgb: np.ndarray) -> np.ndarray:
        """Convert uint8 (batch, H, W, 3) `rgb` to this layout."""
        if self.channels_first:
            return np.ascontiguousarray(rgb.transpose(0, 3, 1, 2), np.float32) / np.float32(255)
        return rgb


@dataclass(frozen=True)
class SingleFileModel:
    onnx: onnx.ModelProto
    engine_outputs: dict[str, str]  # the internal tensor that corresponds to each engine output


def build_single_file(
    model: Model,
    constants: CutConstants | SelectionConstants,
    spec: InputSpec,
    input_hw: tuple[int, int],
    int8: bool,
    float16: bool,
) -> SingleFileModel:
    """Build the single-file model.

    Args:
        model: The backbone, with the detector if `constants` are for one.
        constants: The parameters of the stage after the backbone, whose type selects the method.
        spec: The input's shape and layout.
        input_hw: The (height, width) that frames are resized to for the backbone.
        int8: Quantise the backbone with its calibration.
        float16: Run the backbone's unquantised layers in float16.
    """
    options = GraphOptions(
        float16, ranges=load_file(model.get_calibration_path()) if int8 else None
    )
    graph, architecture, tensors = (
        GraphBuilder("tokencut"),
        model.architecture,
        model.load_tensors(),
    )
    backbone = graph.with_dtype(options.dtype)
    pixels = _add_frames_input(graph, spec)
    if input_hw != spec.size_hw:
        pixels = add_resize(graph, pixels, spec.size_hw, input_hw)
    if float16:
        pixels = backbone.add_cast(pixels)
    position = graph.add_floats(model.position(architecture.get_grid_hw(*input_hw)))
    outputs = add_network(
        backbone, options, architecture, tensors, pixels, position, model.taps, model.detector
    )
    if isinstance(constants, CutConstants):
        add_cut(graph, constants, outputs["keys"], spec.batch)
    else:
        gallery = constants.gallery
        for name in ("keys",) if gallery else ("keys", "tokens", "colours", "descriptors"):
            del outputs[name]  # they are unused, so `fold_constants` removes their layers
        matches = add_matching(graph, gallery, outputs["descriptors"]) if gallery else ()
        candidates = outputs["scores"], outputs["masks"]
        add_object_selection(graph, constants, *candidates, spec.batch, matches)
    if float16 or int8:  # OpenCV runs neither, and TensorRT is faster with the original operators
        fold_constants(graph.model)
    else:
        lower_operators(graph.model)
    return SingleFileModel(graph.model, outputs)


def _add_frames_input(graph: GraphBuilder, spec: InputSpec) -> str:
    """Declare `frames`, and return it as float32 (batch, H, W, 3) from 0 to 255."""
    if not spec.channels_first:
        return graph.add_cast(graph.add_input("frames", np.uint8, [spec.batch, *spec.size_hw, 3]))
    frames = graph.add_input("frames", np.float32, [spec.batch, 3, *spec.size_hw])
    frames = graph.add_op("Transpose", frames, perm=[0, 2, 3, 1])
    return graph.add_op("Mul", frames, graph.add_floats(255))
