"""The matching of objects with a gallery's classes, as ONNX operators.

`runtime/recognition/classifier.py` explains the rule.
"""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.models.onnx.graph_builder import GraphBuilder

_MIN_NORM = 1e-12


@dataclass(frozen=True)
class GalleryConstants:
    """The runtime's constants for one gallery. Each list has an item for each class."""

    token_mean: np.ndarray  # (channels,)
    projection: np.ndarray  # (channels, dimensions)
    prototypes: np.ndarray  # unit (classes, dimensions)
    examples: list[np.ndarray]  # unit (count, dimensions)
    colours: list[np.ndarray]  # (count, bins): the root of each example's histogram
    colour_weights: np.ndarray  # (classes,)
    ranking_colour_weights: np.ndarray  # (classes,)
    thresholds: np.ndarray  # (classes, 2): the intercept, and the slope over the typicality
    references: np.ndarray  # unit (count, dimensions), which may be empty
    reference_count: int
    max_threshold: float
    max_rival_fraction: float
    score_exponent: float
    min_match_score: float


def add_matching(graph: GraphBuilder, gallery: GalleryConstants, descriptors: str) -> list[str]:
    """Return the class ids, which are -1 for no match, and the scores. Both are (batch, n, 1)."""
    op, floats, axes = graph.add_op, graph.add_floats, graph.add_ints(2)
    token_count = len(gallery.token_mean)
    tokens = op("Sub", graph.add_slice(descriptors, 2, 0, token_count), floats(gallery.token_mean))
    vectors = op("MatMul", tokens, floats(gallery.projection))
    vectors = op("Div", vectors, op("Max", op("ReduceL2", vectors, axes), floats(_MIN_NORM)))
    roots = op("Sqrt", graph.add_slice(descriptors, 2, token_count))

    nearest = op("Relu", _add_class_maxima(graph, vectors, gallery.examples))
    cosines = op("MatMul", vectors, floats(gallery.prototypes.T))
    overlaps = op("Sub", _add_class_maxima(graph, roots, gallery.colours), floats(1))
    appearances = op("Max", cosines, op("Mul", nearest, nearest))
    similarities, rankings = (
        op("Mul", appearances, op("Exp", op("Mul", overlaps, floats(weights))))
        for weights in (gallery.colour_weights, gallery.ranking_colour_weights)
    )

    class_ids = graph.add_cast(op("ArgMax", rankings, axis=2))
    is_best = graph.add_cast(op("Equal", class_ids, floats(np.arange(len(gallery.examples)))))
    similarity = graph.add_row_sum(op("Mul", is_best, similarities))
    first = op("Max", op("ReduceMax", rankings, axes), floats(_MIN_NORM))
    second = op("ReduceMax", op("Sub", rankings, op("Mul", rankings, is_best)), axes)
    rival = op("Mul", similarity, op("Div", second, first))
    threshold, slope = (
        graph.add_row_sum(op("Mul", is_best, floats(column))) for column in gallery.thresholds.T
    )
    if len(gallery.references):
        threshold = op("Add", threshold, op("Mul", slope, _add_typicality(graph, gallery, vectors)))
    threshold = op("Min", threshold, floats(gallery.max_threshold))
    threshold = op("Max", threshold, op("Div", rival, floats(gallery.max_rival_fraction)))
    odds = op("Pow", op("Div", similarity, threshold), floats(gallery.score_exponent))
    scores = op("Div", odds, op("Add", odds, floats(1)))
    is_match = op("GreaterOrEqual", scores, floats(gallery.min_match_score))
    return [op("Where", is_match, class_ids, floats(-1)), scores]


def _add_class_maxima(graph: GraphBuilder, vectors: str, classes: list[np.ndarray]) -> str:
    """Return (batch, n, classes): the largest product of each vector with any row of each class.

    A class's rows are repeated up to a power of two, so that the classes of one size share a product.
    """
    op, ints = graph.add_op, graph.add_ints
    sizes = np.array([1 << (len(rows) - 1).bit_length() for rows in classes])
    maxima = []
    for size in np.unique(sizes).tolist():
        members = [classes[index] for index in np.flatnonzero(sizes == size)]
        columns = np.vstack([rows[np.arange(size) % len(rows)] for rows in members]).T
        products = op("MatMul", vectors, graph.add_floats(columns))
        products = op("Reshape", products, ints(0, 0, len(members), size))
        maxima.append(op("ReduceMax", products, ints(3), keepdims=0))
    if len(maxima) == 1:
        return maxima[0]
    class_order = graph.add_constant(np.argsort(np.argsort(sizes, kind="stable")).astype(np.int64))
    return op("Gather", op("Concat", *maxima, axis=2), class_order, axis=2)


def _add_typicality(graph: GraphBuilder, gallery: GalleryConstants, vectors: str) -> str:
    """Return the mean of each vector's `reference_count` largest cosines with the references."""
    op, maxima = graph.add_op, []
    cosines = op("Relu", op("MatMul", vectors, graph.add_floats(gallery.references.T)))
    for _ in range(gallery.reference_count):
        maxima.append(op("ReduceMax", cosines, graph.add_ints(2)))
        cosines = op("Mul", cosines, graph.add_cast(op("Less", cosines, maxima[-1])))
    return op("ReduceMean", op("Concat", *maxima, axis=2), graph.add_ints(2))
