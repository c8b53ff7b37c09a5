"""Reductions and lookups on label images. A label outside its table is ignored.

Most blocks of a label image have a single value. The loops test for that with vector instructions.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_BLOCK_SIZE = 16


@compile_kernel
def count_pairs(labels: np.ndarray, others: np.ndarray, counts: np.ndarray) -> None:
    """Add each cell of flat `labels` and `others` to `counts[label, other]`."""
    for start in range(0, len(labels), _BLOCK_SIZE):
        is_uniform = _is_uniform(labels, start) and _is_uniform(others, start)
        for index in range(
            start, start + 1 if is_uniform else min(start + _BLOCK_SIZE, len(labels))
        ):
            label, other = np.uint32(labels[np.uint64(index)]), np.uint32(others[np.uint64(index)])
            if label < counts.shape[0] and other < counts.shape[1]:
                counts[label, other] += _BLOCK_SIZE if is_uniform else 1


@compile_kernel
def sum_blocks(labels: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    """Add flat `values` to the entries of `sums` for their `labels`, except label 0."""
    for start in range(0, len(labels), _BLOCK_SIZE):
        if not _is_uniform(labels, start):
            for index in range(np.uint64(start), np.uint64(min(start + _BLOCK_SIZE, len(labels)))):
                if 0 < labels[index] < len(sums):
                    sums[np.uint32(labels[index])] += values[index]
        elif 0 < labels[start] < len(sums):
            total = np.float32(0)
            for offset in range(_BLOCK_SIZE):
                total += np.float32(values[np.uint64(start + offset)])
            sums[labels[start]] += total


@compile_subroutine
def _is_uniform(labels: np.ndarray, start: int) -> bool:
    """Return whether a whole block from `start` exists and has one value."""
    if start + _BLOCK_SIZE > len(labels):
        return False
    first, difference = labels[np.uint64(start)], np.int32(0)
    for offset in range(_BLOCK_SIZE):
        difference = np.int32(difference | (labels[np.uint64(start + offset)] ^ first))
    return difference == 0


@compile_kernel
def look_up_labels(labels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Write `table[labels]` to flat `out`."""
    for index in range(len(labels)):
        label = np.uint32(labels[index])
        out[index] = table[label] if label < len(table) else False


@compile_kernel
def bound_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """Return each label's (left, top, right, bottom) as (count, 4). Label 0 and unused ones have zeros."""
    boxes = np.zeros((count, 4), np.int64)
    for y in range(labels.shape[0]):
        line, first, last = labels[y], labels.shape[1], 0
        for x in range(len(line)):  # this vectorises, and most of a row is background
            first = min(first, x if line[x] else len(line))
            last = max(last, x + 1 if line[x] else 0)
        while first < last:
            label, end = line[first], first + 1
            while end < last and line[np.uint64(end)] == label:
                end += 1
            if 0 < label < count:
                if boxes[label, 2] == 0:
                    boxes[label, 0], boxes[label, 1] = first, y
                boxes[label, 0], boxes[label, 2] = (
                    min(boxes[label, 0], first),
                    max(boxes[label, 2], end),
                )
                boxes[label, 3] = y + 1
            first = end
    return boxes
