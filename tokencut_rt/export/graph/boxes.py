"""The bounding boxes of masks, as ONNX operators."""

import numpy as np

from tokencut_rt.models.onnx.graph_builder import GraphBuilder


def add_boxes(graph: GraphBuilder, rows: str, columns: str, frame_hw: tuple[int, int]) -> str:
    """Return (batch, N, 4) boxes: left, top, and exclusive right and bottom; 0 for an empty mask.

    `rows`, (batch, N, H), and `columns`, (batch, N, W), are positive where a mask has a pixel.
    """
    top, bottom = _add_extent(graph, rows, frame_hw[0])
    left, right = _add_extent(graph, columns, frame_hw[1])
    return graph.add_op("Concat", left, top, right, bottom, axis=2)


def _add_extent(graph: GraphBuilder, projection: str, length: int) -> tuple[str, str]:
    """Return the start and the exclusive end of the positive values of `projection`."""
    op, floats, ints, indices = graph.add_op, graph.add_floats, graph.add_ints, np.arange(length)
    occupied = op("Greater", projection, floats(0))
    end = op("ReduceMax", op("Where", occupied, floats(indices + 1), floats(0)), ints(2))
    return op("ReduceMin", op("Where", occupied, floats(indices), end), ints(2)), end
