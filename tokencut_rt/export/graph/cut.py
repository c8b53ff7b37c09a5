"""The normalised cut, from the keys to the main object, as ONNX operators.

Per-patch values are (batch, 1, patches), and per-image values are (batch, 1, 1). Masks are float32
0 and 1, which every engine can sum and multiply.
"""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.export.graph.boxes import add_boxes
from tokencut_rt.export.graph.component import add_component
from tokencut_rt.export.graph.lanczos import MAX_RESIDUAL, add_lanczos
from tokencut_rt.kernels import AFFINITY_EPSILON, MIN_EIGENVALUE
from tokencut_rt.models.onnx.graph_builder import GraphBuilder


@dataclass(frozen=True)
class CutConstants:
    """The runtime's constants for the cut, at one frame size."""

    tau: float
    min_confidence: float
    start_vector: np.ndarray  # the eigensolver's initial guess, (patches,)
    row_coverage: np.ndarray  # bool (rows, H): the pixel rows that each row of patches covers
    column_coverage: np.ndarray  # bool (columns, W)
    prior_units: np.ndarray | None  # (1 or 3, channels + 1): the prior, then the presence unit
    min_overlap_factor: float
    presence_range: tuple[float, float]  # the probabilities at which the presence factor is 0 and 1

    @property
    def grid_hw(self) -> tuple[int, int]:
        return len(self.row_coverage), len(self.column_coverage)

    @property
    def frame_hw(self) -> tuple[int, int]:
        return self.row_coverage.shape[1], self.column_coverage.shape[1]


def add_cut(graph: GraphBuilder, cut: CutConstants, keys: str, batch: int) -> None:
    """Add the outputs `boxes`, `scores`, `masks` and `residual` for (batch, patches, channels) `keys`."""
    op, floats, ints = graph.add_op, graph.add_floats, graph.add_ints
    unit_keys = op("Div", keys, op("ReduceL2", keys, ints(2)))
    cosines = op("MatMul", unit_keys, graph.add_transpose(unit_keys))
    edges = op("Greater", cosines, floats(cut.tau))
    affinity = op("Where", edges, floats(1), floats(AFFINITY_EPSILON))
    eigenpair = add_lanczos(graph, affinity, cut.start_vector)

    vector = _set_sign_by_magnitude(graph, eigenpair.vector)
    score = op("Min", eigenpair.value, floats(1))
    if cut.prior_units is None:
        mask = _extract_seed_component(graph, vector, cut.grid_hw)
    else:
        prior_logits, *presence_logits = _add_unit_logits(graph, keys, cut.prior_units)
        prior = graph.add_threshold(prior_logits)
        vector = _set_sign_by_prior(graph, vector, prior, len(cut.start_vector))
        mask = _extract_seed_component(graph, vector, cut.grid_hw)
        score = op("Mul", op("Mul", score, score), _add_overlap_factor(graph, cut, mask, prior))
        if presence_logits:
            score = op("Mul", score, _add_presence_factor(graph, cut, mask, *presence_logits))

    # Each comparison is false for NaN, so non-finite keys give no object.
    converged = op("LessOrEqual", eigenpair.residual, floats(MAX_RESIDUAL))
    has_cut = op("Greater", eigenpair.value, floats(MIN_EIGENVALUE))
    confident = op("GreaterOrEqual", score, floats(cut.min_confidence))
    score = op("Where", op("And", op("And", converged, has_cut), confident), score, floats(0))
    mask = op("Reshape", op("Mul", mask, op("Sign", score)), ints(batch, 1, *cut.grid_hw))

    graph.add_output(_add_box(graph, cut, mask), "boxes", [batch, 1, 4])
    graph.add_output(op("Reshape", score, ints(batch, 1)), "scores", [batch, 1])
    graph.add_output(_upsample_mask(graph, cut, mask), "masks", [batch, 1, *cut.frame_hw])
    graph.add_output(op("Reshape", eigenpair.residual, ints(batch, 1)), "residual", [batch, 1])


def _add_unit_logits(graph: GraphBuilder, keys: str, units: np.ndarray) -> list[str]:
    """Return the per-patch logits of each row of `units`, whose last column is the bias."""
    products = graph.add_op("MatMul", keys, graph.add_floats(units[:, :-1].T))
    logits = graph.add_transpose(graph.add_op("Add", products, graph.add_floats(units[:, -1])))
    return [graph.add_slice(logits, 1, index, index + 1) for index in range(len(units))]


def _set_sign_by_magnitude(graph: GraphBuilder, vector: str) -> str:
    """Negate `vector` if its entry of largest magnitude is negative."""
    op, axes = graph.add_op, graph.add_ints(2)
    negated = op("Neg", vector)
    flip = op("Less", op("ReduceMax", vector, axes), op("ReduceMax", negated, axes))
    return op("Where", flip, negated, vector)


def _set_sign_by_prior(graph: GraphBuilder, vector: str, prior: str, patch_count: int) -> str:
    """Negate `vector` if its above-mean patches overlap the `prior` mask less than by chance."""
    op, row_sum, foreground = graph.add_op, graph.add_row_sum, _threshold_at_mean(graph, vector)
    # Scaling by a power of two is exact, and keeps the products finite if an engine uses float16.
    prior = op("Mul", prior, graph.add_floats(2.0 ** -patch_count.bit_length()))
    chance_overlap = op("Mul", row_sum(prior), row_sum(foreground))
    overlap = op("Mul", row_sum(op("Mul", foreground, prior)), graph.add_floats(patch_count))
    return op("Where", op("Less", overlap, chance_overlap), op("Neg", vector), vector)


def _threshold_at_mean(graph: GraphBuilder, vector: str) -> str:
    mean = graph.add_op("ReduceMean", vector, graph.add_ints(2))
    return graph.add_cast(graph.add_op("Greater", vector, mean))


def _extract_seed_component(graph: GraphBuilder, vector: str, grid_hw: tuple[int, int]) -> str:
    """Return the connected component of the above-mean patches that contains the maximum."""
    indices = graph.add_constant(np.arange(np.prod(grid_hw), dtype=np.int64))
    seed = graph.add_cast(graph.add_op("Equal", graph.add_op("ArgMax", vector, axis=2), indices))
    return add_component(graph, _threshold_at_mean(graph, vector), seed, grid_hw)


def _add_overlap_factor(graph: GraphBuilder, cut: CutConstants, mask: str, prior: str) -> str:
    """Map the IoU of `mask` and `prior` to [`min_overlap_factor`, 1], or to 0 if `prior` is empty."""
    op, floats = graph.add_op, graph.add_floats
    intersection, union = (graph.add_row_sum(op(kind, mask, prior)) for kind in ("Min", "Max"))
    scaled_iou = op("Mul", op("Div", intersection, union), floats(1 - cut.min_overlap_factor))
    factor = op("Add", scaled_iou, floats(cut.min_overlap_factor))
    return op("Mul", factor, op("ReduceMax", prior, graph.add_ints(2)))


def _add_presence_factor(
    graph: GraphBuilder, cut: CutConstants, mask: str, object_logits: str, scene_logits: str
) -> str:
    """Return a factor from 0, for an empty scene, to 1, for a scene with an object."""
    op, floats, row_sum = graph.add_op, graph.add_floats, graph.add_row_sum
    low, high = cut.presence_range
    object_mean = op("Div", row_sum(op("Mul", object_logits, mask)), row_sum(mask))
    logit = op("Add", object_mean, op("ReduceMean", scene_logits, graph.add_ints(2)))
    factor = op("Div", op("Sub", op("Sigmoid", logit), floats(low)), floats(high - low))
    return op("Clip", factor, floats(0), floats(1))


def _add_box(graph: GraphBuilder, cut: CutConstants, mask: str) -> str:
    """Return the (batch, 1, 4) box, in pixels, of a (batch, 1, rows, columns) `mask`."""
    op = graph.add_op
    rows, columns = (op("ReduceMax", mask, graph.add_ints(axis), keepdims=0) for axis in (3, 2))
    rows = op("MatMul", rows, graph.add_floats(cut.row_coverage))
    columns = op("MatMul", columns, graph.add_floats(cut.column_coverage))
    return add_boxes(graph, rows, columns, cut.frame_hw)


def _upsample_mask(graph: GraphBuilder, cut: CutConstants, mask: str) -> str:
    op, floats = graph.add_op, graph.add_floats
    full_width = op("MatMul", mask, floats(cut.column_coverage))
    return op("Min", op("MatMul", floats(cut.row_coverage.T), full_width), floats(1))
