"""Kernels on run-length encoded masks, each for all objects of an image at once.

A row of the int32 `runs` is (y, start, end): a horizontal run of pixels, with `end` exclusive. Object i
has `runs[offsets[i] : offsets[i + 1]]`, in raster order. The time is proportional to the masks' heights
rather than their areas, until pixels are painted.

A kernel that produces runs always fills `offsets`, but writes only as many as `runs` can hold.
"""

import numpy as np

from tokencut_rt.kernels import CellAxis
from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_Band = tuple[int, int, int, int, int]
"""The cells between the centres of two rows of a window that a mask can touch: where the upper and the
lower row's cells start in `values`, their number, and the column and the row of the first one."""


@compile_kernel
def trace_logits(
    values: np.ndarray,
    layout: np.ndarray,
    y_axis: CellAxis,
    x_axis: CellAxis,
    runs: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Encode the pixels at which the bilinear interpolation of cropped logits is positive.

    `values` and `layout` are those of `logit_crops.py`.
    """
    count = offsets[0] = np.int64(0)
    for index in range(len(layout)):
        for cell_row in range(layout[index, 2] - 1, layout[index, 4]):
            start, stop, band = _find_band(values, layout, index, cell_row, y_axis)
            for y in range(start, stop):
                count = _trace_row(values, band, y, y_axis, x_axis, runs, count)
        offsets[index + 1] = count


@compile_kernel
def bound_logits(
    values: np.ndarray, layout: np.ndarray, y_axis: CellAxis, x_axis: CellAxis
) -> np.ndarray:
    """Return the bounding boxes of the masks that `trace_logits` would encode.

    Between two rows of cells, the interpolant is linear in y. So only the outermost non-empty pixel
    rows of such a band are traced.
    """
    boxes = np.zeros((len(layout), 4), np.int64)
    for index in range(len(layout)):
        runs = np.empty((layout[index, 3] - layout[index, 1], 3), np.int32)
        for cell_row in range(layout[index, 2] - 1, layout[index, 4]):
            start, stop, band = _find_band(values, layout, index, cell_row, y_axis)
            for y, step in ((start, 1), (stop - 1, -1)):
                count = np.int64(0)
                while start <= y < stop and not count:
                    count = _trace_row(values, band, y, y_axis, x_axis, runs, count)
                    y += step
                if count:
                    _extend_box(boxes, index, y - step, runs[0, 1], runs[count - 1, 2])
    return boxes


@compile_subroutine
def _find_band(
    values: np.ndarray, layout: np.ndarray, index: int, cell_row: int, y_axis: CellAxis
) -> tuple[int, int, _Band]:
    """Return the range of pixel rows from the centre of `cell_row` to that of the next, and its band.

    The range is empty if neither row has a positive cell. A row outside the window repeats its edge.
    """
    left, top, bottom = layout[index, 1], layout[index, 2], layout[index, 4]
    width = layout[index, 3] - left
    upper = layout[index, 0] + (max(cell_row, top) - top) * width
    lower = layout[index, 0] + (min(cell_row + 1, bottom - 1) - top) * width
    first, last = 0, width
    while first < last and not _has_positive_cell(values, upper + first, lower + first):
        first += 1
    if first == last:
        return 0, 0, (0, 0, 0, 0, 0)
    while not _has_positive_cell(values, upper + last - 1, lower + last - 1):
        last -= 1
    first, last = max(first - 1, 0), min(last + 1, width)
    start = _find_next_pixel(max(cell_row + 0.5, top), y_axis)
    stop = _find_next_pixel(min(cell_row + 1.5, bottom), y_axis)
    return start, stop, (upper + first, lower + first, last - first, left + first, cell_row)


@compile_subroutine
def _has_positive_cell(values: np.ndarray, first: int, second: int) -> bool:
    return (values[np.uint64(first)] > 0) | (values[np.uint64(second)] > 0)


@compile_subroutine
def _trace_row(
    values: np.ndarray,
    band: _Band,
    y: int,
    y_axis: CellAxis,
    x_axis: CellAxis,
    runs: np.ndarray,
    count: int,
) -> int:
    """Append the runs of pixel row `y` to the `count` earlier ones, and return the new count."""
    upper, lower, length, left, cell_row = band
    weight = min(max((y - y_axis[1] + 0.5) / y_axis[0] - 0.5 - cell_row, 0.0), 1.0)
    start, previous = 0, 0.0
    for x in range(length):
        logit = (1 - weight) * values[np.uint64(upper + x)] + weight * values[np.uint64(lower + x)]
        if (logit > 0) != (previous > 0):
            # Beyond the centre of the grid's outermost cell, the interpolant is constant.
            fraction = previous / (previous - logit)  # NaN beside a logit that is not finite
            crossing = left + x - 0.5 + (fraction if x and fraction >= 0 else 0.5)
            if logit > 0:  # a pixel exactly at the crossing has logit 0, and is excluded
                start = _find_next_pixel(crossing + 1e-9, x_axis)
            else:
                count = _append_run(runs, count, y, start, _find_next_pixel(crossing, x_axis))
        previous = logit
    if previous > 0:
        count = _append_run(runs, count, y, start, _find_next_pixel(float(left + length), x_axis))
    return count


@compile_subroutine
def _find_next_pixel(position: float, axis: CellAxis) -> int:
    """Return the first pixel whose centre is not before `position`, in cells from the grid's edge."""
    scale, origin, end = axis
    pixel = np.ceil(position * scale - 0.5)
    return origin + int(min(pixel, end - origin)) if pixel > 0 else origin  # NaN gives `origin`


@compile_kernel
def expand_patches(
    masks: np.ndarray,
    row_ranges: np.ndarray,
    top: int,
    column_spans: np.ndarray,
    runs: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Encode the pixels that overlap a set patch of the (n, rows, columns) `masks`.

    `row_ranges` has the first and the last patch row for each pixel row from `top`, and
    `column_spans` the start and end pixel of each patch column.
    """
    count = offsets[0] = 0
    for index in range(len(masks)):
        for row in range(row_ranges.shape[1]):
            start = end = 0
            for column in range(masks.shape[2]):
                for patch_row in range(row_ranges[0, row], row_ranges[1, row] + 1):
                    if masks[index, np.uint32(patch_row), column]:
                        if column_spans[0, column] > end:
                            count = _append_run(runs, count, top + row, start, end)
                            start = column_spans[0, column]
                        end = column_spans[1, column]
            count = _append_run(runs, count, top + row, start, end)
        offsets[index + 1] = count


@compile_kernel
def encode_mask(
    mask: np.ndarray, left: int, top: int, runs: np.ndarray, offsets: np.ndarray
) -> None:
    """Encode one 2D bool `mask`, whose first pixel is at (`left`, `top`)."""
    count = offsets[0] = 0
    for y in range(mask.shape[0]):
        count = _encode_span(mask, y, 0, mask.shape[1], left, top, runs, count)
    offsets[1] = count


@compile_kernel
def clip_runs(
    source_runs: np.ndarray,
    source_offsets: np.ndarray,
    shift_xy: tuple[int, int],
    box: tuple[int, int, int, int],
    allowed: np.ndarray,
    runs: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Translate runs by `shift_xy`, and keep what is in `box` and, unless it is empty, `allowed`.

    `allowed` is a bool mask of the size of `box`.
    """
    left, top, right, bottom = box
    count = offsets[0] = 0
    for index in range(len(source_offsets) - 1):
        for run in range(source_offsets[index], source_offsets[index + 1]):
            y = source_runs[run, 0] + shift_xy[1]
            start = max(source_runs[run, 1] + shift_xy[0], left)
            end = min(source_runs[run, 2] + shift_xy[0], right)
            if not top <= y < bottom:
                continue
            if allowed.size:
                start, end = start - left, end - left
                count = _encode_span(allowed, y - top, start, end, left, top, runs, count)
            else:
                count = _append_run(runs, count, y, start, end)
        offsets[index + 1] = count


@compile_subroutine
def _encode_span(
    mask: np.ndarray, y: int, x: int, end: int, left: int, top: int, runs: np.ndarray, count: int
) -> int:
    """Append the runs of `mask[y, x:end]`, translated by (`left`, `top`)."""
    while x < end:
        while x < end and not mask[y, np.uint32(x)]:
            x += 1
        start = x
        while x < end and mask[y, np.uint32(x)]:
            x += 1
        count = _append_run(runs, count, top + y, left + start, left + x)
    return count


@compile_subroutine
def _append_run(runs: np.ndarray, count: int, y: int, start: int, end: int) -> int:
    if start >= end:
        return count
    if count < len(runs):
        runs[count, 0], runs[count, 1], runs[count, 2] = y, start, end
    return count + 1


@compile_kernel
def measure_runs(runs: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each mask's bounding box, which is zeros if it is empty, and its number of pixels."""
    boxes, areas = np.zeros((len(offsets) - 1, 4), np.int64), np.zeros(len(offsets) - 1, np.int64)
    for index in range(len(boxes)):
        for run in range(offsets[index], offsets[index + 1]):
            _extend_box(boxes, index, runs[run, 0], runs[run, 1], runs[run, 2])
            areas[index] += runs[run, 2] - runs[run, 1]
    return boxes, areas


@compile_subroutine
def _extend_box(boxes: np.ndarray, index: int, y: int, start: int, end: int) -> None:
    """Extend box `index`, which starts as zeros, to contain a run. The first is in the top row."""
    if not boxes[index, 2]:
        boxes[index, 0], boxes[index, 1] = start, y
    boxes[index, 0], boxes[index, 2] = min(boxes[index, 0], start), max(boxes[index, 2], end)
    boxes[index, 3] = max(boxes[index, 3], y + 1)


@compile_kernel
def paint_runs(
    runs: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    strides: tuple[int, int],
    origin_xy: tuple[int, int],
    canvas: np.ndarray,
) -> None:
    """Write each object's entry of `values` to its pixels of the flat `canvas`, the first on top.

    `strides` has the number of elements from one object to the next, and from one row to the next.
    `origin_xy` is the pixel at which `canvas` starts.
    """
    for index in range(len(offsets) - 2, -1, -1):
        value, base = values[index], index * strides[0] - origin_xy[0]
        for run in range(offsets[index], offsets[index + 1]):
            start = np.uint64(base + (runs[run, 0] - origin_xy[1]) * strides[1] + runs[run, 1])
            for x in range(np.uint64(runs[run, 2] - runs[run, 1])):
                canvas[start + x] = value
