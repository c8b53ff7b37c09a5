"""Reductions and lookups on the int32 label images of the cloud's cells."""

from functools import cache
from types import ModuleType

import numpy as np


def count_overlaps(
    labels: np.ndarray, others: np.ndarray, shape: tuple[int, int] | None = None
) -> np.ndarray:
    """Return the cell count of each pair of values in two label images, as a matrix of `shape`.

    By default, the matrix has a row and a column for every value up to the maximum.
    """
    counts = np.zeros(shape or (labels.max() + 1, others.max() + 1), np.int32)
    _get_kernels().count_pairs(_to_flat_int32(labels), _to_flat_int32(others), counts)
    return counts


def count_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Return the cell count of each of `count` labels, with 0 for label 0."""
    return sum_by_label(labels, labels > 0, count)


def sum_by_label(labels: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the sum of bool or float32 `values` over each of `count` labels, with 0 for label 0."""
    sums = np.zeros(count)
    _get_kernels().sum_blocks(_to_flat_int32(labels), values.ravel(), sums)
    return sums


def map_labels(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `table[labels]`, as bool for a bool `table` and otherwise as int32."""
    table = np.ascontiguousarray(table, bool if table.dtype == bool else np.int32)
    out = np.empty(labels.shape, table.dtype)
    _get_kernels().look_up_labels(_to_flat_int32(labels), table, out.ravel())
    return out


def average_by_label(labels: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the mean of `values` over each label, whose cell counts are `sizes`."""
    return sum_by_label(labels, values, len(sizes)) / np.maximum(sizes, 1)


def compute_label_boxes(labels: np.ndarray, count: int) -> np.ndarray:
    """Return each label's (left, top, right, bottom) as (count, 4). Label 0 and unused ones have zeros."""
    return _get_kernels().bound_labels(labels, count)


def find_boundary_pairs(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of each pair of 4-adjacent cells whose `labels` differ."""
    flat, width = labels.ravel(), labels.shape[1]
    differs = flat[:-1] != flat[1:]
    differs[width - 1 :: width] = False
    left, upper = np.flatnonzero(differs), np.flatnonzero(flat[:-width] != flat[width:])
    return np.concatenate([left, upper]), np.concatenate([left + 1, upper + width])


@cache
def _get_kernels() -> ModuleType:
    """Import the kernels on first use, because importing Numba is slow."""
    from tokencut_rt.kernels.cpu import label_images

    return label_images


def _to_flat_int32(labels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(labels, np.int32).ravel()
