"""The detector's head as a separate ONNX model, for engines that run it outside the backbone."""

import numpy as np

from tokencut_rt.models.detector import Detector
from tokencut_rt.models.onnx.detector_graph import add_detector
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


def build_head_onnx(detector: Detector, output_ranks: dict[str, int], seed_count: int) -> bytes:
    """Serialise a model whose input is float32 `features`, (batch, rows, columns, channels).

    Args:
        detector: The head's weights.
        output_ranks: The number of axes of each output by its name, in the outputs' order.
        seed_count: The number of patches whose masks enter non-maximum suppression.
    """
    graph, channels = GraphBuilder("head"), len(detector.tensors["mean"])
    features = graph.add_input("features", np.float32, ["batch", "rows", "columns", channels])
    grid_hw = graph.add_slice(graph.add_op("Shape", features), 0, 1, 3)
    tokens = graph.add_op("Reshape", features, graph.add_ints(0, -1, channels))
    outputs = add_detector(graph, detector, tokens, grid_hw, seed_count)
    for name, rank in output_ranks.items():
        graph.add_output(outputs[name], name, [None] * rank)
    return bytes(graph.model.SerializeToString())
