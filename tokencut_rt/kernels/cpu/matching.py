"""The comparison of objects with a gallery's classes. `runtime/recognition/classifier.py` has the rule.

Cosines are computed in int16, in the panels of `cosines.py`, which halves the memory that is read.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tokencut_rt.kernels.cpu import jit
from tokencut_rt.kernels.cpu.cosines import SCALE, multiply_four_rows
from tokencut_rt.kernels.cpu.simd import (
    LANES,
    add_pair_products,
    allocate_aligned,
    splat,
    store_vector,
    to_float,
)

_MIN_NORM = 1e-12

compile_kernel = partial(
    jit.compile_kernel, cache_key=jit.hash_sources("cosines.py"), fastmath=True
)


def pack_columns(vectors: np.ndarray) -> np.ndarray:
    """Normalise and quantise (n, channels) `vectors` for `compute_cosines`. `channels` must be even."""
    count, channel_count = vectors.shape
    panel_count = -(-count // LANES)
    padded = np.zeros((panel_count * LANES, channel_count), np.int16)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    padded[:count] = np.rint(vectors * (SCALE / norms.clip(_MIN_NORM)))
    panels = allocate_aligned((panel_count, channel_count // 2, 2 * LANES), np.int16)
    pairs = padded.view(np.int32).reshape(panel_count, LANES, channel_count // 2)
    panels.view(np.int32)[:] = pairs.transpose(0, 2, 1)
    return panels


class Projection(NamedTuple):
    """A linear map of tokens, as the unit columns of its matrix and their norms."""

    mean: np.ndarray
    panels: np.ndarray
    column_norms: np.ndarray


class PackedClasses(NamedTuple):
    """Column i of both panels is the prototype of class i, and its examples follow the prototypes."""

    appearance_panels: np.ndarray  # the reference objects follow the examples
    colour_panels: np.ndarray
    starts: np.ndarray  # each class's first example column, then the first reference, then the end
    colour_weights: np.ndarray
    thresholds: np.ndarray  # (classes, 2): the intercept, and the slope over an object's typicality
    reference_count: int
    max_threshold: float
    max_rival_fraction: float
    score_exponent: float
    max_ranking_colour_weight: float


@compile_kernel
def compute_cosines(rows: np.ndarray, panels: np.ndarray) -> np.ndarray:
    """Return the cosines of (n, channels) `rows` with `panels`, followed by columns of zeros."""
    row_count, column_count = len(rows), len(panels) * LANES
    cosines = np.empty((row_count + 3, column_count), np.float32)
    quantised = np.empty(rows.shape[1], np.int16)
    row_panel, pairs = np.zeros(panels.shape[1:], np.int16), quantised.view(np.int32)
    panel_pairs = row_panel.view(np.int32)
    for start in range(0, row_count, LANES):
        count = min(LANES, row_count - start)
        for lane in range(count):
            row, square_sum = rows[start + lane], np.float32(_MIN_NORM**2)
            for channel in range(len(row)):
                square_sum += row[channel] * row[channel]
            scale = np.float32(SCALE) / math.sqrt(square_sum)
            for channel in range(len(row)):
                quantised[channel] = np.int32(row[channel] * scale)
            for pair in range(len(pairs)):
                panel_pairs[pair, lane] = pairs[pair]
        for word in range(len(panels)):
            for lane in range(0, count, 4):
                offset = (start + lane) * column_count + word * LANES
                for products in multiply_four_rows(row_panel, lane, panels[word]):
                    store_vector(cosines, offset, to_float(products) * (1 / SCALE**2))
                    offset += column_count
    return cosines[:row_count]


@compile_kernel
def project_tokens(
    descriptors: np.ndarray, mean: np.ndarray, panels: np.ndarray, column_norms: np.ndarray
) -> np.ndarray:
    """Apply a `Projection` to the tokens of `descriptors`. Each row is right up to a factor."""
    centred = np.empty((len(descriptors), len(mean)), np.float32)
    for index in range(len(descriptors)):
        for channel in range(len(mean)):
            centred[index, channel] = descriptors[index, channel] - mean[channel]
    vectors = compute_cosines(centred, panels)
    for vector in vectors:
        for channel in range(len(column_norms)):
            vector[channel] *= column_norms[channel]
    return vectors


@compile_kernel
def match_objects(
    descriptors: np.ndarray, projection: tuple, packed_classes: tuple, excluded_class: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each object's most similar class other than `excluded_class`, that similarity, and a score.

    The tuples have the fields of `Projection` and `PackedClasses`. Numba types plain tuples faster.
    """
    appearance_panels, colour_panels, starts, colour_weights, thresholds = packed_classes[:5]
    reference_count, max_threshold, max_rival_fraction, score_exponent = packed_classes[5:9]
    max_ranking_weight = np.float32(packed_classes[9])
    count, token_count = len(descriptors), len(projection[0])
    cosines = compute_cosines(project_tokens(descriptors, *projection), appearance_panels)
    typicality = average_largest(cosines, starts[-2], starts[-1], reference_count)

    class_ids = np.empty(count, np.int64)
    similarities, scores = np.empty(count, np.float32), np.empty(count, np.float32)
    roots = np.empty(descriptors.shape[1] - token_count, np.int16)
    overlaps = np.empty(len(colour_panels) * LANES, np.float32)
    for index in range(count):
        for colour_bin in range(len(roots)):  # a histogram sums to 1, so its roots have norm 1
            fraction = min(descriptors[index, token_count + colour_bin], np.float32(1))
            roots[colour_bin] = np.int32(np.float32(SCALE) * math.sqrt(fraction))
        colour = roots, colour_panels, overlaps
        class_id, similarity, rival_fraction = _find_best_class(
            cosines[index], colour, starts, colour_weights, max_ranking_weight, excluded_class
        )
        threshold = thresholds[class_id, 0] + thresholds[class_id, 1] * typicality[index]
        threshold = max(
            min(threshold, max_threshold), similarity * rival_fraction / max_rival_fraction
        )
        odds = (similarity / threshold) ** score_exponent
        class_ids[index], similarities[index] = class_id, similarity
        scores[index] = odds / (1 + odds)
    return class_ids, similarities, scores


@compile_kernel
def average_largest(rows: np.ndarray, start: int, stop: int, count: int) -> np.ndarray:
    """Return each row's mean of the `count` largest values in columns `start` to `stop`, from 0 up."""
    means, largest = np.zeros(len(rows), np.float32), np.empty(count, np.float32)
    for index in range(len(rows)):
        largest[:] = 0
        for column in range(np.uint64(start), np.uint64(stop)):
            value = rows[index, column]
            if value > largest[0]:  # insert it in ascending order
                slot = 1
                while slot < count and largest[slot] < value:
                    largest[slot - 1] = largest[slot]
                    slot += 1
                largest[slot - 1] = value
        for value in largest:
            means[index] += value / count
    return means


@jit.compile_subroutine
def _find_best_class(
    cosines: np.ndarray,
    colour: tuple,
    starts: np.ndarray,
    colour_weights: np.ndarray,
    max_ranking_weight: np.float32,
    excluded_class: int,
) -> tuple[int, np.float32, np.float32]:
    """Return one object's nearest class, its similarity, and the runner-up's ranking over the first's.

    `cosines` is overwritten. Colour can only lower a class's ranking, so it is compared first for the
    two classes of the nearest appearance, which rules out most of the others.
    """
    roots, panels, scratch = colour
    class_count, leaders = len(colour_weights), (0, 0)
    best = second = np.float32(0)
    for class_id in range(class_count):
        appearance, start, stop = cosines[class_id], starts[class_id], starts[class_id + 1]
        if start < stop:
            appearance = max(appearance, _find_largest(cosines, start, stop) ** 2)
        cosines[class_id] = appearance
        if appearance > best:
            leaders, best, second = (class_id, leaders[0]), appearance, best
        elif appearance > second:
            leaders, second = (leaders[0], class_id), appearance

    best_id, best, second, similarity = 0, np.float32(0), np.float32(0), np.float32(0)
    for position in range(-2, class_count):
        class_id = leaders[position + 2] if position < 0 else position
        appearance = cosines[class_id]
        if appearance <= second or class_id == excluded_class:
            continue
        cosines[class_id], start, stop = 0, starts[class_id], starts[class_id + 1]
        if start == stop:
            start, stop = class_id, class_id + 1
        distance = np.float32(1) - _compute_colour_overlap(roots, panels, scratch, start, stop)
        weight = colour_weights[class_id]
        ranking = appearance * math.exp(-min(weight, max_ranking_weight) * distance)
        second = max(second, min(best, ranking))
        if ranking > best:
            best_id, best, similarity = class_id, ranking, appearance * math.exp(-weight * distance)
    return best_id, similarity, second / max(best, np.float32(_MIN_NORM))


@jit.compile_subroutine
def _compute_colour_overlap(
    roots: np.ndarray, panels: np.ndarray, scratch: np.ndarray, start: int, stop: int
) -> np.float32:
    """Return the largest cosine of the int16 `roots` with columns `start` to `stop` of `panels`."""
    for word in range(start // LANES, (stop + LANES - 1) // LANES):
        total = splat(np.int32(0))
        for offset in range(0, len(roots), 2):
            total = add_pair_products(
                total, panels, (word * len(roots) + offset) * LANES, roots, offset
            )
        store_vector(scratch, word * LANES, to_float(total) * (1 / SCALE**2))
    return _find_largest(scratch, start, stop)


@jit.compile_subroutine
def _find_largest(row: np.ndarray, start: int, stop: int) -> np.float32:
    """Return the largest value from `start` to `stop`, or 0 if that is larger."""
    largest = np.int32(0)
    for column in range(np.uint64(start), np.uint64(stop)):
        # Positive floats are ordered like their bits, and only an integer maximum is vectorised.
        largest = max(largest, np.float32(row[column]).view(np.int32))
    return np.int32(largest).view(np.float32)
