"""The selection of objects from the detector's candidates, as ONNX operators.

`runtime/detector/selection.py` is the NumPy equivalent, and gives the reasons for the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokencut_rt.export.graph.boxes import add_boxes
from tokencut_rt.export.graph.recognition import GalleryConstants
from tokencut_rt.models.detector import CANDIDATE_COUNT
from tokencut_rt.models.onnx.graph_builder import GraphBuilder

# Whether a mask is kept depends on the higher-scoring ones; each iteration resolves one more level.
_SELECTION_ITERATIONS = 4
_EMPTY_LOGIT = -1.0


@dataclass(frozen=True)
class AxisSampling:
    """Sample coordinates along one axis, in cells of the candidates' logits."""

    pixel_centres: np.ndarray  # of the frame's pixels
    cell_centres: np.ndarray  # of the output mask's cells, which span the frame without the padding

    @property
    def cell_count(self) -> int:
        return len(self.cell_centres)

    @property
    def knots(self) -> np.ndarray:
        """The coordinates inside the frame at which a linear interpolant can have its maximum."""
        return np.arange(self.cell_count).clip(self.pixel_centres[0], self.pixel_centres[-1])

    def compute_weights(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the (coordinates, cells) weights of linear interpolation."""
        return (1 - np.abs(coordinates[:, None] - np.arange(self.cell_count))).clip(0)


@dataclass(frozen=True)
class SelectionConstants:
    """The runtime's constants for object selection, at one frame size."""

    min_confidence: float
    max_objects: int
    disjoint_masks: bool
    min_uncovered_fraction: float
    min_region_fraction: float
    rows: AxisSampling
    columns: AxisSampling
    gallery: GalleryConstants | None


def add_object_selection(
    graph: GraphBuilder,
    constants: SelectionConstants,
    scores: str,
    logits: str,
    batch: int,
    matches: Sequence[str] = (),
) -> None:
    """Add the outputs `boxes`, `scores` and `masks` and, with `matches`, `class_ids` and `class_scores`.

    `scores` is (batch, candidates) in descending order, and `logits` is (batch, candidates, h, w).
    `matches` is the result of `add_matching` for the candidates.
    """
    op, count = graph.add_op, constants.max_objects
    rows, columns = constants.rows, constants.columns
    resolve_overlaps = constants.disjoint_masks and count > 1

    def resample_logits(ys: np.ndarray, xs: np.ndarray) -> str:
        y_weights = graph.add_floats(rows.compute_weights(ys))
        x_weights = graph.add_floats(columns.compute_weights(xs).T)
        if len(ys) > len(xs):  # upsample the longer axis last
            return op("MatMul", y_weights, op("MatMul", logits, x_weights))
        return op("MatMul", op("MatMul", y_weights, logits), x_weights)

    logits = _remove_small_regions(graph, constants, logits)
    confident = op("GreaterOrEqual", scores, graph.add_floats(constants.min_confidence))
    scores = op("Mul", scores, graph.add_cast(confident))
    scores = op("Mul", scores, _reduce_any_positive(graph, logits, 2, 3))
    if resolve_overlaps:
        scores = op("Mul", scores, _compute_keep_mask(graph, constants, scores, logits))
    tensors = [logits, *matches]
    scores, (logits, *matches) = _select_top_k(
        graph, scores, tensors, batch, CANDIDATE_COUNT, count
    )
    logits = _clear_unused_masks(graph, scores, logits)
    if resolve_overlaps:
        logits = _resolve_mask_overlaps(graph, logits)

    # Masks are not fully upsampled: a pixel row intersects a mask only if it does so at a knot.
    row_samples = resample_logits(rows.pixel_centres, columns.knots)
    column_samples = resample_logits(rows.knots, columns.pixel_centres)
    hits = (
        _reduce_any_positive(graph, row_samples, 3),
        _reduce_any_positive(graph, column_samples, 2),
    )
    is_nonempty = op("Mul", *(_reduce_any_positive(graph, axis_hits, 2) for axis_hits in hits))
    boxes = add_boxes(graph, *hits, (len(rows.pixel_centres), len(columns.pixel_centres)))
    masks = resample_logits(rows.cell_centres, columns.cell_centres)

    scores = op("Mul", scores, is_nonempty)
    tensors = [boxes, masks, *matches]
    scores, (boxes, masks, *matches) = _select_top_k(graph, scores, tensors, batch, count, count)
    is_used = op("Unsqueeze", op("Sign", scores), graph.add_ints(2))
    graph.add_output(op("Mul", boxes, is_used), "boxes", [batch, count, 4])
    graph.add_output(scores, "scores", [batch, count])
    masks = _clear_unused_masks(graph, scores, masks)
    graph.add_output(masks, "masks", [batch, count, rows.cell_count, columns.cell_count])
    for name, values, unused in zip(("class_ids", "class_scores"), matches, (-1, 0), strict=False):
        values = op(
            "Where", op("Greater", is_used, graph.add_floats(0)), values, graph.add_floats(unused)
        )
        graph.add_output(op("Reshape", values, graph.add_ints(batch, count)), name, [batch, count])


def _remove_small_regions(graph: GraphBuilder, constants: SelectionConstants, logits: str) -> str:
    """Make the logits negative in each band of rows or columns that holds little of its mask."""
    op, floats, ints = graph.add_op, graph.add_floats, graph.add_ints
    masks = graph.add_threshold(logits)

    def find_large_bands(summed_axis: int, length: int) -> str:
        """Return bool (batch, N, length, 1): whether a line's run of non-empty lines is large."""
        counts = op("Reshape", op("ReduceSum", masks, ints(summed_axis)), ints(0, 0, length, 1))
        is_empty = graph.add_cast(op("Less", counts, floats(0.5)))
        band_ids = op("MatMul", floats(np.tri(length)), is_empty)  # a cumulative sum
        same_band = op("Equal", band_ids, op("Transpose", band_ids, perm=[0, 1, 3, 2]))
        areas = op("MatMul", graph.add_cast(same_band), counts)
        min_area = op("Mul", op("ReduceMax", areas, ints(2)), floats(constants.min_region_fraction))
        return op("GreaterOrEqual", areas, min_area)

    rows = find_large_bands(3, constants.rows.cell_count)
    columns = op("Reshape", find_large_bands(2, constants.columns.cell_count), ints(0, 0, 1, -1))
    return op("Where", op("And", rows, columns), logits, op("Neg", op("Abs", logits)))


def _compute_keep_mask(
    graph: GraphBuilder, constants: SelectionConstants, scores: str, logits: str
) -> str:
    """Return 1 for each candidate that lies mostly outside the higher-scoring ones that are kept."""
    op, ints = graph.add_op, graph.add_ints
    masks = op("Reshape", graph.add_threshold(logits), ints(0, 0, -1))
    areas = op("ReduceSum", masks, ints(2), keepdims=0)
    min_areas = op("Mul", areas, graph.add_floats(constants.min_uncovered_fraction))
    lower_triangle = graph.add_floats(np.tri(CANDIDATE_COUNT, k=-1))
    eligible = keep = op("Sign", scores)
    for _ in range(_SELECTION_ITERATIONS):
        covered = op("MatMul", op("Mul", lower_triangle, op("Unsqueeze", keep, ints(1))), masks)
        uncovered = op("ReduceSum", op("Relu", op("Sub", masks, covered)), ints(2), keepdims=0)
        keep = op("Mul", eligible, graph.add_cast(op("Greater", uncovered, min_areas)))
    return keep


def _resolve_mask_overlaps(graph: GraphBuilder, logits: str) -> str:
    """Assign each cell to the mask with the highest logit there."""
    op, zero, axes = graph.add_op, graph.add_floats(0), graph.add_ints(1)
    highest = op("Relu", op("ReduceMax", logits, axes))
    is_highest = op("Equal", logits, highest)
    second = op("Relu", op("ReduceMax", op("Where", is_highest, zero, logits), axes))
    margin = op("Sub", highest, second)
    return op("Where", is_highest, margin, op("Sub", op("Min", logits, zero), margin))


def _select_top_k(
    graph: GraphBuilder, scores: str, tensors: list[str], batch: int, count: int, k: int
) -> tuple[str, list[str]]:
    """Return the top `k` of (batch, count) `scores`, and the matching items of each of `tensors`."""
    if count == 1:  # OpenCV 4.8 cannot gather from a single row
        return scores, tensors
    op = graph.add_op
    scores, indices = graph.add_node(2, "TopK", scores, graph.add_ints(k), axis=1)
    indices = op(
        "Add", indices, graph.add_constant(count * np.arange(batch, dtype=np.int64)[:, None])
    )
    selected = []
    for tensor in tensors:
        shape = op("Concat", graph.add_ints(-1), op("Shape", tensor, start=2), axis=0)
        selected.append(op("Gather", op("Reshape", tensor, shape), indices, axis=0))
    return scores, selected


def _clear_unused_masks(graph: GraphBuilder, scores: str, logits: str) -> str:
    """Replace the `logits` of each mask whose score is 0 by `_EMPTY_LOGIT`."""
    op, floats = graph.add_op, graph.add_floats
    is_used = op("Greater", op("Unsqueeze", scores, graph.add_ints(2, 3)), floats(0))
    return op("Where", is_used, logits, floats(_EMPTY_LOGIT))


def _reduce_any_positive(graph: GraphBuilder, values: str, *axes: int) -> str:
    return graph.add_threshold(graph.add_op("ReduceMax", values, graph.add_ints(*axes), keepdims=0))
