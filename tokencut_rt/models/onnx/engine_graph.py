"""The ONNX graph that the engines run.

Inputs: `frames`, uint8 (batch, height, width, 3), and `position`, float32 (1, patches, channels).
Outputs: those of `Model.output_shapes`, the first of which is `keys`.
"""

import numpy as np
import onnx

from tokencut_rt.models.backbones import PARTNER_PREFIX, Architecture, iter_towers
from tokencut_rt.models.detector import (
    CANDIDATE_COUNT,
    KERNEL_CHANNELS,
    PATCH_SCORE_COUNT,
    Detector,
)
from tokencut_rt.models.onnx.descriptor_graph import add_descriptors
from tokencut_rt.models.onnx.detector_graph import add_detector
from tokencut_rt.models.onnx.graph_builder import GraphBuilder, Shape
from tokencut_rt.models.onnx.vit_graph import GraphOptions, VitBuilder

_OUTPUT_AXES: dict[str, Shape] = {
    "keys": ["patches", "channels"],
    "features": ["patches", "feature_channels"],
    "scores": [CANDIDATE_COUNT],
    "masks": [CANDIDATE_COUNT, "mask_rows", "mask_columns"],
    "kernels": ["patches", KERNEL_CHANNELS],
    "mask_features": [KERNEL_CHANNELS, "mask_rows", "mask_columns"],
    "patch_scores": ["patches", PATCH_SCORE_COUNT],
    "tokens": ["patches", "channels"],
    "colours": ["cells", 3],
    "descriptors": [CANDIDATE_COUNT, "descriptor_channels"],
}


def build_onnx(
    architecture: Architecture,
    tensors: dict[str, np.ndarray],
    options: GraphOptions,
    taps: tuple[int, ...] = (),
    detector: Detector | None = None,
    float_frames: bool = False,
) -> onnx.ModelProto:
    """Build the graph with dynamic shapes. See `add_network` for `taps` and `detector`.

    With `float_frames`, `frames` is float32, so that the caller can pad it with the mean colour,
    which is not an integer.
    """
    graph = GraphBuilder("keys", options.dtype)
    dtype = np.float32 if float_frames else np.uint8
    frames = graph.add_input("frames", dtype, ["batch", "height", "width", 3])
    position = graph.add_input("position", np.float32, [1, "patches", architecture.key_width])
    pixels = graph.add_cast(frames)  # TensorRT allows only a cast as the consumer of a uint8 input
    outputs = add_network(graph, options, architecture, tensors, pixels, position, taps, detector)
    for name, value in outputs.items():
        graph.add_output(value, name, ["batch", *_OUTPUT_AXES[name]])
    return graph.model


def add_network(
    graph: GraphBuilder,
    options: GraphOptions,
    architecture: Architecture,
    tensors: dict[str, np.ndarray],
    pixels: str,
    position: str,
    taps: tuple[int, ...] = (),
    detector: Detector | None = None,
) -> dict[str, str]:
    """Add the backbone, and return its float32 results by output name.

    `pixels` is (batch, H, W, 3) from 0 to 255, in the graph's dtype. The result has `keys`. With
    `taps` it also has `features`, or the outputs of `detector` if one is given.
    """
    if taps:
        vit = VitBuilder(graph, options, architecture, tensors)
        keys, features = vit.add_keys(pixels, position), vit.add_features(taps)
        if detector:
            outputs = add_detector(graph, detector, features, vit.grid_hw)
            pooled = add_descriptors(graph, architecture, pixels, features, outputs["masks"])
            return {"keys": keys, **outputs, **pooled}
        return {"keys": keys, "features": graph.with_dtype(np.float32).add_cast(features)}

    op, start = graph.add_op, 0
    tower_keys: list[str] = []
    for tower, tower_tensors in iter_towers(architecture, tensors):
        vit = VitBuilder(graph, options, tower, tower_tensors, PARTNER_PREFIX if start else "")
        tower_position = graph.add_slice(position, 2, start, start + tower.width)
        tower_keys.append(vit.add_keys(pixels, tower_position))
        start += tower.width
    if len(tower_keys) == 1:
        return {"keys": tower_keys[0]}
    unit_keys = [op("Div", keys, op("ReduceL2", keys, graph.add_ints(2))) for keys in tower_keys]
    return {"keys": op("Concat", *unit_keys, axis=2)}
