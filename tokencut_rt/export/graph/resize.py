"""Area resampling as ONNX operators, which ONNX's `Resize` does not offer."""

import numpy as np

from tokencut_rt.models.onnx.graph_builder import GraphBuilder

# The runtime rounds halves up. The margin just exceeds float32's error at a level of 255.
_ROUNDING_OFFSET = 0.5 + 1e-4


def add_resize(
    graph: GraphBuilder, pixels: str, source_hw: tuple[int, int], target_hw: tuple[int, int]
) -> str:
    """Resize (batch, H, W, 3) `pixels` from `source_hw` to `target_hw`, and round to integers."""
    op, ints = graph.add_op, graph.add_ints
    height, width = target_hw
    # Engines gather long contiguous rows quickly, so the horizontal pass runs on the transpose.
    rows = _resize_rows(graph, pixels, source_hw[0], height)
    columns = graph.add_transpose(op("Reshape", rows, ints(0, height, -1)))
    columns = _resize_rows(graph, columns, source_hw[1], width)
    rows = graph.add_transpose(op("Reshape", columns, ints(0, -1, height)))
    rounded = op("Floor", op("Add", rows, graph.add_floats(_ROUNDING_OFFSET)))
    return op("Reshape", rounded, ints(0, height, width, 3))


def _resize_rows(graph: GraphBuilder, values: str, source_rows: int, target_rows: int) -> str:
    """Resample `values`, viewed as (batch, source_rows, length), to (batch, target_rows, 1, length)."""
    indices, weights = _compute_area_taps(source_rows, target_rows)
    rows = graph.add_op("Reshape", values, graph.add_ints(0, source_rows, -1))
    taps = graph.add_op("Gather", rows, graph.add_constant(indices), axis=1)
    return graph.add_op("MatMul", graph.add_floats(weights[:, None]), taps)


def _compute_area_taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and weights, both (target, taps), that resample `source` rows to `target`."""
    # On an axis of `source * target` units, both source and target rows have integer edges.
    starts = np.arange(target)[:, None] * source
    ends = starts + source
    first, last = starts // target, (ends - 1) // target
    indices = first + np.arange((last - first).max() + 1)
    overlaps = np.minimum(ends, (indices + 1) * target) - np.maximum(starts, indices * target)
    return np.minimum(indices, source - 1), overlaps.clip(0) / source
