"""The detector's head and its decoding as ONNX operators, with no data-dependent shapes.

`runtime/detector/head.py` and `decoding.py` are the PyTorch equivalents, and explain the steps.
Everything runs in float32, because a mask's logit is a small difference of large squares.
"""

from typing import NamedTuple

import numpy as np

from tokencut_rt.models.detector import (
    CANDIDATE_COUNT,
    DILATIONS,
    KERNEL_CHANNELS,
    MASK_CHANNELS,
    MASK_SCALE,
    MERGE_IOU,
    NMS_IOU,
    NMS_ITERATIONS,
    NORM_EPSILON,
    OFFSET_UNIT_PATCHES,
    SEED_COUNT,
    WIDTH_UNIT_PATCHES,
    Detector,
)
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


class _HeadOutputs(NamedTuple):
    kernels: str  # (batch, patches, channels)
    mask_features: str  # (batch, channels, mask rows, mask columns)
    patch_scores: str  # (batch, patches, PATCH_SCORE_COUNT)


def add_detector(
    graph: GraphBuilder,
    detector: Detector,
    features: str,
    grid_hw: str,
    seed_count: int = SEED_COUNT,
) -> dict[str, str]:
    """Add the head and its decoding, and return the detector's outputs by name.

    Args:
        graph: The graph to extend.
        detector: The head's weights.
        features: The backbone's tapped tokens, (batch, patches, channels).
        grid_hw: An int64 tensor with the patch grid's (rows, columns).
        seed_count: The number of patches whose masks enter non-maximum suppression.
    """
    graph = graph.with_dtype(np.float32)
    outputs = _HeadBuilder(graph, detector.tensors, grid_hw).add_head(graph.add_cast(features))
    scores, masks = _DecoderBuilder(graph, grid_hw, seed_count).add_decoder(outputs)
    return {"scores": scores, "masks": masks, **outputs._asdict()}


class _HeadBuilder:
    def __init__(self, graph: GraphBuilder, tensors: dict[str, np.ndarray], grid_hw: str) -> None:
        self.graph, self.tensors, self.grid_hw = graph, tensors, grid_hw
        self.op, self.floats, self.ints = graph.add_op, graph.add_floats, graph.add_ints

    def add_head(self, features: str) -> _HeadOutputs:
        op, tensors = self.op, self.tensors
        # The standardisation of the features is folded into the first layer.
        weight = tensors["embed.weight"] * tensors["scale"]
        bias = tensors["embed.bias"] - (weight * tensors["mean"]).sum(1)
        tokens = op("Add", op("MatMul", features, self.floats(weight.T)), self.floats(bias))
        for index, dilation in enumerate(DILATIONS):
            tokens = self.add_block(tokens, f"blocks.{index}", dilation)
        tokens = self.add_norm(tokens, "norm")
        scores = op("Sigmoid", self.add_linear(tokens, "scores"))
        return _HeadOutputs(self.add_kernels(tokens), self.add_mask_features(tokens), scores)

    def add_block(self, tokens: str, block: str, dilation: int) -> str:
        op, weight, bias = self.op, *self.get_parameters(f"{block}.depthwise")
        inputs = self.to_feature_map(tokens, len(bias)), self.floats(weight), self.floats(bias)
        pads = [2 * dilation] * 4
        convolved = op("Conv", *inputs, dilations=[dilation] * 2, pads=pads, group=len(bias))
        mixed = self.add_norm(op("Add", tokens, self.to_tokens(convolved)), f"{block}.norm")
        hidden = op("Gelu", self.add_linear(mixed, f"{block}.expand"))
        return op("Add", tokens, self.add_linear(hidden, f"{block}.project"))

    def add_kernels(self, tokens: str) -> str:
        """Predict each patch's mask kernel, with its quadratic distance penalty expanded."""
        graph, op, predicted = self.graph, self.op, self.add_linear(tokens, "kernel")
        weights, bias, offset, width = graph.add_split(predicted, 2, MASK_CHANNELS, 1, 2, 2)
        offset = op("Mul", offset, self.floats(OFFSET_UNIT_PATCHES))
        centre = op("Add", self.to_tokens(self.add_coordinates(1)), offset)
        inverse_width = op("Div", op("Softplus", width), self.floats(WIDTH_UNIT_PATCHES))
        quadratic = op("Mul", inverse_width, inverse_width)
        half_linear = op("Mul", quadratic, centre)
        bias = op("Sub", bias, graph.add_row_sum(op("Mul", half_linear, centre)))
        linear = op("Add", half_linear, half_linear)
        return op("Concat", weights, bias, linear, op("Neg", quadratic), axis=2)

    def add_mask_features(self, tokens: str) -> str:
        op, channel_count = self.op, len(self.tensors["cells.bias"])
        cells = self.to_feature_map(self.add_linear(tokens, "cells"), channel_count)
        cells = op("DepthToSpace", cells, blocksize=MASK_SCALE, mode="CRD")
        features, offset = self.graph.add_split(cells, 1, MASK_CHANNELS, 2)
        offset = op("Mul", offset, self.floats(OFFSET_UNIT_PATCHES))
        coordinates = op("Add", self.add_coordinates(MASK_SCALE), offset)
        with_ones = op("Pad", features, self.ints(0, 0, 0, 0, 0, 1, 0, 0), self.floats(1))
        return op("Concat", with_ones, coordinates, op("Mul", coordinates, coordinates), axis=1)

    def add_coordinates(self, scale: int) -> str:
        """Return each cell's centre (x, y) in patches, as (1, 2, scale * rows, scale * columns)."""
        graph, op = self.graph, self.op
        cells_hw = op("Mul", self.grid_hw, self.ints(scale))
        zero, one = (graph.add_constant(np.array(value, np.int64)) for value in (0, 1))
        axes = []
        for axis, shape, unit in ((one, (1, 1, 1, -1), (1, 0)), (zero, (1, 1, -1, 1), (0, 1))):
            indices = graph.add_cast(op("Range", zero, op("Gather", cells_hw, axis), one))
            centres = op("Reshape", op("Add", indices, self.floats(0.5)), self.ints(*shape))
            axes.append(op("Mul", centres, self.floats(np.reshape(unit, (1, 2, 1, 1)) / scale)))
        return op("Add", *axes)

    def to_feature_map(self, tokens: str, channel_count: int) -> str:
        shape = self.op("Concat", self.ints(0, channel_count), self.grid_hw, axis=0)
        return self.op("Reshape", self.graph.add_transpose(tokens), shape)

    def to_tokens(self, feature_map: str) -> str:
        return self.graph.add_transpose(self.op("Reshape", feature_map, self.ints(0, 0, -1)))

    def add_linear(self, tokens: str, layer: str) -> str:
        weight, bias = self.get_parameters(layer)
        return self.op("Add", self.op("MatMul", tokens, self.floats(weight.T)), self.floats(bias))

    def add_norm(self, tokens: str, layer: str) -> str:
        gain, bias = map(self.floats, self.get_parameters(layer))
        return self.op("LayerNormalization", tokens, gain, bias, epsilon=NORM_EPSILON)

    def get_parameters(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors[f"{layer}.weight"], self.tensors[f"{layer}.bias"]


class _DecoderBuilder:
    def __init__(self, graph: GraphBuilder, grid_hw: str, seed_count: int) -> None:
        self.graph, self.grid_hw, self.seed_count = graph, grid_hw, seed_count
        self.op, self.floats, self.ints = graph.add_op, graph.add_floats, graph.add_ints

    def add_decoder(self, head: _HeadOutputs) -> tuple[str, str]:
        """Return the candidates' scores, in descending order, and their mask logits."""
        graph, op, ints, seed_count = self.graph, self.op, self.ints, self.seed_count
        kernels, scores, ious = self.score_seeds(head)
        scores, order = self.add_top_k(scores, seed_count)
        kernels = self.gather_rows(kernels, order, KERNEL_CHANNELS)
        ious = graph.add_transpose(self.gather_rows(ious, order, seed_count))
        ious = self.gather_rows(ious, order, seed_count)

        upper_triangle = self.floats(np.triu(np.ones((seed_count, seed_count)), 1))
        suppresses = op("Mul", graph.add_threshold(ious, NMS_IOU), upper_triangle)
        keep = self.floats(np.ones((1, 1, seed_count)))
        for _ in range(NMS_ITERATIONS):
            keep = graph.add_cast(op("Less", op("MatMul", keep, suppresses), self.floats(0.5)))
        nms_scores = op("Mul", scores, op("Squeeze", keep, ints(1)))
        top_scores, top_indices = self.add_top_k(nms_scores, CANDIDATE_COUNT)

        mergeable = graph.add_threshold(self.gather_rows(ious, top_indices, seed_count), MERGE_IOU)
        weights = op("Mul", mergeable, op("Unsqueeze", scores, ints(1)))
        merged = self.add_ratio(op("MatMul", weights, kernels), graph.add_row_sum(weights), 1e-6)
        masks = op("MatMul", merged, op("Reshape", head.mask_features, ints(0, 0, -1)))
        mask_hw = op("Mul", self.grid_hw, ints(MASK_SCALE))
        return top_scores, op("Reshape", masks, op("Concat", ints(0, 0), mask_hw, axis=0))

    def score_seeds(self, head: _HeadOutputs) -> tuple[str, str, str]:
        """Return the seeds' kernels, their scores, and the pairwise IoU of their masks."""
        graph, op, ints, row_sum = self.graph, self.op, self.ints, self.graph.add_row_sum
        objectness, predicted_iou, _ = graph.add_split(head.patch_scores, 2, 1, 1, 1)
        seeds = self.select_seeds(op("Mul", objectness, predicted_iou))
        pads = ints(0, 0, 0, 0, self.seed_count, 0)  # a small grid has fewer patches than seeds
        kernels = self.gather_rows(op("Pad", head.kernels, pads), seeds, KERNEL_CHANNELS)
        predicted_iou = self.gather_rows(op("Pad", predicted_iou, pads), seeds, 1)

        pool = [MASK_SCALE] * 2
        pooled = op("AveragePool", head.mask_features, kernel_shape=pool, strides=pool)
        masks = graph.add_threshold(op("MatMul", kernels, op("Reshape", pooled, ints(0, 0, -1))))
        areas, masks_by_patch = row_sum(masks), graph.add_transpose(masks)
        intersections = op("MatMul", masks, masks_by_patch)
        unions = op("Sub", op("Add", areas, graph.add_transpose(areas)), intersections)
        ious = self.add_ratio(intersections, unions)

        masks_by_seed = self.gather_rows(op("Pad", masks_by_patch, pads), seeds, self.seed_count)
        contains_seed = graph.add_transpose(masks_by_seed)
        agreement = self.add_ratio(row_sum(op("Mul", ious, contains_seed)), row_sum(contains_seed))
        objectness = self.add_ratio(op("MatMul", masks, objectness), areas)
        scores = op("Mul", op("Mul", predicted_iou, objectness), agreement)
        scores = op("Mul", scores, self.add_border_factor(masks, areas))
        return kernels, op("Squeeze", scores, ints(2)), ious

    def add_border_factor(self, masks: str, areas: str) -> str:
        """Return a factor near 0 for a mask that lies mostly on the border or covers most of it."""
        graph, op, ints, one = self.graph, self.op, self.ints, self.floats(1)
        zeros = op("Expand", self.floats(0), op("Concat", ints(1, 1), self.grid_hw, axis=0))
        padded = op("Pad", zeros, ints(0, 0, 1, 1, 0, 0, 1, 1), one)
        border = op("Reshape", op("MaxPool", padded, kernel_shape=[3, 3]), ints(1, 1, -1))
        overlap = op("MatMul", masks, graph.add_transpose(border))
        thin_penalty = op("Pow", self.add_ratio(overlap, areas), self.floats(2))
        coverage_penalty = op("Pow", op("Div", overlap, graph.add_row_sum(border)), self.floats(4))
        return op("Mul", op("Sub", one, thin_penalty), op("Sub", one, coverage_penalty))

    def select_seeds(self, quality: str) -> str:
        """Return the indices of the top patches by `quality`, the maxima of 2 x 2 blocks first."""
        op, ints = self.op, self.ints
        quality = op("Reshape", quality, op("Concat", ints(0, 1), self.grid_hw, axis=0))
        padded = op("Pad", quality, ints(0, 0, 0, 0, 0, 0, 1, 1))
        maxima = op("MaxPool", padded, kernel_shape=[2, 2], strides=[2, 2])
        # OpenVINO's Tile gives wrong values for one channel under AVX-512.
        maxima = op("DepthToSpace", op("Concat", *[maxima] * 4, axis=1), blocksize=2)
        maxima = op("Slice", maxima, ints(0, 0), self.grid_hw, ints(2, 3))
        priority = op("Add", quality, self.graph.add_cast(op("GreaterOrEqual", quality, maxima)))
        priority = op("Reshape", priority, ints(0, -1))
        priority = op("Pad", priority, ints(0, 0, 0, self.seed_count), self.floats(-1))
        return self.add_top_k(priority, self.seed_count)[1]

    def add_top_k(self, values: str, k: int) -> list[str]:
        return self.graph.add_node(2, "TopK", values, self.ints(k), axis=1)

    def gather_rows(self, values: str, indices: str, width: int) -> str:
        """Gather from (batch, rows, `width`) `values` at the (batch, n) row `indices`."""
        indices = self.op("Unsqueeze", indices, self.ints(2))
        indices = self.op("Expand", indices, self.ints(1, 1, width))
        return self.op("GatherElements", values, indices, axis=1)

    def add_ratio(self, values: str, divisors: str, min_divisor: float = 1) -> str:
        return self.op("Div", values, self.op("Max", divisors, self.floats(min_divisor)))
