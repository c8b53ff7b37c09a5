"""The pooling of descriptors as ONNX operators, in float32. `models/descriptors.py` defines them."""

import numpy as np

from tokencut_rt.models.backbones import Architecture
from tokencut_rt.models.descriptors import (
    COLOUR_OFFSET,
    MIN_TOTAL_WEIGHT,
    get_colour_bin_parameters,
)
from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


def add_descriptors(
    graph: GraphBuilder, architecture: Architecture, pixels: str, features: str, logits: str
) -> dict[str, str]:
    """Add the outputs `tokens`, `colours` and `descriptors`, and return them by name.

    Args:
        graph: The graph to extend.
        architecture: The backbone's architecture.
        pixels: The backbone's input, (batch, H, W, 3) from 0 to 255, in any type.
        features: The backbone's tapped tokens, (batch, patches, channels).
        logits: The masks to pool, (batch, n, h, w).
    """
    graph = graph.with_dtype(np.float32)
    tokens = graph.add_cast(graph.add_slice(features, 2, -architecture.width))
    colours = _sample_cell_colours(graph, architecture, pixels, graph.add_op("Shape", logits))
    descriptors = add_pooling(graph, tokens, colours, logits)
    return {"tokens": tokens, "colours": colours, "descriptors": descriptors}


def add_pooling(graph: GraphBuilder, tokens: str, colours: str, logits: str) -> str:
    """Return the (batch, n, channels) descriptors of the masks that are positive in `logits`."""
    op, masks, window = graph.add_op, graph.add_threshold(logits), [MASK_SCALE] * 2

    def flatten_grid(weights: str) -> str:
        return op("Reshape", weights, graph.add_ints(0, 0, -1))

    def divide_by_sum(values: str, weights: str) -> str:
        totals = op("Max", graph.add_row_sum(weights), graph.add_floats(MIN_TOTAL_WEIGHT))
        return op("Div", values, totals)

    coverage = flatten_grid(op("AveragePool", masks, kernel_shape=window, strides=window))
    weights = op("Mul", coverage, coverage)
    counts = op("MatMul", flatten_grid(masks), _assign_bins(graph, colours))
    mean_tokens = divide_by_sum(op("MatMul", weights, tokens), weights)
    return op("Concat", mean_tokens, divide_by_sum(counts, counts), axis=2)


def build_descriptor_onnx(architecture: Architecture, tap_count: int) -> bytes:
    """Serialise `add_descriptors` as a model, for engines that run the head outside the backbone."""
    graph = GraphBuilder("descriptors")
    frames = graph.add_input("frames", np.uint8, ["batch", "height", "width", 3])
    channel_count = tap_count * architecture.width
    features = graph.add_input("features", np.float32, ["batch", "patches", channel_count])
    logits = graph.add_input("masks", np.float32, ["batch", "candidates", "rows", "columns"])
    for name, value in add_descriptors(graph, architecture, frames, features, logits).items():
        graph.add_output(value, name, [None] * 3)
    return bytes(graph.model.SerializeToString())


def _sample_cell_colours(
    graph: GraphBuilder, architecture: Architecture, pixels: str, logits_shape: str
) -> str:
    """Return (batch, cells, 3): each cell's centre pixel, or the padding's colour outside the frame."""
    op, pixels_shape = graph.add_op, graph.add_op("Shape", pixels)

    def add_scalar(value: int) -> str:
        return graph.add_constant(np.array(value, np.int64))

    is_inside = []
    for axis, shape in ((1, (-1, 1, 1)), (2, (-1, 1))):
        cell_count = op("Gather", logits_shape, add_scalar(axis + 1))
        half_cells = op("Range", add_scalar(1), op("Add", cell_count, cell_count), add_scalar(2))
        centres = op("Mul", half_cells, add_scalar(architecture.patch))
        centres = op("Div", centres, add_scalar(2 * MASK_SCALE))
        length = op("Gather", pixels_shape, add_scalar(axis))
        indices = op("Min", centres, op("Sub", length, add_scalar(1)))
        pixels = op("Gather", pixels, indices, axis=axis)
        is_inside.append(op("Reshape", op("Less", centres, length), graph.add_ints(*shape)))
    padding = graph.add_floats(255 * np.array(architecture.mean))
    colours = op("Where", op("And", *is_inside), graph.add_cast(pixels), padding)
    return op("Reshape", colours, graph.add_ints(0, -1, 3))


def _assign_bins(graph: GraphBuilder, colours: str) -> str:
    """Return (batch, cells, bins) fractions. Cells are the innermost axis meanwhile, for speed."""
    op, floats, (weight, bias) = graph.add_op, graph.add_floats, get_colour_bin_parameters()
    channels = op("Add", graph.add_transpose(colours), floats(COLOUR_OFFSET))
    sums = op("ReduceSum", channels, graph.add_ints(1))
    inputs = op("Concat", op("Div", channels, sums), op("Log", sums), axis=1)
    logits = op("Add", op("MatMul", floats(weight.T), inputs), floats(bias[:, None]))
    return graph.add_transpose(op("Softmax", logits, axis=1))
