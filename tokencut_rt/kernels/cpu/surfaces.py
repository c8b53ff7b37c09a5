"""Filters and a watershed on inverse depth (1 / metres, 0 in holes), in which planes are linear."""

import numpy as np

from tokencut_rt.kernels.cpu.jit import compile_kernel, compile_subroutine

_LEVEL_COUNT = 256  # of the watershed's bucket queue


@compile_kernel
def downsample_depth(metres: np.ndarray, stride: int, tolerance: float, out: np.ndarray) -> None:
    """Write each block's inverse mean depth, over the depths within relative `tolerance` of its centre's.

    At most 3 x 3 evenly spaced pixels of a block are read.
    """
    columns, step, centre = out.shape[1], (stride + 2) // 3, stride // 2
    first, zero = centre % step, np.float32(0)
    samples, references = np.empty((9, columns), np.float32), np.empty(columns, np.float32)
    total, count = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for row in range(out.shape[0]):
        sample_count = 0
        for x in range(columns):
            references[x] = total[x] = count[x] = 0
        for dy in range(first, stride, step):
            for dx in range(first, stride, step):
                line, values = metres[row * stride + dy, dx:], samples[sample_count]
                sample_count += 1
                for x in range(columns):
                    values[x] = line[np.uint64(x * stride)]
                is_centre = dy == centre and dx == centre
                for x in range(columns):
                    is_reference = (values[x] > 0) & (is_centre | (references[x] == 0))
                    references[x] = values[x] if is_reference else references[x]
        for values in samples[:sample_count]:
            for x in range(columns):
                is_close = abs(values[x] - references[x]) < np.float32(tolerance) * references[x]
                total[x] += values[x] if is_close else zero
                count[x] += np.float32(is_close)
        for x in range(columns):
            out[row, x] = count[x] / total[x] if count[x] else zero


@compile_kernel
def smooth_depth(
    padded: np.ndarray, radius: int, tolerance: float, noise: float, out: np.ndarray
) -> None:
    """Average the opposite pairs of neighbours whose midpoint is close to the centre pixel's value.

    Close is within relative `tolerance` plus absolute `noise`. Pairs keep a slope unbiased beside a
    discontinuity or a hole. `padded` has a margin of `radius`.
    """
    rows, columns = out.shape
    total = np.empty(columns, np.float32)
    count = np.empty(columns, np.float32)
    relative, absolute, half = np.float32(tolerance), np.float32(noise), np.float32(0.5)
    for row in range(rows):
        centre = padded[row + radius, radius:]
        for x in range(columns):
            total[x] = centre[x] * half
            count[x] = half
        for dy in range(radius + 1):
            for dx in range(-radius if dy else 1, radius + 1):
                before = padded[row + radius - dy, radius - dx :]
                after = padded[row + radius + dy, radius + dx :]
                for x in range(columns):
                    midpoint = (before[x] + after[x]) * half
                    is_close = abs(midpoint - centre[x]) < relative * centre[x] + absolute
                    weight = np.float32(is_close & (before[x] > 0) & (after[x] > 0))
                    total[x] += weight * midpoint
                    count[x] += weight
        for x in range(columns):
            out[row, x] = total[x] / count[x] if centre[x] > 0 else 0


@compile_kernel
def update_concavity_cosines(
    padded: np.ndarray, radius: int, focal_length: float, noise: float, cosines: np.ndarray
) -> None:
    """Lower `cosines` to that of the sharpest concave angle along four lines through each pixel.

    The far side of a discontinuity counts as concave. `padded` has a margin of `radius`, and `noise` is
    subtracted from each second difference.
    """
    rows, columns = cosines.shape
    one, bias = np.float32(1), np.float32(noise / 2)
    diagonal = radius - radius // 3
    for row in range(rows):
        centre, minima = padded[row + radius, radius:], cosines[row]
        for dy, dx in ((0, radius), (radius, 0), (diagonal, diagonal), (diagonal, -diagonal)):
            before = padded[row + radius - dy, radius - dx :]
            after = padded[row + radius + dy, radius + dx :]
            scale = np.float32(focal_length / np.hypot(dy, dx))
            for x in range(columns):
                to_slope = scale / centre[x]
                slope_in = (centre[x] + bias - before[x]) * to_slope
                slope_out = (after[x] - centre[x] - bias) * to_slope
                squared_norms = (one + slope_in * slope_in) * (one + slope_out * slope_out)
                cosine = (one + slope_in * slope_out) / np.sqrt(squared_norms)
                valid = (centre[x] > 0) & (before[x] > 0) & (after[x] > 0)
                minima[x] = min(minima[x], cosine if valid & (slope_out > slope_in) else one)


@compile_kernel
def fill_watershed(
    labels: np.ndarray, costs: np.ndarray, inverse: np.ndarray, jump_cost: float
) -> None:
    """Grow `labels` over the unlabelled pixels that have depth, the cheapest step first.

    A step costs its target's entry of `costs`, plus `jump_cost` times the relative change in depth. The
    first and last columns must be holes, or the rows' ends count as adjacent.
    """
    width = labels.shape[1]
    label, base_cost, depth = labels.ravel(), costs.ravel(), inverse.ravel()
    queued_cost, queued_label = np.empty(len(label), np.int16), np.empty(len(label), np.int32)
    for pixel in range(len(label)):  # 0 for the pixels that no step can enter
        queued_cost[pixel] = _LEVEL_COUNT if (label[pixel] == 0) & (depth[pixel] > 0) else 0
    # One FIFO linked list for each level. A pixel is enqueued at most once by each neighbour.
    heads, tails = np.full(_LEVEL_COUNT, -1, np.int32), np.full(_LEVEL_COUNT, -1, np.int32)
    pixels, next_entry = np.empty(4 * len(label), np.int32), np.empty(4 * len(label), np.int32)
    seeds, seed_count = np.empty(len(label), np.int32), 0
    for pixel in range(len(label)):
        if label[pixel]:
            above, below = max(pixel - width, 0), min(pixel + width, len(label) - 1)
            left, right = max(pixel - 1, 0), min(pixel + 1, len(label) - 1)
            seeds[np.uint64(seed_count)] = pixel
            is_open = queued_cost[np.uint64(above)] | queued_cost[np.uint64(below)]
            seed_count += (
                is_open | queued_cost[np.uint64(left)] | queued_cost[np.uint64(right)]
            ) != 0
    entry_count = seed_index = level = 0
    while level < _LEVEL_COUNT:
        if seed_index < seed_count:
            pixel = seeds[seed_index]
            seed_index += 1
        elif heads[level] < 0:
            level += 1
            continue
        else:
            pixel = pixels[heads[level]]
            heads[level] = next_entry[heads[level]]
            if label[pixel]:
                continue
            label[pixel], queued_cost[pixel] = queued_label[pixel], 0
        for other in (pixel - 1, pixel + 1, pixel - width, pixel + width):
            if not 0 <= other < len(label) or not queued_cost[other]:
                continue
            change = abs(depth[other] - depth[pixel]) / max(depth[other], depth[pixel])
            exact_cost = base_cost[other] + jump_cost * change
            # Converting NaN or infinity to an integer is undefined, so the range is tested first.
            cost = int(exact_cost) if 0 <= exact_cost < _LEVEL_COUNT else _LEVEL_COUNT - 1
            if cost >= queued_cost[other]:
                continue
            queued_cost[other] = cost
            queued_label[other] = label[pixel]
            pixels[entry_count] = other
            next_entry[entry_count] = -1
            if heads[cost] < 0:
                heads[cost] = entry_count
            else:
                next_entry[tails[cost]] = entry_count
            tails[cost] = entry_count
            entry_count += 1
            level = min(level, cost)


@compile_kernel
def upsample_labels(
    labels: np.ndarray,
    inverse: np.ndarray,
    metres: np.ndarray,
    stride: int,
    tolerance: float,
    runs: np.ndarray,
) -> int:
    """Upsample `labels` jointly with depth, as `runs` of (y, start, end, label) in raster order.

    Return the number of runs, of which only as many as fit are written. Label 0 has none.
    """
    (rows, columns), (height, width) = labels.shape, metres.shape
    # A quad is the pixels between the centres of four cells, which repeat beyond the border. A span
    # is one quad with several labels, marked by -1, or adjacent quads with a single label.
    codes, spans = np.empty(columns + 1, np.int32), np.empty(columns + 2, np.int64)
    offset, count = stride // 2 - stride, 0
    for row in range(rows + 1):
        above, below = max(row - 1, 0), min(row, rows - 1)
        upper, lower = labels[above], labels[below]
        for column in range(columns - 1):
            label, following = upper[column], np.uint64(column + 1)
            difference = (
                (upper[following] ^ label) | (lower[column] ^ label) | (lower[following] ^ label)
            )
            codes[following] = -1 if difference else label
        codes[0] = upper[0] if upper[0] == lower[0] else -1
        codes[columns] = upper[-1] if upper[-1] == lower[-1] else -1
        spans[0], span_count = 0, 1
        for column in range(columns):
            if codes[column] < 0 or codes[column] != codes[np.uint64(column + 1)]:
                spans[span_count] = column + 1
                span_count += 1
        spans[span_count] = columns + 1

        for y in range(
            max(row * stride + offset, 0),
            height if row == rows else min((row + 1) * stride + offset, height),
        ):
            y_weight, start, current = (y + 0.5) / stride + 0.5 - row, 0, 0
            for span in range(span_count):
                column, label = spans[span], codes[spans[span]]
                x = max(column * stride + offset, 0)
                end = (
                    width
                    if span == span_count - 1
                    else min(spans[span + 1] * stride + offset, width)
                )
                while x < end:
                    if codes[column] < 0:
                        cells = above, below, max(column - 1, 0), min(column, columns - 1)
                        weights = min(y_weight, 1.0), min((x + 0.5) / stride + 0.5 - column, 1.0)
                        label = _vote_label(
                            labels, inverse, cells, weights, metres[y, x], tolerance
                        )
                    if label != current:
                        count = _append_run(runs, count, y, start, x, current)
                        start, current = x, label
                    x = x + 1 if codes[column] < 0 else end
            count = _append_run(runs, count, y, start, width, current)
    return count


@compile_subroutine
def _vote_label(
    labels: np.ndarray,
    inverse: np.ndarray,
    cells: tuple[int, int, int, int],
    weights_yx: tuple[float, float],
    depth: float,
    tolerance: float,
) -> int:
    """Return the label that four `cells` elect for a pixel, by distance and depth similarity."""
    (top, bottom, left, right), (y, x) = cells, weights_yx
    candidates = labels[top, left], labels[top, right], labels[bottom, left], labels[bottom, right]
    weights = (
        (1 - y) * (1 - x) * _compute_similarity(inverse[top, left], depth, tolerance),
        (1 - y) * x * _compute_similarity(inverse[top, right], depth, tolerance),
        y * (1 - x) * _compute_similarity(inverse[bottom, left], depth, tolerance),
        y * x * _compute_similarity(inverse[bottom, right], depth, tolerance),
    )
    winner, max_votes = candidates[0], 0.0
    for corner in range(4):
        votes = 0.0
        for other in range(4):
            votes += weights[other] if candidates[other] == candidates[corner] else 0.0
        if votes > max_votes:
            winner, max_votes = candidates[corner], votes
    return winner


@compile_subroutine
def _compute_similarity(inverse: float, depth: float, tolerance: float) -> float:
    if not (inverse > 0 or depth > 0):
        return 1.0
    return tolerance**2 / (tolerance**2 + (inverse * depth - 1) ** 2)


@compile_subroutine
def _append_run(runs: np.ndarray, count: int, y: int, start: int, end: int, label: int) -> int:
    if label > 0 and count < len(runs):
        runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = y, start, end, label
    return count + (label > 0)
