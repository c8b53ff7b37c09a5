"""Kernels on mask logits that are cropped to windows, each for all objects of an image at once.

`values` holds the float32 windows in row-major order. Row i of the int32 `layout` is the offset of
window i in `values`, followed by its left, top, right and bottom in cells. A cell belongs to a mask if
its logit is positive.
"""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel


@compile_kernel
def crop_logits(
    logits: np.ndarray, indices: np.ndarray, threshold: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` and `layout` for the (n, h, w) `logits` at `indices`.

    A window is the bounding box of the cells above `threshold`, plus one cell on each side.
    """
    _, height, width = logits.shape
    layout, size = np.zeros((len(indices), 5), np.int32), 0
    for index in range(len(indices)):
        source = logits[indices[index]]
        left, top, right, bottom = width, height, 0, 0
        for y in range(height):
            count = np.int32(0)
            for x in range(width):
                count = np.int32(count + np.int32(source[y, x] > threshold))
            if count:
                top, bottom = min(top, y), y + 1
                first, last = 0, width
                while first < left and not source[y, first] > threshold:
                    first += 1
                while last > right and not source[y, last - 1] > threshold:
                    last -= 1
                left, right = first, last
        layout[index, 0] = size
        if bottom:
            left, top = max(left - 1, 0), max(top - 1, 0)
            right, bottom = min(right + 1, width), min(bottom + 1, height)
            _set_box(layout[index, 1:], left, top, right, bottom)
            size += (right - left) * (bottom - top)
    values = np.empty(size, np.float32)
    for index in range(len(indices)):
        crop, left, top = _get_crop(values, layout, index)
        source = logits[indices[index]]
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                crop[y, x] = source[np.uint32(top + y), np.uint32(left + x)]
    return values, layout


@compile_kernel
def gather_crops(
    values: np.ndarray, layout: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return compact copies of `values` and `layout` with the windows at `indices`."""
    new_layout, size = np.empty((len(indices), 5), np.int32), 0
    for index in range(len(indices)):
        _, left, top, right, bottom = layout[indices[index]]
        new_layout[index, 0] = size
        _set_box(new_layout[index, 1:], left, top, right, bottom)
        size += (right - left) * (bottom - top)
    new_values = np.empty(size, np.float32)
    for index in range(len(indices)):
        source, target = values[layout[indices[index], 0] :], new_values[new_layout[index, 0] :]
        for cell in range(_get_crop(values, layout, indices[index])[0].size):
            target[cell] = source[cell]
    return new_values, new_layout


@compile_kernel
def measure_masks(values: np.ndarray, layout: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each mask's bounding box, which is zeros if it is empty, and its number of cells."""
    boxes, areas = np.zeros((len(layout), 4), np.int64), np.zeros(len(layout), np.int64)
    for index in range(len(layout)):
        crop, left, top = _get_crop(values, layout, index)
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                if crop[y, x] > 0:
                    _extend_box(boxes[index], left + x, top + y)
                    areas[index] += 1
    return boxes, areas


@compile_kernel
def sum_weights(values: np.ndarray, layout: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum of the (h, w) `weights` over each mask."""
    sums = np.zeros(len(layout), np.float64)
    for index in range(len(layout)):
        crop, left, top = _get_crop(values, layout, index)
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                if crop[y, x] > 0:
                    sums[index] += weights[top + y, left + x]
    return sums


@compile_kernel
def count_intersections(
    values: np.ndarray, layout: np.ndarray, other_values: np.ndarray, other_layout: np.ndarray
) -> np.ndarray:
    """Return the number of cells that each mask shares with each of the other masks."""
    counts = np.zeros((len(layout), len(other_layout)), np.int64)
    for index in range(len(layout)):
        crop, left, top = _get_crop(values, layout, index)
        for other in range(len(other_layout)):
            offset, other_left, other_top, right, bottom = other_layout[other]
            for y in range(max(top, other_top), min(top + crop.shape[0], bottom)):
                row = offset + (y - other_top) * (right - other_left) - other_left
                for x in range(max(left, other_left), min(left + crop.shape[1], right)):
                    if crop[y - top, x - left] > 0 and other_values[row + x] > 0:
                        counts[index, other] += 1
    return counts


@compile_kernel
def remove_small_regions(
    values: np.ndarray, layout: np.ndarray, height: int, width: int, min_fraction: float
) -> np.ndarray:
    """Return `values` with negative logits in each band of rows or columns that is too small.

    A band is a run of non-empty lines. It needs `min_fraction` of the area of the largest one.
    """
    result = values.copy()
    row_counts, column_counts = np.empty(height, np.int32), np.empty(width, np.int32)
    for index in range(len(layout)):
        crop = _get_crop(result, layout, index)[0]
        rows, columns = row_counts[: crop.shape[0]], column_counts[: crop.shape[1]]
        for x in range(len(columns)):
            columns[x] = 0
        for y in range(len(rows)):
            count = 0
            for x in range(len(columns)):
                count += crop[y, x] > 0
                columns[x] += crop[y, x] > 0
            rows[y] = count
        if _clear_small_bands(rows, min_fraction) | _clear_small_bands(columns, min_fraction):
            for y in range(len(rows)):
                for x in range(len(columns)):
                    if not (rows[y] and columns[x]):
                        crop[y, x] = -abs(crop[y, x])
    return result


@compile_kernel
def _clear_small_bands(counts: np.ndarray, min_fraction: float) -> bool:
    """Set the `counts` of each small band to 0, and return whether there was one."""
    area = max_area = 0
    for line in range(len(counts)):
        area = area + counts[line] if counts[line] else 0
        max_area = max(max_area, area)
    has_cleared, area, start = False, 0, 0
    for line in range(len(counts) + 1):
        if line < len(counts) and counts[line]:
            area += counts[line]
            continue
        if 0 < area < min_fraction * max_area:
            has_cleared = True
            for cleared in range(start, line):
                counts[cleared] = 0
        area, start = 0, line + 1
    return has_cleared


@compile_kernel
def select_uncovered(
    values: np.ndarray,
    layout: np.ndarray,
    height: int,
    width: int,
    min_fraction: float,
    max_count: int,
) -> np.ndarray:
    """Greedily select masks with over `min_fraction` of their cells outside those selected before."""
    covered = np.zeros((height, width), np.bool_)
    selected, count = np.empty(len(layout), np.int64), 0
    for index in range(len(layout)):
        if count == max_count:
            break
        crop, left, top = _get_crop(values, layout, index)
        area = uncovered_area = 0
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                if crop[y, x] > 0:
                    area += 1
                    uncovered_area += not covered[top + y, left + x]
        if uncovered_area > min_fraction * area:
            selected[count], count = index, count + 1
            for y in range(crop.shape[0]):
                for x in range(crop.shape[1]):
                    covered[np.uint32(top + y), np.uint32(left + x)] |= crop[y, x] > 0
    return selected[:count]


@compile_kernel
def resolve_overlaps(values: np.ndarray, layout: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return `values` with each cell assigned to the mask that has the highest logit there."""
    result, zero = values.copy(), np.float32(0)
    highest, second = np.zeros(height * width, np.float32), np.zeros(height * width, np.float32)
    for index in range(len(layout)):
        crop, left, top = _get_crop(values, layout, index)
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                cell, logit = np.uint32((top + y) * width + left + x), crop[y, x]
                if logit > 0:
                    second[cell] = max(second[cell], min(highest[cell], logit))
                    highest[cell] = max(highest[cell], logit)
    for index in range(len(layout)):
        crop, left, top = _get_crop(result, layout, index)
        for y in range(crop.shape[0]):
            for x in range(crop.shape[1]):
                cell, logit = np.uint32((top + y) * width + left + x), crop[y, x]
                margin = highest[cell] - second[cell]
                crop[y, x] = margin if logit == highest[cell] else min(logit, zero) - margin
    return result


@compile_kernel
def pool_to_patches(
    values: np.ndarray, layout: np.ndarray, rows: int, columns: int, scale: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return bool (n, rows, columns) masks on a grid `scale` times coarser, and their boxes.

    A patch is set if its logits sum to at least 0. An object smaller than a patch gets its highest
    patch, so that only an empty window gives an empty mask.
    """
    masks = np.zeros((len(layout), rows, columns), np.bool_)
    boxes = np.zeros((len(layout), 4), np.int64)
    for index in range(len(layout)):
        crop, left, top = _get_crop(values, layout, index)
        column_start, column_stop = -(-left // scale), (left + crop.shape[1]) // scale
        best_sum, best_row, best_column = np.float32(-np.inf), -1, -1
        for row in range(-(-top // scale), (top + crop.shape[0]) // scale):
            for column in range(column_start, column_stop):
                total = np.float32(0)
                for y in range(row * scale - top, (row + 1) * scale - top):
                    for x in range(column * scale - left, (column + 1) * scale - left):
                        total += crop[np.uint32(y), np.uint32(x)]
                if total >= 0:
                    masks[index, row, column] = True
                    _extend_box(boxes[index], column, row)
                elif total > best_sum:
                    best_sum, best_row, best_column = total, row, column
        if best_row >= 0 and not boxes[index, 2]:
            masks[index, best_row, best_column] = True
            _extend_box(boxes[index], best_column, best_row)
    return masks, boxes


@compile_kernel
def _get_crop(values: np.ndarray, layout: np.ndarray, index: int) -> tuple[np.ndarray, int, int]:
    """Return a 2D view of window `index`, and its left and top."""
    offset, left, top = layout[index, 0], layout[index, 1], layout[index, 2]
    height, width = layout[index, 4] - top, layout[index, 3] - left
    return values[offset : offset + height * width].reshape((height, width)), left, top


@compile_kernel
def _set_box(box: np.ndarray, left: int, top: int, right: int, bottom: int) -> None:
    box[0], box[1], box[2], box[3] = left, top, right, bottom


@compile_kernel
def _extend_box(box: np.ndarray, x: int, y: int) -> None:
    """Extend `box`, which starts as zeros, to contain the cell (`x`, `y`). Rows come in order."""
    if not box[2]:
        box[0], box[1] = x, y
    box[0], box[2], box[3] = min(box[0], x), max(box[2], x + 1), y + 1
